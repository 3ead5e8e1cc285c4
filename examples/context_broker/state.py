"""The records of the state log, and the tables in memory that they add up to.

A record holds the whole of what it is about, so the latest record of each thing is all that counts.
"""

from collections.abc import Iterator
from typing import TypeVar

import msgspec

from examples.context_broker.ngsi.entities import Change, Entity
from examples.context_broker.ngsi.subscriptions import Counters, Subscription


class Cursor(msgspec.Struct, frozen=True, tag=True):
    """A place in the log, and what the matcher knew of a subscription there."""

    # As it was at that place. Later edits are still ahead in the log.
    subscription: Subscription
    offset: int
    # The time of the last change that throttling let through.
    notified: float

    @property
    def id(self) -> str:
        return self.subscription.id


class Deliveries(msgspec.Struct, frozen=True, tag=True):
    id: str
    # The offset of the last change whose notification is finished with.
    offset: int = -1
    counters: Counters = msgspec.field(default_factory=Counters)


class Unsubscribed(msgspec.Struct, frozen=True, tag=True):
    id: str


Lasting = Entity | Subscription | Cursor | Deliveries
Record = Lasting | Change | Unsubscribed
# An entity's service, id, type and path; or a kind of record and the id of a subscription.
Key = tuple[str, ...]

_Row = TypeVar("_Row", Subscription, Cursor, Deliveries)
_OF_SUBSCRIPTIONS = (Subscription, Cursor, Deliveries)
# msgspec can tell the members of a union apart only if all are objects, or all are arrays.
_ARRAYS: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Entity | Change)
_OBJECTS: msgspec.json.Decoder[Record] = msgspec.json.Decoder(
    Subscription | Cursor | Deliveries | Unsubscribed
)


def decode(data: bytes | memoryview) -> Record:
    return (_ARRAYS if data[:1] == b"[" else _OBJECTS).decode(data)


def key_of(record: Lasting) -> Key:
    if isinstance(record, Entity):
        return record.service, record.id, record.type, record.path
    return type(record).__name__, record.id


class State:
    def __init__(self) -> None:
        self.records: dict[Key, Lasting] = {}
        self.sizes: dict[Key, int] = {}
        self.size = 0
        self.subscriptions: dict[str, Subscription] = {}
        # By service and then by id. Few entities share an id.
        self._entities: dict[str, dict[str, dict[Key, Entity]]] = {}

    def row(self, kind: type[_Row], subscription_id: str) -> _Row | None:
        record = self.records.get((kind.__name__, subscription_id))
        return record if isinstance(record, kind) else None

    def entities(self, service: str, ids: set[str] | None = None) -> Iterator[Entity]:
        by_id = self._entities.get(service, {})
        for each in by_id if ids is None else ids & by_id.keys():
            yield from by_id[each].values()

    def apply(self, record: Record) -> None:
        if isinstance(record, Unsubscribed):
            self.subscriptions.pop(record.id, None)
            for kind in _OF_SUBSCRIPTIONS:
                self._forget((kind.__name__, record.id))
        elif not isinstance(record, Change):
            self._keep(record)
        elif record.alteration == "entityDelete":
            self._remove(record.entity)
        else:
            self._keep(record.entity)

    def _keep(self, record: Lasting) -> None:
        key, size = key_of(record), len(msgspec.json.encode(record))
        self.size += size - self.sizes.get(key, 0)
        self.records[key], self.sizes[key] = record, size
        if isinstance(record, Entity):
            self._entities.setdefault(record.service, {}).setdefault(record.id, {})[key] = record
        elif isinstance(record, Subscription):
            self.subscriptions[record.id] = record

    def _forget(self, key: Key) -> bool:
        self.size -= self.sizes.pop(key, 0)
        return self.records.pop(key, None) is not None

    def _remove(self, entity: Entity) -> None:
        if not self._forget(key := key_of(entity)):
            return
        by_id = self._entities[entity.service]
        del by_id[entity.id][key]
        if not by_id[entity.id]:
            del by_id[entity.id]
        if not by_id:
            del self._entities[entity.service]
