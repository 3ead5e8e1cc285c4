"""On an executor: one slice meets the events of a batch, and its matches go to a stage."""

import contextlib
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from rbmq._connector import Columns, Staged, StagePublisher, cells_of
from spark_connector._log_ranges import Range, open_range
from spark_connector._options import ReadOptions
from spark_connector._publishers import Destination, open_stage
from spark_connector._serving.slices import Index, Missing, Step, Timeline, Update, borrow_index

_Integers = npt.NDArray[np.int64]

# About this many matches, and this many bytes of them, are in memory at once.
_MOST_MATCHES, _MOST_BYTES = 1 << 16, 8 << 20
# What a record takes besides its topic, headers and payload, at most.
_OVERHEAD = 16
_SAMPLES = 256
HASHES = range(1 << 16)


class Task(NamedTuple):
    update: Update
    steps: list[Step]
    events: ReadOptions
    """Its filter leaves out the events that cannot match the slice."""
    ranges: list[Range]
    destination: Destination
    writer: str
    topic: str
    hashes: range
    """Only the subscriptions whose ids have these hashes get their matches."""
    most_staged: float
    """Past this many bytes of matches the task only counts them, and past `most_bytes` it ends."""
    most_bytes: float


class Outcome(NamedTuple):
    staged: Staged | None
    size: int
    events: int
    work: float
    """The CPU seconds that it spent on events, without bringing the index up to date."""
    waited: float
    """The other seconds of that time, in which it was mostly waiting for the broker."""
    heat: dict[str, float]
    """An estimate, from a sample, of how many matches each subscription had."""


def run_task(task: Task) -> Outcome | None:
    """None if the executor does not have the slice."""
    try:
        with borrow_index(task.update) as index, index.following(task.steps) as timeline:
            return _Run(task, index, timeline).outcome()
    except Missing:
        return None


class _Run:
    def __init__(self, task: Task, index: Index, timeline: Timeline) -> None:
        self._task, self._index, self._timeline = task, index, timeline
        self._times = np.array(timeline.times, np.int64)
        self._prefix, self._nothing = pa.array([f"{task.topic}.", ""], pa.large_string())
        self._stack = contextlib.ExitStack()
        self._publisher: StagePublisher | None = None
        self._events = self._size = 0
        self._counts = np.zeros(len(index.ids), np.int64)
        self._id_sizes = _lengths(index.ids) + len(task.topic.encode()) + _OVERHEAD
        self._is_wanted: npt.NDArray[np.bool_] | None = None
        if task.hashes != HASHES:
            hashes = (zlib.crc32(id.encode()) % len(HASHES) for id in index.ids.to_pylist())
            self._is_wanted = np.array([each in task.hashes for each in hashes])

    def outcome(self) -> Outcome:
        began, cpu, staged, heat = time.monotonic(), time.process_time(), None, {}
        with self._stack:
            for columns in self._read():
                self._match(columns)
                if self._size > self._task.most_bytes:
                    break
        if self._publisher:
            heat = self._heat()
            topic = f"{self._task.topic}.{next(iter(heat))}"
            staged = Staged(self._publisher.stage, int(self._counts.sum()), topic)
        work = time.process_time() - cpu
        waited = max(0, time.monotonic() - began - work)
        return Outcome(staged, self._size, self._events, work, waited, heat)

    def _read(self) -> Iterator[Columns]:
        for part in self._task.ranges:
            with open_range(self._task.events, part, part.start) as reader:
                yield from (columns for columns in reader.records() if columns.count)

    def _match(self, columns: Columns) -> None:
        _, values, headers = cells_of(columns)
        sizes = _lengths(values) + _lengths(headers)
        self._events += columns.count
        for rows, numbers in self._matches_in(columns):
            ends = np.cumsum(sizes[rows] + self._id_sizes[numbers])
            self._size += int(ends[-1])
            if self._size > self._task.most_bytes:
                return
            if self._size > self._task.most_staged:
                continue
            np.add.at(self._counts, numbers, 1)
            for start, stop in _runs(ends // _MOST_BYTES):
                ids, some = self._index.ids.take(numbers[start:stop]), rows[start:stop]
                topics = pc.binary_join_element_wise(self._prefix, ids, self._nothing)
                self._stage().publish_cells(topics, values.take(some), headers.take(some))

    def _matches_in(self, columns: Columns) -> Iterator[tuple[_Integers, _Integers]]:
        """For each match, the event's row and the subscription's number."""
        times = np.frombuffer(columns.times or b"", np.int64)
        taken = np.searchsorted(self._times, times, side="right")
        for start, stop in _runs(taken):
            self._timeline.seek(int(taken[start]))
            while start < stop:
                found = self._index.matcher.match_records(columns, start, stop, _MOST_MATCHES)
                offsets, numbers = (np.frombuffer(each, np.int64) for each in found)
                rows = np.repeat(np.arange(len(offsets) - 1) + start, np.diff(offsets))
                start += len(offsets) - 1
                if self._is_wanted is not None:
                    rows, numbers = (each[self._is_wanted[numbers]] for each in (rows, numbers))
                if len(numbers):
                    yield rows, numbers

    def _stage(self) -> StagePublisher:
        if self._publisher is None:
            stage = open_stage(self._task.destination, self._task.writer)
            self._publisher = self._stack.enter_context(stage)
        return self._publisher

    def _heat(self) -> dict[str, float]:
        ends = np.cumsum(self._counts)
        picks = (np.arange(_SAMPLES) + np.random.default_rng().random()) * ends[-1] // _SAMPLES
        ids = self._index.ids.take(np.searchsorted(ends, picks, side="right")).to_pylist()
        return {id: count * int(ends[-1]) / _SAMPLES for id, count in Counter(ids).items()}


def _lengths(cells: pa.Array) -> _Integers:
    return np.asarray(pc.binary_length(cells), np.int64)


def _runs(values: _Integers) -> Iterator[tuple[int, int]]:
    """Where each run of equal values starts and stops."""
    return pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)])
