"""What the size of a log costs in memory, and in time to restart and to seek."""

import random
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import median

import rbmq
from benchmarks.cells.logs import (
    LOG,
    TOPIC,
    OnDisk,
    append,
    check_stored,
    in_worker,
    stored_by,
    with_log,
)
from benchmarks.cells.ours import OurCell, resident_bytes
from benchmarks.disk import log_files, uncache
from rbmq._bench.address import own_broker
from rbmq._bench.cells import Figures
from rbmq._bench.disk import scratch
from rbmq._bench.processes import Report, RunFailed, collect, worker
from rbmq._bench.rbmq_system import Rbmq

_SIZE = 1024
_BURST = 1024
_SECONDS_TO_FILL = 600


@dataclass(frozen=True)
class LogSize(OnDisk, OurCell):
    """A log of `files` full files and a newest one of `tail` bytes, read from a cold cache.

    A start scans only the newest file, so logs that are compared have the same tail.
    """

    name: str
    files: int
    tail: int = 32 << 20
    restarts: int = 3
    seeks: int = 15

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with scratch(self.disk) as folder:
            system = with_log(system, folder)
            with system.serve(_SIZE) as server:
                job = partial(self._fill, system, server.address, folder)
                sent = in_worker("publisher", system, job, _SECONDS_TO_FILL)
                writing = resident_bytes(server.pid)
            starts = []
            for left in reversed(range(self.restarts)):
                uncache(folder)
                with worker("broker", partial(self._restart, system), system.environment) as broker:
                    ((address, took),) = collect([broker])
                    starts.append(took)
                    check_stored(stored_by(system, address), sent)
                    if not left:
                        job = partial(self._seek, system, address, folder, sent)
                        by_offset, by_time = in_worker("subscriber", system, job, 0)
                        reading = resident_bytes(broker.pid)
            files = log_files(folder)
            return {
                "log_megabytes": sum(path.stat().st_size for path in files) / 1e6,
                "newest_file_megabytes": files[-1].stat().st_size / 1e6,
                "writing_memory_megabytes": writing / 1e6,
                "reading_memory_megabytes": reading / 1e6,
                "restart_ms": median(starts) * 1e3,
                "seek_offset_ms": by_offset * 1e3,
                "seek_time_ms": by_time * 1e3,
            }

    def _fill(self, system: Rbmq, address: str, folder: Path, report: Report) -> None:
        sent = 0

        def bursts() -> Iterator[int]:
            nonlocal sent
            while len(log_files(folder)) <= self.files:
                sent += _BURST * 4
                yield _BURST * 4

        payload = random.randbytes(_SIZE)
        append(system, address, payload, bursts())
        if (rest := (self.tail - log_files(folder)[-1].stat().st_size) // _SIZE) > 0:
            append(system, address, payload, [rest])
            sent += rest
        report(sent)

    def _restart(self, system: Rbmq, report: Report) -> None:
        # A process's first broker spends time on imports, which would hide that of the log.
        rbmq.Broker("tcp://127.0.0.1:0", config=rbmq.Config()).close()
        start = time.monotonic()
        with own_broker(system.config) as broker:
            report((broker.address, time.monotonic() - start))
            signal.pause()

    def _seek(self, system: Rbmq, address: str, folder: Path, count: int, report: Report) -> None:
        def first_from(start: int | datetime, times: list[float]) -> rbmq.Message:
            uncache(folder)
            before = time.monotonic()
            with rbmq.Subscriber(
                address, TOPIC, log=LOG, start=start, config=system.config
            ) as subscriber:
                message = subscriber.receive()
                times.append(time.monotonic() - before)
            return message

        by_offset: list[float] = []
        by_time: list[float] = []
        for offset in random.Random(0).sample(range(count), self.seeks):
            found = first_from(offset, by_offset)
            if found.offset != offset or found.timestamp is None:
                raise RunFailed(f"a seek to offset {offset} gave {found.offset}")
            if (reached := first_from(found.timestamp, by_time).timestamp) != found.timestamp:
                raise RunFailed(f"a seek to {found.timestamp} gave {reached}")
        report((median(by_offset), median(by_time)))
