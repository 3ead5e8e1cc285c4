"""Many subscribers, many publishers, or many topics."""

import contextlib
import random
import resource
import signal
import time
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice

import rbmq
from benchmarks.cells.ours import OurCell
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures, check_count
from rbmq._bench.processes import Report, collect, cpu_seconds, worker
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import END

_SIZE = 32
# How many messages one client handles before the next in its process has a turn.
_TURN = 500
_SUBSCRIBER_PROCESSES = 2
# A run has a fixed length in messages: what a publisher buffers in a moment can take a thousand
# subscribers a minute to read.
_DELIVERIES_PER_NOMINAL_SECOND = 4_000_000


def allow_many_files() -> None:
    """Lift the usual limit of 1,024 descriptors, for this process and those that it starts."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


@dataclass(frozen=True)
class Growth(OurCell):
    """32-byte messages on the topics in turn, through the same loops whatever the numbers."""

    subscribers: int = 1
    publishers: int = 1
    topics: int = 1

    @property
    def name(self) -> str:
        grown = [f"{count:,} {what}" for what, count in vars(self).items() if count > 1]
        return ", ".join(grown) or "one of each"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        wanted = int(seconds * _DELIVERIES_PER_NOMINAL_SECOND / self.subscribers)
        turns = max(self.publishers, -(-max(wanted, self.topics) // _TURN))
        processes = min(self.subscribers, _SUBSCRIBER_PROCESSES)
        with system.serve(_SIZE) as server, contextlib.ExitStack() as stack:
            readers = []
            for index in range(processes):
                share = len(range(index, self.subscribers, processes))
                read = partial(_read, system.config, server.address, share)
                readers.append(stack.enter_context(worker("subscriber", read, system.environment)))
            collect(readers)
            write = partial(self._write, system.config, server.address, server.pid, turns)
            writer = stack.enter_context(worker("publisher", write, system.environment))
            (start, cpu_before), *ends = collect([writer, *readers], seconds + SECONDS_TO_DRAIN)
            cpu = cpu_seconds(server.pid) - cpu_before
        sent = turns * _TURN
        for counts, _ in ends:
            for received in counts:
                check_count(received, sent)
        rate = sent / (max(end for _, end in ends) - start)
        return {
            "messages_per_second": rate,
            "deliveries_per_second": rate * self.subscribers,
            "broker_cpu_seconds_per_million": cpu / sent * 1e6,
        }

    def _write(
        self, config: rbmq.Config, address: str, broker: int, turns: int, report: Report
    ) -> None:
        topics = cycle([f"data.{index:07}" for index in range(self.topics)])
        batches = [list(islice(topics, _TURN)) for _ in range(-(-self.topics // _TURN))]
        publishers = [rbmq.Publisher(address, config=config) for _ in range(self.publishers)]
        payload = random.randbytes(_SIZE)
        cpu_before, start = cpu_seconds(broker), time.monotonic()
        for publisher, batch in islice(zip(cycle(publishers), cycle(batches)), turns):
            for topic in batch:
                publisher.publish(topic, payload)
        for publisher in publishers[1:]:
            publisher.flush()
        publishers[0].publish("data.end", END)
        report((start, cpu_before))
        signal.pause()


def _read(config: rbmq.Config, address: str, share: int, report: Report) -> None:
    subscribers = [rbmq.Subscriber(address, "data.*", config=config) for _ in range(share)]
    report(None)
    counts, reading = [0] * share, dict(enumerate(subscribers))
    while reading:
        for index, subscriber in list(reading.items()):
            count = 0
            for message in islice(subscriber, _TURN):
                if len(message.data) != _SIZE:
                    del reading[index]
                    break
                count += 1
            counts[index] += count
    report((counts, time.monotonic()))
    signal.pause()
