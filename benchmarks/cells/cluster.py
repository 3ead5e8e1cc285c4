"""What a cluster costs: copies of a log, a hop between brokers, and readers on a follower."""

import contextlib
import random
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal

import rbmq
from benchmarks.cells.logs import (
    LOG,
    TOPIC,
    Durable,
    OnDisk,
    append,
    check_stored,
    in_worker,
    stored_by,
)
from benchmarks.cells.ours import OurCell, by_turns
from benchmarks.systems.cluster import AcrossBrokers, Member, cluster_of
from benchmarks.systems.streams import ReplicatedJetStream
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures, size_name
from rbmq._bench.processes import Report, RunFailed, collect, cpu_seconds, worker
from rbmq._bench.rbmq_system import Rbmq
from rbmq._bench.system import System

# With the default, a thousand readers in one process could take gigabytes.
_READER_BUFFER = 64 << 10


@dataclass(frozen=True)
class Replicated(Durable):
    """The durable flood with three copies. An *outsider* is a fourth broker, which has none."""

    through: Literal["leader", "follower", "outsider"]

    @property
    def name(self) -> str:
        return f"three copies, {size_name(self.size)}, through the {self.through}"

    def suits(self, system: System) -> bool:
        is_peer = isinstance(system, ReplicatedJetStream)
        return type(system) is Rbmq or (is_peer and self.through == "leader")

    def run(self, system: System, seconds: float) -> Figures:
        if not isinstance(system, Rbmq):
            return super().run(system, seconds)
        with cluster_of(system, 3 + (self.through == "outsider"), self.disk) as cluster:
            leader, followers, outsiders = cluster.keep(LOG, TOPIC)
            entry = {"leader": [leader], "follower": followers, "outsider": outsiders}[self.through]
            # Of the followers, the one that only follows.
            watched = {"leader": leader, "follower": followers[1]}
            if outsiders:
                watched["forwarder"] = outsiders[0]
            before = {role: _cpu_of(member) for role, member in watched.items()}
            job = partial(self._flood, partial(append, system), entry[0].address, seconds)
            sent, took = in_worker("publisher", system, job, seconds)
            used = {role: _cpu_of(member) - before[role] for role, member in watched.items()}
            check_stored(stored_by(system, leader.address), sent)
        cpu = {f"{role}_cpu_seconds_per_million": used[role] / sent * 1e6 for role in used}
        return self._rates(sent, took) | cpu


@dataclass(frozen=True)
class Crossing(OnDisk, OurCell):
    """A live flood, by turns across two brokers and through a lone one."""

    size: int

    @property
    def name(self) -> str:
        return f"across two brokers, {size_name(self.size)}"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        across = AcrossBrokers(system.name, system.config, system.in_place_from, self.disk)
        return by_turns(across, system, self.size, seconds)


@dataclass(frozen=True)
class FollowerReaders(OnDisk, OurCell):
    """Readers that are all connected to one follower each read the same messages."""

    readers: int
    messages: int = 2000
    size: int = 100

    @property
    def name(self) -> str:
        return f"{self.readers:,} reader{'s' * (self.readers > 1)} on a follower"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with cluster_of(system, 3, self.disk) as cluster, contextlib.ExitStack() as stack:
            leader, followers, _ = cluster.keep(LOG, TOPIC)
            admin = stack.enter_context(cluster.admin(leader))
            job = partial(self._read, system.config, followers[0].address)
            readers = stack.enter_context(worker("subscriber", job, system.environment))
            collect([readers], 2 * SECONDS_TO_DRAIN)
            before = _sent_by(admin)
            append(system, leader.address, random.randbytes(self.size), [self.messages])
            collect([readers], SECONDS_TO_DRAIN)
            return {"leader_bytes_per_message": (_sent_by(admin) - before) / self.messages}

    def _read(self, config: rbmq.Config, address: str, report: Report) -> None:
        config = config.replace(buffer_size=_READER_BUFFER)
        readers = [
            rbmq.Subscriber(address, TOPIC, log=LOG, start="earliest", config=config)
            for _ in range(self.readers)
        ]
        report(None)
        for reader in readers:
            offsets = [message.offset for message in islice(reader, self.messages)]
            if offsets != list(range(self.messages)) or reader.reconnects:
                raise RunFailed("a reader did not get each message once from its follower")
        report(None)


def _cpu_of(member: Member) -> float:
    return cpu_seconds(member.process.pid)


def _sent_by(leader: rbmq.Admin) -> int:
    """To followers, and to the readers that it serves, also on behalf of another broker."""
    stats = leader.stats()
    return int(stats["cluster"]["bytes_fed"] + stats["bytes_out"])
