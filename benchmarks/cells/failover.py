"""How long publishers wait when the brokers of a cluster go, and that they lose nothing."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import rbmq
from benchmarks.cells.logs import LOG, OnDisk
from benchmarks.cells.ours import OurCell
from benchmarks.systems.cluster import Cluster, Member, cluster_of
from rbmq._bench.cells import SECONDS_TO_DRAIN, Figures
from rbmq._bench.disk import scratch
from rbmq._bench.processes import Report, RunFailed, collect, worker
from rbmq._bench.rbmq_system import Rbmq

_TOPICS = "kept.*"
_BURST, _SIZE = 10, 100
_REST = 0.002


@dataclass(frozen=True)
class Failover(OnDisk, OurCell):
    """The leader gets a signal, with one publisher connected to it and one to a follower."""

    signal: Literal["SIGKILL", "SIGTERM"]

    @property
    def name(self) -> str:
        return f"the leader's {self.signal}"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with cluster_of(system, 3, self.disk) as cluster:
            leader, followers, _ = cluster.keep(LOG, _TOPICS)
            entries = {"leader": leader, "follower": followers[0]}
            with _publishing(system, cluster, entries, self.disk) as pauses:
                time.sleep(seconds)
                (leader.kill if self.signal == "SIGKILL" else leader.stop)()
        return {f"pause_through_{role}_ms": pause * 1e3 for role, pause in pauses.items()}


@dataclass(frozen=True)
class RollingRestart(OnDisk, OurCell):
    """Each broker in turn gets SIGTERM, starts again and catches up. Each had a publisher."""

    name = "a rolling restart"

    def _measure(self, system: Rbmq, seconds: float) -> Figures:
        with cluster_of(system, 3, self.disk) as cluster:
            cluster.keep(LOG, _TOPICS)
            entries = {str(number): member for number, member in enumerate(cluster.members)}
            with _publishing(system, cluster, entries, self.disk) as pauses:
                for member in cluster.members:
                    time.sleep(seconds)
                    member.stop()
                    member.start()
                    cluster.await_in_sync(LOG)
        return {"longest_pause_ms": max(pauses.values()) * 1e3}


@contextlib.contextmanager
def _publishing(
    system: Rbmq, cluster: Cluster, entries: dict[str, Member], disk: Path
) -> Iterator[dict[str, float]]:
    """A publisher on each entry. After the block, what it yields has the longest wait of each."""
    pauses: dict[str, float] = {}
    with scratch(disk) as folder, contextlib.ExitStack() as stack:
        enough, publishers = folder / "enough", []
        for name, member in entries.items():
            job = partial(_publish, system.config, member.address, f"kept.{name}", enough)
            publishers.append(stack.enter_context(worker("publisher", job, system.environment)))
        collect(publishers)
        yield pauses
        enough.touch()
        addresses = ",".join(member.address for member in cluster.members)
        for name, (sent, pause) in zip(entries, collect(publishers, SECONDS_TO_DRAIN), strict=True):
            with rbmq.Subscriber(
                addresses, f"kept.{name}", log=LOG, end="latest", config=system.config
            ) as reader:
                check_once_in_order([int(message.data) for message in reader], sent)
            pauses[name] = pause


def check_once_in_order(numbers: list[int], sent: int) -> None:
    if numbers != list(range(sent)):
        lost, repeated = len(set(range(sent)) - set(numbers)), len(numbers) - len(set(numbers))
        raise RunFailed(
            f"the log does not have a publisher's {sent:,} messages in order: "
            f"{lost:,} were lost and {repeated:,} repeated"
        )


def _publish(config: rbmq.Config, address: str, topic: str, enough: Path, report: Report) -> None:
    logging.disable(logging.WARNING)  # It would tell of each reconnect.
    sent = 0

    def send() -> float:
        nonlocal sent
        start = time.monotonic()
        publisher.publish_many(topic, [b"%*d" % (_SIZE, sent + n) for n in range(_BURST)])
        publisher.flush()
        sent += _BURST
        return time.monotonic() - start

    with rbmq.Publisher(address, config=config) as publisher:
        send()
        report(None)
        longest = 0.0
        while not enough.exists():
            longest = max(longest, send())
            time.sleep(_REST)
        longest = max(longest, send())  # This one has surely begun after the last broker went.
    report((sent, longest))
