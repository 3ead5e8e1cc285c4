"""A TCP proxy on loopback that stands for a long link. The C in delay.c moves its bytes."""

import contextlib
import ctypes
import socket
import threading
from collections.abc import Iterator
from ctypes import c_int, c_int64
from functools import partial

from benchmarks.systems.native import library_of, load
from rbmq._bench.processes import Report, collect, worker

_SIGNATURES = {"delay_copy": (c_int, (c_int, c_int, c_int64))}


@contextlib.contextmanager
def long_link(port: int, round_trip: float) -> Iterator[int]:
    """Yield a port that leads to `port`, with half of `round_trip` seconds added each way."""
    serve = partial(_serve, library_of("delay"), port, round(round_trip / 2 * 1e9))
    with worker("proxy", serve, {}) as proxy:
        (entrance,) = collect([proxy])
        yield entrance


def _serve(library: str, port: int, nanoseconds: int, report: Report) -> None:
    c = load(library, _SIGNATURES)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _tune(listener)  # Accepted sockets inherit this.
        report(listener.getsockname()[1])
        while True:
            near, far = listener.accept()[0], socket.socket()
            _tune(far)
            far.connect(("127.0.0.1", port))
            for source, sink in ((near, far), (far, near)):
                threading.Thread(target=_carry, args=(c, source, sink, nanoseconds)).start()


def _tune(side: socket.socket) -> None:
    side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Reno does not pace, which on loopback is only a loss.
    with contextlib.suppress(OSError):
        side.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


def _carry(c: ctypes.CDLL, source: socket.socket, sink: socket.socket, nanoseconds: int) -> None:
    # A side that is killed resets its connection, which the other learns of as an end.
    with contextlib.suppress(OSError):
        try:
            c.delay_copy(source.fileno(), sink.fileno(), nanoseconds)
        finally:
            sink.shutdown(socket.SHUT_WR)
