"""Writing and replaying a log, and what a broker's logs cost its other topics."""

import contextlib
import random
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, repeat
from pathlib import Path
from statistics import fmean
from typing import Any, TypeAlias

import rbmq
from benchmarks.cells.ours import OurCell, by_turns, with_settings
from benchmarks.disk import DEFAULT_DISK, log_files, synced_groups, time_plain_write
from benchmarks.systems.streams import Keeper
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures, bursts_for, size_name
from rbmq._bench.disk import scratch
from rbmq._bench.processes import Report, RunFailed, collect, worker
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import System

_Append: TypeAlias = Callable[[str, bytes, Iterable[int]], None]

LOG = "kept"
TOPIC = "kept.data"


@dataclass(frozen=True)
class OnDisk:
    """A cell whose data goes to a temporary folder in `disk`."""

    disk: Path = field(default=DEFAULT_DISK, kw_only=True)


def with_log(system: Rbmq, data_dir: Path) -> Rbmq:
    """The same system, with a broker that keeps TOPIC and no other log."""
    return with_settings(system, broker={"data_dir": data_dir, "logs": {LOG: {"topics": "kept.>"}}})


def in_worker(role: str, system: System, job: Callable[[Report], None], seconds: float) -> Any:
    """The job's one report."""
    with worker(role, job, system.environment) as process:
        return collect([process], seconds + SECONDS_TO_DRAIN)[0]


def append(system: Rbmq, address: str, payload: bytes, bursts: Iterable[int]) -> None:
    """Closing waits until the broker has synced the last message."""
    with rbmq.Publisher(address, config=system.config) as publisher:
        for burst in bursts:
            for _ in repeat(None, burst):
                publisher.publish(TOPIC, payload)


def _keep(system: Keeper, address: str, payload: bytes, bursts: Iterable[int]) -> None:
    system.append(address, ([payload] * burst for burst in bursts))


def check_stored(stored: int, sent: int) -> None:
    if stored != sent:
        raise RunFailed(f"the broker has stored {stored:,} of {sent:,} messages")


def stored_by(system: Rbmq, address: str) -> int:
    with rbmq.Admin(address, config=system.config) as admin:
        (log,) = admin.logs()
    return int(log["next_offset"] - log["first_offset"])


@dataclass(frozen=True)
class _Flood(OnDisk):
    size: int

    @contextlib.contextmanager
    def _filled(
        self, system: Rbmq, folder: Path, seconds: float
    ) -> Iterator[tuple[str, int, float]]:
        """A broker's address, how many messages it has logged, and how long that took."""
        with with_log(system, folder).serve(self.size) as server:
            job = partial(self._flood, partial(append, system), server.address, seconds)
            sent, took = in_worker("publisher", system, job, seconds)
            check_stored(stored_by(system, server.address), sent)
            yield server.address, sent, took

    def _flood(self, send: _Append, address: str, seconds: float, report: Report) -> None:
        sent, start = 0, 0.0

        def bursts() -> Iterator[int]:
            nonlocal sent, start
            start = time.monotonic()
            for burst in bursts_for(self.size, seconds):
                sent += burst
                yield burst

        send(address, random.randbytes(self.size), bursts())
        report((sent, time.monotonic() - start))

    def _rates(self, count: int, took: float) -> Figures:
        rate = count / took
        return {"messages_per_second": rate, "megabytes_per_second": rate * self.size / 1e6}


class Durable(_Flood):
    """One publisher floods; the clock runs from its first call to the last acknowledgement."""

    @property
    def name(self) -> str:
        return f"durable, {size_name(self.size)}"

    def suits(self, system: System) -> bool:
        return type(system) is Rbmq or isinstance(system, Keeper)

    def run(self, system: System, seconds: float) -> Figures:
        with scratch(self.disk) as folder:
            if isinstance(system, Rbmq):
                with self._filled(system, folder, seconds) as (_, sent, took):
                    return self._rates(sent, took)
            if not isinstance(system, Keeper):
                raise RunFailed("it keeps nothing on disk")
            with system.serve_on(folder) as server:
                job = partial(self._flood, partial(_keep, system), server.address, seconds)
                sent, took = in_worker("publisher", system, job, seconds)
                check_stored(system.stored(server.address), sent)
                return self._rates(sent, took)


class AgainstDisk(_Flood, OurCell):
    """The same flood, and then a plain write of as many bytes with the syncs that the log had."""

    @property
    def name(self) -> str:
        return f"against the disk, {size_name(self.size)}"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with scratch(self.disk) as folder:
            with self._filled(system, folder, seconds) as (_, sent, took):
                pass
            files = [synced_groups(path) for path in log_files(folder)]
            shutil.rmtree(folder / "logs")
            plain = time_plain_write(folder, files)
        return {
            "megabytes_per_second": sent * self.size / took / 1e6,
            "plain_megabytes_per_second": sent * self.size / plain / 1e6,
            "share_of_plain": plain / took,
            "megabytes_per_sync": fmean(size for file in files for size in file[1:]) / 1e6,
        }


class Replay(_Flood, OurCell):
    """One subscriber connects, and reads from its start a log that the page cache still holds."""

    @property
    def name(self) -> str:
        return f"replay, {size_name(self.size)}"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with scratch(self.disk) as folder, self._filled(system, folder, seconds) as filled:
            address, sent, _ = filled
            job = partial(self._read, system, address, sent)
            return self._rates(sent, in_worker("subscriber", system, job, seconds))

    def _read(self, system: Rbmq, address: str, count: int, report: Report) -> None:
        size, start = self.size, time.monotonic()
        copy = size < system.in_place_from
        with rbmq.Subscriber(
            address, TOPIC, log=LOG, start="earliest", copy=copy, config=system.config
        ) as subscriber:
            for message in islice(subscriber, count):
                if len(message.data) != size:
                    raise RunFailed(f"message {message.offset} is not {size} bytes long")
            took = time.monotonic() - start
            if message.offset != count - 1:
                raise RunFailed(f"message {count - 1:,} had the offset {message.offset}")
        report(took)


@dataclass(frozen=True)
class Unlogged(OnDisk, OurCell):
    """A flood on a topic that no log keeps, by turns on a broker with a log and on one without."""

    size: int

    @property
    def name(self) -> str:
        return f"beside a log, {size_name(self.size)}"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with scratch(self.disk) as folder:
            return by_turns(with_log(system, folder), system, self.size, seconds)
