"""A bare relay in C: what the kernel allows over the same TCP hops. It is a limit, not a peer."""

import contextlib
import ctypes
import functools
import mmap
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from ctypes import c_int, c_int64, c_size_t, c_void_p

from benchmarks.systems.native import library_of, load
from rbmq._bench.processes import Report, collect, worker
from rbmq._bench.system import Server, System

_OUT, _BACK = 0, 1
_WRITE_BYTES = 256 << 10
_SIGNATURES = {
    "relay_listen": (c_int, ()),
    "relay_serve": (c_int, (c_int,)),
    "relay_join": (c_int, (c_int, c_int, c_int)),
    "relay_send": (c_int, (c_int, c_void_p, c_size_t, c_size_t)),
    "relay_finish": (c_int, (c_int,)),
    "relay_copy": (c_int64, (c_int, c_void_p, c_size_t)),
    "relay_ping": (c_int, (c_int, c_int, c_void_p, c_size_t)),
}


class Relay(System):
    """It takes one publisher. Its address is a port and the path of the compiled library."""

    name = "relay"

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        library = library_of("relay")
        with worker("relay", functools.partial(_relay, library), self.environment) as relay:
            (port,) = collect([relay])
            yield Server(f"{port} {library}", relay.pid)

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        c, out = _join(address, _OUT, publishes=True)
        per_write = max(1, _WRITE_BYTES // len(payload))
        messages = _page_aligned(payload * per_write)
        owed = 0
        for burst in bursts:
            writes, owed = divmod(owed + burst, per_write)
            c.relay_send(out, messages, len(messages), writes)
        c.relay_send(out, messages, owed * len(payload), 1)
        c.relay_finish(out)

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        c, source = _join(address, _OUT, publishes=False)
        ready()
        done(c.relay_copy(source, None, 0) // size)

    def ping(self, address: str, payload: bytes, laps: Iterable[None]) -> None:
        c, back = _join(address, _BACK, publishes=False)
        _, out = _join(address, _OUT, publishes=True)
        message = _page_aligned(payload)
        for _lap in laps:
            c.relay_ping(out, back, message, len(payload))

    def echo(self, address: str, ready: Callable[[], None]) -> None:
        c, source = _join(address, _OUT, publishes=False)
        ready()
        # The first ping shows that its sender has subscribed, which must come before this joins.
        with socket.socket(fileno=os.dup(source)) as first:
            first.recv(1, socket.MSG_PEEK)
        _, back = _join(address, _BACK, publishes=True)
        c.relay_copy(source, ctypes.byref(c_int(back)), 1)


def _relay(library: str, report: Report) -> None:
    c = load(library, _SIGNATURES)
    with socket.socket(fileno=c.relay_listen()) as listener:
        report(listener.getsockname()[1])
        c.relay_serve(listener.fileno())


def _join(address: str, channel: int, *, publishes: bool) -> tuple[ctypes.CDLL, int]:
    port, library = address.split(" ", 1)
    c = load(library, _SIGNATURES)
    return c, c.relay_join(int(port), channel, publishes)


def _page_aligned(content: bytes) -> ctypes.Array[ctypes.c_char]:
    """Some processors copy many times faster between aligned blocks."""
    pages = mmap.mmap(-1, len(content))
    pages.write(content)
    return (ctypes.c_char * len(content)).from_buffer(pages)
