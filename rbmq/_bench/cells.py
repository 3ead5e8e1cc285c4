"""The experiments. A cell runs once on one system and returns its figures by name."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeAlias

from rbmq._bench.processes import Report, RunFailed, collect, cpu_seconds, worker
from rbmq._bench.system import NO_BROKER, RequestReply, Server, System

Figures: TypeAlias = dict[str, float]
_Asker: TypeAlias = Callable[[str, bytes, Iterable[None]], None]
_Answerer: TypeAlias = Callable[[str, Callable[[], None]], None]

PERCENTILES = (50, 75, 90, 99, 99.9)
SECONDS_TO_DRAIN = 60

_BURST_MESSAGES = 1000
_BURST_BYTES = 1 << 20
_WARM_UP_SHARE = 0.1


class Cell(Protocol):
    """One experiment."""

    @property
    def name(self) -> str: ...

    def suits(self, system: System) -> bool: ...

    def run(self, system: System, seconds: float) -> Figures: ...


def size_name(size: int) -> str:
    return f"{size} B" if size % 1024 else f"{size // 1024} KiB"


def bursts_for(size: int, seconds: float) -> Iterator[int]:
    """How many messages to send between looks at the clock, until the time is up."""
    burst = max(1, min(_BURST_MESSAGES, _BURST_BYTES // size))
    end = time.monotonic() + seconds
    yield burst
    while time.monotonic() < end:
        yield burst


def check_count(received: int, sent: int) -> None:
    if received != sent:
        raise RunFailed(f"a subscriber received {received:,} of {sent:,} messages")


def percentiles(trips: Sequence[float]) -> Figures:
    """Reduce round trips, in seconds and in the order of their making."""
    warm = sorted(trips[int(len(trips) * _WARM_UP_SHARE) :])
    return {
        f"round_trip_p{percent:g}_us": warm[int(len(warm) * percent / 100)] * 1e6
        for percent in PERCENTILES
    }


def _broker_cpu(server: Server) -> float:
    return 0.0 if server.pid == NO_BROKER else cpu_seconds(server.pid)


@dataclass(frozen=True)
class Throughput:
    """The publishers flood; the clock runs from the first call to the last subscriber's end.

    With no subscriber, it runs until the broker has confirmed the last message.
    """

    size: int
    subscribers: int = 1

    @property
    def name(self) -> str:
        size = size_name(self.size)
        return size if self.subscribers == 1 else f"{size}, {self.subscribers} subscribers"

    def suits(self, system: System) -> bool:
        return self.subscribers > 0 or system.takes_unheard

    def run(self, system: System, seconds: float) -> Figures:
        with system.serve(self.size) as server, contextlib.ExitStack() as stack:
            count = partial(self._count, system, server.address)
            subscribers = [
                stack.enter_context(worker("subscriber", count, system.environment))
                for _ in range(self.subscribers)
            ]
            collect(subscribers)
            flood = partial(self._flood, system, server, seconds)
            publishers = [
                stack.enter_context(worker("publisher", flood, system.environment))
                for _ in range(system.publishers)
            ]
            reports = collect([*publishers, *subscribers], seconds + SECONDS_TO_DRAIN)
            floods, ends = reports[: len(publishers)], reports[len(publishers) :]
            counts, starts, flushes, cpu_before, publishers_cpu = zip(*floods, strict=True)
            cpu = _broker_cpu(server) - min(cpu_before)
        sent = sum(counts)
        for received, _, _ in ends:
            check_count(received, sent)
        rate = sent / (max((end for _, end, _ in ends), default=max(flushes)) - min(starts))
        figures = {
            "messages_per_second": rate,
            "megabytes_per_second": rate * self.size / 1e6,
            "publisher_cpu_seconds_per_million": sum(publishers_cpu) / sent * 1e6,
        }
        if server.pid != NO_BROKER:
            figures["broker_cpu_seconds_per_million"] = cpu / sent * 1e6
        if ends:
            mean = sum(used for _, _, used in ends) / len(ends)
            figures["subscriber_cpu_seconds_per_million"] = mean / sent * 1e6
        return figures

    def _bursts(self, seconds: float) -> Iterator[int]:
        return bursts_for(self.size, seconds)

    def _count(self, system: System, address: str, report: Report) -> None:
        cpu_before = 0.0

        def ready() -> None:
            nonlocal cpu_before
            report(None)
            cpu_before = time.process_time()

        def done(count: int) -> None:
            report((count, time.monotonic(), time.process_time() - cpu_before))

        system.subscribe(address, self.size, ready, done)

    def _flood(self, system: System, server: Server, seconds: float, report: Report) -> None:
        sent, start, cpu_before, own_cpu = 0, 0.0, 0.0, 0.0

        def bursts() -> Iterator[int]:
            nonlocal sent, start, cpu_before, own_cpu
            cpu_before, own_cpu, start = _broker_cpu(server), time.process_time(), time.monotonic()
            for burst in self._bursts(seconds):
                sent += burst
                yield burst

        system.publish(server.address, random.randbytes(self.size), bursts())
        report((sent, start, time.monotonic(), cpu_before, time.process_time() - own_cpu))


@dataclass(frozen=True)
class RoundTrip:
    """Publisher, broker, echo, broker, publisher, with one message in flight."""

    size: int
    name = "round trip"

    def suits(self, system: System) -> bool:
        return True

    def run(self, system: System, seconds: float) -> Figures:
        return self._time(system, system.ping, system.echo, seconds)

    def _time(self, system: System, ask: _Asker, answer: _Answerer, seconds: float) -> Figures:
        with system.serve(self.size) as server, contextlib.ExitStack() as stack:
            echo = partial(self._echo, answer, server.address)
            collect([stack.enter_context(worker("echo", echo, system.environment))])
            ping = partial(self._ping, ask, server.address, seconds)
            publisher = stack.enter_context(worker("publisher", ping, system.environment))
            (trips,) = collect([publisher], seconds + SECONDS_TO_DRAIN)
        return percentiles(trips)

    def _echo(self, answer: _Answerer, address: str, report: Report) -> None:
        answer(address, partial(report, None))

    def _ping(self, ask: _Asker, address: str, seconds: float, report: Report) -> None:
        times: list[float] = []

        def laps() -> Iterator[None]:
            times.append(time.perf_counter())
            while len(times) == 1 or times[-1] - times[0] < seconds:
                yield
                times.append(time.perf_counter())

        ask(address, random.randbytes(self.size), laps())
        report([after - before for before, after in itertools.pairwise(times)])


class Request(RoundTrip):
    """The same trip, through the client's own calls for request and reply."""

    name = "request"

    def suits(self, system: System) -> bool:
        return isinstance(system, RequestReply)

    def run(self, system: System, seconds: float) -> Figures:
        if not isinstance(system, RequestReply):
            raise RunFailed("it has no request and reply")
        return self._time(system, system.request, system.respond, seconds)
