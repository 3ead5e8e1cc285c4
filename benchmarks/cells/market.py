"""The exchange feed at its study's replay rate, to subscribers that each want all of it."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks.cells.paced import on_schedule
from benchmarks.systems.feeds import Burst, carries_feed, follow_feed, publish_feed
from examples.market import synthetic, xdp
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures
from rbmq._bench.processes import Report, RunFailed, collect, worker
from rbmq._bench.system import System


@functools.cache
def _packets(seconds: float) -> list[Burst]:
    """The messages of each packet, for a replay of that length."""
    count = max(10, int(seconds * synthetic.REPLAY_RATE))
    session = itertools.islice(synthetic.session(float("inf"), seed=1), count)
    return [xdp.unpack(sent.datagram).messages for sent in session]


@dataclass(frozen=True)
class MarketFeed:
    """Each message is timed from when its packet was due until a subscriber's program has it."""

    subscribers: int

    @property
    def name(self) -> str:
        return f"exchange feed, {self.subscribers} subscriber{'s' * (self.subscribers != 1)}"

    def suits(self, system: System) -> bool:
        return carries_feed(system)

    def run(self, system: System, seconds: float) -> Figures:
        packets = _packets(seconds)
        due = [index / synthetic.REPLAY_RATE for index, each in enumerate(packets) for _ in each]
        with system.serve(xdp.MAX_PACKET) as server, contextlib.ExitStack() as stack:
            follow = partial(_follow, system, server.address)
            subscribers = [
                stack.enter_context(worker("subscriber", follow, system.environment))
                for _ in range(self.subscribers)
            ]
            collect(subscribers)
            publish = partial(_publish, system, server.address, packets)
            publisher = stack.enter_context(worker("publisher", publish, system.environment))
            start, *arrivals = collect([publisher, *subscribers], seconds + SECONDS_TO_DRAIN)
        if wrong := [len(times) for times in arrivals if len(times) != len(due)]:
            raise RunFailed(f"a subscriber got {wrong[0]:,} of {len(due):,} messages")
        # Not the first tenth, which warms up, nor the last, in which some subscribers finish.
        measured = range(len(due) // 10, len(due) - len(due) // 10)
        delays = sorted(times[i] - start - due[i] for times in arrivals for i in measured)
        return {
            "latency_mean_us": 1e6 * statistics.fmean(delays),
            "latency_p50_us": 1e6 * delays[len(delays) // 2],
            "latency_p99_us": 1e6 * delays[len(delays) * 99 // 100],
        }


def _publish(system: System, address: str, packets: list[Burst], report: Report) -> None:
    start = 0.0

    def bursts() -> Iterator[Burst]:
        nonlocal start
        start, remaining = time.monotonic(), iter(packets)
        for count in on_schedule(start, synthetic.REPLAY_RATE, len(packets)):
            yield [message for each in itertools.islice(remaining, count) for message in each]

    publish_feed(system, address, bursts())
    report(start)


def _follow(system: System, address: str, report: Report) -> None:
    report(follow_feed(system, address, partial(report, None)))
