"""The tables of a frame, each with its most interesting rows first."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from rbmq._wire.cluster_health import ShardHealth, health_of
from rbmq.cli._top.figures import amount, size, span
from rbmq.cli._top.rates import Entry, groups_of

ALARM, WARNING = "bold red", "yellow"
# More than any screen has room for.
_MOST_LISTED = 50
_NEAR = 0.7


class Row(NamedTuple):
    """A name, figures, and a remark."""

    cells: list[str]
    style: str = ""


class Section(NamedTuple):
    headings: list[str]
    total: int
    rows: Iterator[Row]
    """Made on demand, since few of them may fit."""
    style: str = "reverse"


def sections_of(stats: Entry, rates: Entry | None) -> list[Section]:
    def with_rates(kind: str) -> list[Entry]:
        found = rates[kind] if rates else [{}] * len(stats[kind])
        return [each | {"rate": rate} for each, rate in zip(stats[kind], found, strict=True)]

    publishers, logs = with_rates("publishers"), with_rates("logs")
    held: dict[int, list[Entry]] = {}
    for each in sorted(publishers, key=lambda each: -each["held_for"]):
        if each["held_by"] is not None:
            held.setdefault(each["held_by_id"], []).append(each)
    sections = [
        _holds(list(held.values())),
        *(_cluster(stats["cluster"]) if "cluster" in stats else ()),
        _tenants(with_rates("tenants") if "tenants" in stats else []),
        _publishers(publishers),
        _subscribers(with_rates("subscribers"), held),
        _logs(logs),
        _queues(logs),
        _consumers(stats["logs"]),
    ]
    return [section for section in sections if section.total]


def _holds(groups: list[list[Entry]]) -> Section:
    def row(held: list[Entry]) -> Row:
        whom = ", ".join(map(_label, held[:_MOST_LISTED]))
        whom = whom if len(held) == 1 else f"{len(held):,} publishers: {whom}"
        return Row([held[0]["held_by"], span(held[0]["held_for"]), whom], ALARM)

    headings = ["SLOW SUBSCRIBER", "for", "holds back"]
    return Section(headings, len(groups), map(row, groups), f"{ALARM} reverse")


def _cluster(cluster: Entry) -> list[Section]:
    shards = health_of(cluster)
    return [_brokers(cluster, shards), _ailing(cluster, [s for s in shards if not s.is_whole])]


def _brokers(cluster: Entry, shards: list[ShardHealth]) -> Section:
    leads = Counter(shard.leader for shard in shards)
    in_sync = Counter(id for shard in shards for id in shard.in_sync)
    behind = Counter(id for shard in shards for id in shard.behind)

    def row(broker: Entry) -> Row:
        id = broker["id"]
        figures = (amount(counts[id]) for counts in (leads, in_sync, behind))
        note = " (this one)" if id == cluster["id"] else "" if broker["alive"] else " is dead"
        style = ALARM if not broker["alive"] else WARNING if behind[id] else ""
        return Row([broker["address"], *figures, id + note], style)

    def interest(broker: Entry) -> tuple[float, ...]:
        return not broker["alive"], behind[broker["id"]], broker["id"] == cluster["id"]

    brokers = sorted(cluster["brokers"], key=lambda each: each["address"])
    return _section(["BROKER", "leads", "in sync", "behind", "id"], brokers, interest, row)


def _ailing(cluster: Entry, shards: list[ShardHealth]) -> Section:
    addresses = {each["id"]: each["address"] for each in cluster["brokers"]}

    def row(shard: ShardHealth) -> Row:
        figures = map(amount, (shard.shard, len(shard.in_sync), shard.copies))
        behind = ", ".join(addresses.get(id, id) for id in shard.behind)
        remark = shard.state + (behind and f"; waits for {behind}")
        return Row([shard.log, *figures, remark], WARNING if shard.takes_messages else ALARM)

    ranked = sorted(shards, key=lambda each: (each.takes_messages, each.log, each.shard))
    return Section(
        ["SHARD OF", "shard", "in sync", "copies", "state"], len(ranked), map(row, ranked)
    )


def _tenants(tenants: list[Entry]) -> Section:
    def limits_near(each: Entry) -> list[str]:
        used = {
            "publish_rate": each["rate"].get("bytes_in", 0),
            "deliver_rate": each["rate"].get("bytes_out", 0),
            "max_memory": each["memory"],
            "max_disk": each["disk"],
            "max_connections": each["connections"],
        }
        limits = {key: limit for key, limit in each["limits"].items() if limit}
        return [
            f"{key} {used[key] / limit:.0%}"
            for key, limit in limits.items()
            if used[key] >= _NEAR * limit
        ]

    def row(each: Entry) -> Row:
        volumes = *map(each["rate"].get, ("bytes_in", "bytes_out")), each["memory"], each["disk"]
        figures, near = [*map(size, volumes), amount(each["connections"])], limits_near(each)
        return Row([each["name"] or "(default)", *figures, ", ".join(near)], WARNING * bool(near))

    def interest(each: Entry) -> tuple[float, ...]:
        return bool(limits_near(each)), each["rate"].get("bytes_in", 0), each["memory"]

    headings = ["TENANT", "in/s", "out/s", "memory", "disk", "clients", "near its limit"]
    return _section(headings, tenants, interest, row)


def _publishers(publishers: list[Entry]) -> Section:
    def row(each: Entry) -> Row:
        if each["held_by"] is None:
            return Row([*_traffic(each), "", ""])
        return Row([*_traffic(each), span(each["held_for"]), each["held_by"]], WARNING)

    def interest(each: Entry) -> tuple[float, ...]:
        return each["held_by"] is not None, each["rate"].get("messages", 0), each["backlog"]

    headings = ["PUBLISHER", "msg/s", "bytes/s", "backlog", "held for", "by"]
    return _section(headings, publishers, interest, row)


def _subscribers(subscribers: list[Entry], held: dict[int, list[Entry]]) -> Section:
    def row(each: Entry) -> Row:
        how = f"log {each['log']}" if each["log"] else each["on_slow"]
        if each.get("group"):
            how = f"queue {each['log']}/{each['group']}"
        remark = f"{how}: {' '.join(each['patterns'][:_MOST_LISTED])}"
        style = ALARM if each["id"] in held else WARNING if each["rate"].get("dropped") else ""
        return Row([*_traffic(each), amount(each["dropped"]), remark], style)

    def interest(each: Entry) -> tuple[float, ...]:
        dropping, receiving = (each["rate"].get(key, 0) for key in ("dropped", "messages"))
        return each["id"] in held, dropping, each["backlog"], receiving, each["dropped"]

    headings = ["SUBSCRIBER", "msg/s", "bytes/s", "backlog", "dropped", "takes"]
    return _section(headings, subscribers, interest, row)


def _logs(logs: list[Entry]) -> Section:
    def row(log: Entry) -> Row:
        kept = amount(log["next_offset"] - log["first_offset"])
        figures = [amount(log["rate"].get("next_offset")), size(log["bytes"]), kept]
        remark = log["error"] or " ".join(log["topics"])
        return Row([log["name"], *figures, remark], ALARM if log["error"] else "")

    def interest(log: Entry) -> tuple[float, ...]:
        return bool(log["error"]), log["rate"].get("next_offset", 0), log["bytes"]

    return _section(["LOG", "msg/s", "size", "messages", "topics"], logs, interest, row)


def _queues(logs: list[Entry]) -> Section:
    def row(group: Entry) -> Row:
        oldest = span(group["oldest_age"]) if group["oldest_age"] else "-"
        figures = [amount(group["waiting"]), oldest, amount(group["rate"].get("done"))]
        figures += [amount(group["retries"]), amount(group["dead"])]
        notes = [
            f"{amount(group[key])} {key.replace('_', ' ')}"
            for key in ("lost", "in_hand", "delayed")
            if group[key]
        ]
        remark = f"{amount(group['workers'])}{'; ' if notes else ''}{', '.join(notes)}"
        is_failing = group["dead"] or group["lost"] or group["rate"].get("retries")
        style = ALARM if is_deserted(group) else WARNING if is_failing else ""
        return Row([f"{group['log']}/{group['name']}", *figures, remark], style)

    def is_deserted(group: Entry) -> bool:
        return bool(group["waiting"]) and not group["workers"]

    def interest(group: Entry) -> tuple[float, ...]:
        return is_deserted(group), group["oldest_age"], group["dead"], group["rate"].get("done", 0)

    groups = [
        group | {"log": log["name"], "rate": rate}
        for log in logs
        for group, rate in zip(
            groups_of(log), log["rate"].get("groups") or itertools.repeat({}), strict=False
        )
    ]
    headings = ["QUEUE", "waiting", "oldest", "done/s", "retries", "dead", "workers"]
    return _section(headings, groups, interest, row)


def _consumers(logs: list[Entry]) -> Section:
    consumers = [each | {"log": log["name"]} for log in logs for each in log["consumers"]]
    return _section(
        ["CONSUMER", "lag", "log"],
        consumers,
        lambda each: (each["lag"],),
        lambda each: Row([each["name"], amount(each["lag"]), each["log"]]),
    )


def _section(
    headings: list[str],
    entries: Iterable[Entry],
    interest: Callable[[Entry], tuple[float, ...]],
    row: Callable[[Entry], Row],
) -> Section:
    ranked = sorted(entries, key=interest, reverse=True)
    return Section(headings, len(ranked), map(row, ranked))


def _traffic(client: Entry) -> list[str]:
    rate = client["rate"]
    figures = amount(rate.get("messages")), size(rate.get("bytes")), size(client["backlog"])
    return [_label(client), *figures]


def _label(client: Entry) -> str:
    name = str(client["name"] or client["peer"])
    return f"{client['tenant']}:{name}" if client.get("tenant") else name
