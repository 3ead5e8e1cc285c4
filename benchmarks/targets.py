"""The speed that RBMQ aims at, and the thesis's ratios, beside what was measured."""

import math
import operator
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.cells.flow import FlowControl
from benchmarks.cells.growth import Growth
from benchmarks.results import ANY_PEER, Results, divide
from benchmarks.suites import (
    AGAINST_DISK,
    BACKLOG,
    CLAIMS,
    CROSSING,
    CROWD,
    DURABLE,
    ENCRYPTED,
    ENCRYPTED_BULK,
    FAIRNESS,
    FIXED_RATES,
    FLOW_SIZES,
    HEAVY_LOAD,
    IDLE_TRIP,
    JOB_RATES,
    KIB,
    KILLED,
    LARGE_LOG,
    LIGHT_LOAD,
    LONG_LINK,
    MANY_READERS,
    MARKET,
    NATS_FLOODS,
    ONE_READER,
    ROLLING,
    SIZES,
    SLOW_READER,
    SMALL_LOG,
    STOPPED,
    THROUGH_FOLLOWER,
    THROUGH_LEADER,
    UNLOGGED,
    VIDEO,
    VIEWERS,
    WATCHED,
)
from rbmq._bench.cells import Cell, Throughput, size_name

_RATE = "messages_per_second"
_CPU = "broker_cpu_seconds_per_million"
_P50, _P99 = "round_trip_p50_us", "round_trip_p99_us"
_TESTS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}
_TRANSPORTS = {"tcp": "TCP", "shm": "Shared memory"}
_BASES = {
    "peer": "the peer",
    ANY_PEER: "the peer on one machine",
    "limit": "the relay",
    "tcp": "our TCP",
}
# The cell's label, the cell, the figure, whose it is, the test, and whose it is divided by.
_TARGETS: list[tuple[str, Cell, str, str, str, float, str]] = [
    ("32 B", Throughput(32), _RATE, "tcp", "≥", 9, "peer"),
    ("32 B", Throughput(32), _RATE, "shm", "≥", 1, "tcp"),
    ("32 B, 4 subscribers", Throughput(32, 4), _RATE, "tcp", "≥", 5, "peer"),
    ("1 KiB", Throughput(KIB), _RATE, "tcp", "≥", 4, "peer"),
    ("1 KiB", Throughput(KIB), _RATE, "shm", "≥", 8, ANY_PEER),
    ("32 KiB", Throughput(32 * KIB), _RATE, "tcp", "≥", 2.5, "peer"),
    ("32 KiB", Throughput(32 * KIB), _RATE, "shm", "≥", 2, ANY_PEER),
    ("512 KiB", Throughput(512 * KIB), _RATE, "tcp", "≥", 1.5, "peer"),
    ("512 KiB", Throughput(512 * KIB), _RATE, "tcp", "≥", 0.85, "limit"),
    ("512 KiB", Throughput(512 * KIB), _RATE, "shm", "≥", 1, ANY_PEER),
    ("Broker CPU per 32 B message", Throughput(32), _CPU, "tcp", "≤", 0.1, "peer"),
    ("Round trip, p50", IDLE_TRIP, _P50, "tcp", "≤", 0.45, "peer"),
    ("Round trip, p50", IDLE_TRIP, _P50, "shm", "≤", 0.7, "tcp"),
    ("Round trip, p50", IDLE_TRIP, _P50, "shm", "≤", 2.5, ANY_PEER),
]
_FLOW_COST_PERCENT = 3
# What ten times the log may multiply each figure by.
_LOG_GROWTH = [
    ("memory, writing", "writing_memory_megabytes", 1.1),
    ("memory, reading", "reading_memory_megabytes", 1.1),
    ("restart", "restart_ms", 1.5),
    ("seek by offset", "seek_offset_ms", 1.5),
    ("seek by time", "seek_time_ms", 1.5),
]

TARGET_HEADINGS = ["Cell", "Over", "Target", "Measured", "Met"]
THESIS_HEADINGS = ["Ratio", "Thesis, TCP", "Thesis, RDMA", "TCP", "Shared memory", "RDMA"]


def target_rows(targets: Results, load: Results, flow: Results) -> Iterator[list[str]]:
    for label, cell, figure, who, test, bound, base in _TARGETS:
        ratio = targets.ratio(who, base, cell, figure)
        yield _row(label, who, test, bound, _BASES[base], ratio)
    tail = divide(targets.best("tcp", IDLE_TRIP, _P99), targets.best("peer", IDLE_TRIP, _P50))
    yield _row("Round trip, p99", "tcp", "<", 1, "the peer's p50", tail)
    loaded = load.ratio("tcp", "zeromq", HEAVY_LOAD, _P99)
    yield _row(f"{HEAVY_LOAD.name.capitalize()}, p99", "tcp", "≤", 0.7, "ZeroMQ", loaded)
    for claim in CLAIMS:
        label, times = (
            f"{claim.name.capitalize()}, 16 MiB",
            targets.best("shm", claim, "times_small"),
        )
        yield _row(label, "shm", "≤", 2, "the time at 4 KiB", times)
    many, one = (targets.best("tcp", Growth(topics=count), _RATE) for count in (100_000, 1))
    yield _row("100,000 topics in turn", "tcp", "≥", 0.5, "one topic", divide(many, one))
    share = flow.best("tcp", LONG_LINK, "share_of_without")
    yield _row(LONG_LINK.name, "tcp", "≥", 0.8, "that with no delay", share)
    for what, figure, test, bound in (
        ("delay", "share_of_delay", "≤", 0.2),
        ("rate", "share_of_without", "≥", 0.9),
    ):
        label, share = f"Adaptive, a slow reader: {what}", flow.best("tcp", SLOW_READER, figure)
        yield _row(label, "tcp", test, bound, "a fixed window", share)
    for control in map(FlowControl, FLOW_SIZES):
        row = [f"F{control.name[1:]}", "TCP", f"costs < {_FLOW_COST_PERCENT}%"]
        cost = flow.best("tcp", control, "cost_percent")
        margin = flow.best("tcp", control, "cost_margin_percent")
        if cost is None or margin is None:
            yield [*row, "", "not measured"]
        else:
            # The median of n runs is about 1.25 / sqrt(n) as uncertain as one of them.
            margin *= min(1, 1.25 / math.sqrt(flow.repeats))
            verdict = "yes" if cost < _FLOW_COST_PERCENT else "no"
            doubt = ", within the margin" if abs(cost - _FLOW_COST_PERCENT) < margin else ""
            yield [*row, f"{cost:.1f}% ± {margin:.1f}", verdict + doubt]


def log_rows(logs: Results) -> Iterator[list[str]]:
    for who in _TRANSPORTS:
        ratio = logs.ratio(who, "peer", DURABLE, _RATE)
        yield _row("Durable, 100 B", who, "≥", 10, "the peer", ratio)
    for who in _TRANSPORTS:
        share = logs.best(who, AGAINST_DISK, "share_of_plain")
        yield _row("Durable, 32 KiB", who, "≥", 0.6, "a plain write", share)
    for who in _TRANSPORTS:
        share = logs.best(who, UNLOGGED, "share_of_without")
        yield _row("32 B beside a log", who, "≥", 0.95, "a broker with none", share)
    for label, figure, bound in _LOG_GROWTH:
        ratio = divide(*(logs.best("tcp", cell, figure) for cell in (LARGE_LOG, SMALL_LOG)))
        yield _row(f"Ten times the log: {label}", "tcp", "≤", bound, "the smaller", ratio)


def queue_rows(queues: Results) -> Iterator[list[str]]:
    for cell in JOB_RATES:
        for who in _TRANSPORTS:
            ratio = queues.ratio(who, "peer", cell, _RATE)
            yield _row(cell.name.capitalize(), who, "≥", 10, "the peer", ratio)
    for mix in FAIRNESS:
        ratio = queues.best("tcp", mix, "times_ideal")
        yield _row(mix.name.capitalize(), "tcp", "≤", 1.15, "the ideal", ratio)
    more, fewer = (
        queues.best("tcp", BACKLOG, figure)
        for figure in ("tenfold_memory_megabytes", "memory_megabytes")
    )
    # Two readings with the same backlog differ by up to a hundredth.
    yield _row("Ten million waiting: memory", "tcp", "≤", 1.01, "one million", divide(more, fewer))


def operation_rows(results: Results) -> Iterator[list[str]]:
    for label, cell, bound in (
        ("32 B with TLS", ENCRYPTED, 0.7),
        ("32 B with metrics", WATCHED, 0.95),
    ):
        share = results.best("tcp", cell, "share_of_without")
        yield _row(label, "tcp", "≥", bound, "the rate without", share)
    for size, bound in ((KIB, 3), (32 * KIB, 2)):
        label, flood = f"{size_name(size)} with TLS", ENCRYPTED_BULK[size]
        ratio = results.ratio("tcp", "peer", flood, _RATE)
        yield _row(label, "tcp", "≥", bound, "the peer, encrypted", ratio)
        share = results.best("tcp", flood, "share_of_without")
        yield _row(label, "tcp", "≥", 0.45, "the rate without", share)
    for label, figure, limit, base in (
        ("memory", "kibibytes_per_subscriber", 128, "128 KiB each"),
        ("CPU", "broker_cpu_percent", 5, "5% of a core"),
    ):
        share = divide(results.best("tcp", CROWD, figure), limit)
        yield _row(f"{CROWD.name}: {label}", "tcp", "<", 1, base, share)


def application_rows(results: Results) -> Iterator[list[str]]:
    for who in _TRANSPORTS:
        ratio = results.ratio(who, "redis", VIDEO, "delivery_cpu_us_per_chunk")
        yield _row("Video: a delivery server's CPU", who, "≤", 0.46, "Redis", ratio)
        ratio = results.ratio(who, "redis", VIEWERS, "viewer_gigabits_per_second")
        yield _row("Video: viewers served", who, "≥", 1.27, "Redis", ratio)
    label, mean = "Exchange feed: mean latency with 5", "latency_mean_us"
    for who in _TRANSPORTS:
        five, one = (results.best(who, MARKET[count], mean) for count in (5, 1))
        yield _row(label, who, "≤", 3, "that with 1", divide(five, one))
        yield _row(label, who, "≤", 0.2, "the peer", results.ratio(who, "peer", MARKET[5], mean))


def cluster_rows(results: Results) -> Iterator[list[str]]:
    for cell, seconds in ((KILLED, 5), (STOPPED, 0.5)):
        for role in ("leader", "follower"):
            pause = results.best("tcp", cell, f"pause_through_{role}_ms")
            yield _pause_row(f"Pause after {cell.name}, through the {role}", seconds, pause)
    pause = results.best("tcp", ROLLING, "longest_pause_ms")
    yield _pause_row("Pause in a rolling restart that lost and repeated nothing", 0.5, pause)
    peer, single = results.best("peer", THROUGH_LEADER, _RATE), results.best("tcp", DURABLE, _RATE)
    for flood in (THROUGH_LEADER, THROUGH_FOLLOWER):
        label, rate = f"T{flood.name[1:]}", results.best("tcp", flood, _RATE)
        yield _row(label, "tcp", "≥", 10, "the peer", divide(rate, peer))
        yield _row(label, "tcp", "≥", 0.3, "a lone broker", divide(rate, single))
    share = results.best("tcp", CROSSING, "share_of_without")
    yield _row(f"Live, {CROSSING.name}", "tcp", "≥", 0.5, "a lone broker", share)
    many, one = (
        results.best("tcp", each, "leader_bytes_per_message") for each in (MANY_READERS, ONE_READER)
    )
    # The same messages can fall into more batches, each with its header.
    label = f"{MANY_READERS.name}: the leader's bytes"
    yield _row(label, "tcp", "≤", 1.05, "one reader", divide(many, one))


def nats_rows(results: Results) -> Iterator[list[str]]:
    for cell in NATS_FLOODS:
        if cell.client != "python":
            rate, cpu = (results.ratio("tcp", "nats", cell, figure) for figure in (_RATE, _CPU))
            yield _row(cell.name, "tcp", "≥", 1.5, "nats-server", rate)
            yield _row(f"{cell.name}: broker CPU", "tcp", "≤", 0.5, "nats-server", cpu)


def _pause_row(label: str, most: float, milliseconds: float | None) -> list[str]:
    row = [label, _TRANSPORTS["tcp"], f"≤ {most:g} s"]
    if (seconds := divide(milliseconds, 1000)) is None:
        return [*row, "", "not measured"]
    return [*row, f"{seconds:#.3g} s", "yes" if seconds <= most else "no"]


def _row(
    label: str, who: str, test: str, bound: float, base: str, ratio: float | None
) -> list[str]:
    row = [label, _TRANSPORTS[who], f"{test} {bound:g} times {base}"]
    if ratio is None:
        return [*row, "", "not measured"]
    return [*row, f"{ratio:#.3g}", "yes" if _TESTS[test](ratio, bound) else "no"]


def thesis_rows(sizes: Results, load: Results, flow: Results) -> Iterator[list[str]]:
    """The thesis's figures are from section 4.5 of Hoang (2019)."""

    def by_size(subscribers: int, peer: str, who: str) -> Iterator[float]:
        cells = (Throughput(size, subscribers) for size in SIZES)
        return filter(None, (sizes.ratio(who, peer, cell, _RATE) for cell in cells))

    def at_best(subscribers: int, peer: str, who: str) -> float | None:
        return max(by_size(subscribers, peer, who), default=None)

    def at_worst(subscribers: int, peer: str, who: str) -> float | None:
        return min(by_size(subscribers, peer, who), default=None)

    def kept(who: str) -> float | None:
        return divide(*(sizes.best(who, Throughput(32, count), _RATE) for count in (4, 0)))

    def cpu(peer: str, who: str) -> float | None:
        return load.ratio(who, peer, FIXED_RATES[1], _CPU)

    def trip(peer: str, who: str) -> float | None:
        return load.ratio(who, peer, LIGHT_LOAD, _P50)

    def flow_control(who: str) -> float | None:
        cost = flow.best(who, FlowControl(8 * KIB), "cost_percent")
        return None if cost is None else cost / 100

    rows: list[tuple[str, str, str, Callable[[str], float | None]]] = [
        ("Rate to Redis's, no subscriber, worst size", "0.81", "", partial(at_worst, 0, "redis")),
        ("Rate to Redis's, no subscriber, best size", "", "1.7", partial(at_best, 0, "redis")),
        ("Rate to Redis's, 4 subscribers, worst size", "0.85", "", partial(at_worst, 4, "redis")),
        ("Rate to Redis's, 4 subscribers, best size", "", "1.7", partial(at_best, 4, "redis")),
        (
            "Rate to RabbitMQ's, 4 subscribers, best size",
            "1.9",
            "3.7",
            partial(at_best, 4, "rabbitmq"),
        ),
        ("Rate with 4 subscribers to that with none, 32 B", "0.21", "", kept),
        ("Broker CPU to Redis's, 8 KiB, 4 subscribers", "1.14", "0.17", partial(cpu, "redis")),
        ("Broker CPU to RabbitMQ's, likewise", "0.67", "0.10", partial(cpu, "rabbitmq")),
        ("Round trip p50 under load to Redis's", "1.26", "0.53", partial(trip, "redis")),
        ("Round trip p50 under load to RabbitMQ's", "0.44", "0.19", partial(trip, "rabbitmq")),
        ("Share that flow control costs, 8 KiB", "0.10", "", flow_control),
    ]
    for label, tcp, rdma, ours in rows:
        values = map(ours, ("tcp", "shm", "rdma"))
        yield [label, tcp, rdma, *("" if value is None else f"{value:.2f}" for value in values)]
