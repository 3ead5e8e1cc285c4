"""The brokers of a cluster, as an admin sees and removes them."""

from typing import Any

from rbmq._wire.errors import LogError
from rbmq.broker._cluster.shards.directory import HIDDEN, Directory
from rbmq.broker._cluster.shards.placement import Layout
from rocketnet._core import UsageError, quote, values


def status_of(directory: Directory) -> dict[str, Any]:
    """A copy on a broker that is down is not shown as in sync, though it may still count."""
    members, present = directory.membership.members, directory.membership.present
    brokers = [
        {"id": id, "address": members[id].address, "alive": id in present}
        for id in sorted(members, key=lambda id: (members[id].address, id))
    ]
    shards = [
        {
            "log": name,
            "shard": shard,
            "epoch": entry.epoch,
            "leader": directory.leader_of(name, shard),
            "copies": list(entry.copies),
            "in_sync": [id for id in entry.copies if id in entry.in_sync and id in present],
        }
        for name, shard in directory.all_shards()
        if not name.startswith(HIDDEN) and (entry := directory.shard(name, shard))
    ]
    return {"brokers": brokers, "shards": shards}


async def remove_broker(directory: Directory, id: str) -> None:
    membership = directory.membership
    await directory.registry.refresh()
    if id in membership.barred:
        return
    if id not in membership.members:
        known = values.suggest(id, sorted(membership.members))
        raise UsageError(f"the cluster has no broker {quote(id)}; {known}")
    layout = Layout(directory)
    if not (rest := len(set(layout.members) - {id})):
        raise LogError(f"the broker {id} is the cluster's last")
    for (name, _), entry in layout.entries.items():
        if name.startswith(HIDDEN):
            continue
        if (copies := directory.logs[name].settings.copies or 1) > rest:
            raise LogError(
                f"the log {name!r} has {copies} copies, and only {rest} of the brokers would be "
                "left; add a broker first, or give the log fewer copies"
            )
        if entry.in_sync == (id,) and id not in membership.present:
            raise LogError(
                f"the broker {id} is down, and has the only whole copy of the log {name!r}; "
                "start it again, or delete the log to give up its messages"
            )
    await membership.remove(id)
