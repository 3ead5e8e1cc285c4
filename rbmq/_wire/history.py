"""What tells a place in a log from the same offset after the log has gone back to a backup.

Each opening of a log is an *epoch*, with a random id. A place is an offset together with the epoch
that wrote the message before it. A log that still has that message from that epoch has all the
earlier ones as they were, too.
"""

import bisect
import operator

import msgspec


class History(msgspec.Struct, frozen=True):
    log_id: str
    epochs: tuple[tuple[int, str], ...]
    """The first offset and the id of each, in order. The last one is still going on."""

    def epoch_before(self, offset: int) -> str | None:
        """None if there is no message before it, or retention has long removed that."""
        index = bisect.bisect_left(self.epochs, offset, key=operator.itemgetter(0))
        return self.epochs[index - 1][1] if index else None

    def has(self, offset: int, epoch: str | None) -> bool:
        """Whether that place is in this log, for all that is known."""
        return epoch is None or self.epoch_before(offset) in (None, epoch)

    def fork(self, offset: int, epoch: str | None) -> int:
        """For a place that it lacks, the offset from which the two most likely differ."""
        ids = [id for _, id in self.epochs]
        if epoch in ids[:-1]:
            return self.epochs[ids.index(epoch) + 1][0]
        return self.epochs[ids.index(self.epoch_before(offset) or ids[0])][0]


def went_back(offset: int) -> str:
    """For a sentence about a log that lacks the place at `offset`."""
    return (
        "has gone back, as after a restore from a backup, and has lost the message that was at "
        f"offset {offset - 1}"
    )
