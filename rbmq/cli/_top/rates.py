"""What has changed between two readings of one broker's statistics, per second."""

from collections.abc import Iterable
from typing import Any, TypeAlias

Entry: TypeAlias = dict[str, Any]

_TOTALS = (
    "messages_in",
    "bytes_in",
    "messages_out",
    "bytes_out",
    "unmatched",
    "dropped",
    "blocked_seconds",
)
_COUNTS = {
    "publishers": ("messages", "bytes"),
    "subscribers": ("messages", "bytes", "dropped"),
}
_OF_A_GROUP = ("done", "retries")


def rates_between(before: Entry, after: Entry, seconds: float) -> Entry:
    """It has the keys and the order of `after`. What `before` lacks has come since, from 0."""
    rates = _rates(before, after, _TOTALS, seconds)
    publishers = max(len(before["publishers"]), len(after["publishers"]), 1)
    rates["blocked_share"] = min(1.0, rates["blocked_seconds"] / publishers)
    for kind, keys in _COUNTS.items():
        known = {each["id"]: each for each in before[kind]}
        rates[kind] = [
            {"id": each["id"]} | _rates(known.get(each["id"], {}), each, keys, seconds)
            for each in after[kind]
        ]
    tenants = {each["name"]: each for each in before.get("tenants", [])}
    rates["tenants"] = [
        {"name": each["name"]} | _rates(tenants.get(each["name"], {}), each, _TOTALS, seconds)
        for each in after.get("tenants", [])
    ]
    shards = {shard["id"]: shard for log in before["logs"] for shard in _shards_of(log)}
    if "cluster" in after:
        keys = ("bytes_fed", "messages_crossed")
        rates["cluster"] = _rates(before["cluster"], after["cluster"], keys, seconds)
        # A shard that the broker has just begun to lead brings its counts with it.
        shards = {shard["id"]: shard for log in after["logs"] for shard in _shards_of(log)} | shards
    rates["logs"] = [_rates_of_log(shards, log, seconds) for log in after["logs"]]
    return rates


def _rates_of_log(before: dict[str, Entry], log: Entry, seconds: float) -> Entry:
    """Shard by shard, since the sums of a log jump when a shard changes its leader."""
    appended = 0.0
    groups = {each["name"]: dict.fromkeys(_OF_A_GROUP, 0.0) for each in groups_of(log)}
    for shard in _shards_of(log):
        old = before.get(shard["id"], {})
        appended += _rates(old, shard, ["next_offset"], seconds)["next_offset"]
        known = {each["name"]: each for each in groups_of(old)}
        for each in groups_of(shard):
            for key, rate in _rates(
                known.get(each["name"], {}), each, _OF_A_GROUP, seconds
            ).items():
                groups[each["name"]][key] += rate
    by_group = [{"name": name} | rates for name, rates in groups.items()]
    return {"id": log["id"], "next_offset": appended, "groups": by_group}


def _rates(old: Entry, new: Entry, keys: Iterable[str], seconds: float) -> Entry:
    return {key: max(0, new[key] - old.get(key, 0)) / seconds for key in keys}


def _shards_of(log: Entry) -> list[Entry]:
    shards: list[Entry] = log.get("by_shard", [log])
    return shards


def groups_of(log: Entry) -> list[Entry]:
    """A broker from before work queues has no such key."""
    groups: list[Entry] = log.get("groups", [])
    return groups
