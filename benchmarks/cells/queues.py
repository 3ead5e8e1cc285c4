"""How fast a work queue is, how evenly it shares its jobs, and what waiting jobs cost."""

import heapq
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

from benchmarks.cells.crew import JOB_BYTES, Crew, numbered
from benchmarks.cells.logs import OnDisk, in_worker
from benchmarks.cells.ours import resident_bytes
from benchmarks.systems.queues.base import NO_LIMIT, JobQueue
from benchmarks.systems.queues.rbmq import RbmqQueue
from rbmq._bench.cells import Figures, bursts_for
from rbmq._bench.disk import scratch
from rbmq._bench.processes import Report, RunFailed, cpu_seconds
from rbmq._bench.system import Server, System

# The share of the jobs, and the least and the most seconds that one of them takes.
_MIX = [(0.8, 0.005, 0.02), (0.15, 0.02, 0.1), (0.05, 0.2, 0.4)]
_BURST = 1000
# The broker's heap and buffers grow over its first rounds of work, whatever is waiting.
_WARM_UPS = 5
_SECONDS_TO_FILL = 600


@dataclass(frozen=True)
class _OnQueue(OnDisk, ABC):
    def run(self, system: System, seconds: float) -> Figures:
        if not isinstance(system, JobQueue):
            raise RunFailed("it has no work queue")
        with scratch(self.disk) as folder, system.serve_queue(folder) as server:
            return self._measure(system, server, folder, seconds)

    @abstractmethod
    def _measure(
        self, system: JobQueue, server: Server, folder: Path, seconds: float
    ) -> Figures: ...


@dataclass(frozen=True)
class _Rate(_OnQueue):
    workers: int

    def suits(self, system: System) -> bool:
        return (
            isinstance(system, JobQueue)
            and system.batch not in (NO_LIMIT, 1)
            and (system.is_shared or self.workers == 1)
        )

    def _named(self, what: str) -> str:
        return f"{what}, {self.workers} worker{'s' * (self.workers > 1)}"


class Drain(_Rate):
    """A producer floods the queue first. The clock runs from before the workers connect until
    their last answer is confirmed.
    """

    @property
    def name(self) -> str:
        return self._named("a full queue")

    def _measure(self, system: JobQueue, server: Server, folder: Path, seconds: float) -> Figures:
        job = partial(_flood, system, server.address, seconds)
        total, _ = in_worker("producer", system, job, seconds)
        crew = Crew(system, server.address, folder, [0] * self.workers)
        with crew.hired() as workers:
            cpu_before, start = cpu_seconds(server.pid), crew.start()
            outcome = crew.finish(workers, total)
        cpu = cpu_seconds(server.pid) - cpu_before
        return {
            "messages_per_second": total / (outcome.confirmed - start),
            "broker_cpu_seconds_per_million": cpu / total * 1e6,
            "worker_cpu_seconds_per_million": outcome.cpu / total * 1e6,
        }


class Live(_Rate):
    """A producer floods workers that wait. The clock runs from its first call until their last
    answer is confirmed.
    """

    @property
    def name(self) -> str:
        return self._named("end to end")

    def _measure(self, system: JobQueue, server: Server, folder: Path, seconds: float) -> Figures:
        crew = Crew(system, server.address, folder, [0] * self.workers)
        with crew.hired() as workers:
            crew.start()
            crew.await_idle()
            job = partial(_flood, system, server.address, seconds)
            total, start = in_worker("producer", system, job, seconds)
            return {"messages_per_second": total / (crew.finish(workers, total).confirmed - start)}


@dataclass(frozen=True)
class Fairness(_OnQueue):
    """Jobs that sleep are queued, and then workers join `gap` seconds apart.

    The clock runs from when the first starts to connect until the last sleep ends.
    """

    seed: int
    jobs: int = 200
    workers: int = 4
    gap: float = 0.25

    @property
    def name(self) -> str:
        return f"mixed jobs, seed {self.seed}"

    def suits(self, system: System) -> bool:
        """A peer runs with no limit, where that is its default, and with one job at a time."""
        return isinstance(system, JobQueue) and system.batch in (None, NO_LIMIT, 1)

    def lengths(self) -> list[float]:
        chance = random.Random(self.seed)
        kinds = chance.choices(_MIX, [share for share, _, _ in _MIX], k=self.jobs)
        return [chance.uniform(least, most) for _, least, most in kinds]

    def _measure(self, system: JobQueue, server: Server, folder: Path, seconds: float) -> Figures:
        lengths, joins = self.lengths(), [index * self.gap for index in range(self.workers)]
        in_worker("producer", system, partial(_fill, system, server.address, self.jobs), 0)
        crew = Crew(system, server.address, folder, joins, lengths)
        with crew.hired() as workers:
            start = crew.start()
            took = crew.finish(workers, self.jobs).worked - start
        ideal = ideal_time(lengths, joins)
        return {
            "finish_ms": took * 1e3,
            "times_ideal": took / ideal,
            "in_order_times_ideal": time_in_order(lengths, joins) / ideal,
        }


def ideal_time(lengths: Sequence[float], joins: Sequence[float]) -> float:
    """No schedule beats this: each worker is busy from when it joins, and all end together."""
    work = sum(lengths)
    shared = min((work + sum(joins[:count])) / count for count in range(1, len(joins) + 1))
    return max(shared, joins[0] + max(lengths))


def time_in_order(lengths: Sequence[float], joins: Sequence[float]) -> float:
    """What it takes if each job in turn goes, with no delay, to the first worker that is free."""
    free, end = list(joins), 0.0
    for length in lengths:
        end = max(end, free[0] + length)
        heapq.heapreplace(free, free[0] + length)
    return end


@dataclass(frozen=True)
class Backlog(_OnQueue):
    """One broker's resident memory with `waiting` jobs, and then with ten times as many.

    A worker holds the first job throughout, and does `done` others before each reading.
    """

    waiting: int
    done: int = 1_000_000

    @property
    def name(self) -> str:
        return f"{self.waiting:,} waiting jobs"

    def suits(self, system: System) -> bool:
        return isinstance(system, RbmqQueue)

    def _measure(self, system: JobQueue, server: Server, folder: Path, seconds: float) -> Figures:
        if not isinstance(system, RbmqQueue):
            raise RunFailed("only RBMQ runs this cell")
        job = partial(self._pile_up, system, server)
        fewer, more = in_worker("worker", system, job, _SECONDS_TO_FILL)
        return {"memory_megabytes": fewer / 1e6, "tenfold_memory_megabytes": more / 1e6}

    def _pile_up(self, system: RbmqQueue, server: Server, report: Report) -> None:
        readings, waiting = [], 0
        system.append(server.address, numbered([1]))
        with system.join(server.address) as worker:
            worker.receive()
            for wanted in [self.waiting] * (1 + _WARM_UPS) + [10 * self.waiting]:
                _fill(system, server.address, wanted - waiting + self.done)
                for job in islice(worker, self.done):
                    job.ack()
                worker.flush()
                group = system.group(server.address)
                waiting, held = group["waiting"], group["in_hand"]
                if (waiting, held) != (wanted, 1):
                    raise RunFailed(f"{waiting:,} wait and {held:,} are held, not {wanted:,} and 1")
                readings.append(resident_bytes(server.pid))
        report(readings[_WARM_UPS:])


def _fill(system: JobQueue, address: str, count: int, report: Report | None = None) -> None:
    system.append(address, numbered(min(_BURST, count - at) for at in range(0, count, _BURST)))
    if report:
        report(None)


def _flood(system: JobQueue, address: str, seconds: float, report: Report) -> None:
    """Reports how many jobs it queued, and when it began."""
    total, start = 0, 0.0

    def bursts() -> Iterator[int]:
        nonlocal total, start
        start = time.monotonic()
        for burst in bursts_for(JOB_BYTES, seconds):
            total += burst
            yield burst

    system.append(address, numbered(bursts()))
    report((total, start))
