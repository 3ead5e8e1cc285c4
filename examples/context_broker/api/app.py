"""What holds for every request: who may make it, when it is answered, and how it fails."""

import ipaddress
import logging

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from examples.context_broker.allow_list import place
from examples.context_broker.api import reading, subscribing, writing
from examples.context_broker.api.call import JSON, PARTS, Call, Parts, Routes
from examples.context_broker.ngsi import errors

MAX_BODY = 1 << 20
MAX_LINE = 1 << 16

_log = logging.getLogger("context")
_routes = Routes()


def make_runner(parts: Parts) -> web.AppRunner:
    app = web.Application(client_max_size=MAX_BODY, middlewares=[_with_ngsi_errors, _guarded])
    app[PARTS] = parts
    app.add_routes([*_routes, *reading.routes, *writing.routes, *subscribing.routes])
    return web.AppRunner(app, access_log=None, auto_decompress=False, max_line_size=MAX_LINE)


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


@_routes.on("GET", "/version")
async def version(call: Call) -> web.Response:
    # Clients look under "orion" to learn which behaviour to expect.
    return call.answer({"orion": {"version": "4.0.0"}, "implementation": "RocketBufs"})


@_routes.on("GET", "/v2")
async def resources(call: Call) -> web.Response:
    return call.answer({f"{x}_url": f"/v2/{x}" for x in ("entities", "types", "subscriptions")})


def _refuse_web_pages(request: web.Request) -> None:
    try:
        host, _ = place(request.headers.get("Host", ""))
    except ValueError:
        host = ""
    # A page can point a name of its own at loopback, but its requests then carry that name.
    if not is_loopback(host):
        raise errors.Forbidden("the header Host must be localhost or a loopback address")
    if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
        raise errors.Forbidden("requests from web pages are not served")


@web.middleware
async def _guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
    _refuse_web_pages(request)
    if (request.content_length or 0) > MAX_BODY:
        raise web.HTTPRequestEntityTooLarge(MAX_BODY, request.content_length or 0)
    store = request.app[PARTS].store
    try:
        response = await handler(request)
    except errors.NgsiError as error:
        # These too can tell of a change, such as that an entity already exists.
        if error.status not in (400, 503):
            await store.confirm()
        raise
    await store.confirm()
    return response


@web.middleware
async def _with_ngsi_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    error: errors.NgsiError
    headers = {}
    try:
        return await handler(request)
    except errors.NgsiError as raised:
        error = raised
    except web.HTTPNotFound:
        error = errors.NotFound(f"{errors.shown(request.path)} is unknown or not supported")
    except web.HTTPMethodNotAllowed as raised:
        headers["Allow"] = raised.headers["Allow"]
        error = errors.MethodNotAllowed(f"this resource takes {headers['Allow']}")
    except web.HTTPRequestEntityTooLarge:
        error = errors.RequestEntityTooLarge(f"a body may have at most {MAX_BODY:,} bytes")
    except (ConnectionError, web.RequestPayloadError):
        error = errors.BadRequest("the body is cut short")
    except Exception:
        _log.exception("%s %a failed", request.method, request.path)
        error = errors.InternalServerError("the context broker's output has the cause")
    body = msgspec.json.encode({"error": type(error).__name__, "description": str(error)})
    return web.Response(status=error.status, body=body, content_type=JSON, headers=headers)
