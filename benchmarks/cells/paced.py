"""Experiments at a fixed offered load."""

import contextlib
import ctypes
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures, Throughput, percentiles
from rbmq._bench.processes import Report, RunFailed, collect, worker
from rbmq._bench.system import OpenLoop, System

_PR_SET_TIMERSLACK = 29


def on_schedule(start: float, rate: int, total: int) -> Iterator[int]:
    """Message i is due at `start + i / rate`. Wait for the next, and yield how many are due."""
    # By default Linux may wake a sleeper 50 us late, which would count against the system.
    ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))
    sent = 0
    while sent < total:
        if (early := start + sent / rate - time.monotonic()) > 0:
            time.sleep(early)
        due = min(total, max(sent + 1, int((time.monotonic() - start) * rate) + 1))
        yield due - sent
        sent = due


@dataclass(frozen=True)
class FixedRate(Throughput):
    """The same messages at an even pace, so that every broker's CPU is for the same work."""

    rate: int = 1000

    @property
    def name(self) -> str:
        return f"{super().name} at {self.rate:,}/s"

    def _bursts(self, seconds: float) -> Iterator[int]:
        return on_schedule(time.monotonic(), self.rate, max(1, int(seconds * self.rate)))


@dataclass(frozen=True)
class LoadedTrip:
    """Round trips on a schedule, each timed from when it was due, however late it was sent."""

    size: int
    rate: int

    @property
    def name(self) -> str:
        return f"round trip at {self.rate:,}/s"

    def suits(self, system: System) -> bool:
        return isinstance(system, OpenLoop)

    def run(self, system: System, seconds: float) -> Figures:
        if not isinstance(system, OpenLoop):
            raise RunFailed("it cannot send pings without waiting for their echoes")
        total = max(1, int(seconds * self.rate))
        with system.serve(self.size) as server, contextlib.ExitStack() as stack:
            listen = partial(_listen, system, server.address, total)
            listener = stack.enter_context(worker("subscriber", listen, system.environment))
            collect([listener])
            echo = partial(_echo, system, server.address)
            collect([stack.enter_context(worker("echo", echo, system.environment))])
            send = partial(self._send, system, server.address, total)
            sender = stack.enter_context(worker("publisher", send, system.environment))
            start, arrivals = collect([sender, listener], seconds + SECONDS_TO_DRAIN)
        # Every system keeps one publisher's order, so echo i answers ping i.
        return percentiles([at - start - index / self.rate for index, at in enumerate(arrivals)])

    def _send(self, system: OpenLoop, address: str, total: int, report: Report) -> None:
        start = 0.0

        def bursts() -> Iterator[int]:
            nonlocal start
            start = time.monotonic()
            yield from on_schedule(start, self.rate, total)

        system.send_pings(address, random.randbytes(self.size), bursts())
        report(start)


def _echo(system: System, address: str, report: Report) -> None:
    system.echo(address, partial(report, None))


def _listen(system: OpenLoop, address: str, total: int, report: Report) -> None:
    arrivals: list[float] = []

    def arrived() -> None:
        arrivals.append(time.monotonic())
        if len(arrivals) == total:
            report(arrivals)

    system.receive_pongs(address, partial(report, None), arrived)
