"""The disk that the benchmarks of logs write to, and what it does with no broker."""

import itertools
import os
import random
import struct
import time
from collections.abc import Sequence
from pathlib import Path

from rbmq._bench.processes import RunFailed

# /tmp is in memory on many systems, and this is not.
DEFAULT_DISK = Path("/var/tmp")

# From cext/mq/log/format.h: `mark_count` of a file's header; `size` and `synced` of a batch's.
_FILE_HEADER = struct.Struct("<40xI4x")
_BATCH_HEADER = struct.Struct("<8xI20xQ40x")
_MARK_SIZE = 32
_BATCH_END = b"BATCHEND"


def log_files(data_dir: Path) -> list[Path]:
    """Those of its only log, oldest first."""
    return sorted(data_dir.glob("logs/*/*.log"), key=lambda path: int(path.stem))


def synced_groups(path: Path) -> list[int]:
    """How many bytes of a log's file each sync covered. The first is that of its header."""
    with path.open("rb", buffering=0) as file:
        (marks,) = _FILE_HEADER.unpack(file.read(_FILE_HEADER.size))
        position, end = _FILE_HEADER.size + marks * _MARK_SIZE, path.stat().st_size
        edges = {0, end}
        while position < end:
            file.seek(position)
            size, synced = _BATCH_HEADER.unpack(file.read(_BATCH_HEADER.size))
            edges.add(synced)
            file.seek(size, os.SEEK_CUR)
            if file.read(len(_BATCH_END)) != _BATCH_END:
                raise RunFailed(f"{path} has no whole batch at byte {position}")
            position = file.tell()
    return [after - before for before, after in itertools.pairwise(sorted(edges))]


def time_plain_write(folder: Path, files: Sequence[Sequence[int]]) -> float:
    """Write each file from start to end, with one write and one sync for each of its groups."""
    data = memoryview(random.randbytes(max(map(max, files))))
    start = time.monotonic()
    for number, groups in enumerate(files):
        with (folder / str(number)).open("xb") as file:
            for size in groups:
                file.write(data[:size])
                file.flush()
                os.fdatasync(file)
    return time.monotonic() - start


def uncache(data_dir: Path) -> None:
    """Have the next read of each log and index go to the disk."""
    for path in data_dir.glob("logs/*/*"):
        with path.open("rb") as file:
            os.fdatasync(file)  # The kernel keeps pages that are not yet written.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
