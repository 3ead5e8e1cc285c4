"""The data directory, and the threads on which the control plane waits for the disk."""

import asyncio
import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from rbmq._wire.errors import LogError
from rbmq._wire.files import UNFINISHED, explained, make_folder
from rocketnet._core import Daemon

_T = TypeVar("_T")
_TRASH = ".deleted"
_FOLDER = re.compile(r"([^.].*?)(?:@([1-9][0-9]?))?", re.DOTALL)
# A POSIX lock is not inherited by a forked child, but neither does it keep out this process.
_locked: dict[tuple[int, int, int], object] = {}


class Place(NamedTuple):
    """Where a shard of a log is kept."""

    name: str
    shard: int
    folder: Path


class DataDir:
    """Locked from when it is made until it is closed."""

    def __init__(self, path: str) -> None:
        self._threads: set[Daemon] = set()
        with explained(f"use the data directory {path}"), contextlib.ExitStack() as undo:
            if Path(path, UNFINISHED).exists():
                raise LogError(
                    f"the data directory {path} is a backup that has not been finished; "
                    "remove it, and take another"
                )
            self._lock(make_folder(Path(path)), undo)
            self.logs = make_folder(Path(path, "logs"))
            self.stages = make_folder(Path(path, "stages"))
            for folder in (self.logs, self.stages):
                for trash in folder.glob(f".*{_TRASH}"):
                    self.start(partial(shutil.rmtree, trash, ignore_errors=True))
            self._unlock = undo.pop_all()

    def place_of(self, name: str, shard: int) -> Place:
        return Place(name, shard, self.logs / (f"{name}@{shard}" if shard else name))

    def places(self) -> list[Place]:
        """Of all the shards that it has. It waits for the disk."""
        with explained("list the logs"):
            folders = sorted(each for each in self.logs.iterdir() if each.is_dir())
        return [
            Place(at[1], int(at[2] or 0), each)
            for each in folders
            if (at := _FOLDER.fullmatch(each.name))
        ]

    async def wait_for(self, work: Callable[[], _T]) -> _T:
        return await asyncio.wrap_future(self.start(work))

    def start(self, work: Callable[[], _T]) -> Future[_T]:
        """Each call has a thread of its own, so that one that hangs holds up no other.

        The standard library's pools stop when the main thread ends or `atexit` runs, and a broker
        works on through both. AnyIO's needs a running loop, and cannot be joined.
        """
        future: Future[_T] = Future()
        # A waiter that is cancelled must not cancel the work.
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
            finally:
                self._threads.discard(thread)

        thread = Daemon(run, "rbmq-disk")
        self._threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:
            self._threads.discard(thread)
            raise LogError(f"cannot wait for the disk: {error}; check `ulimit -u`") from None
        return future

    def trash_in(self, parent: Path) -> Path:
        """A new name for a folder, which a crash would not leave behind for good."""
        return parent / f".{os.urandom(8).hex()}{_TRASH}"

    def discard(self, folder: Path) -> None:
        """The folder is gone at once, and its space is freed soon."""
        trash = folder.rename(self.trash_in(folder.parent))
        self.start(partial(shutil.rmtree, trash, ignore_errors=True))

    def finish(self) -> None:
        """Wait for all work on the disk."""
        while threads := self._threads.copy():
            for thread in threads:
                thread.join()

    def close(self) -> None:
        self.finish()
        self._unlock.close()

    def _lock(self, path: Path, undo: contextlib.ExitStack) -> None:
        facts = path.stat()
        key = os.getpid(), facts.st_dev, facts.st_ino
        taken = LogError(f"another broker is using the data directory {path}; stop it first")
        if _locked.setdefault(key, self) is not self:
            raise taken
        undo.callback(_locked.pop, key)
        file = undo.enter_context((path / "lock").open("ab"))
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise taken from None
