"""How changes to a shard's databases reach its followers. Each starts with a copy of the files."""

import asyncio
import contextlib
import os
import re
import shutil
import sqlite3
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from rbmq._wire.files import sync
from rbmq.broker._cluster.shards.copy import Copy
from rbmq.broker._cluster.shards.messages import FILE_NAME, Applied, Piece, Step, Whole
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._logs.database import Change, Databases
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.journal import LEADER_IS_CHANGING, Journal
from rbmq.broker._waiting import Bell, to_the_end
from rocketbufs import ConnectionLost

_T = TypeVar("_T")
_PIECE_SIZE = 1 << 20
# For a follower that nothing waits for.
_MOST_UNSENT = 10_000


class SharedJournal(Journal):
    """A leader's. `is_copied` says whether the followers that count have so many changes."""

    def __init__(self, disk: DataDir, copy: Copy, is_copied: Callable[[int], bool]) -> None:
        super().__init__(disk, copy.place.folder)
        self.count = 0
        self.changed = Bell()
        self._copy, self._is_copied = copy, is_copied
        self._loop = asyncio.get_running_loop()
        self._unsent: dict[Wire, asyncio.Queue[Step]] = {}
        self._is_over = False
        self.databases.on_change = self._note

    async def change(self, work: Callable[[], _T]) -> _T:
        self._check()
        result = await to_the_end(super().change(work))
        await self.settle()
        return result

    async def settle(self) -> None:
        count = self.count
        await self.changed.until(lambda: self._is_over or self._is_copied(count))
        self._check()

    def end(self) -> None:
        self._is_over = True
        self.changed.ring()

    async def send_to(self, wire: Wire) -> None:
        """Until the wire ends."""
        unsent = self._unsent[wire] = asyncio.Queue()
        folder = self.disk.trash_in(self.disk.logs)
        try:
            count, paths = await self._copy.on_disk(partial(self._take_snapshot, folder))
            for path, size in paths:
                for start in range(0, size, _PIECE_SIZE):
                    data = await self._copy.on_disk(partial(_read_piece, path, start))
                    await wire.send(Piece(path.name, data))
            await wire.send(Whole(count))
            self.disk.start(partial(shutil.rmtree, folder, ignore_errors=True))
            while True:
                if (step := await unsent.get()).count > count:
                    await wire.send(step)
        finally:
            del self._unsent[wire]
            self.disk.start(partial(shutil.rmtree, folder, ignore_errors=True))

    def _check(self) -> None:
        if self._is_over:
            raise ConnectionLost(LEADER_IS_CHANGING)

    def _note(self, change: Change) -> None:
        """On the thread that has made it."""
        self.count += 1
        self._loop.call_soon_threadsafe(self._spread, Step(self.count, change))

    def _spread(self, step: Step) -> None:
        for wire, unsent in self._unsent.items():
            unsent.put_nowait(step)
            if unsent.qsize() > _MOST_UNSENT:
                wire.close("the follower is too far behind")

    def _take_snapshot(self, folder: Path) -> tuple[int, list[tuple[Path, int]]]:
        with self.databases.turn:
            if not any(self.databases.folder.glob("*.db")):
                return self.count, []
            folder.mkdir()
            self.databases.copy_to(folder)
            return self.count, [(path, path.stat().st_size) for path in folder.iterdir()]


async def receive_journal(wire: Wire, copy: Copy) -> None:
    """A follower's side, until the wire ends."""
    folder, files = copy.place.folder, set[str]()
    while isinstance(message := await wire.receive(Piece | Whole), Piece):
        await copy.on_disk(partial(_write_piece, folder, message, message.file in files))
        files.add(message.file)
    await copy.on_disk(partial(_install, folder, files))
    databases = Databases(folder)
    try:
        while True:
            await wire.send(Applied(message.count))
            message = await wire.receive(Step)
            if not re.match(FILE_NAME, message.change.file):
                raise ConnectionLost("protocol error: a database has a name that cannot be")
            await copy.on_disk(partial(databases.repeat, message.change))
    finally:
        await copy.on_disk(databases.close)


def _read_piece(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), _PIECE_SIZE, start)


def _write_piece(folder: Path, piece: Piece, follows: bool) -> None:
    with (folder / f"{piece.file}.new").open("ab" if follows else "wb") as file:
        file.write(piece.data)


def _install(folder: Path, files: set[str]) -> None:
    """At every point, each file has all that has been confirmed."""
    for name in files | {path.name for path in folder.glob("*.db")}:
        path, draft, ahead = (folder / f"{name}{suffix}" for suffix in ("", ".new", "-wal"))
        if ahead.exists():
            # The last connection to close moves the write-ahead log into the file.
            with (
                contextlib.suppress(sqlite3.Error),
                contextlib.closing(sqlite3.connect(path)) as old,
            ):
                old.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA wal_checkpoint(FULL)")
            ahead.unlink(missing_ok=True)
        if name in files:
            sync(draft)
            sync(folder)
            draft.replace(path)
        else:
            path.unlink()
        sync(folder)
