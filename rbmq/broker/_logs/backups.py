"""Sends an admin a consistent copy of the data directory.

It first takes a snapshot, in a folder of hard links. So nothing waits for the admin, and whatever
is removed from the data directory while the copy travels stays in the snapshot.
"""

import contextlib
import errno
import logging
import os
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, TypeAlias

from rbmq._wire.errors import LogError
from rbmq._wire.files import explained
from rbmq._wire.pieces import PIECE_SIZE, STREAM_SIZE, Heading
from rbmq.broker._logs.catalogue import Catalogue
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.stages import Stages
from rocketbufs import Closed, ConnectionLost
from rocketbufs._streams import Writer
from rocketnet._core import Link

_log = logging.getLogger("rbmq.broker")
_MOST_AT_ONCE = 8
_NO_LINKS = (errno.EPERM, errno.EXDEV, errno.EOPNOTSUPP, errno.ENOSYS)
_Files: TypeAlias = dict[Path, list[tuple[int, int]]]
"""For the folders of some logs, what `Log.files` has said."""


class Source(Protocol):
    """What a backup is sent from. Both calls may wait."""

    def send(self, writer: Writer) -> None: ...

    def remove(self) -> None: ...


class Snapshot:
    """The calls that are not `async` wait for the disk."""

    def __init__(self, disk: DataDir) -> None:
        self.folder = disk.trash_in(disk.logs)
        self._disk, self._data_dir = disk, disk.logs.parent
        self._sizes: dict[Path, int] = {}
        """Of the .log files. The newest of a log goes on growing."""

    def place_of(self, original: Path) -> Path:
        return self.folder / original.relative_to(self._data_dir)

    async def take_places(self, logs: Sequence[KeptLog]) -> None:
        """The logs are to stay pinned until `take_messages` has returned."""
        await self._disk.wait_for(partial(self.make_folders, [each.folder for each in logs]))
        for each in logs:
            try:
                await each.copy_places_to(self.place_of(each.folder))
            except LogError as error:
                raise LogError(f"cannot take a snapshot on the broker's disk: {error}") from None

    async def take_messages(self, logs: Sequence[KeptLog]) -> None:
        files = {each.folder: each.log.files() for each in logs}
        await self._disk.wait_for(partial(self.add_logs, files))

    def make_folders(self, originals: list[Path]) -> None:
        self.folder.mkdir(exist_ok=True)
        for each in originals:
            self.place_of(each).mkdir(parents=True)

    def add_stages(self, stages: _Files) -> None:
        self.make_folders(list(stages))
        for folder, files in stages.items():
            try:
                self._add_messages(folder, files)
            except FileNotFoundError:  # It has just been committed, or given up.
                shutil.rmtree(self.place_of(folder))

    def add_logs(self, logs: _Files) -> None:
        for folder, files in logs.items():
            self._add_messages(folder, files)
            for path in folder.iterdir():
                if path.suffix in (".json", ".epoch"):
                    self._add(path)

    def send(self, writer: Writer) -> None:
        for path in self._paths():
            name = str(path.relative_to(self.folder))
            size = self._sizes[path] if path in self._sizes else path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, max(size, 1), PIECE_SIZE):
                    if len(data := file.read(wanted := min(size - start, PIECE_SIZE))) < wanted:
                        raise LogError(f"{self._data_dir / name} has been cut short")
                    writer.write(Heading(name, wanted).encode() + data)
            path.unlink()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _paths(self) -> Iterator[Path]:
        """Not by a glob, which passes over a folder that it cannot read."""
        for kind in self.folder.iterdir():
            for folder in kind.iterdir():
                yield from sorted(folder.iterdir())

    def _add_messages(self, folder: Path, files: list[tuple[int, int]]) -> None:
        for offset, size in files:
            self._sizes[self._add(folder / f"{offset:020}.log")] = size
        # A broker writes the index of the newest file when it starts, and can do without any.
        for offset, _ in files[:-1]:
            with contextlib.suppress(FileNotFoundError):
                self._add(folder / f"{offset:020}.index")

    def _add(self, original: Path) -> Path:
        place = self.place_of(original)
        try:
            os.link(original, place)
        except OSError as error:
            if error.errno not in _NO_LINKS:
                raise
            shutil.copyfile(original, place)
        return place


class Senders:
    """The backups that are on their way. `start` runs on the loop."""

    def __init__(self, disk: DataDir) -> None:
        self._disk = disk
        self._running: set[Source] = set()

    async def start(
        self, link: Link, bid: int, source: Source, prepare: Callable[[], Awaitable[None]]
    ) -> None:
        """Returns once `prepare` has, and a thread then sends the source."""
        if len(self._running) >= _MOST_AT_ONCE:
            raise LogError(f"the broker is sending {_MOST_AT_ONCE} backups already; try later")
        writer = Writer(link, bid, STREAM_SIZE, False)
        self._running.add(source)
        try:
            with explained("take a snapshot on the broker's disk"):
                await prepare()
            self._disk.start(partial(self._send, source, writer))
        except BaseException:
            self._running.discard(source)
            self._disk.start(source.remove)
            raise

    def _send(self, source: Source, writer: Writer) -> None:
        last = Heading()
        try:
            with explained("read the broker's data"):
                source.send(writer)
        except (Closed, ConnectionLost, LogError) as error:
            _log.warning("a backup has broken off: %s", error)
            last.error = str(error)
        finally:
            source.remove()
            self._running.discard(source)
        with contextlib.suppress(Closed, ConnectionLost):
            writer.write(last.encode())


class Backups:
    """Those of a lone broker. `start` runs on the loop."""

    def __init__(self, disk: DataDir, catalogue: Catalogue, stages: Stages) -> None:
        self._disk, self._catalogue, self._stages = disk, catalogue, stages
        self._senders = Senders(disk)

    async def start(self, link: Link, bid: int) -> None:
        """Returns once it has the snapshot."""
        snapshot = Snapshot(self._disk)
        await self._senders.start(link, bid, snapshot, partial(self._take, snapshot))

    async def _take(self, snapshot: Snapshot) -> None:
        """All places come before all messages, so that none is past the end of its log.

        The copy then also has whatever a reader published, in any log, before it moved on.
        """
        async with self._catalogue.pinned() as logs:
            await snapshot.take_places(logs)
            # Before the logs, so that a stage which is gone has been appended to its log.
            stages = {folder: log.files() for folder, log in self._stages.logs().items()}
            await self._disk.wait_for(partial(snapshot.add_stages, stages))
            await snapshot.take_messages(logs)
