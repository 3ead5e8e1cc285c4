"""Makes one ordered stream of packets out of two channels that each lose some."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from examples.market.xdp import Packet

# About two seconds of the busiest service at the highest rate that the study saw.
MOST_HELD = 10_000


@dataclass
class Sequencer:
    """For one service. A packet that is early waits for the other channel to bring those before.

    They are given up as a gap once both channels have gone past them, or after `patience`.
    """

    deliver: Callable[[Packet], None]
    on_gap: Callable[[range], None]
    patience: float
    wanted: int = 1
    deadline: float = math.inf
    _held: dict[int, Packet] = field(default_factory=dict)
    _latest: list[int] = field(default_factory=lambda: [0, 0])

    def is_new(self, number: int) -> bool:
        return number >= self.wanted and number not in self._held

    def take(self, packet: Packet, now: float) -> None:
        """For a packet that `is_new`."""
        self._held[packet.number] = packet
        self._advance(now)

    def note(self, channel: int, number: int, now: float) -> None:
        """For every packet, after `take`."""
        self._latest[channel] = number
        while self._held and (min(self._latest) > self.wanted or len(self._held) > MOST_HELD):
            self.skip_gap(now)

    def skip_gap(self, now: float) -> None:
        first = min(self._held)
        self.on_gap(range(self.wanted, first))
        self.wanted = first
        self._advance(now)

    def finish(self) -> None:
        while self._held:
            self.skip_gap(0)

    def _advance(self, now: float) -> None:
        while (packet := self._held.pop(self.wanted, None)) is not None:
            self.wanted += 1
            self.deadline = math.inf
            self.deliver(packet)
        # One packet alone opens no gap: if its number were wrong, all later ones would look old.
        if len(self._held) > 1:
            self.deadline = min(self.deadline, now + self.patience)
