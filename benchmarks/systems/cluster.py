"""RBMQ as a cluster on this machine: an etcd, and a process for each broker."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import rbmq
from benchmarks.disk import DEFAULT_DISK
from examples.local_cluster import Etcd, StartFailed, free_ports
from rbmq._bench.disk import scratch
from rbmq._bench.processes import Report, RunFailed, Worker, collect, worker
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import Server

_HOST = "127.0.0.1"
_SECONDS_TO_SETTLE = 60
_POLL = 0.02
_DIE_WITH_THE_HARNESS = ("setpriv", "--pdeathsig", "KILL")


class Member:
    """A broker that can be stopped, and started again at the same address."""

    def __init__(self, config: rbmq.Config, stack: contextlib.ExitStack) -> None:
        self.address = f"{_HOST}:{free_ports(_HOST)[0]}"
        self._config, self._stack = config, stack
        self.process = self._launch()

    def kill(self) -> None:
        os.kill(self.process.pid, signal.SIGKILL)
        self.process.reports.poll(_SECONDS_TO_SETTLE)  # Its end of the pipe closes as it dies.

    def stop(self) -> None:
        """Returns once it has closed."""
        os.kill(self.process.pid, signal.SIGTERM)
        collect([self.process])

    def start(self) -> None:
        self.process = self._launch()
        collect([self.process])

    def _launch(self) -> Worker:
        job = partial(_serve, self.address, self._config)
        return self._stack.enter_context(worker("broker", job, Rbmq.environment))


def _serve(address: str, config: rbmq.Config, report: Report) -> None:
    """As `rbmq broker` does, it closes on SIGTERM."""
    logging.disable(logging.WARNING)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    with rbmq.Broker(address, config=config):
        report(None)
        signal.sigwait({signal.SIGTERM})
    report(None)


class Roles(NamedTuple):
    """What each broker is to a shard."""

    leader: Member
    followers: list[Member]
    outsiders: list[Member]


class Cluster:
    def __init__(self, config: rbmq.Config, members: list[Member]) -> None:
        self.members, self._config = members, config

    def admin(self, *members: Member) -> rbmq.Admin:
        """On one of these brokers, or on any."""
        addresses = ",".join(each.address for each in members or self.members)
        return rbmq.Admin(addresses, config=self._config, timeout=_SECONDS_TO_SETTLE)

    def keep(self, log: str, topic: str) -> Roles:
        """Makes the only log, with one shard and three copies."""
        with self.admin() as admin:
            admin.create_log(log, [topic], copies=3)
        return self.await_in_sync(log)

    def await_in_sync(self, log: str) -> Roles:
        deadline = time.monotonic() + _SECONDS_TO_SETTLE
        with self.admin() as admin:
            while not (roles := self._roles(admin.cluster(), log)):
                if time.monotonic() > deadline:
                    raise RunFailed(f"the copies were not in sync within {_SECONDS_TO_SETTLE} s")
                time.sleep(_POLL)
        return roles

    def _roles(self, status: dict[str, Any], log: str) -> Roles | None:
        at = {member.address: member for member in self.members}
        alive = {each["id"]: at[each["address"]] for each in status["brokers"] if each["alive"]}
        for shard in (each for each in status["shards"] if each["log"] == log):
            copies, leader = set(shard["copies"]), shard["leader"]
            if leader and copies == set(shard["in_sync"]) and len(alive) == len(at):
                followers = [alive[id] for id in copies - {leader}]
                return Roles(alive[leader], followers, [alive[id] for id in alive.keys() - copies])
        return None


@contextlib.contextmanager
def cluster_of(system: Rbmq, count: int, disk: Path) -> Iterator[Cluster]:
    """So many brokers, with the system's config, and otherwise on the defaults."""
    with scratch(disk) as folder, contextlib.ExitStack() as stack:
        etcd = stack.enter_context(Etcd(folder / "etcd", prefix=_DIE_WITH_THE_HARNESS))
        try:
            etcd.start()
        except StartFailed as error:
            raise RunFailed(str(error)) from None
        config = system.config.replace(cluster={"etcd": [etcd.address]})
        configs = (config.replace(broker={"data_dir": folder / str(n)}) for n in range(count))
        members = [Member(each, stack) for each in configs]
        collect([member.process for member in members])
        yield Cluster(system.config, members)


@dataclass
class AcrossBrokers(Rbmq):
    """Its publisher is on one broker of a cluster and its subscribers are on another."""

    disk: Path = DEFAULT_DISK

    @contextlib.contextmanager
    def serve(self, size: int) -> Iterator[Server]:
        with cluster_of(self, 2, self.disk) as cluster:
            near, far = cluster.members
            yield Server(f"{near.address} {far.address}", near.process.pid)

    def publish(self, address: str, payload: bytes, bursts: Iterable[int]) -> None:
        super().publish(address.split()[0], payload, bursts)

    def subscribe(
        self, address: str, size: int, ready: Callable[[], None], done: Callable[[int], None]
    ) -> None:
        super().subscribe(address.split()[1], size, ready, done)
