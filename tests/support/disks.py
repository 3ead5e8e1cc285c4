"""A disk that misbehaves on request, under the brokers that are spawned after it is made."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.support.waiting import until


def build_shim(folder):
    library, source = folder / "disk_shim.so", Path(__file__).with_name("disk_shim.c")
    # The compiler is not to run under a sanitizer.
    environment = os.environ | {"LD_PRELOAD": ""}
    subprocess.run(["gcc", source, "-shared", "-fPIC", "-o", library], check=True, env=environment)
    return library


class Disk:
    def __init__(self, shim, folder, monkeypatch):
        self._folder = folder
        folder.mkdir()
        monkeypatch.setenv("DISK_MISHAPS", str(folder))
        # A sanitizer's runtime must stay first.
        monkeypatch.setenv("LD_PRELOAD", f"{os.environ.get('LD_PRELOAD', '')}:{shim}".lstrip(":"))

    @contextlib.contextmanager
    def suffering(self, mishap):
        """disk_shim.c has the names. Gives a function that waits until the mishap has struck."""
        path = self._folder / mishap
        path.touch()
        try:
            yield lambda: until(lambda: path.stat().st_size)
        finally:
            path.unlink()
