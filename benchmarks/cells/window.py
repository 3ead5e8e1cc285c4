"""How well the window of flow control fits the path."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from benchmarks.cells.ours import OurCell
from benchmarks.cells.steady import SteadyFlood
from benchmarks.systems.delay import long_link
from rbmq._bench.cells import Figures, size_name
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import Server
from rocketnet._core import parse_address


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
