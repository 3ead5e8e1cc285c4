"""The broker's statistics as Prometheus metrics, in a number of series that no client can raise."""

import heapq
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rbmq._wire.cluster_health import ShardHealth, health_of
from rbmq._wire.control import MAX_NAME
from rbmq.broker._monitoring.drops import Name
from rbmq.broker._tenants import full_name

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_NAMED = 100

_Entry: TypeAlias = dict[str, Any]
_Series: TypeAlias = Iterable[tuple[tuple[str, ...], float]]
_Drops: TypeAlias = list[tuple[Name, int]]

# An address in its place would be a new series with every connection.
_UNNAMED = "(unnamed)"
_TOTALS = {
    "messages_in": ("messages_in", "Messages routed, matched or not."),
    "bytes_in": ("bytes_in", "Bytes of payload routed."),
    "messages_out": ("messages_out", "Messages queued for subscribers, once for each."),
    "bytes_out": ("bytes_out", "Bytes of payload queued for subscribers."),
    "unmatched": ("messages_unmatched", "Messages that went to nobody and to no log."),
    "dropped": ("messages_dropped", "Messages skipped for want of room, or of a group's members."),
    "expired": ("messages_expired", "Messages passed over for their ttl, once for each receiver."),
    "blocked_seconds": ("blocked_seconds", "Time held back, summed over publishers' buffers."),
}
_OF_A_TENANT = {
    "memory": ("memory_bytes", "What its buffers are charged."),
    "disk": ("disk_bytes", "What its logs have on this broker's disk."),
    "connections": ("connections", "Its clients that are connected."),
}
_OF_A_LOG: dict[str, tuple[str, Callable[[_Entry], float]]] = {
    "size_bytes": ("What the log has on disk.", lambda log: log["bytes"]),
    "first_offset": ("The oldest offset that is kept.", lambda log: log["first_offset"]),
    "next_offset": ("The offset of the next message.", lambda log: log["next_offset"]),
    "troubled": ("1 while it cannot write or remove a file.", lambda log: bool(log["error"])),
    "consumers": ("Consumers that have committed.", lambda log: log["consumer_count"]),
    "lag_messages": ("The lags of its consumers, summed.", lambda log: log["total_lag"]),
    "lag_max_messages": ("The largest of those lags.", lambda log: max(_lags(log), default=0)),
    "waiting_jobs": ("Waiting jobs, summed over its groups.", lambda log: _sum(log, "waiting")),
    "dead_jobs": ("Dead jobs, summed over its groups.", lambda log: _sum(log, "dead")),
}
# For each key of a group's entry: its metric, and by which key the groups to report are chosen.
# A group with no workers matters most when it has the most jobs, and so the two go together.
_OF_A_QUEUE = {
    "waiting": ("waiting_jobs", "Unfinished jobs that no worker has.", "waiting"),
    "delayed": ("delayed_jobs", "Waiting jobs whose retry is not yet due.", "waiting"),
    "in_hand": ("in_hand_jobs", "Jobs that workers have not answered.", "waiting"),
    "workers": ("workers", "Workers that are connected.", "waiting"),
    "done": ("done_jobs_total", "Jobs that were acknowledged.", "waiting"),
    "retries": ("retries_total", "Attempts that failed and were to be repeated.", "waiting"),
    "oldest_age": ("oldest_age_seconds", "The age of the oldest waiting job.", "oldest_age"),
    "dead": ("dead_jobs", "Jobs that are dead.", "dead"),
    "lost": ("lost_jobs_total", "Jobs that retention removed undone.", "lost"),
}
_SHARDS: dict[str, tuple[str, Callable[[ShardHealth], bool]]] = {
    "shards": ("The log's shards.", lambda shard: True),
    "shards_without_leader": ("Shards that no broker leads.", lambda shard: not shard.leader),
    "shards_under_replicated": (
        "Shards with a copy out of sync.",
        lambda shard: bool(shard.behind),
    ),
    "shards_below_two_in_sync": (
        "Shards with too few copies in sync to commit.",
        lambda shard: shard.is_below_two,
    ),
}


def exposition(stats: _Entry, drops: _Drops) -> bytes:
    """They are those of `Server.stats`, with `MOST_NAMED` consumers, and `Server.drops()`."""
    registry = CollectorRegistry()
    registry.register(_Snapshot(stats, drops))
    ProcessCollector(registry=registry)
    return generate_latest(registry)


def plain(text: str) -> str:
    """Spell out what is not printable. The format itself escapes too little for a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class _Snapshot(Collector):
    def __init__(self, stats: _Entry, drops: _Drops) -> None:
        self._stats, self._drops = stats, drops

    def collect(self) -> Iterator[Metric]:
        for part in (_totals, _tenants, _backlogs, _holds, _logs, _queues):
            yield from part(self._stats)
        yield _subscriber_drops(self._stats, self._drops)
        if "cluster" in self._stats:
            yield from _cluster(self._stats["cluster"])


def _totals(stats: _Entry) -> Iterator[Metric]:
    for key, (name, meaning) in _TOTALS.items():
        yield CounterMetricFamily(f"rbmq_{name}", meaning, stats[key])
    refusals = (((reason,), count) for reason, count in stats["refused"].items())
    yield _counter("refusals", "What was refused.", ["reason"], refusals)
    roles = (((role,), count) for role, count in stats["roles"].items())
    yield _gauge("connections", "Clients that are connected.", ["role"], roles)
    yield GaugeMetricFamily("rbmq_memory_bytes", "What all buffers are charged.", stats["memory"])
    yield GaugeMetricFamily("rbmq_max_memory_bytes", "The limit on that.", stats["max_memory"])


def _tenants(stats: _Entry) -> Iterator[Metric]:
    tenants = {each["name"] or "default": each for each in stats["tenants"]}
    for make, table, ending in (_counter, _TOTALS, "_total"), (_gauge, _OF_A_TENANT, ""):
        for key, (name, meaning) in table.items():
            series = (((tenant,), its[key]) for tenant, its in tenants.items())
            yield make(f"tenant_{name}{ending}", meaning, ["tenant"], series)
    for make, key, name, label, meaning in (
        (_counter, "refused", "refusals_total", "reason", "What was refused."),
        (_gauge, "limits", "limit", "limit", "Each limit that it has."),
    ):
        pairs = (((t, k), v) for t, its in tenants.items() for k, v in its[key].items())
        given = (pair for pair in pairs if pair[1] is not None)
        yield make(f"tenant_{name}", meaning, ["tenant", label], given)


def _backlogs(stats: _Entry) -> Iterator[Metric]:
    backlogs = {
        (role,): [client["backlog"] for client in stats[f"{role}s"]]
        for role in ("publisher", "subscriber")
    }
    sums = ((role, sum(sizes)) for role, sizes in backlogs.items())
    yield _gauge("backlog_bytes", "The backlogs of all clients, summed.", ["role"], sums)
    maxima = ((role, max(sizes, default=0)) for role, sizes in backlogs.items())
    yield _gauge("backlog_max_bytes", "The largest backlog of one client.", ["role"], maxima)
    yield _gauge(
        "subscriber_backlog_bytes",
        f"What subscribers of this name have yet to take; the {MOST_NAMED} largest.",
        ["subscriber"],
        _largest(
            (((_name(each),), each["backlog"]) for each in stats["subscribers"]), operator.add
        ),
    )
    yield _gauge(
        "group_backlog_bytes",
        f"What the members of this group have yet to receive; the {MOST_NAMED} largest.",
        ["group"],
        _largest((((_name(each),), each["backlog"]) for each in stats["groups"]), operator.add),
    )


def _holds(stats: _Entry) -> Iterator[Metric]:
    names = {each["id"]: _name(each) for each in stats["subscribers"]}
    holds = [
        ((_name(each), names.get(each["held_by_id"], _UNNAMED)), each["held_for"])
        for each in stats["publishers"]
        if each["held_by"] is not None
    ]
    longest = max((seconds for _, seconds in holds), default=0)
    yield GaugeMetricFamily("rbmq_held_publishers", "Publishers held back now.", len(holds))
    yield GaugeMetricFamily("rbmq_held_max_seconds", "The longest of those waits.", longest)
    yield _gauge(
        "held_seconds",
        f"How long the subscriber has held the publisher back; the {MOST_NAMED} longest.",
        ["publisher", "subscriber"],
        _largest(holds, max),
    )


def _logs(stats: _Entry) -> Iterator[Metric]:
    logs = stats["logs"]
    for name, (meaning, figure) in _OF_A_LOG.items():
        series = (((log["name"],), figure(log)) for log in logs)
        yield _gauge(f"log_{name}", meaning, ["log"], series)
    lags = (
        ((log["name"], consumer["name"]), consumer["lag"])
        for log in logs
        for consumer in log["consumers"]
    )
    yield _gauge(
        "consumer_lag_messages",
        f"Messages after the consumer's last commit; the {MOST_NAMED} largest.",
        ["log", "consumer"],
        _largest(lags, max),
    )


def _queues(stats: _Entry) -> Iterator[Metric]:
    groups = [group | {"log": log["name"]} for log in stats["logs"] for group in log["groups"]]
    chosen = {
        key: heapq.nlargest(MOST_NAMED, groups, key=operator.itemgetter(key, "in_hand", "done"))
        for key in {key for _, _, key in _OF_A_QUEUE.values()}
    }
    for key, (name, meaning, rank) in _OF_A_QUEUE.items():
        series = (((each["log"], each["name"]), each[key]) for each in chosen[rank])
        combine = max if key == "oldest_age" else operator.add
        make = _counter if name.endswith("_total") else _gauge
        yield make(f"queue_{name}", meaning, ["log", "group"], _spelt_out(series, combine))


def _cluster(cluster: _Entry) -> Iterator[Metric]:
    alive = sum(broker["alive"] for broker in cluster["brokers"])
    states = [(("alive",), alive), (("dead",), len(cluster["brokers"]) - alive)]
    yield _gauge("cluster_brokers", "The brokers of the cluster.", ["state"], states)
    yield GaugeMetricFamily(
        "rbmq_cluster_etcd_reachable",
        "1 while this broker reaches etcd.",
        cluster["etcd_reachable"],
    )
    shards = health_of(cluster)
    led = ("Shards that this broker leads.", lambda shard: shard.leader == cluster["id"])
    for name, (meaning, counts) in (_SHARDS | {"shards_led": led}).items():
        series = (((shard.log,), int(counts(shard))) for shard in shards)
        yield _gauge(f"cluster_{name}", meaning, ["log"], _spelt_out(series, operator.add))
    yield CounterMetricFamily(
        "rbmq_cluster_bytes_fed", "Bytes of logs sent to followers.", cluster["bytes_fed"]
    )
    yield CounterMetricFamily(
        "rbmq_cluster_messages_crossed",
        "Live messages sent to other brokers, once for each.",
        cluster["messages_crossed"],
    )


def _subscriber_drops(stats: _Entry, drops: _Drops) -> Metric:
    """One that may drop starts at 0, since Prometheus sees no increase in a series' first value."""
    counts = [((full_name(tenant, name or _UNNAMED),), count) for (tenant, name), count in drops]
    droppers = (each for each in stats["subscribers"] if each["on_slow"] in ("drop", "drop_oldest"))
    counts += [((_name(each),), 0) for each in droppers]
    series = itertools.islice(_merged(counts, operator.add), MOST_NAMED)
    meaning = f"Messages skipped for subscribers of this name; the {MOST_NAMED} latest to drop."
    return _counter(
        "subscriber_dropped_total", meaning, ["subscriber"], _spelt_out(series, operator.add)
    )


def _sum(log: _Entry, key: str) -> int:
    return sum(group[key] for group in log["groups"])


def _lags(log: _Entry) -> Iterable[int]:
    return (consumer["lag"] for consumer in log["consumers"])


def _name(client: _Entry) -> str:
    return full_name(client["tenant"] or "", client["name"] or _UNNAMED)


def _gauge(name: str, meaning: str, labels: list[str], series: _Series) -> Metric:
    return _filled(GaugeMetricFamily(f"rbmq_{name}", meaning, labels=labels), series)


def _counter(name: str, meaning: str, labels: list[str], series: _Series) -> Metric:
    return _filled(CounterMetricFamily(f"rbmq_{name}", meaning, labels=labels), series)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, series: _Series) -> Metric:
    for values, figure in series:
        family.add_metric(values, figure)
    return family


def _largest(series: _Series, combine: Callable[[float, float], float]) -> _Series:
    """Names that are equal share a series."""
    kept = heapq.nlargest(MOST_NAMED, _merged(series, combine), key=operator.itemgetter(1))
    return _spelt_out(kept, combine)


def _spelt_out(series: _Series, combine: Callable[[float, float], float]) -> _Series:
    """Names that become equal by that share a series."""
    spelt = ((tuple(plain(name[:MAX_NAME]) for name in names), figure) for names, figure in series)
    return _merged(spelt, combine)


def _merged(series: _Series, combine: Callable[[float, float], float]) -> _Series:
    merged: dict[tuple[str, ...], float] = {}
    for names, figure in series:
        merged[names] = combine(merged[names], figure) if names in merged else figure
    return merged.items()
