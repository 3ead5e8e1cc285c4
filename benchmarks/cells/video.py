"""What a delivery server spends on taking video in, from the dissemination host or from Redis."""

import contextlib
import random
import signal
import socket
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.cells.paced import on_schedule
from benchmarks.systems import redis
from examples.certificates import make_certificates
from examples.video import delivery, wire
from examples.video.disseminator import Disseminator
from examples.video.feed import Feed
from examples.video.shelf import Shelf, Storage, Stream
from rbmq._bench.address import own_address
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures
from rbmq._bench.processes import Report, RunFailed, Worker, collect, worker
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import System
from rocketbufs import Config

CHUNK_BYTES = 500_000
_MS = 1000 * wire.CHUNK_SECONDS
# A receiver's ring holds twice the chunks that it keeps, and all its pages are then in use.
_WARM_CHUNKS = 2 * wire.KEPT_CHUNKS + 1


class Site(NamedTuple):
    """A delivery server on loopback, to which video is on its way."""

    pid: int
    port: int
    ca: str
    warm_chunks: int
    finish: Callable[[], float]
    """Waits for the last chunk, and returns the server's CPU seconds for each after the warm-up."""


def chunk_of_video() -> bytes:
    return random.Random(0).randbytes(CHUNK_BYTES)


@dataclass(frozen=True)
class VideoIntake:
    """The streams take turns, and together send `rate` chunks a second. There are no viewers."""

    streams: int
    rate: int

    @property
    def name(self) -> str:
        return f"video at {self.rate * CHUNK_BYTES * 8 / 1e9:g} Gbit/s"

    def suits(self, system: System) -> bool:
        return type(system) in (Rbmq, redis.Redis)

    def run(self, system: System, seconds: float) -> Figures:
        with self.running(system, seconds) as site:
            return {"delivery_cpu_us_per_chunk": 1e6 * site.finish()}

    @contextlib.contextmanager
    def running(self, system: System, seconds: float) -> Iterator[Site]:
        """The video flows for `seconds` after the warm-up."""
        warm = _WARM_CHUNKS * self.streams
        total = warm + max(1, int(seconds * self.rate))
        with contextlib.ExitStack() as stack:

            def start(role: str, job: Callable[[Report], None]) -> Worker:
                return stack.enter_context(worker(role, job, system.environment))

            tls = make_certificates(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            if isinstance(system, Rbmq):
                source = start("host", partial(self._disseminate, system.config, total))
                (address,) = collect([source])
                feed = partial(_from_host, address, system.config)
                server = start("delivery server", partial(_deliver, feed, warm, total, tls))
                (port,) = collect([server])
            else:
                address = stack.enter_context(system.serve(CHUNK_BYTES)).address
                feed = partial(_from_redis, address)
                server = start("delivery server", partial(_deliver, feed, warm, total, tls))
                (port,) = collect([server])
                source = start("publisher", partial(self._publish, address, total))

            def finish() -> float:
                return float(collect([source, server], total / self.rate + SECONDS_TO_DRAIN)[1])

            yield Site(server.pid, port, tls["ca"], warm, finish)

    def _turns(self, total: int, settle: Callable[[], object]) -> Iterator[tuple[int, int]]:
        """Each chunk's number and its stream, when it is due."""
        turns, warm = iter(range(total)), _WARM_CHUNKS * self.streams
        # Memory is slow the first time that it is used, so these wait for the receiver.
        for _ in range(warm):
            yield divmod(next(turns), self.streams)
            settle()
        for count in on_schedule(time.monotonic(), self.rate, total - warm):
            for _ in range(count):
                yield divmod(next(turns), self.streams)

    def _disseminate(self, config: Config, total: int, report: Report) -> None:
        video = chunk_of_video()
        with Disseminator(own_address(config), config) as host, contextlib.ExitStack() as live:
            streams = [
                live.enter_context(host.stream(f"s{index}", CHUNK_BYTES))
                for index in range(self.streams)
            ]
            report(host.address)
            for stream in streams:
                host.out.wait_for_subscribers(stream.bid, timeout=60)
            for number, index in self._turns(total, host.out.flush):
                with host.chunk(streams[index], number, CHUNK_BYTES, _MS) as room:
                    room[:] = video
            report(None)
            signal.pause()

    def _publish(self, address: str, total: int, report: Report) -> None:
        client, video = redis.connect(address), chunk_of_video()
        for number, index in self._turns(total, partial(time.sleep, 1 / self.rate)):
            client.publish(f"s{index}", wire.CHUNK.pack(number, _MS) + video)
        report(None)


class _Kept:
    """A chunk in the `bytes` that the Redis client made, which need no further copy."""

    intact = True

    def __init__(self, data: bytes) -> None:
        self._view = memoryview(data)

    def __len__(self) -> int:
        return len(self._view)

    def __getitem__(self, index: slice) -> memoryview:
        return self._view[index]


def _from_host(address: str, config: Config, shelf: Shelf) -> None:
    Feed(shelf, address, config)


def _from_redis(address: str, shelf: Shelf) -> None:
    connection = redis.subscriber_of(address, b"s*", "PSUBSCRIBE")

    def take_chunks() -> None:
        while True:
            _, _, channel, data = connection.read_response()
            if (name := channel.decode()) not in shelf.streams:
                shelf.streams[name] = Stream(name, len(shelf.streams))
            shelf.add(shelf.streams[name], _Kept(data))

    threading.Thread(target=take_chunks, daemon=True).start()


class _TimedShelf(Shelf):
    """Reports the whole process's CPU time for a chunk, between the warm-up and the last."""

    def __init__(self, warm: int, total: int, report: Report) -> None:
        self._warm, self._total, self._report = warm, total, report
        super().__init__()

    def add(self, stream: Stream, storage: Storage) -> None:
        super().add(stream, storage)
        if self.chunks_received == self._warm:
            self._start = time.process_time()
        elif self.chunks_received == self._total:
            spent = (time.process_time() - self._start) / (self._total - self._warm)
            kept = [chunk.size for each in self.streams.values() for chunk in each.chunks]
            whole = kept == [CHUNK_BYTES] * wire.KEPT_CHUNKS * len(self.streams)
            self._report(spent if whole else RunFailed("it lacks some of the last chunks"))


def _deliver(
    feed: Callable[[Shelf], None], warm: int, total: int, tls: dict[str, str], report: Report
) -> None:
    """The example's server."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(tls["cert"], tls["key"])
    shelf = _TimedShelf(warm, total, report)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        feed(shelf)
        report(listening.getsockname()[1])
        delivery.serve(shelf, listening, context)
