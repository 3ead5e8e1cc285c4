"""What a process holds and uses, as /proc tells it."""

import contextlib
import ctypes
import os
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.waiting import BRIEF, WAIT, many, until

# How long to wait for a child's result of `leaks`, which takes WAIT to be sure of a leak.
LEAK_WAIT = 2 * WAIT
BYPASS_SIZE = 16 << 10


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


class Mapping(NamedTuple):
    start: int
    size: int
    is_writable: bool
    inode: int


def shared_memory(pid="self"):
    """Its mappings of rings, pools and bypasses. Only another process's pool is read-only."""
    rows = (line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines())
    return [
        Mapping(start, end - start, row[1][1] == "w", int(row[4]))
        for row in rows
        if row[5:6] == ["/memfd:rocketbufs"]
        for start, end in [(int(each, 16) for each in row[0].split("-"))]
    ]


def leaks(use, pid="self", times=None, kinds=None, lasting=0):
    """What the process holds in excess after `times` more calls of `use` than after the first.

    It has so many ends of connections that are `lasting` through those calls. Each gets a bypass
    in either direction, of two mappings, whenever it has been busy enough.
    """

    def bypasses():
        return sum(each.size == BYPASS_SIZE for each in shared_memory(pid))

    def growth():
        now = holdings(pid)
        now["ring mappings"] -= min(max(0, bypasses() - bypasses_before), 4 * lasting)
        return {name: now[name] - before[name] for name in kinds or now if now[name] > before[name]}

    use()
    bypasses_before, before = bypasses(), holdings(pid)
    for _ in range(times or many(50)):
        use()
    # Workers release things a moment after close returns. The reading that ends the wait is the
    # result: a connect that was cancelled may still come and go before another.
    try:
        until(lambda: not growth())
    except AssertionError:
        return growth()
    return {}


def _fields(path):
    return dict(line.split(":", 1) for line in Path(path).read_text().splitlines())


def _status(path, key):
    return int(_fields(path)[key].split()[0])


def resident_bytes(pid="self"):
    return _status(f"/proc/{pid}/status", "VmRSS") * 1024


def peak_resident_bytes(pid="self"):
    return _status(f"/proc/{pid}/status", "VmHWM") * 1024


def wake_ups(pid):
    """How often the living threads of the process have gone to sleep."""
    paths = [f"/proc/{pid}/task/{thread}/status" for thread in thread_ids(pid)]
    return sum(readings(lambda path: _status(path, "voluntary_ctxt_switches"), paths).values())


def _activity(pid, threads):
    """Each thread's state, and how often it has gone to sleep."""

    def read(thread):
        fields = _fields(f"/proc/{pid}/task/{thread}/status")
        return fields["State"].split()[0], int(fields["voluntary_ctxt_switches"])

    return readings(read, threads or thread_ids(pid))


def sleeps(pid, seconds=3 * BRIEF, threads=None):
    """Whether all its threads, or these, sleep through that time without waking once.

    A thread that spins or polls never does, however little of the processor it is given.
    """
    before = _activity(pid, threads)
    time.sleep(seconds)
    return {state for state, _ in before.values()} == {"S"} and _activity(pid, threads) == before


def spins(pid):
    """Whether some thread wants the processor at each of many looks."""
    for _ in range(30):
        if all(state != "R" for state, _ in _activity(pid, None).values()):
            return False
        time.sleep(BRIEF / 10)
    return True


def await_blocked(pid):
    """Waits until the main thread has settled in a call that waits."""
    until(lambda: sleeps(pid, BRIEF / 10, threads=[pid]))


def drop_capability(number):
    """Ends one of root's exemptions, for this thread and those that it starts."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << number)
    assert libc.capset(header, sets) == 0
