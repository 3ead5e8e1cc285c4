"""The source of the query. Its one row for each batch says which messages belong to that batch.

A batch ends at one moment in both logs. So it has every change of a subscription that precedes one
of its events, and no change that follows an event of a later batch.
"""

import math
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from pyspark.sql.datasource import DataSource, SimpleDataSourceStreamReader

from rbmq import LogError
from rbmq._connector import LogOffsets, RangeReader
from spark_connector import _log_ranges as ranges
from spark_connector._log_ranges import Extent, Range
from spark_connector._options import ReadOptions
from spark_connector._positions import Position, resume

_VERSION = 1
_MOST_CHANGES, _MOST_CHANGE_BYTES = 200_000, 32 << 20
_FEWEST_EVENTS, _MOST_EVENTS = 1_000, 10_000_000
# While events wait, batches are sized to take about this many seconds.
_BATCH_SECONDS = 4.0
_GROWTH = 4
# In microseconds. A timestamp that is further ahead of a broker's clock was wrong.
_MOST_SKEW = 5_000_000


class Cut(msgspec.Struct):
    """The offset of the query, as its checkpoint keeps it: for each shard, one batch's range."""

    version: int = _VERSION
    events: list[Position] = []
    subscriptions: list[Position] = []
    oldest: int | None = None
    """When the first of the events was appended. Times are in microseconds since 1970."""
    skew: int = 0
    """By how much the clock that gave that time is ahead of the driver's."""

    def count_events(self) -> int:
        return sum(each.until - each.start for each in ranges_of(self.events))

    @classmethod
    def read(cls, offset: dict[str, Any]) -> "Cut":
        if offset.get("version") != _VERSION or "events" not in offset:
            raise LogError(
                "the checkpoint is that of another kind of query, or of a later release of "
                "rocketbufs; give serve_matches a checkpoint of its own"
            )
        return msgspec.convert(offset, cls)


def ranges_of(positions: Sequence[Position]) -> list[Range]:
    return [
        Range(each.log_id, shard, each.began or 0, each.offset, each.epoch)
        for shard, each in enumerate(positions)
    ]


def source_for(name: str, events: ReadOptions, subscriptions: ReadOptions) -> type[DataSource]:
    """The class carries the options, because Spark would show a token in its plans."""

    class Source(DataSource):
        @classmethod
        def name(cls) -> str:
            return name

        def schema(self) -> str:
            return "cut binary"

        def simpleStreamReader(self, schema: object) -> "Cutter":
            return Cutter(events, subscriptions)

    return Source


class _Found(NamedTuple):
    """A message of a shard."""

    time: int
    end: int
    has_more: bool
    skew: int


class _Shard(NamedTuple):
    options: ReadOptions
    extent: Extent
    start: int

    def position(self, end: int) -> Position:
        return Position.within(self.extent, end, self.start)

    def message_at(self, offset: int) -> _Found:
        part = self.extent.range(offset, offset + 1)
        with ranges.open_range(self.options, part, offset, keeps_expired=True) as reader:
            (columns,) = (each for each in reader.records() if each.count)
        (appended,) = memoryview(columns.times or b"").cast("q")
        return _Found(appended, part.until, part.until < self.extent.next, reader.skew)

    def fitting(self, size: int) -> int:
        """About how many of its messages make that many bytes."""
        extent = self.extent
        return max(1, size * (extent.next - extent.first) // max(1, extent.size))

    def last(self, most: int) -> _Found | None:
        """The last message that a batch has room for."""
        if self.start == self.extent.next:
            return None
        return self.message_at(min(self.extent.next, self.start + most) - 1)

    def end_at(self, moment: int, last: _Found | None) -> int:
        """The offset behind all that was appended up to `moment`. It waits for such a write."""
        options, least = self.options, last.end if last and last.time <= moment else self.start
        until = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=moment + 1)
        while True:
            with RangeReader(
                *(options.address, (), options.log, "latest", until),
                shard=self.extent.shard,
                log_id=self.extent.log_id,
                patience=ranges.PATIENCE,
                config=options.config,
                token=options.token,
            ) as reader:
                if reader.end is not None:
                    return max(least, reader.end)
                if moment > time.time_ns() // 1000 + reader.skew + _MOST_SKEW:
                    return self.extent.next
            time.sleep(0.01)


class Pace:
    """How many events a batch may have, by how long those before it took."""

    def __init__(self) -> None:
        self.most, self._quickest = _FEWEST_EVENTS, math.inf

    def note(self, events: int, seconds: float) -> None:
        # However slow a checkpoint is, most of a batch's time goes to its events.
        self._quickest = min(self._quickest, seconds)
        speed_up = max(_BATCH_SECONDS, _GROWTH * self._quickest) / seconds
        fitting = int(events * min(_GROWTH, speed_up))
        most = fitting if speed_up < 1 else max(self.most, fitting)
        self.most = min(max(most, _FEWEST_EVENTS), _MOST_EVENTS)


class Cutter(SimpleDataSourceStreamReader):
    def __init__(self, events: ReadOptions, subscriptions: ReadOptions) -> None:
        self._events, self._subscriptions = events, subscriptions
        self._client: LogOffsets | None = None
        self._pace = Pace()
        self._running: tuple[int, float] | None = None
        """How many events the last batch has, and when it began."""

    def initialOffset(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(Cut()))

    def read(self, start: dict[str, Any]) -> tuple[Iterator[tuple[bytes]], dict[str, Any]]:
        if self._running:  # Spark asks for a batch as soon as the one before has ended.
            self._pace.note(self._running[0], time.monotonic() - self._running[1])
            self._running = None
        if (cut := self.cut_after(Cut.read(start))) is None:
            return iter(()), start
        self._running, end = (cut.count_events(), time.monotonic()), msgspec.to_builtins(cut)
        return self.readBetweenOffsets(start, end), end

    def readBetweenOffsets(
        self, start: dict[str, Any], end: dict[str, Any]
    ) -> Iterator[tuple[bytes]]:
        return iter([(msgspec.json.encode(Cut.read(end)),)])

    def cut_after(self, before: Cut) -> Cut | None:
        events = self._shards(self._events, before.events)
        changes = self._shards(self._subscriptions, before.subscriptions)
        last_events = [each.last(math.ceil(self._pace.most / len(events))) for each in events]
        last_changes = [
            each.last(
                math.ceil(min(_MOST_CHANGES, each.fitting(_MOST_CHANGE_BYTES)) / len(changes))
            )
            for each in changes
        ]
        if not (lasts := [each for each in last_events + last_changes if each]):
            return None
        crowded = [each.time for each in lasts if each.has_more]
        moment = min(crowded) if crowded else max(each.time for each in lasts)
        # Events of that very moment may be left to the next batch, where they meet the same.
        event_ends = [
            last.end if last and last.time == moment else shard.end_at(moment, last)
            for shard, last in zip(events, last_events, strict=True)
        ]
        change_ends = list(map(_Shard.end_at, changes, [moment] * len(changes), last_changes))
        events, changes = self._grown(events, event_ends), self._grown(changes, change_ends)
        taken = [shard for shard, end in zip(events, event_ends, strict=True) if end > shard.start]
        oldest = min((each.message_at(each.start) for each in taken), default=None)
        return Cut(
            events=list(map(_Shard.position, events, event_ends)),
            subscriptions=list(map(_Shard.position, changes, change_ends)),
            oldest=oldest.time if oldest else None,
            skew=oldest.skew if oldest else 0,
        )

    def _look(self, options: ReadOptions) -> list[Extent]:
        self._client = self._client or ranges.connect(options)
        return ranges.extents_of(options, self._client)

    def _shards(self, options: ReadOptions, before: list[Position]) -> list[_Shard]:
        shards = []
        for extent in self._look(options):
            start = resume(options, before, extent) if before else extent.first
            if start < extent.first:
                loss = f"retention has removed offsets {start} to {extent.first - 1}"
                ranges.report_loss(options, extent, loss)
            shards.append(_Shard(options, extent, start))
        return shards

    def _grown(self, shards: list[_Shard], ends: list[int]) -> list[_Shard]:
        """The same, with any messages up to `ends` that have come since they were looked at."""
        if all(end <= each.extent.next for each, end in zip(shards, ends, strict=True)):
            return shards
        before = [each.position(each.start) for each in shards]
        return self._shards(shards[0].options, before)
