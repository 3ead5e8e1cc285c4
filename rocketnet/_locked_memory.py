"""How much memory this process may lock, and buffers that keep RDMA within that."""

import re
import resource
from pathlib import Path

from rocketnet._config import Config

# Below this, the rings of a few clients, or of a small broker, do not fit at their usual size.
_ROOMY = 32 << 20
_SMALL_BUFFER = 512 << 10
_CAP_IPC_LOCK = 1 << 14
_ALL_USERS = ["0", "0", "4294967295"]


def fit_to_transport(config: Config, scheme: str | None) -> Config:
    """The config for an address with this scheme. Only a default `buffer_size` gives way."""
    if (scheme or config.transport) != "rdma" or config.buffer_size != Config().buffer_size:
        return config
    limit = locked_memory_limit()
    return config if limit is None or limit >= _ROOMY else config.replace(buffer_size=_SMALL_BUFFER)


def locked_memory_limit() -> int | None:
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
