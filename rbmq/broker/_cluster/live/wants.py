"""What this broker's clients want of the others, and how its subscribers hear of a gap."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from rbmq.broker._client import Client
from rbmq.broker._cluster.live.messages import Fact, Pattern, Requester, Strength
from rbmq.broker._routing import Membership, Outlet

_log = logging.getLogger("rbmq.broker")
# A count has those who block in its upper part.
_BLOCKING = 1 << 32


class Wants:
    """Each fact is there once, however many clients it is true of."""

    def __init__(self, on_change: Callable[[Fact], None]) -> None:
        self._on_change = on_change
        self._counts: dict[Fact, int] = {}
        self._listeners: dict[int, _Listener] = {}

    def __iter__(self) -> Iterator[Fact]:
        return iter(self._counts)

    def strength(self, fact: Fact) -> Strength:
        count = self._counts.get(fact, 0)
        return 2 if count >= _BLOCKING else 1 if count else 0

    def count(self, fact: Fact, change: int) -> None:
        before = self.strength(fact)
        if count := self._counts.get(fact, 0) + change:
            self._counts[fact] = count
        else:
            del self._counts[fact]
        if self.strength(fact) != before:
            self._on_change(fact)

    def set(self, fact: Fact, is_true: bool) -> None:
        if is_true != (fact in self._counts):
            self.count(fact, 1 if is_true else -1)

    def watch(self, client: Client) -> None:
        """Before it has any pattern, and again on each new connection."""
        if (outlet := client.outlet) is None or not (client.on_slow or client.role == "publisher"):
            return
        if listener := self._listeners.get(outlet.id):
            listener.client = client
            return
        outlet.watcher = self._listeners[outlet.id] = _Listener(
            self, client, outlet, client.user.tenant
        )
        if client.role == "publisher":
            self.set(Requester(outlet.id, client.user.tenant), True)

    def watch_silent(self, outlet: Outlet, tenant: str) -> None:
        """For one that blocks, and whose client has no way to hear of a gap."""
        outlet.watcher = self._listeners[outlet.id] = _Listener(self, None, outlet, tenant)

    def unwatch(self, outlet: int) -> None:
        self.set(Requester(outlet, self._listeners.pop(outlet).tenant), False)

    def promise(self, outlet: int) -> None:
        """The subscriber has been told that its patterns are in effect."""
        if listener := self._listeners.get(outlet):
            listener.is_promised = True

    def tell_gap(
        self,
        why: str,
        *,
        blocking: bool,
        among: Iterable[int] | None = None,
        tenant: str | None = None,
    ) -> None:
        """To the subscribers that do not block, and with `blocking` to all."""
        found = map(self._listeners.get, self._listeners if among is None else among)
        concerned = [
            each
            for each in found
            if each and each.is_promised and each.outlet.subscriptions
            if (blocking or not each.blocks) and tenant in (None, each.tenant)
        ]
        if concerned:
            _log.warning("%d subscribers may have missed messages: %s", len(concerned), why)
        for listener in concerned:
            listener.tell_gap(why)


@dataclass
class _Listener:
    wants: Wants
    client: Client | None
    outlet: Outlet
    tenant: str
    is_promised: bool = False

    @property
    def blocks(self) -> bool:
        return self.client is None or self.client.on_slow == "block"

    def count(
        self, pattern: str, where: str | None, membership: Membership | None, change: int
    ) -> None:
        fact = Pattern(pattern, where, membership, self.tenant)
        self.wants.count(fact, change * _BLOCKING if self.blocks else change)

    def end(self) -> None:
        self.wants.unwatch(self.outlet.id)

    def tell_gap(self, why: str) -> None:
        if self.client is None:
            return
        if {"gaps", "cluster"} & set(self.client.capabilities):
            self.outlet.tell_absence()
        elif not self.client.vault:
            # A reconnect is all that the oldest clients know as a sign of loss.
            self.client.link.close(f"it may have missed messages: {why}")
