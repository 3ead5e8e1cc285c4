"""Entities and their attributes, and how a request gives them.

A stored entity is never modified: a change makes a new one. So other threads may read them.
"""

from typing import Any, Literal

import msgspec

from examples.context_broker.ngsi import fields, geo
from examples.context_broker.ngsi.errors import BadRequest, shown

Alteration = Literal["entityCreate", "entityChange", "entityUpdate", "entityDelete"]

DEFAULT_TYPE = "Thing"
_RESERVED = ("id", "type", "geo:distance", "*")
_DATE_TYPES = ("DateTime", "ISO8601")
# Orion computes a new value with these, so they must not be stored as if they were data.
_OPERATORS = frozenset(
    {"$inc", "$mul", "$min", "$max", "$push", "$addToSet", "$pull", "$pullAll", "$set", "$unset"}
)
_TYPES = {str: "Text", int: "Number", float: "Number", bool: "Boolean", type(None): "None"}


class Typed(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A value with its NGSI type. By itself, this is an item of metadata."""

    type: str
    value: Any

    @property
    def is_date(self) -> bool:
        return self.type in _DATE_TYPES


class Attribute(Typed, frozen=True, gc=False):
    metadata: dict[str, Typed] = {}
    created: float = 0
    modified: float = 0


class Entity(msgspec.Struct, frozen=True, array_like=True, tag_field="record", gc=False):
    service: str
    path: str
    id: str
    type: str
    attrs: dict[str, Attribute]
    location: geo.Point | None
    created: float
    modified: float

    def attribute(self, name: str) -> Attribute | None:
        """One of its own attributes, or else a builtin one."""
        if name in self.attrs:
            return self.attrs[name]
        if name == "servicePath":
            return Attribute("Text", self.path)
        return _builtin_date(self, name)


class Change(msgspec.Struct, frozen=True, array_like=True, tag_field="record"):
    """What one request did to one entity."""

    alteration: Alteration
    at: float
    # As it is afterwards, or as it last was if it is deleted.
    entity: Entity
    # The attributes that the request named or removed, with the values that they had.
    touched: dict[str, Typed | None]
    # Those of them that are now different.
    changed: list[str]


class _GivenMetadata(fields.Strict):
    value: Any = None
    type: str | None = None


class _GivenAttribute(_GivenMetadata):
    metadata: dict[str, _GivenMetadata] | None = None


def _builtin_date(owner: Entity | Attribute, name: str) -> Attribute | None:
    seconds = {"dateCreated": owner.created, "dateModified": owner.modified}.get(name)
    return Attribute("DateTime", fields.date_text(seconds)) if seconds else None


def metadata_of(attribute: Attribute, name: str) -> Typed | None:
    """An item of the attribute's own metadata, or else a builtin one."""
    return attribute.metadata.get(name) or _builtin_date(attribute, name)


def typed(kind: str | None, value: Any, what: str) -> Typed:
    if kind is None:
        kind = _TYPES.get(type(value), "StructuredValue")
    fields.name(kind, f"{what}: the type")
    if isinstance(value, dict) and not _OPERATORS.isdisjoint(value):
        raise BadRequest(f"{what}: update operators such as $inc are not supported")
    if kind in _DATE_TYPES and value is not None:
        value = fields.date(value, what)
    return Typed(kind, value)


def read_attribute(name: str, given: Any, key_values: bool = False) -> Attribute:
    what = f"attribute {shown(fields.name(name, 'the attribute name'))}"
    if name in _RESERVED:
        raise BadRequest(f"{shown(name)} cannot be the name of an attribute")
    if name == "dateExpires":
        raise BadRequest("entities that expire (dateExpires) are not supported")
    parts = _GivenAttribute(given) if key_values else fields.convert(given, _GivenAttribute, what)
    metadata = {}
    for key, item in (parts.metadata or {}).items():
        if fields.name(key, f"{what}: the metadata name") == "*":
            raise BadRequest(f"{what}: '*' cannot be the name of metadata")
        metadata[key] = typed(item.type, item.value, f"{what}, metadata {shown(key)}")
    checked = typed(parts.type, parts.value, what)
    if checked.type in geo.TYPES and checked.value is not None:
        geo.location(checked.type, checked.value, what)
    return Attribute(checked.type, checked.value, metadata)


def read_attributes(given: Any, key_values: bool) -> dict[str, Attribute]:
    items = fields.convert(given, dict[str, Any], "the attributes").items()
    return {name: read_attribute(name, each, key_values) for name, each in items}


def read_entity(given: Any, key_values: bool) -> tuple[str, str | None, dict[str, Attribute]]:
    """Its id, its type if it has one, and its attributes."""
    rest = dict(fields.convert(given, dict[str, Any], "the entity"))
    entity_id = fields.name(rest.pop("id", None), "the entity id")
    kind = fields.name(rest.pop("type"), "the entity type") if "type" in rest else None
    return entity_id, kind, read_attributes(rest, key_values)
