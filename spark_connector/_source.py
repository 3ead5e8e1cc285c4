"""The readers of `format("rbmq")`. Spark makes one in each process that needs one."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa
from pyspark.sql.datasource import DataSourceReader, DataSourceStreamReader, InputPartition
from pyspark.sql.streaming.datasource import (
    ReadAllAvailable,
    ReadLimit,
    ReadMaxRows,
    SupportsTriggerAvailableNow,
)

from rbmq._connector import ConsumerPlace, History, LogOffsets, UsageError
from spark_connector import _log_ranges as ranges
from spark_connector._log_ranges import Extent, Range
from spark_connector._options import ReadOptions
from spark_connector._positions import Position, decode, encode, resume


class _Reader:
    def __init__(self, options: ReadOptions, cores: int, has_shard_column: bool) -> None:
        self._options, self._cores, self._has_shard_column = options, cores, has_shard_column

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        assert isinstance(partition, Range)
        shard = pa.scalar(partition.shard, pa.int32())
        for batch in ranges.read_range(self._options, partition):
            if self._has_shard_column:
                yield batch.append_column("shard", pa.repeat(shard, batch.num_rows))
            else:
                yield batch


class BatchReader(_Reader, DataSourceReader):
    def partitions(self) -> list[Range]:
        options = self._options
        extents = ranges.extents_of(options)
        if all(ranges.start_in(options, each) == "latest" for each in extents):
            raise UsageError(
                "startingOffsets is latest, where a batch finds nothing; "
                "use readStream, or start at earliest, an offset or a time"
            )
        if options.consumer is not None:
            raise UsageError("consumer follows the checkpoint of a stream; use readStream")
        wholes = []
        for extent in extents:
            start = ranges.starting_offset(options, extent)
            wholes.append(extent.range(start, max(start, ranges.ending_offset(options, extent))))
        return ranges.split(options, wholes, extents, self._cores)


class StreamReader(_Reader, DataSourceStreamReader, SupportsTriggerAvailableNow):
    """`at_load` is the log as it was when the DataFrame was made, which settles "latest"."""

    def __init__(
        self, options: ReadOptions, cores: int, has_shard_column: bool, at_load: list[Extent]
    ) -> None:
        if options.end is not None:
            raise UsageError(
                "endingOffsets is for a batch; use read, or trigger(availableNow=True) to stop "
                "a stream at the end of the log"
            )
        super().__init__(options, cores, has_shard_column)
        self._at_load = self._newest = at_load
        self._initial: dict[str, Any] | None = None
        self._available: dict[tuple[str, int], int] = {}
        """Where each shard ended when a query with availableNow started."""
        self._offsets: LogOffsets | None = None
        self._places: dict[int, ConsumerPlace] = {}
        self._placed_in: dict[int, History] = {}

    def initialOffset(self) -> dict[str, Any]:
        if self._initial is None:
            extents = self._at_load if self._options.start in (None, "latest") else self._look()
            self._initial = encode([self._start_of(extent) for extent in extents])
        return self._initial

    def getDefaultReadLimit(self) -> ReadLimit:
        most = self._options.max_offsets
        return ReadMaxRows(most) if most else ReadAllAvailable()

    def prepareForTriggerAvailableNow(self) -> None:
        self._available = {(each.log_id, each.shard): each.next for each in self._look()}

    def latestOffset(self, start: dict[str, Any], limit: ReadLimit) -> dict[str, Any]:
        before, extents = decode(start), self._look()
        starts = [resume(self._options, before, extent) for extent in extents]
        ends = []
        for extent, began in zip(extents, starts, strict=True):
            if place := self._places.get(extent.shard):
                # Spark asks for more only once it has committed all before `start`. Its `commit`
                # comes with the next batch, and so never for the last one before a log falls quiet.
                place.move_to(max(began, extent.first))
            available = self._available.get((extent.log_id, extent.shard), extent.next)
            ends.append(max(began, min(extent.next, available)))
        if isinstance(limit, ReadMaxRows):
            # What retention has removed does not count; `partitions` reports it.
            firsts = [max(began, each.first) for began, each in zip(starts, extents, strict=True)]
            backlogs = [max(0, end - first) for first, end in zip(firsts, ends, strict=True)]
            shares = share_out(limit.max_rows, backlogs, turn=sum(starts))
            ends = [end - backlogs[shard] + shares[shard] for shard, end in enumerate(ends)]
        after = list(map(Position.within, extents, ends, starts))
        is_idle = starts == ends and _places_of(before) == _places_of(after)
        return start if is_idle and before[0].began is not None else encode(after)

    def reportLatestOffset(self) -> dict[str, Any]:
        return encode([Position.within(extent, extent.next) for extent in self._newest])

    def partitions(self, start: dict[str, Any], end: dict[str, Any]) -> list[Range]:
        before, extents = dict(enumerate(decode(start))), self._look()
        wholes = []
        for shard, to in enumerate(decode(end)):
            assert to.began is not None
            began, at = to.began, before.get(shard)
            if at and at.began is not None and at.log_id == to.log_id and at.offset <= to.offset:
                history = ranges.extent_for(shard, extents).history
                began = at.offset if history.has(at.offset, at.epoch) else began
            wholes.append(Range(to.log_id, shard, began, to.offset, to.epoch))
        return ranges.split(self._options, wholes, extents, self._cores)

    def stop(self) -> None:
        if self._offsets:
            self._offsets.close()
        for place in self._places.values():
            place.close()

    def _start_of(self, extent: Extent) -> Position:
        if ranges.start_in(self._options, extent) in (None, "latest"):
            at_load = ranges.extent_for(extent.shard, self._at_load)
            return Position.within(at_load, at_load.next)
        return Position.within(extent, ranges.starting_offset(self._options, extent))

    def _look(self) -> list[Extent]:
        self._offsets = self._offsets or ranges.connect(self._options)
        self._newest = ranges.extents_of(self._options, self._offsets)
        if (name := self._options.consumer) and self._hold_consumer(name):
            # Only from now on does the consumer keep `until_done` from removing files.
            self._newest = ranges.extents_of(self._options, self._offsets)
        return self._newest

    def _hold_consumer(self, name: str) -> bool:
        """Takes the name anew in each shard that has been made again, or may have been restored."""
        histories = {extent.shard: extent.history for extent in self._newest}
        if histories == self._placed_in:
            return False
        for shard, history in list(self._placed_in.items()):
            if history != histories.get(shard):
                del self._placed_in[shard]
                self._places.pop(shard).close()
        for shard in sorted(histories.keys() - self._places.keys()):
            self._places[shard] = ranges.hold_consumer(self._options, shard, name)
            self._placed_in[shard] = histories[shard]
        return True


def share_out(limit: int, backlogs: Sequence[int], turn: int) -> list[int]:
    """In proportion to the backlogs, so that the shards advance through time together.

    No shard starves: each gets one first, and they take turns if the limit is too low for that.
    """
    if sum(backlogs) <= limit:
        return list(backlogs)
    waiting = [shard for shard, backlog in enumerate(backlogs) if backlog]
    served = {waiting[(turn + step) % len(waiting)] for step in range(min(limit, len(waiting)))}
    rests = [backlog - (shard in served) for shard, backlog in enumerate(backlogs)]
    left, total = limit - len(served), sum(rests)
    bounds = pairwise(rest * left // total for rest in accumulate(rests, initial=0))
    return [(shard in served) + high - low for shard, (low, high) in enumerate(bounds)]


def _places_of(positions: Sequence[Position]) -> list[tuple[str, int]]:
    return [(each.log_id, each.offset) for each in positions]
