"""What each kind of update does to an entity."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from examples.context_broker.ngsi import geo
from examples.context_broker.ngsi.entities import Alteration, Attribute, Change, Entity, Typed
from examples.context_broker.ngsi.errors import NoResourcesAvailable

Action = Literal["append", "appendStrict", "update", "replace", "delete"]


@dataclass(frozen=True)
class Update:
    action: Action
    attrs: dict[str, Attribute]
    override_metadata: bool = False
    # Counts every attribute in `attrs` as changed, so that subscribers are notified.
    forced: bool = False

    def refused_by(self, entity: Entity) -> list[str]:
        """The attributes that the action needs and the entity lacks, or the other way round."""
        if self.action == "appendStrict":
            return [name for name in self.attrs if name in entity.attrs]
        if self.action in ("update", "delete"):
            return [name for name in self.attrs if name not in entity.attrs]
        return []

    def applied_to(self, entity: Entity) -> Change | None:
        """The effect of the attributes that are not refused, if there are any."""
        now = time.time()
        if self.action == "delete" and not self.attrs:
            return _change("entityDelete", now, entity, entity, entity.attrs, entity.attrs)
        refused = set(self.refused_by(entity))
        touched = [name for name in self.attrs if name not in refused]
        attrs = {} if self.action == "replace" else dict(entity.attrs)
        for name in touched:
            if self.action == "delete":
                del attrs[name]
            else:
                attrs[name] = self._merged(entity.attrs.get(name), self.attrs[name], now)
        if self.action == "replace":
            touched += [name for name in entity.attrs if name not in attrs]
        if not touched:
            return None
        changed = [name for name in touched if attrs.get(name) is not entity.attrs.get(name)]
        if not changed:
            return _change("entityUpdate", now, entity, entity, touched, changed)
        after = replace(entity, attrs=attrs, location=_location(attrs), modified=now)
        return _change("entityChange", now, entity, after, touched, changed)

    def _merged(self, old: Attribute | None, new: Attribute, now: float) -> Attribute:
        """Returns `old` itself if nothing changes."""
        if old is None:
            return replace(new, created=now, modified=now)
        kept = {} if self.override_metadata or self.action == "replace" else old.metadata
        new = replace(new, metadata=kept | new.metadata, created=old.created, modified=now)
        is_same = same(old, new) and same(old.metadata, new.metadata)
        return old if is_same and not self.forced else new


def creation(
    service: str, path: str, entity_id: str, kind: str, given: dict[str, Attribute]
) -> Change:
    now = time.time()
    attrs = {name: replace(each, created=now, modified=now) for name, each in given.items()}
    entity = Entity(service, path, entity_id, kind, attrs, _location(attrs), now, now)
    return Change("entityCreate", now, entity, dict.fromkeys(attrs), list(attrs))


def same(one: Any, other: Any) -> bool:
    """Equality of values, where 1 equals 1.0 but, unlike in Python, not true."""
    match one, other:
        case Typed(), Typed():
            return one.type == other.type and same(one.value, other.value)
        case dict(), dict():
            return one.keys() == other.keys() and all(same(one[key], other[key]) for key in one)
        case list(), list():
            return len(one) == len(other) and all(map(same, one, other))
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _change(
    alteration: Alteration,
    now: float,
    before: Entity,
    after: Entity,
    touched: Collection[str],
    changed: Collection[str],
) -> Change:
    previous = {
        name: Typed(old.type, old.value) if (old := before.attrs.get(name)) else None
        for name in touched
    }
    return Change(alteration, now, after, previous, list(changed))


def _location(attrs: dict[str, Attribute]) -> geo.Point | None:
    places = [
        geo.location(each.type, each.value, name)
        for name, each in attrs.items()
        if each.type in geo.TYPES and each.value is not None
    ]
    if len(places) > 1:
        raise NoResourcesAvailable("an entity may have only one attribute that is a location")
    return places[0] if places else None
