"""A folder for the log of a measurement."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from rbmq._bench.processes import RunFailed, uninterrupted


@contextlib.contextmanager
def scratch(disk: Path) -> Iterator[Path]:
    """A new folder in that one, which is removed with all that it holds, even on Ctrl-C."""
    with contextlib.ExitStack() as stack:
        with uninterrupted():
            folder = Path(tempfile.mkdtemp(prefix="rbmq-bench-", dir=disk)).absolute()
            stack.callback(_remove, folder)
        yield folder


def _remove(folder: Path) -> None:
    with uninterrupted():
        shutil.rmtree(folder)


def check_disk(disk: Path) -> None:
    """Refuse a folder in which nothing can be written, or a sync does nothing."""
    try:
        with scratch(disk) as folder:
            kind = subprocess.check_output(["stat", "-f", "-c", "%T", folder], text=True).strip()
    except OSError as error:
        raise RunFailed(f"cannot write in {disk}: {error.strerror}; choose with --disk") from None
    if kind in ("tmpfs", "ramfs"):
        raise RunFailed(f"{disk} is in memory ({kind}); name a folder on a disk with --disk")
