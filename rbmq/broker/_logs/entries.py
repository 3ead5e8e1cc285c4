"""A log's entry in the statistics, from those of its shards."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from rbmq._wire.log_settings import LogSettings

Entry: TypeAlias = dict[str, Any]

# The same on each shard of a log, or nearly, so they are not added up.
_GREATEST = ("workers", "oldest_age", "consumer_count")


def entry_without_leader(name: str, shard: int, error: str) -> Entry:
    counts = dict.fromkeys(("first_offset", "next_offset", "bytes"), 0)
    names = {"name": name, "shard": shard, "id": None}
    return names | counts | {"error": error, "consumers": [], "groups": []}


def entry_of(settings: LogSettings, shards: list[Entry]) -> Entry:
    entry = _sum(shards) | {
        "topics": list(settings.topics),
        "max_age": settings.max_age,
        "max_size": settings.max_size,
        "until_done": settings.until_done,
        "copies": settings.copies or 1,
        "shards": settings.shards,
    }
    del entry["shard"]
    return entry | {"by_shard": shards} if settings.shards > 1 else entry


def _sum(entries: list[Entry]) -> Entry:
    if len(entries) == 1:
        return dict(entries[0])
    total: Entry = {}
    for key, first in entries[0].items():
        values = [each[key] for each in entries]
        if isinstance(first, list):
            total[key] = _sum_by_name(item for items in values for item in items)
        elif isinstance(first, int | float):
            total[key] = max(values) if key in _GREATEST else sum(values)
        else:
            total[key] = next(filter(None, values), None)
    return total


def _sum_by_name(entries: Iterable[Entry]) -> list[Entry]:
    by_name: dict[str, list[Entry]] = {}
    for entry in entries:
        by_name.setdefault(entry["name"], []).append(entry)
    return [_sum(by_name[name]) for name in sorted(by_name)]
