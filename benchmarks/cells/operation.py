"""What a broker pays for TLS, for metrics, and for clients that do nothing."""

import contextlib
import itertools
import logging
import signal
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import rbmq
from benchmarks.cells.ours import OurCell, by_turns, resident_bytes, with_settings
from benchmarks.systems.peer import Encrypting, certificates
from rbmq._bench.cells import Figures, Throughput, size_name
from rbmq._bench.processes import Report, RunFailed, collect, cpu_seconds, worker
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import System
from rocketnet._core import parse_address

_SCRAPE_EVERY = 0.1
# Each subscriber has a thread and six mappings, and a process has about 65,000 mappings.
_SUBSCRIBERS_PER_PROCESS = 2500
_SILENT = 500
_CONNECTS = 21
_HELD_SIZE = 1024
_SECONDS_TO_HOLD = 60
_SECONDS_TO_SETTLE = 0.2


@dataclass(frozen=True)
class Encrypted(OurCell):
    """A flood that is encrypted on every hop. RBMQ's takes turns with one that is not."""

    size: int

    @property
    def name(self) -> str:
        return f"encrypted, {size_name(self.size)}"

    def suits(self, system: System) -> bool:
        return super().suits(system) or isinstance(system, Encrypting)

    def run(self, system: System, seconds: float) -> Figures:
        if not isinstance(system, Encrypting):
            return super().run(system, seconds)
        # As long as one of RBMQ's turns.
        figures = Throughput(self.size).run(system.encrypted(), seconds / 4)
        return {"messages_per_second": figures["messages_per_second"]}

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        return by_turns(with_settings(system, tls=certificates()), system, self.size, seconds)


@dataclass(frozen=True)
class Watched(OurCell):
    """A flood, by turns without metrics and with metrics that are scraped ten times a second."""

    size: int

    @property
    def name(self) -> str:
        return f"with metrics, {size_name(self.size)}"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        with _scraping(address):
            return by_turns(
                with_settings(system, broker={"metrics": address}), system, self.size, seconds
            )


@contextlib.contextmanager
def _scraping(address: str) -> Iterator[None]:
    done, answered = threading.Event(), threading.Event()

    def scrape() -> None:
        while not done.wait(_SCRAPE_EVERY if answered.is_set() else _SCRAPE_EVERY / 10):
            # Between its turns there is no broker.
            with contextlib.suppress(OSError), contextlib.closing(HTTPConnection(address)) as http:
                http.request("GET", "/metrics")
                if http.getresponse().status == 200:
                    answered.set()

    (thread := threading.Thread(target=scrape)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    if not answered.is_set():
        raise RunFailed("no scrape of the metrics was answered")


@dataclass(frozen=True)
class Idle(OurCell):
    """Subscribers that wait for `seconds`, and then get one message."""

    subscribers: int

    @property
    def name(self) -> str:
        return f"{self.subscribers:,} idle subscribers"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(system.serve(0))
            publisher = stack.enter_context(rbmq.Publisher(server.address, config=system.config))
            before, crowd = resident_bytes(server.pid), []
            for start in range(0, self.subscribers, _SUBSCRIBERS_PER_PROCESS):
                count = min(_SUBSCRIBERS_PER_PROCESS, self.subscribers - start)
                job = partial(self._wait, system, server.address, count)
                crowd.append(stack.enter_context(worker("subscribers", job, system.environment)))
            collect(crowd, 300)
            cpu, start_time = cpu_seconds(server.pid), time.monotonic()
            time.sleep(seconds)
            share = (cpu_seconds(server.pid) - cpu) / ((sent := time.monotonic()) - start_time)
            publisher.publish("all", b"to all")
            last = max(collect(crowd))
            memory = resident_bytes(server.pid) - before
        return {
            "kibibytes_per_subscriber": memory / self.subscribers / 1024,
            "broker_cpu_percent": 100 * share,
            "reach_all_ms": 1000 * (last - sent),
        }

    def _wait(self, system: Rbmq, address: str, count: int, report: Report) -> None:
        crowd = [rbmq.Subscriber(address, "all", config=system.config) for _ in range(count)]
        report(None)
        for subscriber in crowd:
            if subscriber.receive().data != b"to all" or subscriber.reconnects:
                raise RunFailed("a subscriber lost its connection, or got another message")
        report(time.monotonic())
        signal.pause()


@dataclass(frozen=True)
class Waiting(OurCell):
    """What it costs to wait: for a message, for room behind a stalled subscriber, and as broker."""

    name: str = "waiting"

    def suits(self, system: System) -> bool:
        return isinstance(system, Rbmq)

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with contextlib.ExitStack() as stack:
            server = stack.enter_context(system.serve(_HELD_SIZE))
            stack.enter_context(rbmq.Subscriber(server.address, "data", config=system.config))
            idle, held = (
                stack.enter_context(
                    worker(role, partial(job, system, server.address), system.environment)
                )
                for role, job in (("idle client", self._idle), ("publisher", self._flood))
            )
            collect([idle, held])
            self._await_hold(system, server.address)
            pids = {"broker": server.pid, "idle_client": idle.pid, "held_publisher": held.pid}
            start = time.monotonic()
            before = {who: (cpu_seconds(pid), _wake_ups(pid)) for who, pid in pids.items()}
            time.sleep(seconds)
            after = {who: (cpu_seconds(pid), _wake_ups(pid)) for who, pid in pids.items()}
            took = time.monotonic() - start
        figures = {}
        for who, (cpu, wake_ups) in before.items():
            figures[f"{who}_cpu_percent"] = 100 * (after[who][0] - cpu) / took
            figures[f"{who}_wake_ups_hz"] = (after[who][1] - wake_ups) / took
        return figures

    def _idle(self, system: Rbmq, address: str, report: Report) -> None:
        system.echo(address, partial(report, None))

    def _flood(self, system: Rbmq, address: str, report: Report) -> None:
        logging.disable(logging.WARNING)  # It would say that it is held back.
        report(None)
        system.publish(address, bytes(_HELD_SIZE), itertools.repeat(1000))

    def _await_hold(self, system: Rbmq, address: str) -> None:
        deadline = time.monotonic() + _SECONDS_TO_HOLD
        with rbmq.Admin(address, config=system.config) as admin:
            while all(
                each["held_for"] < _SECONDS_TO_SETTLE for each in admin.stats()["publishers"]
            ):
                if time.monotonic() > deadline:
                    raise RunFailed("the publisher is not held back; is flow_control off?")
                time.sleep(_SECONDS_TO_SETTLE / 4)
        time.sleep(_SECONDS_TO_SETTLE)


def _wake_ups(pid: int) -> int:
    """How often the threads of the process have gone to sleep."""
    lines = (
        line
        for path in Path(f"/proc/{pid}/task").glob("*/status")
        for line in path.read_text().splitlines()
    )
    return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))


@dataclass(frozen=True)
class Besieged(OurCell):
    """How long a new client takes to connect, without silent connections and beside some."""

    name: str = f"connecting beside {_SILENT} silent connections"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with system.serve(0) as server, contextlib.ExitStack() as silent:
            alone = self._connect_ms(system, server.address)
            place = parse_address(server.address)
            for _ in range(_SILENT):
                silent.enter_context(socket.create_connection((place.host, place.port)))
            return {
                "connect_ms": self._connect_ms(system, server.address),
                "connect_ms_without": alone,
            }

    def _connect_ms(self, system: Rbmq, address: str) -> float:
        times = []
        for _ in range(_CONNECTS):
            start = time.monotonic()
            with rbmq.Subscriber(address, "all", config=system.config):
                times.append(time.monotonic() - start)
        return 1000 * statistics.median(times)
