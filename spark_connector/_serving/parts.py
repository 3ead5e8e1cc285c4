"""The parts into which a batch with too many matches is divided, each for a commit of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from spark_connector._log_ranges import Range
from spark_connector._serving.tasks import HASHES

_PIECES = 8


class Part(NamedTuple):
    """Its bounds count through the hashes of ids for each event, and through one shard's events
    after another's. It is either whole events, or some of the hashes for one."""

    start: int
    stop: int

    @property
    def hashes(self) -> range:
        return HASHES[self.start % len(HASHES) : (self.stop - 1) % len(HASHES) + 1]

    def divisions(self) -> list[int]:
        """Where to cut it into smaller parts."""
        unit = len(HASHES) if self.stop - self.start > len(HASHES) else 1
        count = (self.stop - self.start) // unit
        pieces = min(_PIECES, count)
        return [self.start + count * piece // pieces * unit for piece in range(1, pieces)]

    def share_of(self, ranges: Sequence[Range]) -> list[Range]:
        start, stop = self.start // len(HASHES), (self.stop - 1) // len(HASHES) + 1
        shares = []
        for each in ranges:
            begin, until = each.start + max(0, start), min(each.until, each.start + stop)
            if begin < until:
                epoch = each.epoch if until == each.until else None
                shares.append(replace(each, start=begin, until=until, epoch=epoch))
            start, stop = start - (each.until - each.start), stop - (each.until - each.start)
        return shares
