"""The broker's statistics, ready for JSON. Later releases only add keys."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, get_args

import msgspec

from rbmq._wire.protocol import Role
from rbmq.broker._client import Client, Guest
from rbmq.broker._groups import group_entries
from rbmq.broker._tenants import Tenant, split_name

if TYPE_CHECKING:
    from rbmq.broker._nats.client import NatsClient


_CAUSES = ("handshake", "token", "max_connections", "permission")


def totals_of(tenants: list[Tenant]) -> dict[str, Any]:
    """The first one's limit is that of them all. It lists them, unless none has a name."""
    counts = [tenant.router.stats() for tenant in tenants]
    totals: dict[str, Any] = {key: sum(each[key] for each in counts) for key in counts[0]}
    entries = [
        {"name": tenant.name or None, "connections": tenant.connections}
        | its
        | {"refused": _refusals_of([tenant]), "limits": msgspec.structs.asdict(tenant.settings)}
        for tenant, its in zip(tenants, counts, strict=True)
    ]
    return totals | {
        "max_memory": tenants[0].max_memory,
        "refused": _refusals_of(tenants),
        "tenants": entries if tenants[-1].name else [],
        "groups": [entry for tenant in tenants for entry in group_entries(tenant)],
    }


def _refusals_of(tenants: list[Tenant]) -> dict[str, int]:
    return {cause: sum(tenant.refused[cause] for tenant in tenants) for cause in _CAUSES}


def entries_of(
    clients: Iterable[Client],
    nats_clients: Iterable["NatsClient"],
    name_of: Callable[[int], str | None],
    owner_of: Callable[[int], Guest | None],
) -> dict[str, Any]:
    """Both find whom an outlet is for. One on another broker has a name, and no owner here."""
    publishers, subscribers = [], []
    roles = dict.fromkeys(get_args(Role), 0)
    for client in clients:
        if client.role:
            roles[client.role] += 1
        entry = client.entry()
        if client.role == "publisher":
            publishers.append(entry | _sending_of(client, name_of, owner_of))
        elif client.outlet and not (stats := client.outlet.stats()).evicted:
            entry |= {"patterns": client.outlet.patterns, "on_slow": client.on_slow}
            entry["log"] = client.reads and split_name(client.reads[0])[1]
            entry["group"] = client.group
            lanes = [stats, *([client.express.stats()] if client.express else [])]
            for key in ("messages", "bytes", "backlog", "dropped"):
                entry[key] = sum(getattr(lane, key) for lane in lanes)
            entry["dropped"] += client.dropped_itself
            subscribers.append(entry)
    # One is a publisher once it has sent something, or while it is nothing else.
    for guest in nats_clients:
        sending, receiving = _sending_of(guest, name_of, owner_of), guest.receiving()
        if sending["messages"] or sending["backlog"] or not receiving:
            roles["publisher"] += 1
            publishers.append(guest.entry() | sending)
        if receiving:
            roles["subscriber"] += 1
            subscribers.append(guest.entry() | receiving)
    return {"roles": roles, "publishers": publishers, "subscribers": subscribers}


def _sending_of(
    client: Guest, name_of: Callable[[int], str | None], owner_of: Callable[[int], Guest | None]
) -> dict[str, Any]:
    inlets = [inlet.stats() for inlet in client.inlets.values()]
    held = [each for each in inlets if each.held_for and name_of(each.held_by)]
    longest = max(held, key=lambda inlet: inlet.held_for, default=None)
    holder = longest and owner_of(longest.held_by)
    return {
        "messages": sum(inlet.messages for inlet in inlets),
        "bytes": sum(inlet.bytes for inlet in inlets),
        "backlog": sum(inlet.backlog for inlet in inlets),
        "held_by": longest and name_of(longest.held_by),
        "held_by_id": holder and holder.id,
        "held_for": longest.held_for if longest else 0.0,
    }
