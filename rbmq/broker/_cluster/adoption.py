"""The logs that a lone broker brings into a cluster.

etcd learns of a log first, and each of its folders is then marked as a copy when it is opened. So a
broker that is killed at any point finds either a log to bring, or one that it has brought.
"""

import contextlib
from typing import NamedTuple

from msgspec.structs import replace

from rbmq._wire.errors import InvalidTopic, LogError
from rbmq._wire.files import explained
from rbmq.broker._cluster.logs import ClusterLogs
from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.directory import LogEntry
from rbmq.broker._logs.catalogue import discard_partial_logs
from rbmq.broker._logs.folders import open_shard
from rbmq.broker._logs.former_topics import FormerTopics
from rbmq.broker._logs.logs import check_log
from rbmq.broker._logs.settings_file import read_stored
from rocketnet._core import UsageError


class Brought(NamedTuple):
    name: str
    log: LogEntry
    ids: list[str]


def find_brought(context: Context, logs: ClusterLogs) -> list[Brought]:
    """It waits for the disk, and raises if the cluster cannot take one of them."""
    disk, directory, me = context.disk, context.directory, context.membership.id
    discard_partial_logs(disk)
    deleted = {id for each in directory.deleted.values() for id in each.shards}
    brought = []
    for name in (place.name for place in disk.places() if not place.shard):
        entry = directory.shard(name, 0)
        if (entry and me in entry.copies) or (found := _read(context, name)) is None:
            continue
        if found.log.id in deleted and not context.membership.is_new:
            with explained(f"delete the log {name!r}"):
                for shard in reversed(range(len(found.ids))):
                    disk.discard(disk.place_of(name, shard).folder)
            continue
        try:
            if entry or found.log.id in deleted:
                raise LogError("the cluster has a log of that name, or has deleted this one")
            check_log(name, found.log.settings, logs.settings)
        except (UsageError, InvalidTopic, LogError) as error:
            raise LogError(
                f"cannot bring {disk.logs / name} into the cluster: {error}; "
                "move that folder away, or start with an empty data directory"
            ) from None
        brought.append(found)
    return brought


def _read(context: Context, name: str) -> Brought | None:
    """None if it is a copy already."""
    first = context.disk.place_of(name, 0)
    try:
        settings, id = read_stored(first.folder)
    except LogError:
        if context.membership.is_new:
            raise
        return None
    if id:
        return None
    ids, former = [], []
    for shard in range(settings.shards):
        place = context.disk.place_of(name, shard)
        log = open_shard(context.surroundings.tenants, place, settings)
        with contextlib.closing(log):
            ids.append(log.id)
            stats = log.stats()
            former += FormerTopics(place.folder, stats.next_offset).since(stats.first_offset)
    entry = LogEntry(ids[0], replace(settings, copies=1), tuple(dict.fromkeys(former)))
    return Brought(name, entry, ids)
