"""Which entities a query or a subscription is about, and the order in which a query gives them."""

import functools
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from examples.context_broker.ngsi import fields, geo, scopes, statements
from examples.context_broker.ngsi.entities import Entity
from examples.context_broker.ngsi.errors import BadRequest

MAX_PATTERNS = 100
MAX_ORDER_KEYS = 10
_RANKS = {"null": 0, "number": 1, "text": 2, "structured": 3, "boolean": 4}


class Selector(fields.Strict):
    id: str | None = None
    id_pattern: str | None = None
    type: str | None = None
    type_pattern: str | None = None


Selectors = Annotated[tuple[Selector, ...], msgspec.Meta(max_length=fields.MAX_ITEMS)]


class Expression(fields.Strict):
    q: str | None = None
    mq: str | None = None
    georel: str | None = None
    geometry: str | None = None
    coords: str | None = None


class Choice:
    """The ids, or the types, that are wanted: some names, those that fit a pattern, or all."""

    def __init__(self, what: str, names: Sequence[str] = (), pattern: str | None = None) -> None:
        if names and pattern is not None:
            raise BadRequest(f"{what} and {what}Pattern cannot be used together")
        self.names = frozenset(fields.name(each, f"the entity {what}") for each in names)
        self._pattern = None
        if pattern is not None and pattern != ".*":
            self._pattern = fields.Pattern(pattern, f"{what}Pattern")

    def includes(self, name: str) -> bool:
        if self._pattern:
            return self._pattern.is_in(name)
        return not self.names or name in self.names


def choices(selectors: Sequence[Selector]) -> list[tuple[Choice, Choice]]:
    patterns = [text for each in selectors for text in (each.id_pattern, each.type_pattern) if text]
    if len(patterns) > MAX_PATTERNS:
        raise BadRequest(f"entities may have at most {MAX_PATTERNS} patterns")
    if any(each.id is None and each.id_pattern is None for each in selectors):
        raise BadRequest("each item of entities needs an id or an idPattern")
    return [
        (
            Choice("id", [] if each.id is None else [each.id], each.id_pattern),
            Choice("type", [] if each.type is None else [each.type], each.type_pattern),
        )
        for each in selectors
    ]


class Selection:
    """The entities in some service paths that fit any pair of ids and types, and the expression."""

    def __init__(
        self, paths: tuple[str, ...], pairs: list[tuple[Choice, Choice]], expression: Expression
    ) -> None:
        self.paths, self.pairs = paths, pairs or [(Choice("id"), Choice("type"))]
        self.statements = statements.parse(expression.q, "q")
        self.statements += statements.parse(expression.mq, "mq")
        self.near = geo.near(expression.georel, expression.geometry, expression.coords)

    def ids(self) -> set[str] | None:
        """All the ids that it can include, if it names them."""
        named = [ids.names for ids, _ in self.pairs]
        return set().union(*named) if all(named) else None

    def includes(self, entity: Entity) -> bool:
        return (
            any(
                types.includes(entity.type) and ids.includes(entity.id) for ids, types in self.pairs
            )
            and scopes.includes(self.paths, entity.path)
            and (self.near is None or self.near.includes(entity.location))
            and all(each.holds_for(entity) for each in self.statements)
        )


class Order:
    """By `orderBy`, or else by distance if the query has one. Ties go by the time of creation."""

    def __init__(self, keys: Sequence[str], near: geo.Near | None) -> None:
        if len(keys) > MAX_ORDER_KEYS:
            raise BadRequest(f"orderBy may have at most {MAX_ORDER_KEYS} names")
        self._near = near
        self._keys = [
            (fields.name(key.removeprefix("!"), "in orderBy, the name"), key.startswith("!"))
            for key in keys or (["geo:distance"] if near else [])
        ]
        if near is None and "geo:distance" in dict(self._keys):
            raise BadRequest("orderBy=geo:distance needs georel=near")

    def sort(self, entities: list[Entity]) -> None:
        entities.sort(key=lambda entity: entity.created)
        for name, descending in reversed(self._keys):
            entities.sort(key=functools.partial(self._place, name), reverse=descending)

    def _place(self, name: str, entity: Entity) -> tuple[int, Any]:
        if name in ("id", "type"):
            return 0, getattr(entity, name)
        if name == "geo:distance" and self._near and entity.location:
            return 0, geo.distance(self._near.centre, entity.location)
        value = attribute.value if (attribute := entity.attribute(name)) else None
        kind = statements.kind_of(value)
        return _RANKS[kind], msgspec.json.encode(value) if kind in ("null", "structured") else value
