"""Changes to the files of a copy whose log is closed. All wait for the disk, and survive a crash at
any point: what is left is a shorter log, never one with a hole."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from rbmq._wire.files import make_folder, replace, sync
from rbmq.broker._logs.epochs import stored_epochs

Epochs: TypeAlias = Sequence[tuple[int, str]]
"""The first offset and the id of each, in order."""

_ASIDE = "aside"


def common_end(mine: Epochs, my_end: int, theirs: Epochs, their_end: int) -> int:
    """Two copies are the same up to where the newest epoch that both have ends in either."""
    their_ends = _ends(theirs, their_end)
    for id, end in reversed(_ends(mine, my_end).items()):
        if id in their_ends:
            return min(end, their_ends[id])
    return 0


def _ends(epochs: Epochs, end: int) -> dict[str, int]:
    kept = [each for each in epochs if each[0] < end]
    return dict(zip((id for _, id in kept), [*(at for at, _ in kept[1:]), end], strict=False))


def first_offsets(folder: Path) -> list[int]:
    """Of its files, and of those that have left only their index."""
    names = (each.name.partition(".") for each in folder.iterdir())
    return sorted({int(at) for at, _, kind in names if at.isdecimal() and kind in ("log", "index")})


def first_missing(folder: Path) -> int | None:
    """A file that has left its index behind, which retention never does."""
    return next((at for at in first_offsets(folder) if not _path(folder, at, "log").exists()), None)


def cut(folder: Path, file: int, position: int) -> None:
    """The log then ends at that position in that file."""
    remove_from(folder, file + 1)
    os.truncate(path := _path(folder, file, "log"), position)
    sync(path)


def remove_from(folder: Path, file: int) -> None:
    for offset in reversed([each for each in first_offsets(folder) if each >= file]):
        for kind in ("index", "log"):
            _path(folder, offset, kind).unlink(missing_ok=True)
        sync(folder)


def set_aside_from(folder: Path, file: int) -> None:
    """They stay until the copy is whole again, in case no other copy can make it so."""
    aside = make_folder(folder / _ASIDE)
    for offset in reversed([each for each in first_offsets(folder) if each >= file]):
        _path(folder, offset, "index").unlink(missing_ok=True)
        # One that is there from an earlier try is the one that has everything.
        if (path := _path(folder, offset, "log")).exists() and not (aside / path.name).exists():
            path.rename(aside / path.name)
        path.unlink(missing_ok=True)
        sync(aside)
        sync(folder)


def has_aside(folder: Path) -> bool:
    return (folder / _ASIDE).exists()


def remove_aside(folder: Path) -> None:
    shutil.rmtree(folder / _ASIDE)
    sync(folder)


def begin_at(folder: Path, offset: int, header: bytes) -> None:
    """For a folder without messages."""
    adopt_epochs(folder, 0, ())
    replace(_path(folder, offset, "log"), header)


def adopt_epochs(folder: Path, end: int, epochs: Epochs) -> None:
    """The leader's, before any of their messages, in place of its own from `end` on."""
    stored = stored_epochs(folder)
    if stale := [name for at, name in stored.items() if at[0] >= end and at not in epochs]:
        for name in stale:
            (folder / name).unlink()
        sync(folder)
    if lacking := [each for each in epochs if each not in stored]:
        for offset, id in lacking:
            _path(folder, offset, f"{id}.epoch").touch()
        sync(folder)


def read_header(folder: Path, file: int, size: int) -> bytes:
    with _path(folder, file, "log").open("rb") as opened:
        return opened.read(size)


def _path(folder: Path, offset: int, kind: str) -> Path:
    return folder / f"{offset:020}.{kind}"
