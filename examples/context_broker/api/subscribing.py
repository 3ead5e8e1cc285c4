"""The requests about subscriptions."""

import secrets
import time
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from examples.context_broker.api.call import Call, Routes, done
from examples.context_broker.ngsi import scopes
from examples.context_broker.ngsi.errors import BadRequest, NoResourcesAvailable, NotFound, shown
from examples.context_broker.ngsi.subscriptions import Subscription, Trigger, describe, read_terms
from examples.context_broker.state import Unsubscribed

MAX_SUBSCRIPTIONS = 10_000
# There is never an initial notification, so asking for none is always met.
_OPTIONS = "skipInitialNotification"

routes = Routes()


def _in_url(call: Call) -> Subscription:
    wanted = call.name_in_url("id")
    subscription = call.store.state.subscriptions.get(wanted)
    if subscription is None or subscription.service != call.service:
        raise NotFound(f"no subscription {shown(wanted)}")
    return subscription


async def _write(call: Call, subscription: Subscription) -> None:
    Trigger(subscription)  # Raises if its conditions are malformed.
    await call.store.write(subscription)


def _described(call: Call, subscription: Subscription) -> dict[str, Any]:
    return describe(subscription, call.parts.webhooks.deliveries(subscription.id).counters)


@routes.on("POST", "/v2/subscriptions", options=_OPTIONS)
async def subscribe(call: Call) -> web.Response:
    terms = read_terms(await call.body())
    call.parts.allowed.checked(terms.notification.http.url)
    subscription = Subscription(secrets.token_hex(12), call.service, call.paths, time.time(), terms)
    async with call.store.writing():
        if len(call.store.state.subscriptions) >= MAX_SUBSCRIPTIONS:
            raise NoResourcesAvailable(f"there may be at most {MAX_SUBSCRIPTIONS:,} subscriptions")
        await _write(call, subscription)
    return done(201, f"/v2/subscriptions/{subscription.id}")


@routes.on("GET", "/v2/subscriptions", "limit offset", "count")
async def list_subscriptions(call: Call) -> web.Response:
    found = [
        each
        for each in call.store.state.subscriptions.values()
        if each.service == call.service and call.paths in (scopes.EVERYWHERE, each.paths)
    ]
    found.sort(key=lambda each: each.created)
    return call.page(found, lambda each: _described(call, each))


@routes.on("GET", "/v2/subscriptions/{id}")
async def get_subscription(call: Call) -> web.Response:
    return call.answer(_described(call, _in_url(call)))


@routes.on("PATCH", "/v2/subscriptions/{id}", options=_OPTIONS)
async def edit(call: Call) -> web.Response:
    given = await call.body()
    async with call.store.writing():
        old = _in_url(call)
        # A client that edits what it has fetched sends the id back.
        if isinstance(given, dict) and given.pop("id", old.id) != old.id:
            raise BadRequest("the id of a subscription cannot be changed")
        new = replace(old, terms=read_terms(given, old.terms))
        if "notification" in given:
            call.parts.allowed.checked(new.terms.notification.http.url)
        await _write(call, new)
    return done()


@routes.on("DELETE", "/v2/subscriptions/{id}")
async def unsubscribe(call: Call) -> web.Response:
    async with call.store.writing():
        await call.store.write(Unsubscribed(_in_url(call).id))
    return done()
