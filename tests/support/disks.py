"""A disk that misbehaves on request, under the brokers that are spawned after it is made."""

import contextlib
import os
import struct
import subprocess
from pathlib import Path

from tests.support.waiting import until

NOTE = struct.Struct("=qqq")


def build_shim(folder):
    library, source = folder / "disk_shim.so", Path(__file__).with_name("disk_shim.c")
    # The compiler is not to run under a sanitizer.
    environment = os.environ | {"LD_PRELOAD": ""}
    subprocess.run(["gcc", source, "-shared", "-fPIC", "-o", library], check=True, env=environment)
    return library


class Disk:
    """Without `monkeypatch`, it is only under the processes that are given its `environment`."""

    def __init__(self, shim, folder, monkeypatch=None):
        self._folder = folder
        folder.mkdir()
        self.environment = {
            "DISK_MISHAPS": str(folder),
            # A sanitizer's runtime must stay first.
            "LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')}:{shim}".lstrip(":"),
        }
        if monkeypatch:
            for name, value in self.environment.items():
                monkeypatch.setenv(name, value)

    @contextlib.contextmanager
    def suffering(self, mishap):
        """disk_shim.c has the names. Gives a function that waits until the mishap has struck."""
        path = self._folder / mishap
        path.touch()
        try:
            yield lambda: until(lambda: path.stat().st_size)
        finally:
            path.unlink()


class CachingDisk(Disk):
    """It can lose what was not synced. Names of files, and plain `write` calls, are never lost."""

    def __init__(self, shim, folder):
        super().__init__(shim, folder)
        self._unsynced = folder / "unsynced"
        self._unsynced.mkdir()
        self.environment["DISK_UNSYNCED"] = str(self._unsynced)

    def lose_power(self, spare=lambda count: 0):
        """Undoes the unsynced changes of the processes that have died, and returns their number.

        Of a file's `count` changes, the first `spare(count)` stay.
        """
        undone = 0
        for path in sorted(self._unsynced.glob("*.undo")):
            notes = list(_notes(path.read_bytes()))
            with path.with_suffix(".file").open("r+b") as file:
                for size, position, former in reversed(notes[spare(len(notes)) :]):
                    os.pwrite(file.fileno(), former, position)
                    file.truncate(size)
                    undone += 1
        for path in list(self._unsynced.iterdir()):
            path.unlink()
        return undone


def _notes(data):
    """A kill can cut the last note short, but then its change was never made."""
    start = 0
    while start + NOTE.size <= len(data):
        size, position, count = NOTE.unpack_from(data, start)
        start += NOTE.size + count
        if start <= len(data):
            yield size, position, data[start - count : start]
