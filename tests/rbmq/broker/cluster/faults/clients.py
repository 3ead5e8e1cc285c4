"""The clients of one log in a fault run. Each is a thread that records what it sees."""

import contextlib
import itertools
import logging
import random
import threading
import time
import traceback
from datetime import UTC, datetime, timedelta

import rbmq
from tests.rbmq.broker.cluster.faults.history import Entry, History, Moment, Step
from tests.support.owner import abandon

# A shard starts a new file at an eighth of this. The publishers never let retention begin.
MAX_SIZE = 2 << 20
TOPICS = 12
# What a call may raise when it does not know its outcome, or has not found a broker.
NO_ANSWER = TimeoutError, rbmq.ConnectionLost
_EPOCH = datetime.fromtimestamp(0, UTC)


def entry_of(message):
    micros = (message.timestamp - _EPOCH) // timedelta(microseconds=1)
    return Entry(message.shard, message.offset, micros, message.topic, message.data)


def _receive(client):
    try:
        return client.receive_many(timeout=0.5)
    except TimeoutError:
        return []


class _LateAnswers(logging.Handler):
    """When a worker was told that answers came too late to count."""

    def __init__(self, worker):
        super().__init__()
        self._worker, self.times = worker, []

    def emit(self, record):
        if "too late" in (text := record.getMessage()) and self._worker in text:
            self.times.append(time.monotonic())


class Clients:
    """`addresses()` gives those of the cluster's brokers at that time."""

    def __init__(self, log, shards, addresses, config, seed):
        self.log, self.shards, self.history = log, shards, History()
        self._addresses, self._config, self._seed = addresses, config, seed
        self._pattern = f"{log}.>"
        self._bytes = 0
        self._threads = {}
        self._quiet, self._over = threading.Event(), threading.Event()
        # By publisher, when the last round began that has been acknowledged on every topic.
        self._served = {}

    def start(self):
        for number in range(2):
            self._start(f"publisher{number}", self._publish)
            self._start(f"worker{number}", self._work)
        self._start("reader", self._read, None)
        for number in range(3):
            self._start(f"reader{number}", self._read, number)
        self._start("consumer", self._consume)

    def waiting_since(self, moment):
        """The publishers that have had nothing acknowledged, of all they began after `moment`."""
        return [f"{self.log}-{name}" for name, began in self._served.items() if began < moment]

    def stop_publishing(self):
        self._quiet.set()

    def still_publishing(self):
        return [name for name in self._served if self._threads[name].is_alive()]

    def behind(self):
        """The clients that have yet to reach the end of the final log."""
        log = next(iter(self.history.final.values()))
        places = {(entry.shard, entry.offset) for entry in log}
        ends = {entry.shard: entry.offset for entry in log}
        committed = {s.shard: s.offset for s in list(self.history.steps) if s.what == "asked"}
        names = [
            name for name in self._threads if len(self.history.reads.get(name, log)) < len(log)
        ]
        if committed != ends:
            names.append(f"consumer (at {committed} of {ends})")
        if undone := places - {job[:2] for job in list(self.history.jobs)}:
            names.append(f"workers (without {len(undone)} jobs, from {min(undone)})")
        return [f"{self.log}-{name}" for name in names]

    def stop(self):
        self._quiet.set()
        self._over.set()

    def still_running(self):
        return [name for name, thread in self._threads.items() if thread.is_alive()]

    def read_through(self, address, limit):
        options = {"log": self.log, "end": "latest", "config": self._config, "timeout": limit}
        entries = []
        reader = rbmq.Subscriber(address, self._pattern, **options)
        with reader, contextlib.suppress(EOFError):
            while True:
                entries += map(entry_of, reader.receive_many(timeout=limit))
        return entries

    def _start(self, name, job, *args):
        def run():
            try:
                job(name, random.Random(f"{self._seed} {self.log} {name}"), *args)
            except Exception:
                self.history.errors.append(f"{self.log}-{name}: {traceback.format_exc()}")

        self._threads[name] = threading.Thread(target=run, name=f"{self.log}-{name}", daemon=True)
        self._threads[name].start()

    def _connect(self, kind, name, first, *args, **options):
        """Starts with the broker that has the number `first`."""
        options |= {"name": f"{self.log}-{name}", "config": self._config, "timeout": 5}
        while True:
            addresses = self._addresses()
            addresses.insert(0, addresses.pop(first % len(addresses)))
            with contextlib.suppress(*NO_ANSWER):
                return kind(",".join(addresses), *args, **options)
            time.sleep(0.1)

    def _publish(self, name, dice):
        self._served[name] = 0
        for life in itertools.count():
            publisher = self._connect(rbmq.Publisher, name, dice.randrange(60))
            try:
                self._publish_with(publisher, name, dice, f"{name}.{life}")
            finally:
                abandon(publisher)
            if self._quiet.is_set():
                return

    def _publish_with(self, publisher, name, dice, signature):
        """Now and then it gives up on a flush, and so never learns what became of its messages."""
        history, numbers, topics = self.history, itertools.count(), []
        retires = time.monotonic() + dice.uniform(5, 40)
        while not self._quiet.is_set() and time.monotonic() < retires:
            if not topics:
                began, topics = time.monotonic(), dice.sample(range(TOPICS), TOPICS)
            burst = []
            for _ in range(min(len(topics), dice.randint(1, 5))):
                topic, data = f"{self.log}.{topics.pop()}", f"{signature} {next(numbers)}".encode()
                history.unknown[data] = topic
                self._bytes += 200
                burst.append(data)
                self._insist(publisher.publish, topic, data)
            try:
                publisher.flush(timeout=1)
            except TimeoutError:
                if dice.random() < 0.3:
                    return
                self._insist(publisher.flush)
            for data in burst:
                history.acknowledged[data] = history.unknown.pop(data)
            if not topics:
                self._served[name] = began
            time.sleep(dice.uniform(0, 0.1) / max(0.001, 1 - self._bytes / (0.9 * MAX_SIZE)))

    def _insist(self, call, *args):
        while True:
            with contextlib.suppress(TimeoutError):
                return call(*args, timeout=1)

    def _read(self, name, dice, broker):
        """With `broker`, it keeps going back to that one. Without, it is one reader throughout."""
        entries = self.history.reads[name] = []
        start = dict.fromkeys(range(self.shards), 0)
        while not self._over.is_set():
            leaves = time.monotonic() + (dice.uniform(2, 8) if broker is not None else 1e9)
            options = {"log": self.log, "start": dict(start)}
            with self._connect(rbmq.Subscriber, name, broker or 0, self._pattern, **options) as sub:
                while not self._over.is_set() and time.monotonic() < leaves:
                    for entry in map(entry_of, _receive(sub)):
                        entries.append(entry)
                        start[entry.shard] = entry.offset + 1
                    time.sleep(0.05)

    def _consume(self, name, dice):
        """It often starts anew, since a later commit would hide one that was undone."""
        steps, furthest = self.history.steps, {}
        options = {"log": self.log, "start": "earliest", "consumer": "tally"}
        while not self._over.is_set():
            first, seen = dice.randrange(60), set()
            with self._connect(rbmq.Subscriber, name, first, self._pattern, **options) as sub:
                for _ in range(dice.choice([1, 1, 3, 10])):
                    last = {}
                    for message in _receive(sub):
                        if message.shard not in seen:
                            seen.add(message.shard)
                            steps.append(Step("resumed", message.shard, message.offset))
                        last[message.shard] = message
                    for shard, message in last.items():
                        if message.offset >= furthest.get(shard, 0):
                            furthest[shard] = message.offset
                            self._commit(sub, message, dice)
                    time.sleep(0.1)
            time.sleep(dice.uniform(0, 0.6))

    def _commit(self, reader, message, dice):
        self.history.steps.append(Step("asked", message.shard, message.offset))
        with contextlib.suppress(*NO_ANSWER):
            reader.commit(message, timeout=dice.choice([1, 10]))
            self.history.steps.append(Step("confirmed", message.shard, message.offset))

    def _work(self, name, dice):
        late, flushes = _LateAnswers(f"{self.log}-{name}"), []
        logging.getLogger("rbmq").addHandler(late)
        options = {"log": self.log, "group": "crew", "max_attempts": 1_000_000}
        worker = self._connect(rbmq.Worker, name, dice.randrange(60), self._pattern, **options)
        try:
            while not self._over.is_set():
                # A job that was on its way already does not undo an answer.
                asked = time.monotonic()
                if not (jobs := _receive(worker)):
                    continue
                self.history.jobs += [Moment(job.shard, job.offset, asked) for job in jobs]
                for job in jobs:
                    job.ack()
                self._insist(worker.flush)
                flushes.append((asked, time.monotonic(), [(job.shard, job.offset) for job in jobs]))
                time.sleep(0.03)
        finally:
            abandon(worker)
            # The warning about late answers may follow the flush by a moment.
            for began, ended, places in flushes:
                if not any(began <= each <= ended + 1 for each in late.times):
                    self.history.answers += [Moment(*place, ended) for place in places]
