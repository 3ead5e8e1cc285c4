"""The requests that read entities."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from aiohttp import web

from examples.context_broker.api.call import FORMS, JSON, TEXT, Call, Routes
from examples.context_broker.ngsi import fields, scopes
from examples.context_broker.ngsi.entities import Attribute, Entity
from examples.context_broker.ngsi.errors import (
    NoResourcesAvailable,
    NotFound,
    TooManyResults,
    shown,
)
from examples.context_broker.ngsi.selection import (
    Choice,
    Expression,
    Order,
    Selection,
    Selectors,
    choices,
)
from examples.context_broker.ngsi.views import View

MAX_QUERY_SECONDS = 10
_EXPRESSION = Expression.__struct_fields__
_FILTERS = " ".join(["id idPattern type typePattern", *_EXPRESSION])

routes = Routes()


class _Query(fields.Strict):
    entities: Selectors = ()
    expression: Expression | None = None
    attrs: fields.Names = ()
    metadata: fields.Names = ()


def find(call: Call, paths: tuple[str, ...], entity_id: str, kind: str | None) -> Entity | None:
    found = [
        each
        for each in call.store.state.entities(call.service, {entity_id})
        if kind in (None, each.type) and scopes.includes(paths, each.path)
    ]
    if len(found) > 1:
        raise TooManyResults(
            f"{len(found)} entities have the id {shown(entity_id)}; give a type or a service path"
        )
    return found[0] if found else None


def entity_in_url(call: Call, paths: tuple[str, ...]) -> Entity:
    entity_id, kind = call.name_in_url("id"), call.query.get("type")
    if kind is not None:
        fields.name(kind, "the entity type")
    if entity := find(call, paths, entity_id, kind):
        return entity
    raise NotFound(f"no entity {shown(entity_id)}; check the id, the type and the service path")


def attribute_in_url(call: Call, entity: Entity) -> tuple[str, Attribute]:
    if (name := call.name_in_url("attribute")) not in entity.attrs:
        raise NotFound(f"the entity has no attribute {shown(name)}")
    return name, entity.attrs[name]


async def _going_through(
    call: Call, ids: set[str] | None, answer: Callable[[Iterator[Entity]], web.Response]
) -> web.Response:
    """Calls `answer` on another thread, with the service's entities as they are now."""
    entities = list(call.store.state.entities(call.service, ids))

    def in_time() -> Iterator[Entity]:
        deadline = time.monotonic() + MAX_QUERY_SECONDS
        for entity in entities:
            if time.monotonic() > deadline:
                raise NoResourcesAvailable(f"the query takes more than {MAX_QUERY_SECONDS} s")
            yield entity

    return await asyncio.get_running_loop().run_in_executor(call.parts.searchers, answer, in_time())


async def _search(call: Call, selection: Selection, view: View) -> web.Response:
    order = Order(call.listed("orderBy"), selection.near)

    def answer(entities: Iterator[Entity]) -> web.Response:
        found = list(filter(selection.includes, entities))
        order.sort(found)
        return call.page(found, view.entity)

    return await _going_through(call, selection.ids(), answer)


@routes.on(
    "GET", "/v2/entities", f"{_FILTERS} attrs metadata orderBy limit offset", f"count {FORMS}"
)
async def list_entities(call: Call) -> web.Response:
    ids, types = (Choice(x, call.listed(x), call.query.get(f"{x}Pattern")) for x in ("id", "type"))
    expression = Expression(*map(call.query.get, _EXPRESSION))
    return await _search(call, Selection(call.paths, [(ids, types)], expression), call.view())


@routes.on("POST", "/v2/op/query", "orderBy limit offset", f"count {FORMS}")
async def query(call: Call) -> web.Response:
    asked = fields.convert(await call.body(), _Query, "the query")
    selection = Selection(call.paths, choices(asked.entities), asked.expression or Expression())
    return await _search(call, selection, call.view(asked.attrs, asked.metadata))


@routes.on("GET", "/v2/entities/{id}", "type attrs metadata", FORMS)
async def get_entity(call: Call) -> web.Response:
    return call.answer(call.view().entity(entity_in_url(call, call.paths)))


@routes.on("GET", "/v2/entities/{id}/attrs", "type attrs metadata", FORMS)
async def get_attributes(call: Call) -> web.Response:
    return call.answer(call.view().attributes(entity_in_url(call, call.paths)))


@routes.on("GET", "/v2/entities/{id}/attrs/{attribute}", "type metadata")
async def get_attribute(call: Call) -> web.Response:
    name, attribute = attribute_in_url(call, entity_in_url(call, call.paths))
    return call.answer(call.view().attribute(name, attribute))


@routes.on("GET", "/v2/entities/{id}/attrs/{attribute}/value", "type")
async def get_value(call: Call) -> web.Response:
    value = attribute_in_url(call, entity_in_url(call, call.paths))[1].value
    return call.answer(value, *([JSON, TEXT] if isinstance(value, dict | list) else [TEXT]))


def _types(call: Call, entities: Iterator[Entity]) -> dict[str, dict[str, Any]]:
    counts: Counter[str] = Counter()
    attrs: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for entity in entities:
        if scopes.includes(call.paths, entity.path):
            counts[entity.type] += 1
            for name, attribute in entity.attrs.items():
                attrs[entity.type][name].add(attribute.type)
    is_brief = "noAttrDetail" in call.options
    return {
        kind: {
            "attrs": {
                name: {"types": [] if is_brief else sorted(x)} for name, x in attrs[kind].items()
            },
            "count": counts[kind],
        }
        for kind in sorted(counts)
    }


@routes.on("GET", "/v2/types", "limit offset", "count values noAttrDetail")
async def list_types(call: Call) -> web.Response:
    def answer(entities: Iterator[Entity]) -> web.Response:
        types = _types(call, entities)
        if "values" in call.options:
            return call.page(list(types), str)
        return call.page(list(types), lambda kind: {"type": kind} | types[kind])

    return await _going_through(call, None, answer)


@routes.on("GET", "/v2/types/{type}", options="noAttrDetail")
async def get_type(call: Call) -> web.Response:
    kind = call.name_in_url("type")

    def answer(entities: Iterator[Entity]) -> web.Response:
        if types := _types(call, (each for each in entities if each.type == kind)):
            return call.answer(types[kind])
        raise NotFound(f"no entity has the type {shown(kind)}")

    return await _going_through(call, None, answer)
