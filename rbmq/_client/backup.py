"""Receives a backup, and writes it to a folder."""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from rbmq._client.channel import Channel
from rbmq._wire.admin_requests import Backup
from rbmq._wire.errors import LogError
from rbmq._wire.files import UNFINISHED, explained, make_folder, sync
from rbmq._wire.pieces import STREAM_SIZE, Heading
from rocketbufs import Closed, ConnectionLost
from rocketbufs._streams import ON_SKIPS, Reader
from rocketnet._core import quote

# No part starts with a dot, so none leads out of the folder.
_PATH = re.compile(r"[a-z]+(/[A-Za-z0-9_][A-Za-z0-9_.:@-]*){1,8}")
# A disk of its own is empty with this on it.
_LOST_AND_FOUND = "lost+found"


class Download:
    """The session's thread does `request`, which may outlast a caller that has given up."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._reader: Reader | None = None
        self._is_closed = False
        self._lock = threading.Lock()

    def request(self, channel: Channel) -> None:
        request = Backup(next(channel.bids))
        channel.check_understood(request)
        with self._lock:
            if self._is_closed:
                return
            self._reader = Reader(channel.link, request.bid, STREAM_SIZE, ON_SKIPS)
        channel.call([request])

    def read(self, size: int) -> bytes:
        try:
            if self._reader is None:
                raise Closed("it was never begun")
            return self._reader.read(size, self._timeout)
        except (Closed, ConnectionLost) as error:
            raise ConnectionLost(f"the backup has broken off: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            if self._reader:
                self._reader.close()


@contextlib.contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Where to write a backup, which then becomes `folder`: durably, and whole or not at all."""
    draft = folder / UNFINISHED
    with explained(f"write a backup to {folder}"), contextlib.ExitStack() as undo:
        if not folder.exists():
            undo.callback(_remove_if_empty, make_folder(folder))
        if any(each.name != _LOST_AND_FOUND for each in folder.iterdir()):
            raise LogError(f"cannot write a backup to {folder}: it is not empty; name a new folder")
        draft.mkdir()
        undo.callback(shutil.rmtree, draft, ignore_errors=True)
        sync(folder)
        (draft / "logs").mkdir()
        yield draft
        for part in list(draft.iterdir()):
            undo.callback(shutil.rmtree, folder / part.name, ignore_errors=True)
            part.rename(folder / part.name)
        sync(folder)
        draft.rmdir()
        sync(folder)
        undo.pop_all()


def receive_files(read: Callable[[int], bytes], folder: Path) -> None:
    """They are on disk when it returns."""
    heading, parents = _next_heading(read), set()
    while (name := heading.path) is not None:
        if not _PATH.fullmatch(name):
            raise LogError(f"the broker has sent {quote(name)}, which no data directory can have")
        parents.add(make_folder((path := folder / name).parent))
        with path.open("xb") as file:
            while heading.path == name:
                file.write(read(heading.size))
                heading = _next_heading(read)
            file.flush()
            os.fsync(file.fileno())
    for parent in parents:
        sync(parent)


def _next_heading(read: Callable[[int], bytes]) -> Heading:
    try:
        heading = Heading.read(read)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LogError(f"the broker has sent a malformed backup: {error}") from None
    if heading.error is not None:
        raise LogError(f"the backup has broken off: {heading.error}")
    return heading


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
