"""What a process holds and uses, as /proc tells it."""

import contextlib
import ctypes
import os
from pathlib import Path

import psutil

from tests.support.waiting import WAIT, many, until


def readings(read, listed):
    """Reads each listed process, thread or descriptor, unless it has gone since it was listed."""
    found = {}
    for each in listed:
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            found[each] = read(each)
    return found


def thread_ids(pid="self"):
    return {int(name) for name in os.listdir(f"/proc/{pid}/task")}


def holdings(pid="self"):
    maps = Path(f"/proc/{pid}/maps").read_text()
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "threads": len(thread_ids(pid)),
        "ring mappings": maps.count("/memfd:"),
        "device mappings": maps.count("/infiniband/"),
        "pinned memory": _status(f"/proc/{pid}/status", "VmPin"),
    }


def leaks(use, pid="self", times=None):
    """What the process holds in excess after `times` more calls of `use` than after the first."""

    def growth():
        now = holdings(pid)
        return {name: now[name] - before[name] for name in now if now[name] > before[name]}

    use()
    before = holdings(pid)
    for _ in range(times or many(50)):
        use()
    # Workers release things a moment after close returns. The reading that ends the wait is the
    # result: a connect that was cancelled may still come and go before another.
    try:
        until(lambda: not growth(), WAIT / 3)
    except AssertionError:
        return growth()
    return {}


def _status(path, key):
    fields = dict(line.split(":", 1) for line in Path(path).read_text().splitlines())
    return int(fields[key].split()[0])


def resident_bytes(pid="self"):
    return _status(f"/proc/{pid}/status", "VmRSS") * 1024


def peak_resident_bytes(pid="self"):
    return _status(f"/proc/{pid}/status", "VmHWM") * 1024


def wake_ups(pid):
    """How often the living threads of the process have gone to sleep."""
    paths = [f"/proc/{pid}/task/{thread}/status" for thread in thread_ids(pid)]
    return sum(readings(lambda path: _status(path, "voluntary_ctxt_switches"), paths).values())


def cpu_seconds(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    user, system = fields[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def drop_capability(number):
    """Ends one of root's exemptions, for this thread and those that it starts."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << number)
    assert libc.capset(header, sets) == 0
