"""The broker's statistics, ready for JSON. Later releases only add keys."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, get_args

from rbmq._wire.protocol import Role
from rbmq.broker._client import Client, Guest

if TYPE_CHECKING:
    from rbmq.broker._nats.client import NatsClient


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
            entry["log"] = client.reads and client.reads[0]
            entry["group"] = client.group
            counts = ("messages", "bytes", "backlog", "dropped")
            subscribers.append(entry | {name: getattr(stats, name) for name in counts})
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
