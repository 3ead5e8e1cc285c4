"""How much memory RDMA locks, and how much this process may lock."""

import mmap
import re
import resource
from pathlib import Path

from rbmq._wire.protocol import REPLY_BUFFER_SIZE

_PER_CONNECTION = 384 << 10
_CAP_IPC_LOCK = 1 << 14
_ALL_USERS = ["0", "0", "4294967295"]


def needed_per_connection(buffer_size: int) -> int:
    """With one buffer and one for replies, each of which is mapped twice and so counts twice."""
    pages = -(-buffer_size // mmap.PAGESIZE)
    return _PER_CONNECTION + 2 * (pages * mmap.PAGESIZE + REPLY_BUFFER_SIZE)


def limit() -> int | None:
    """In bytes. None if there is none, or it does not bind this process."""
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if soft == resource.RLIM_INFINITY or _is_exempt() else soft


def _is_exempt() -> bool:
    try:
        status = Path("/proc/self/status").read_text(errors="replace")
        # The capability counts for nothing in a user namespace, as in a rootless container.
        is_outermost = Path("/proc/self/uid_map").read_text().split() == _ALL_USERS
    except OSError:
        return False
    found = re.search(r"^CapEff:\s*(\w+)", status, re.MULTILINE)
    return bool(is_outermost and found and int(found[1], 16) & _CAP_IPC_LOCK)
