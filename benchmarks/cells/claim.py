"""Whether a message that is written in place and read in place costs more for being large."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import repeat
from statistics import fmean

import rbmq
from benchmarks.cells.ours import OurCell, with_settings
from benchmarks.cells.steady import SteadyFlood, Tally
from rbmq._bench.cells import Figures
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import END

_LARGE, _SMALL = 16 << 20, 4 << 10
# A subscriber copies a message that is over half its buffer, and a record has a header too.
_BUFFER_SIZE = 4 * _LARGE


class _Claims(SteadyFlood):
    """Neither end touches a payload."""

    # Both sizes then look at the clock equally often.
    burst_as_for = 64 << 10
    # Until they have been once round the buffers, small messages would pay for fresh pages.
    warm_up_bytes = _BUFFER_SIZE

    def sender(self, publisher: rbmq.Publisher, address: str) -> Callable[[int], None]:
        size = self.size

        def send(count: int) -> None:
            for _ in repeat(None, count):
                with publisher.claim("data", size):
                    pass

        return send


class _AnsweredClaims(_Claims):
    """The next is claimed when the subscriber's empty answer to the last has arrived."""

    def sender(self, publisher: rbmq.Publisher, address: str) -> Callable[[int], None]:
        size, answers = self.size, rbmq.Subscriber(address, "answer", config=self.system.config)

        def send(count: int) -> None:
            for _ in repeat(None, count):
                with publisher.claim("data", size):
                    pass
                answers.receive()

        return send

    def taker(self, subscriber: rbmq.Subscriber, address: str) -> Callable[[], Tally]:
        answers = rbmq.Publisher(address, config=self.system.config)

        def take() -> Tally:
            size, count = self.size, 0
            for message in subscriber:
                if len(message.data) != size:
                    break
                count += 1
                answers.publish("answer", END)
            return Tally(count)

        return take


@dataclass(frozen=True)
class Claim(OurCell):
    """Claims of 16 MiB by turns with claims of 4 KiB, on the same config."""

    floods: bool

    @property
    def name(self) -> str:
        return "claims in a flood" if self.floods else "claims one at a time"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        roomy = replace(with_settings(system, buffer_size=_BUFFER_SIZE), in_place_from=0)
        kind = _Claims if self.floods else _AnsweredClaims
        # This order cancels a steady drift of the machine.
        turns = [kind(roomy, size).run(seconds / 4) for size in (_LARGE, _SMALL, _SMALL, _LARGE)]
        large, small = (
            fmean(1e6 / steady.rate for _, steady in pair) for pair in (turns[::3], turns[1:3])
        )
        return {
            "large_microseconds": large,
            "small_microseconds": small,
            "times_small": large / small,
        }
