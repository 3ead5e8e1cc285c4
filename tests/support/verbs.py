"""What an RDMA device is asked to do, and what it says that it has done."""

import contextlib
import ctypes
import json
import os
import resource
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.resources import drop_capability, thread_ids

WRITE_WITH_IMMEDIATE = 1
SIGNALLED, INLINE = 2, 8
IWARP, UNSPECIFIED = 1, 4
CAP_IPC_LOCK = 14


class Request(NamedTuple):
    post: int
    opcode: int
    flags: int
    source: int
    target: int
    size: int


def build_spy(folder):
    library, source = folder / "verbs_spy.so", Path(__file__).with_name("verbs_spy.c")
    flags = ["-shared", "-fPIC", "-Wl,--no-as-needed", "-libverbs", "-lrdmacm"]
    subprocess.run(["gcc", source, *flags, "-o", library], check=True)
    return str(library)


class Spy:
    """Must be made before the process first uses RDMA."""

    def __init__(self, library):
        library = self._library = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
        self._count = ctypes.c_size_t.in_dll(library, "spy_count")
        entry = ctypes.c_uint64 * len(Request._fields)
        self._requests = (entry * 2**16).in_dll(library, "spy_requests")

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self._library, f"spy_{name}").value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self._library, f"spy_{name}").value = value

    def set_transport(self, kind):
        self._library.spy_set_transport(kind)

    @contextlib.contextmanager
    def watch(self):
        """Gives a list that afterwards holds the work requests that were posted meanwhile."""
        requests, start = [], self._count.value
        yield requests
        requests += [Request(*self._requests[index]) for index in range(start, self._count.value)]


def packets_received():
    """By all devices. Soft-RoCE has a counter of its own, and cards have the standard one."""
    patterns = ["hw_counters/rcvd_pkts", "counters/port_rcv_packets"]
    ports = Path("/sys/class/infiniband").glob("*/ports/*")
    counters = [path for port in ports for pattern in patterns for path in port.glob(pattern)]
    assert counters, "no device counts its packets"
    return sum(int(path.read_text()) for path in counters)


def kernel_objects(kind):
    """This process's objects of one kind (qp, cq, pd, mr or cm_id), as the kernel lists them."""
    environment = {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    listing = subprocess.check_output(["rdma", "--json", "resource", "show", kind], env=environment)
    # The kernel names the thread that made the object.
    threads = thread_ids()
    return [entry for entry in json.loads(listing) if entry.get("pid") in threads]


def limit_locked_memory(size):
    drop_capability(CAP_IPC_LOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (size, size))
