"""The broker's statistics, ready for JSON. Later releases only add keys."""

from collections.abc import Callable, Iterable
from typing import Any, get_args

from rbmq._wire.protocol import Role
from rbmq.broker._client import Client


def entries_of(
    clients: Iterable[Client],
    name_of: Callable[[int], str | None],
    owner_of: Callable[[int], Client | None],
) -> dict[str, Any]:
    """Both find whom an outlet is for. One on another broker has a name, and no owner here."""
    publishers, subscribers = [], []
    roles = dict.fromkeys(get_args(Role), 0)
    for client in clients:
        if client.role:
            roles[client.role] += 1
        entry = client.entry()
        if client.role == "publisher":
            inlets = [inlet.stats() for inlet in client.inlets.values()]
            entry["messages"] = sum(inlet.messages for inlet in inlets)
            entry["bytes"] = sum(inlet.bytes for inlet in inlets)
            entry["backlog"] = sum(inlet.backlog for inlet in inlets)
            held = [each for each in inlets if each.held_for and name_of(each.held_by)]
            longest = max(held, key=lambda inlet: inlet.held_for, default=None)
            holder = longest and owner_of(longest.held_by)
            entry["held_by"] = longest and name_of(longest.held_by)
            entry["held_by_id"] = holder and holder.id
            publishers.append(entry | {"held_for": longest.held_for if longest else 0.0})
        elif client.outlet and not (stats := client.outlet.stats()).evicted:
            entry |= {"patterns": client.outlet.patterns, "on_slow": client.on_slow}
            entry["log"] = client.reads and client.reads[0]
            entry["group"] = client.group
            counts = ("messages", "bytes", "backlog", "dropped")
            subscribers.append(entry | {name: getattr(stats, name) for name in counts})
    return {"roles": roles, "publishers": publishers, "subscribers": subscribers}
