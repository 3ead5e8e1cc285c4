"""Publishers, live subscribers, a group and a service, through seeded cuts, closes, kills and
restarts. ROCKETBUFS_CHAOS_SEED chooses another series of events."""

import collections
import contextlib
import itertools
import os
import random
import signal
import struct
import threading
import time

import pytest

import rbmq
from tests.support.children import say
from tests.support.outages import Remote, Restartable
from tests.support.waiting import WAIT, background, until

pytestmark = pytest.mark.tcp_only

SEED = int(os.environ.get("ROCKETBUFS_CHAOS_SEED", "1"))
BUFFER = 64 << 10
# Mostly small, but some in pieces, and a few larger than any buffer.
SIZES = [0] * 60 + [1000] * 30 + [20_000] * 3 + [3 * BUFFER]
LABEL = struct.Struct("<II")


def labelled(source, number):
    label = LABEL.pack(source, number)
    return label * (1 + SIZES[(source + 7 * number) % len(SIZES)] // len(label))


def label_of(message):
    label = LABEL.unpack_from(message.data)
    assert message.data == labelled(*label), f"{label} is damaged"
    return label


def work(address):
    """A worker tells of each job as soon as it has received it."""
    with rbmq.Subscriber(address, "jobs", group="pool", timeout=WAIT) as jobs:
        stopping = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        say("joined")
        while not stopping.is_set():
            with contextlib.suppress(TimeoutError):
                say(struct.unpack_from("<II", jobs.receive(timeout=0.05).data))
                time.sleep(0.001)
    say("left")


class Actor:
    """A client behind a gateway of its own, and the thread that uses it."""

    def __init__(self, world):
        self.world = world
        self.remote = world.way_in()
        self.stopping = threading.Event()

    def start(self):
        self.done = background(self.run)
        return self

    def stop(self):
        self.stopping.set()
        self.done.result(2 * WAIT)


class Source(Actor):
    """Publishes even numbers as news, and odd ones as jobs."""

    def __init__(self, world):
        super().__init__(world)
        self.client, self.id, self.count = self.remote.publisher(), len(world.sources), 0
        world.sources.append(self)

    def run(self):
        with self.client:
            while not self.stopping.wait(0.004):
                for topic in ("news", "jobs"):
                    self.client.publish(topic, labelled(self.id, self.count))
                    self.count += 1


class Listener(Actor):
    def __init__(self, world, **options):
        super().__init__(world)
        self.gaps, self.seen, self.repeats = [], collections.defaultdict(list), 0
        self.client = self.remote.subscriber("news", on_gap=self.gaps.append, **options)
        self.reads = threading.Event()
        self.reads.set()

    def run(self):
        for message in self.client:
            source, number = label_of(message)
            if (seen := self.seen[source]) and number <= seen[-1]:
                self.repeats += 1
            else:
                seen.append(number)
            self.reads.wait()

    def stop(self):
        self.client.close()
        self.reads.set()
        self.done.result(WAIT)

    def missing(self):
        """The numbers that it lacks, by source."""
        assert not self.done.done(), self.done.result()
        sent = {each.id: set(range(0, each.count, 2)) for each in self.world.sources}
        return {id: sorted(rest) for id in sent if (rest := sent[id].difference(self.seen[id]))}


class Service(Actor):
    def __init__(self, world):
        super().__init__(world)
        self.client, self.served = self.remote.subscriber("ask"), []

    def run(self):
        for request in self.client:
            self.served.append(label_of(request))
            request.reply(request.data)


class Caller(Actor):
    def __init__(self, world):
        super().__init__(world)
        self.client, self.count = self.remote.publisher(), 0

    def run(self):
        while not self.stopping.wait(0.004):
            request = labelled(0, self.count)
            assert self.client.request("ask", request, timeout=2 * WAIT).data == request
            self.count += 1


class Worker(Actor):
    def __init__(self, world):
        super().__init__(world)
        self.process = world.spawn(work, self.remote.address, config=world.mq.config)
        assert self.process.hear() == "joined"

    def run(self):
        with contextlib.suppress(AssertionError):  # It has been killed.
            while (job := self.process.hear(limit=None)) != "left":
                self.world.jobs_done.append(job)

    def stop(self):
        self.process.signal(signal.SIGTERM)
        assert self.process.wait() == 0
        self.done.result(WAIT)

    def kill(self):
        self.process.kill()
        self.done.result(WAIT)


class World:
    def __init__(self, mq, own, spawn, chance):
        self.mq, self.own, self.spawn, self.chance = mq, own, spawn, chance
        self.sources, self.jobs_done, self.events = [], [], collections.Counter()
        self.listeners = [Listener(self, copy=copy).start() for copy in (True, False)]
        self.visitor = Listener(self).start()
        self.service = Service(self).start()
        self.workers = [Worker(self).start() for _ in range(3)]
        self.caller = Caller(self).start()
        self.publishers = [Source(self).start() for _ in range(2)]

    def way_in(self):
        return Remote(self.mq, self.own)

    def actors(self):
        lasting = [*self.listeners, self.service, self.caller]
        return [*lasting, self.visitor, *self.workers, *self.publishers]

    def endure(self, weights, count):
        deck = [event for event, weight in weights.items() for _ in range(weight)]
        events = (deck * count)[:count]
        self.chance.shuffle(events)
        for event in events:
            self.befall(event)
        self.check()

    def befall(self, event):
        self.events[event] += 1
        getattr(self, event)()
        time.sleep(self.chance.uniform(0, 0.1))
        for actor in (self.caller, self.service, *self.publishers, *self.listeners):
            assert not actor.done.done(), actor.done.result()

    def cut(self):
        """The outage goes on during the next events."""
        gateway = self.chance.choice(self.actors()).remote.gateway
        gateway.go_down()
        threading.Timer(self.chance.uniform(0, 0.3), setattr, [gateway, "is_open", True]).start()

    def stall(self):
        reads = self.chance.choice(self.listeners).reads
        reads.clear()
        threading.Timer(self.chance.uniform(0, 1), reads.set).start()

    def close_a_worker(self):
        self.workers.pop(self.chance.randrange(3)).stop()
        self.workers.append(Worker(self).start())

    def kill_a_worker(self):
        self.workers.pop(self.chance.randrange(3)).kill()
        self.workers.append(Worker(self).start())

    def close_a_publisher(self):
        self.publishers.pop(self.chance.randrange(2)).stop()
        self.publishers.append(Source(self).start())

    def close_a_subscriber(self):
        self.visitor.stop()
        self.visitor = Listener(self).start()

    def stop_the_broker(self):
        self.mq.restart("terminate")
        # Until then, the group's backlog is in its members, and would die with one.
        until(lambda: len(self.mq.stats()["subscribers"]) == 7)

    def kill_the_broker(self):
        self.mq.restart("kill")

    def jobs_missing(self):
        sent = ((each.id, number) for each in self.sources for number in range(1, each.count, 2))
        return set(sent) - set(self.jobs_done)

    def check(self):
        for actor in (*self.publishers, self.caller):
            actor.stop()
        with contextlib.suppress(AssertionError):
            until(lambda: all(not each.missing() or each.gaps for each in self.listeners))
        assert [(each.gaps, each.missing()) for each in self.listeners] == [([], {})] * 2
        for listener, source in itertools.product(self.listeners, self.sources):
            assert listener.seen[source.id] == list(range(0, source.count, 2))
        with contextlib.suppress(AssertionError):
            until(lambda: len(self.jobs_missing()) <= self.events["kill_a_worker"])
        assert len(self.jobs_missing()) <= self.events["kill_a_worker"]
        assert set(self.service.served) == {(0, number) for number in range(self.caller.count)}
        if not self.events["kill_the_broker"]:
            assert [listener.repeats for listener in self.listeners] == [0, 0]
            assert len(self.service.served) == self.caller.count
        print(
            f"{dict(self.events)}: {sum(each.count for each in self.sources)} messages, "
            f"{self.caller.count} requests, {len(self.jobs_missing())} jobs missing, "
            f"{len(self.jobs_done) - len(set(self.jobs_done))} jobs and "
            f"{sum(each.repeats for each in self.listeners)} messages repeated"
        )


GENTLE = {
    "cut": 8,
    "stall": 1,
    "close_a_worker": 2,
    "kill_a_worker": 1,
    "close_a_publisher": 1,
    "close_a_subscriber": 1,
    "stop_the_broker": 2,
}
ROUGH = GENTLE | {"kill_the_broker": 2}
WITHOUT_DEATHS = {event: weight for event, weight in ROUGH.items() if event != "kill_a_worker"}


@pytest.mark.parametrize(
    ("weights", "count"),
    [
        pytest.param(WITHOUT_DEATHS, 17, id="brief"),
        pytest.param(GENTLE, 200, id="gentle", marks=pytest.mark.slow),
        pytest.param(ROUGH, 200, id="rough", marks=pytest.mark.slow),
    ],
)
def test_those_who_live_on_miss_nothing(listen, make_config, spawn, own, weights, count):
    # The default, unless the machine is known to be slow.
    config = make_config(buffer_size=BUFFER, broker={"resume_within": WAIT / 6})
    mq = Restartable(listen, config, own, spawn)
    World(mq, own, spawn, random.Random(SEED)).endure(weights, count)
