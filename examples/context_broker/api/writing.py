"""The requests that change entities."""

from typing import Any
from urllib.parse import quote

from aiohttp import web
from msgspec.structs import replace

from examples.context_broker.api.call import JSON, TEXT, Call, Routes, done
from examples.context_broker.api.reading import attribute_in_url, entity_in_url, find
from examples.context_broker.ngsi import fields, scopes
from examples.context_broker.ngsi.entities import (
    DEFAULT_TYPE,
    Attribute,
    Entity,
    read_attribute,
    read_attributes,
    read_entity,
)
from examples.context_broker.ngsi.errors import (
    BadRequest,
    NgsiError,
    NoResourcesAvailable,
    NotFound,
    PartialUpdate,
    TooManyResults,
    Unprocessable,
    shown,
)
from examples.context_broker.ngsi.updates import Action, Update, creation

_UPDATING = "forcedUpdate overrideMetadata"
_MOST_SHOWN = 20

routes = Routes()


class _Batch(fields.Strict):
    action_type: Action
    entities: list[Any]


def _update(call: Call, action: Action, attrs: dict[str, Attribute]) -> Update:
    return Update(action, attrs, "overrideMetadata" in call.options, "forcedUpdate" in call.options)


def _target(call: Call) -> Entity:
    return entity_in_url(call, (scopes.one_path(call.path_header),))


def _some(texts: list[str], separator: str) -> str:
    more = [f"and {len(texts) - _MOST_SHOWN:,} more"] if len(texts) > _MOST_SHOWN else []
    return separator.join(texts[:_MOST_SHOWN] + more)


async def _apply(call: Call, entity: Entity, update: Update) -> None:
    """Makes as much of the update as it can, and raises if that is not all."""
    if change := update.applied_to(entity):
        await call.store.write(change)
    if refused := update.refused_by(entity):
        verb = "already has" if update.action == "appendStrict" else "does not have"
        error = PartialUpdate if change else Unprocessable
        raise error(f"{shown(entity.id)} {verb} the attributes {_some(refused, ', ')}")


async def _update_in_url(call: Call, action: Action) -> web.Response:
    attrs = read_attributes(await call.body(), "keyValues" in call.options)
    if not attrs and action != "replace":
        raise BadRequest("the body has no attributes")
    async with call.store.writing():
        await _apply(call, _target(call), _update(call, action, attrs))
    return done()


@routes.on("POST", "/v2/entities", options=f"keyValues upsert {_UPDATING}")
async def create(call: Call) -> web.Response:
    entity_id, kind, attrs = read_entity(await call.body(), "keyValues" in call.options)
    kind, path = kind or DEFAULT_TYPE, scopes.one_path(call.path_header)
    is_upsert = "upsert" in call.options
    async with call.store.writing():
        if (entity := find(call, (path,), entity_id, kind)) is None:
            await call.store.write(creation(call.service, path, entity_id, kind, attrs))
        elif is_upsert:
            await _apply(call, entity, _update(call, "append", attrs))
        else:
            raise Unprocessable("Already Exists")
    location = f"/v2/entities/{quote(entity_id, safe=':')}?type={quote(kind, safe=':')}"
    return done(204 if is_upsert else 201, location)


@routes.on("DELETE", "/v2/entities/{id}", "type")
async def delete(call: Call) -> web.Response:
    async with call.store.writing():
        await _apply(call, _target(call), Update("delete", {}))
    return done()


@routes.on("POST", "/v2/entities/{id}/attrs", "type", f"keyValues append {_UPDATING}")
async def append_attributes(call: Call) -> web.Response:
    return await _update_in_url(call, "appendStrict" if "append" in call.options else "append")


@routes.on("PATCH", "/v2/entities/{id}/attrs", "type", f"keyValues {_UPDATING}")
async def update_attributes(call: Call) -> web.Response:
    return await _update_in_url(call, "update")


@routes.on("PUT", "/v2/entities/{id}/attrs", "type", f"keyValues {_UPDATING}")
async def replace_attributes(call: Call) -> web.Response:
    return await _update_in_url(call, "replace")


@routes.on("PUT", "/v2/entities/{id}/attrs/{attribute}", "type", _UPDATING)
async def update_attribute(call: Call) -> web.Response:
    attribute = read_attribute(call.name_in_url("attribute"), await call.body())
    async with call.store.writing():
        name, _ = attribute_in_url(call, entity := _target(call))
        await _apply(call, entity, _update(call, "update", {name: attribute}))
    return done()


@routes.on("DELETE", "/v2/entities/{id}/attrs/{attribute}", "type")
async def delete_attribute(call: Call) -> web.Response:
    async with call.store.writing():
        name, attribute = attribute_in_url(call, entity := _target(call))
        await _apply(call, entity, Update("delete", {name: attribute}))
    return done()


@routes.on("PUT", "/v2/entities/{id}/attrs/{attribute}/value", "type", "forcedUpdate")
async def update_value(call: Call) -> web.Response:
    value = await call.body(JSON, TEXT)
    async with call.store.writing():
        name, old = attribute_in_url(call, entity := _target(call))
        new = replace(old, value=read_attribute(name, {"type": old.type, "value": value}).value)
        await _apply(call, entity, _update(call, "update", {name: new}))
    return done()


async def _update_in_batch(call: Call, entity_id: str, kind: str | None, update: Update) -> None:
    path = scopes.one_path(call.path_header)
    async with call.store.writing():
        if entity := find(call, (path,), entity_id, kind):
            await _apply(call, entity, update)
        elif update.action in ("append", "appendStrict"):
            kind = kind or DEFAULT_TYPE
            await call.store.write(creation(call.service, path, entity_id, kind, update.attrs))
        else:
            raise NotFound(f"no entity {shown(entity_id)}")


@routes.on("POST", "/v2/op/update", options=f"keyValues {_UPDATING}")
async def update_batch(call: Call) -> web.Response:
    batch = fields.convert(await call.body(), _Batch, "the batch")
    if not batch.entities:
        raise BadRequest("the batch has no entities")
    # Deleting needs only the names of the attributes, so whatever they are given as will do.
    key_values = "keyValues" in call.options or batch.action_type == "delete"
    entities = [read_entity(each, key_values) for each in batch.entities]
    errors: list[NgsiError] = []
    for entity_id, kind, attrs in entities:
        try:
            await _update_in_batch(call, entity_id, kind, _update(call, batch.action_type, attrs))
        except (NotFound, TooManyResults, Unprocessable, PartialUpdate) as error:
            errors.append(error)
        except NoResourcesAvailable as error:
            errors.append(NoResourcesAvailable(f"{shown(entity_id)}: {error}"))
    if not errors:
        return done()
    kinds, causes = set(map(type, errors)), _some(list(map(str, errors)), "; ")
    if len(errors) < len(entities) or PartialUpdate in kinds:
        raise PartialUpdate(causes)
    raise kinds.pop()(causes) if len(kinds) == 1 else Unprocessable(causes)
