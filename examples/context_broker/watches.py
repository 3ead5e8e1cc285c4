"""Finds the subscriptions that a change is due to. RBMQ says only that some filter passed it."""

from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from examples.context_broker.ngsi.entities import Change
from examples.context_broker.ngsi.subscriptions import Trigger
from examples.context_broker.state import Cursor


@dataclass(eq=False)
class Watch:
    """A subscription as it is at the place that the matcher has reached."""

    cursor: Cursor
    trigger: Trigger

    def takes(self, offset: int, change: Change) -> bool:
        """Whether a notification is due. If so, throttling starts anew."""
        is_throttled = 0 <= change.at - self.cursor.notified < self.trigger.terms.throttling
        if offset <= self.cursor.offset or is_throttled or not self.trigger.fires_on(change):
            return False
        self.cursor = replace(self.cursor, offset=offset, notified=change.at)
        return True

    def index_keys(self) -> set[tuple[str, ...]]:
        """It can fire only on an entity that has one of these keys."""
        service = self.cursor.subscription.service
        keys: set[tuple[str, ...]] = set()
        for ids, types in self.trigger.selection.pairs:
            field, names = ("id", ids.names) if ids.names else ("type", types.names)
            keys |= {(service, field, name) for name in names} or {(service,)}
        return keys


class Watches:
    def __init__(self) -> None:
        self.by_id: dict[str, Watch] = {}
        self._by_key: dict[tuple[str, ...], set[Watch]] = {}

    def add(self, cursor: Cursor) -> Watch:
        self.remove(cursor.id)
        watch = self.by_id[cursor.id] = Watch(cursor, Trigger(cursor.subscription))
        for key in watch.index_keys():
            self._by_key.setdefault(key, set()).add(watch)
        return watch

    def remove(self, subscription_id: str) -> None:
        if watch := self.by_id.pop(subscription_id, None):
            for key in watch.index_keys():
                self._by_key[key].remove(watch)
                if not self._by_key[key]:
                    del self._by_key[key]

    def taking(self, offset: int, change: Change) -> Iterator[Watch]:
        service, entity = change.entity.service, change.entity
        keys = (service, "id", entity.id), (service, "type", entity.type), (service,)
        candidates = {watch for key in keys for watch in self._by_key.get(key, ())}
        return (watch for watch in candidates if watch.takes(offset, change))
