"""On an executor: the index of each slice, which a Python worker keeps from one task to the next.

Spark gives a task to any worker of the executor. So a task leaves the changes that it brings in a
file, from which the other workers catch up when the slice next comes to them.
"""

import contextlib
import os
import shutil
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa

from rbmq._connector import Daemon, Matcher
from spark_connector._cells import unpack_filter

# Nothing tells a worker that a query has ended, so it lets a slice go after this many seconds.
_UNUSED = 600.0
_decode = msgspec.msgpack.Decoder(list[tuple[str, bytes | None]]).decode


class Update(NamedTuple):
    """Brings a slice to `version`. Version `first` has all its subscriptions, and each later one
    has what has changed."""

    slice: str
    first: int
    version: int
    changes: bytes | None
    """Those of `version`, from `pack`, unless an earlier task has brought them."""


class Step(NamedTuple):
    """A change that takes effect amid the events of a batch."""

    time: int
    id: str
    before: bytes | None
    after: bytes | None


class Missing(Exception):
    """This executor lacks an earlier version of the slice."""


def pack(changes: Iterable[tuple[str, bytes | None]]) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(list(changes)), 1)


class Index:
    def __init__(self) -> None:
        self.matcher = Matcher()
        self.version = -1
        self.used_at = time.monotonic()
        self._numbers: dict[str, int] = {}
        self._ids: list[str] = []
        self._free: list[int] = []
        self._array: pa.Array | None = None

    @property
    def ids(self) -> pa.Array:
        """By the matcher's numbers."""
        if self._array is None:
            self._array = pa.array(self._ids, pa.large_string())
        return self._array

    def change(self, id: str, compiled: bytes | None) -> None:
        if compiled is not None:
            self.matcher.put(self._number_for(id), unpack_filter(compiled))
        elif (number := self._numbers.pop(id, None)) is not None:
            self.matcher.remove(number)
            self._free.append(number)

    @contextlib.contextmanager
    def following(self, steps: Sequence[Step]) -> Iterator["Timeline"]:
        """Meanwhile each id of `steps` has one number. Afterwards the index is as it was."""
        newcomers = {step.id for step in steps} - self._numbers.keys()
        timeline = Timeline(self.matcher, steps, [self._number_for(step.id) for step in steps])
        yield timeline
        timeline.seek(0)
        for id in newcomers:
            self.change(id, None)

    def _number_for(self, id: str) -> int:
        if (number := self._numbers.get(id)) is None:
            number = self._numbers[id] = self._free.pop() if self._free else len(self._ids)
            self._ids[number : number + 1], self._array = [id], None
        return number


class Timeline:
    """It also goes backwards, because each shard of the events begins at the batch's start."""

    def __init__(self, matcher: Matcher, steps: Sequence[Step], numbers: Sequence[int]) -> None:
        self.times = [step.time for step in steps]
        self._matcher, self._steps, self._numbers, self._taken = matcher, steps, numbers, 0

    def seek(self, taken: int) -> None:
        """Puts that many of the steps into effect."""
        numbers, steps = self._numbers, self._steps
        filters = {numbers[at]: steps[at].after for at in range(self._taken, taken)}
        filters |= {numbers[at]: steps[at].before for at in reversed(range(taken, self._taken))}
        for number, compiled in filters.items():
            if compiled is None:
                self._matcher.remove(number)
            else:
                self._matcher.put(number, unpack_filter(compiled))
        self._taken = taken


_idle: dict[Path, Index] = {}
_sweeper: Daemon | None = None


@contextlib.contextmanager
def borrow_index(update: Update) -> Iterator[Index]:
    """Raises `Missing`. The index is kept only if all went well."""
    # Spark names the executor's own scratch folders here, and deletes them when it ends.
    folder = Path(os.environ["SPARK_LOCAL_DIRS"].split(",")[0], f"rbmq-slice-{update.slice}")
    folder.mkdir(exist_ok=True)
    folder.touch()
    if update.changes is not None:
        _leave(folder, update.first, update.version, update.changes)
    index = _idle.pop(folder, None)
    if index is None or not update.first <= index.version <= update.version:
        index = Index()
    _keep(folder, Index())  # So that the folder is swept even if this task fails.
    for version in range(max(update.first, index.version + 1), update.version + 1):
        try:
            changes = (folder / str(version)).read_bytes()
        except FileNotFoundError:
            raise Missing from None
        for id, compiled in _decode(zlib.decompress(changes)):
            index.change(id, compiled)
        index.version = version
    yield index
    _keep(folder, index)


def _leave(folder: Path, first: int, version: int, changes: bytes) -> None:
    draft = folder / f"{version}.{os.getpid()}"
    draft.write_bytes(changes)
    draft.replace(folder / str(version))
    if version == first:
        for path in folder.iterdir():
            if int(path.stem) < first:
                path.unlink(missing_ok=True)


def _keep(folder: Path, index: Index) -> None:
    global _sweeper
    index.used_at, _idle[folder] = time.monotonic(), index
    if _sweeper is None:
        _sweeper = Daemon(_keep_sweeping, "rbmq-slices")
        _sweeper.start()


def _keep_sweeping() -> None:
    while True:
        time.sleep(_UNUSED / 10)
        sweep(_UNUSED)


def sweep(unused: float) -> None:
    for folder, index in _idle.copy().items():
        if time.monotonic() - index.used_at >= unused and _idle.pop(folder, None) is not None:
            with contextlib.suppress(FileNotFoundError):
                if time.time() - folder.stat().st_mtime >= unused:  # No other worker uses it.
                    shutil.rmtree(folder)
