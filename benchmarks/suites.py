"""Which cells run on which systems, and for how long."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from benchmarks.cells.claim import Claim
from benchmarks.cells.cluster import Crossing, FollowerReaders, Replicated
from benchmarks.cells.failover import Failover, RollingRestart
from benchmarks.cells.flow import FlowControl
from benchmarks.cells.growth import Growth
from benchmarks.cells.log_size import LogSize
from benchmarks.cells.logs import AgainstDisk, Durable, OnDisk, Replay, Unlogged
from benchmarks.cells.market import MarketFeed
from benchmarks.cells.nats_clients import NatsFlood
from benchmarks.cells.operation import Besieged, Encrypted, Idle, Waiting, Watched
from benchmarks.cells.paced import FixedRate, LoadedTrip
from benchmarks.cells.queues import Backlog, Drain, Fairness, Live
from benchmarks.cells.splice import Forwarding
from benchmarks.cells.video import VideoIntake
from benchmarks.cells.viewers import Viewers
from benchmarks.cells.window import LongLink, SlowReader
from benchmarks.disk import DEFAULT_DISK
from benchmarks.roster import queues_for, role_of
from benchmarks.systems.streams import keepers_for, replicated_for
from rbmq._bench.cells import Cell, Request, RoundTrip, Throughput
from rbmq._bench.system import System

KIB = 1024
TRIP_BYTES = 34
SIZES = (8, 32, KIB, 8 * KIB, 32 * KIB, 512 * KIB)
SUBSCRIBER_COUNTS = (0, 1, 2, 4)
FLOW_SIZES = (32, 8 * KIB)
SPLICE_SIZES = (KIB, 32 * KIB, 512 * KIB)
GROWTH = {
    "subscribers": (1, 10, 100, 1000),
    "publishers": (1, 10, 100),
    "topics": (1, 100, 10_000, 100_000, 1_000_000),
}
IDLE_TRIP = RoundTrip(TRIP_BYTES)
# The slowest peer sets these rates. The second cell is the thesis's, at a hundredth of its rate.
FIXED_RATES = (FixedRate(32, 1, 2000), FixedRate(8 * KIB, 4, 500))
LIGHT_LOAD = LoadedTrip(TRIP_BYTES, 1000)
# The thesis's 100,000 messages a second, which only RBMQ and ZeroMQ can echo one by one.
HEAVY_LOAD = LoadedTrip(TRIP_BYTES, 50_000)
LONG_LINK = LongLink(KIB, 20)
SLOW_READER = SlowReader(KIB, 20_000)
CLAIMS = (Claim(floods=False), Claim(floods=True))
DURABLE = Durable(100)
AGAINST_DISK = AgainstDisk(32 * KIB)
UNLOGGED = Unlogged(32)
# With the half file that ends each, these are about 0.24 and 2.4 GB.
SMALL_LOG, LARGE_LOG = LogSize("a log", 3), LogSize("ten times the log", 35)
JOB_RATES = [kind(workers) for kind in (Drain, Live) for workers in (1, 4)]
FAIRNESS = [Fairness(seed) for seed in range(3)]
BACKLOG = Backlog(1_000_000)
ENCRYPTED, WATCHED, CROWD = Encrypted(32), Watched(32), Idle(10_000)
ENCRYPTED_BULK = {size: Encrypted(size) for size in (KIB, 32 * KIB)}
# The load of 1,000 streams in real time, from 100 that run ten times as fast.
VIDEO = VideoIntake(streams=100, rate=500)
# Redis's intake then takes about 40% of the server, as at the thesis's 20 Gbit/s.
VIEWERS = Viewers(VIDEO, share=0.2)
MARKET = {count: MarketFeed(count) for count in (1, 5, 10)}
KILLED, STOPPED, ROLLING = Failover("SIGKILL"), Failover("SIGTERM"), RollingRestart()
THROUGH_LEADER = Replicated(DURABLE.size, "leader")
THROUGH_FOLLOWER = Replicated(DURABLE.size, "follower")
CROSSING = Crossing(100)
ONE_READER, MANY_READERS = FollowerReaders(1), FollowerReaders(1000)
NATS_FLOODS = [
    NatsFlood(size, subscribers, client)
    for client in ("bare", "library", "python")
    for size in (32, KIB)
    for subscribers in (1, 4)
]

_QUICK_LOGS = (
    replace(SMALL_LOG, files=1, tail=8 << 20),
    replace(LARGE_LOG, files=11, tail=8 << 20),
)
_QUICK_SHARE = 0.2
_QUICK_SIZES = (8, 32, 8 * KIB, 512 * KIB)


class Entry(NamedTuple):
    """A cell, the length of one run, and the systems that it is for."""

    cell: Cell
    seconds: float
    admits: Callable[[System], bool] = lambda system: role_of(system) not in ("aio", "limit")

    def runs_on(self, system: System) -> bool:
        return self.admits(system) and self.cell.suits(system)


_LOADED = Entry(
    HEAVY_LOAD,
    1.0,
    lambda system: system.name == "zeromq" or role_of(system) not in ("aio", "peer"),
)


def anywhere(*cells: Cell) -> list[Entry]:
    """Runs of a second, on every system that the cells suit."""
    return [Entry(cell, 1.0, lambda system: True) for cell in cells]


# What `--cells` takes, apart from sizes.
NAMED = {
    "rtt": anywhere(IDLE_TRIP),
    "request": anywhere(Request(TRIP_BYTES)),
    "loaded": [_LOADED],
    "topics": anywhere(Growth(), Growth(topics=100_000)),
    "flow": anywhere(*map(FlowControl, FLOW_SIZES)),
    "far": [Entry(LONG_LINK, 8.0, lambda system: role_of(system) == "tcp")],
    "slow": [Entry(SLOW_READER, 4.0, lambda system: role_of(system) == "tcp")],
    "claim": [Entry(cell, 1.6, lambda system: role_of(system) == "shm") for cell in CLAIMS],
    "tls": [
        Entry(cell, 3.0, lambda system: role_of(system) in ("tcp", "peer"))
        for cell in ENCRYPTED_BULK.values()
    ],
    "waiting": anywhere(Waiting()),
}


def _targets(quick: bool) -> Iterator[Entry]:
    floods = [(32, 1), (32, 4), (KIB, 1), (32 * KIB, 1), (512 * KIB, 1)]
    yield from anywhere(*(Throughput(*flood) for flood in floods))
    for name in ("rtt", "request", "topics", "claim"):
        yield from NAMED[name]


def _sizes(quick: bool) -> Iterator[Entry]:
    for subscribers in SUBSCRIBER_COUNTS:
        for size in _QUICK_SIZES if quick else SIZES:
            yield Entry(Throughput(size, subscribers), 0.25)


def _load(quick: bool) -> Iterator[Entry]:
    # A peer that polls uses a whole core at any rate.
    for cell in FIXED_RATES:
        yield Entry(cell, 0.5, lambda system: role_of(system) not in ("aio", "limit", "local peer"))
    yield Entry(IDLE_TRIP, 0.75, lambda system: role_of(system) != "aio")
    yield Entry(LIGHT_LOAD, 2.0)
    yield _LOADED


def _flow(quick: bool) -> Iterator[Entry]:
    for size in FLOW_SIZES:
        yield Entry(FlowControl(size), 5.0, lambda system: role_of(system) == "tcp")
    yield from NAMED["far"]
    yield from NAMED["slow"]


def _splice(quick: bool) -> Iterator[Entry]:
    for size in SPLICE_SIZES:
        for spliced in (True, False):
            yield Entry(Forwarding(size, spliced), 0.3)


def _growth(quick: bool) -> Iterator[Entry]:
    cells = [Growth(**{what: count}) for what, counts in GROWTH.items() for count in counts]
    for cell in dict.fromkeys(cells):
        yield Entry(cell, 0.5)


def _logs(quick: bool) -> Iterator[Entry]:
    yield Entry(DURABLE, 1.0)
    yield Entry(AGAINST_DISK, 0.75)
    for size in (DURABLE.size, AGAINST_DISK.size):
        yield Entry(Replay(size), 0.3)
    yield Entry(UNLOGGED, 1.2)
    for cell in _QUICK_LOGS if quick else (SMALL_LOG, LARGE_LOG):
        yield Entry(cell, 1.0, lambda system: role_of(system) == "tcp")


def _queues(quick: bool) -> Iterator[Entry]:
    for cell in JOB_RATES[:1] if quick else JOB_RATES:
        yield Entry(cell, 0.5)
    yield Entry(FAIRNESS[0], 0.0, lambda system: not quick or role_of(system) == "tcp")
    if not quick:
        others: list[Cell] = [*FAIRNESS[1:], BACKLOG]
        for other in others:
            yield Entry(other, 0.0, lambda system: role_of(system) == "tcp")


def _operation(quick: bool) -> Iterator[Entry]:
    yield from NAMED["tls"]
    cells: list[Cell] = [ENCRYPTED, WATCHED]
    lengths: dict[Cell, float] = dict.fromkeys(cells, 3.0)
    # Heartbeats come every third of peer_timeout, so this sees two rounds of them.
    for cell, seconds in (lengths | {Besieged(): 0.0} | ({} if quick else {CROWD: 6.7})).items():
        yield Entry(cell, seconds, lambda system: role_of(system) == "tcp")
    yield Entry(Waiting(), 6.7, lambda system: role_of(system) in ("tcp", "aio"))


def _applications(quick: bool) -> Iterator[Entry]:
    yield Entry(replace(VIDEO, streams=20) if quick else VIDEO, 3.0)
    yield Entry(replace(VIEWERS, intake=replace(VIDEO, streams=20)) if quick else VIEWERS, 3.0)
    # One pause of the machine decides a run's mean, so the median needs many short runs.
    for cell in list(MARKET.values()) * (1 if quick else 3):
        yield Entry(cell, 0.8)


def _cluster(quick: bool) -> Iterator[Entry]:
    def ours(system: System) -> bool:
        return role_of(system) == "tcp"

    # These come one after the other, since their rates are set against each other.
    yield Entry(DURABLE, 1.0, ours)
    yield Entry(THROUGH_FOLLOWER, 1.0, ours)
    yield Entry(THROUGH_LEADER, 1.0, lambda system: role_of(system) in ("tcp", "peer"))
    lengths: dict[Cell, float] = {CROSSING: 2.0, KILLED: 0.2, STOPPED: 0.2}
    if not quick:
        lengths |= {ROLLING: 0.2, ONE_READER: 0.0, MANY_READERS: 0.0}
        lengths[Replicated(DURABLE.size, "outsider")] = 1.0
    for cell, seconds in lengths.items():
        yield Entry(cell, seconds, ours)


def _nats(quick: bool) -> Iterator[Entry]:
    return (Entry(cell, 1.0) for cell in NATS_FLOODS if not quick or cell.client == "bare")


SUITES = {
    "targets": _targets,
    "sizes": _sizes,
    "load": _load,
    "flow": _flow,
    "splice": _splice,
    "growth": _growth,
    "logs": _logs,
    "queues": _queues,
    "operation": _operation,
    "applications": _applications,
    "cluster": _cluster,
    "nats": _nats,
}


def plan_of(
    suite: str,
    systems: Sequence[System],
    quick: bool,
    seconds: float | None,
    disk: Path = DEFAULT_DISK,
) -> list[tuple[Cell, System, float]]:
    """One round of a suite, in which the systems take turns at each cell."""
    share = _QUICK_SHARE if quick else 1
    if suite == "logs":
        systems = [keeper for system in systems for keeper in keepers_for(system)]
    if suite == "cluster":
        systems = [each for system in systems for each in replicated_for(system)]
    if suite == "queues":
        systems = [queue for system in systems for queue in queues_for(system, disk)]
    return [
        (_on(disk, entry.cell), system, entry.seconds * share if seconds is None else seconds)
        for entry in SUITES[suite](quick)
        for system in systems
        if entry.runs_on(system)
    ]


def _on(disk: Path, cell: Cell) -> Cell:
    return replace(cell, disk=disk) if isinstance(cell, OnDisk) else cell
