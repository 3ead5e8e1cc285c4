"""How well the window of flow control fits the path."""

import contextlib
import random
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import repeat
from statistics import fmean

import rbmq
from benchmarks.cells.ours import OurCell, with_settings
from benchmarks.cells.steady import SteadyFlood, Tally
from benchmarks.systems.delay import long_link
from rbmq._bench.cells import Figures, size_name
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import Server
from rocketnet._core import parse_address

_STAMP = struct.Struct("d")


@dataclass
class _Distant(Rbmq):
    """Each client reaches the broker through a proxy that adds `round_trip` seconds."""

    round_trip: float = 0.0

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        with (
            super().serve(size) as server,
            long_link(parse_address(server.address).port, self.round_trip) as port,
        ):
            yield server._replace(address=f"tcp://127.0.0.1:{port}")


@dataclass(frozen=True)
class LongLink(OurCell):
    """A flood through a proxy, by turns with a delay on both hops and with none."""

    size: int
    milliseconds: int

    @property
    def name(self) -> str:
        return f"{size_name(self.size)} with a round trip of {self.milliseconds} ms"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        far, near = (
            SteadyFlood(_Distant(system.name, system.config, system.in_place_from, trip), self.size)
            for trip in (self.milliseconds / 1000, 0.0)
        )
        # This order cancels a steady drift of the machine.
        turns = [each.run(seconds / 4) for each in (far, near, near, far)]
        with_it, without = (
            fmean(steady.rate for _, steady in pair) for pair in (turns[::3], turns[1:3])
        )
        return {
            "messages_per_second": with_it,
            "messages_per_second_warming": fmean(warming.rate for warming, _ in turns[::3]),
            "messages_per_second_without": without,
            "share_of_without": with_it / without,
        }


@dataclass(frozen=True)
class _SlowFlood(SteadyFlood):
    """A payload starts with the time of its publish call, and takes `work` seconds to handle."""

    work: float

    def sender(self, publisher: rbmq.Publisher, address: str) -> Callable[[int], None]:
        payload = bytearray(random.randbytes(self.size))

        def send(count: int) -> None:
            for _ in repeat(None, count):
                _STAMP.pack_into(payload, 0, time.monotonic())
                publisher.publish("data", payload)

        return send

    def taker(self, subscriber: rbmq.Subscriber, address: str) -> Callable[[], Tally]:
        def take() -> Tally:
            count, delays = 0, 0.0
            for message in subscriber:
                received = time.monotonic()
                if len(message.data) != self.size:
                    break
                count += 1
                delays += received - _STAMP.unpack_from(message.data)[0]
                while time.monotonic() < received + self.work:
                    pass
            return Tally(count, delays)

        return take


@dataclass(frozen=True)
class SlowReader(OurCell):
    """A flood to a subscriber that can handle `rate` a second: an adaptive window, then a fixed."""

    size: int
    rate: int

    @property
    def name(self) -> str:
        return f"adaptive, {size_name(self.size)} to a reader of {self.rate:,}/s"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        # The reader keeps time by the clock, so a drift of the machine needs no further turns.
        (_, adaptive), (_, fixed) = (
            _SlowFlood(with_settings(system, flow_control=mode), self.size, 1 / self.rate).run(
                seconds / 2
            )
            for mode in ("adaptive", True)
        )
        return {
            "messages_per_second": adaptive.rate,
            "messages_per_second_without": fixed.rate,
            "share_of_without": adaptive.rate / fixed.rate,
            "delay_ms": 1000 * adaptive.delay,
            "delay_ms_without": 1000 * fixed.delay,
            "share_of_delay": adaptive.delay / fixed.delay,
        }
