"""A log as Spark reads it: the driver cuts each shard into ranges, and each task reads one."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark.sql.datasource import InputPartition

from rbmq import LogError
from rbmq._connector import ConsumerPlace, History, LogOffsets, RangeReader, went_back
from spark_connector._options import Place, ReadOptions, place_in

_log = logging.getLogger("spark_connector")
# Seconds that the driver and the tasks wait for a broker that has gone to come back.
PATIENCE = 30
# Below this, a further task costs more than it saves.
_LEAST_TASK_BYTES = 1 << 20
_MOST_TASK_BYTES = 512 << 20
_COLUMNS = ["topic", "value", "headers", "offset", "timestamp"]


@dataclass
class Range(InputPartition):
    log_id: str
    shard: int
    start: int
    until: int
    epoch: str | None
    """That of the message before `until`, if it is known."""


class Extent(NamedTuple):
    """What a shard of a log holds at one moment."""

    log_id: str
    shard: int
    shards: int
    first: int
    next: int
    size: int
    history: History
    topics: Sequence[str] = ()

    def range(self, start: int, until: int) -> Range:
        return Range(self.log_id, self.shard, start, until, self.history.epoch_before(until))


def connect(options: ReadOptions) -> LogOffsets:
    return LogOffsets(options.address, config=options.config, token=options.token, timeout=PATIENCE)


def hold_consumer(options: ReadOptions, shard: int, name: str) -> ConsumerPlace:
    return ConsumerPlace(
        options.address,
        options.log,
        name,
        shard=shard,
        patience=PATIENCE,
        config=options.config,
        token=options.token,
    )


def extents_of(options: ReadOptions, client: LogOffsets | None = None) -> list[Extent]:
    """One for each shard, in order."""
    if client is None:
        with connect(options) as client:
            return extents_of(options, client)
    entries = client.extents(options.log)
    if not (extents := [_extent(each) for each in entries if each["name"] == options.log]):
        names = dict.fromkeys(each["name"] for each in client.extents())
        way_out = f"it has {', '.join(map(repr, names))}" if names else "see `rbmq log create`"
        whose = " that this user may read" if options.token else ""
        raise LogError(
            f"the broker at {options.address} has no log {options.log!r}{whose}; {way_out}"
        )
    return sorted(extents, key=lambda extent: extent.shard)


def extent_for(shard: int, extents: Sequence[Extent]) -> Extent:
    """If the log has been made again with fewer shards, any other shard tells that by its id."""
    return extents[min(shard, len(extents) - 1)]


def report_loss(options: ReadOptions, extent: Extent, loss: str) -> None:
    shard = f"shard {extent.shard} of " if extent.shards > 1 else ""
    loss = f"data loss in {shard}the log {options.log!r}: {loss}"
    if options.fail_on_data_loss:
        raise LogError(f"{loss}; {options.after_loss}")
    _log.warning("%s", loss)


def start_in(options: ReadOptions, extent: Extent) -> Place | None:
    return place_in(options.start, "startingOffsets", options.log, extent.shard, extent.shards)


def end_in(options: ReadOptions, extent: Extent) -> Place | None:
    return place_in(options.end, "endingOffsets", options.log, extent.shard, extent.shards)


def starting_offset(options: ReadOptions, extent: Extent) -> int:
    """Where `startingOffsets` points. Without it, that is the oldest message."""
    if isinstance(start := start_in(options, extent), datetime):
        if (offset := _offset_at(options, extent, start)) is not None:
            return offset
        report_loss(options, extent, f"retention has removed messages from {start.isoformat()} on")
    elif isinstance(start, int):
        return _within(options, extent, "startingOffsets", start)
    return extent.next if start == "latest" else extent.first


def ending_offset(options: ReadOptions, extent: Extent) -> int:
    """Where `endingOffsets` points. Without it, that is the end of the shard."""
    if isinstance(end := end_in(options, extent), datetime):
        offset = _offset_at(options, extent, end)
        return extent.first if offset is None else offset
    return _within(options, extent, "endingOffsets", end) if isinstance(end, int) else extent.next


def split(
    options: ReadOptions, wholes: Sequence[Range], extents: Sequence[Extent], cores: int
) -> list[Range]:
    """What is left of `wholes`, in one range or more. Each shard is cut into equal ranges."""
    left = []
    for whole in wholes:
        extent = extent_for(whole.shard, extents)
        if count := whole.until - _skip_lost(options, whole, extent):
            size = count * extent.size / max(1, extent.next - extent.first)
            left.append((whole.until, extent, count, size))
    total_count, total_size = sum(each[2] for each in left), sum(each[3] for each in left)
    wanted = max(min(cores, total_size / _LEAST_TASK_BYTES), options.min_partitions)
    parts = []
    for until, extent, count, size in left:
        tasks = min(count, math.ceil(max(wanted * count / total_count, size / _MOST_TASK_BYTES)))
        bounds = [until - count + count * task // tasks for task in range(tasks + 1)]
        parts += [extent.range(at, to) for at, to in pairwise(bounds)]
    return parts or [replace(wholes[0], start=wholes[0].until)]


def read_range(options: ReadOptions, part: Range) -> Iterator[pa.RecordBatch]:
    while part.start < part.until:
        try:
            with open_range(options, part, part.start) as reader:
                for batch in reader.batches():
                    if batch.num_rows:
                        part = replace(part, start=batch["offset"][-1].as_py() + 1)
                        yield batch.select(_COLUMNS)
            return
        except LogError:
            resume = _skip_lost(options, part, extent_for(part.shard, extents_of(options)))
            if resume == part.start:
                raise  # The messages are there but cannot be read, which is never skipped.
            part = replace(part, start=resume)


def _extent(entry: dict[str, Any]) -> Extent:
    """A broker of an earlier release leaves some of the keys out."""
    history = History(entry["id"], tuple(map(tuple, entry.get("epochs", ()))))
    shard, shards = entry.get("shard", 0), entry.get("shards", 1)
    offsets = entry["first_offset"], entry["next_offset"]
    topics = entry.get("topics", ())
    return Extent(entry["id"], shard, shards, *offsets, entry["bytes"], history, topics)


def _skip_lost(options: ReadOptions, part: Range, extent: Extent) -> int:
    """The first offset of `part` that the log still has, or else its end."""
    if part.start == part.until:
        return part.start
    if part.log_id != extent.log_id:
        resume, cause = part.until, "it was deleted and made again, without"
    elif part.until > extent.next:
        resume, cause = part.until, f"it now ends at {extent.next}, short of"
    elif not extent.history.has(part.until, part.epoch):
        resume, cause = part.until, f"it {went_back(part.until)}, which spoils"
    else:
        resume, cause = min(max(part.start, extent.first), part.until), "retention has removed"
    if resume > part.start:
        report_loss(options, extent, f"{cause} offsets {part.start} to {resume - 1}")
    return resume


def _within(options: ReadOptions, extent: Extent, option: str, offset: int) -> int:
    if offset > extent.next:
        report_loss(options, extent, f"{option} is {offset}, past its end, {extent.next}")
    return min(offset, extent.next)


def _offset_at(options: ReadOptions, extent: Extent, time: datetime) -> int | None:
    """That of the first message to read from `time` on. None if retention has removed some."""
    if extent.first == extent.next == 0:
        return 0
    whole = Range(extent.log_id, extent.shard, extent.first, extent.next, None)
    try:
        with open_range(options._replace(where=None), whole, time) as reader:
            for batch in reader.batches():
                return int(batch["offset"][0].as_py())
    except LogError as error:
        if "retention has removed" not in str(error):
            raise
        return None
    return extent.next


def open_range(
    options: ReadOptions, part: Range, start: Place, *, keeps_expired: bool = False
) -> RangeReader:
    return RangeReader(
        options.address,
        options.patterns,
        options.log,
        start,
        part.until,
        shard=part.shard,
        patience=PATIENCE,
        where=options.where,
        log_id=part.log_id,
        epoch=part.epoch,
        keeps_expired=keeps_expired,
        config=options.config,
        token=options.token,
    )
