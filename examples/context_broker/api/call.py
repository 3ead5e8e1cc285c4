"""A request as a handler sees it, and the responses that it can give."""

from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from examples.context_broker.allow_list import AllowList
from examples.context_broker.ngsi import fields, scopes
from examples.context_broker.ngsi.errors import (
    BadRequest,
    NotAcceptable,
    UnsupportedMediaType,
    shown,
)
from examples.context_broker.ngsi.views import Form, View
from examples.context_broker.store import Store
from examples.context_broker.webhooks import Webhooks

JSON, TEXT = "application/json", "text/plain"
FORMS = "normalized keyValues values unique"
MAX_PAGE = 1000
_DEFAULT_PAGE = 20

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Parts:
    store: Store
    webhooks: Webhooks
    allowed: AllowList
    # The threads that go through the entities, so that a long query holds up no update.
    searchers: Executor


PARTS = web.AppKey("parts", Parts)


class Call:
    def __init__(self, request: web.Request, parameters: str, options: str) -> None:
        self.request, self.parts = request, request.app[PARTS]
        self.store, self.query = self.parts.store, request.query
        for name in self.query:
            if name not in (*parameters.split(), "options"):
                raise BadRequest(f"the parameter {shown(name)} is not supported here")
            if len(self.query.getall(name)) > 1:
                raise BadRequest(f"the parameter {name} is given twice; join values with commas")
        if request.method in ("GET", "DELETE") and request.body_exists:
            raise BadRequest(f"{request.method} takes no body")
        self.options = set(self.listed("options"))
        for name in self.options.difference(options.split()):
            raise BadRequest(f"the option {shown(name)} is not supported here")
        self.service = scopes.service(self._header("Fiware-Service"))
        self.path_header = self._header("Fiware-ServicePath")
        self.paths = scopes.paths(self.path_header)
        self._start = self._count("offset", 0, least=0, most=10**18)
        self._limit = self._count("limit", _DEFAULT_PAGE, least=1, most=MAX_PAGE)

    def listed(self, parameter: str) -> list[str]:
        if parameter not in self.query:
            return []
        items = self.query[parameter].split(",")
        if len(items) > fields.MAX_ITEMS:
            raise BadRequest(f"{parameter} may list at most {fields.MAX_ITEMS:,} names")
        return [fields.name(each.strip(), f"in {parameter}, the name") for each in items]

    def name_in_url(self, part: str) -> str:
        return fields.name(self.request.match_info[part], f"in the URL, the {part}")

    def view(self, attrs: Sequence[str] = (), metadata: Sequence[str] = ()) -> View:
        forms: list[Any] = [each for each in FORMS.split() if each in self.options]
        if len(forms) > 1:
            raise BadRequest(f"the options {' and '.join(forms)} cannot be used together")
        form: Form = forms[0] if forms else "normalized"
        return View(form, attrs or self.listed("attrs"), metadata or self.listed("metadata"))

    async def body(self, *types: str) -> Any:
        """The body as JSON. Its Content-Type must be one of `types`, or else JSON's."""
        types = types or (JSON,)
        if self.request.content_type not in types:
            raise UnsupportedMediaType(f"Content-Type must be {' or '.join(types)}")
        if self.request.headers.get("Content-Encoding", "identity") != "identity":
            raise UnsupportedMediaType("a compressed body is not supported")
        return fields.read_json(await self.request.read())

    def answer(self, content: Any, *types: str) -> web.Response:
        """As JSON, labelled with the first type in Accept that is among `types`, or else JSON's."""
        types = types or (JSON,)
        for wanted in (self._header("Accept") or "*/*").lower().split(","):
            for offered in types:
                if wanted.partition(";")[0].strip() in (
                    offered,
                    "*/*",
                    offered.split("/")[0] + "/*",
                ):
                    return web.Response(body=msgspec.json.encode(content), content_type=offered)
        raise NotAcceptable(f"Accept must include {' or '.join(types)}")

    def page(self, items: Sequence[_Item], show: Callable[[_Item], Any]) -> web.Response:
        response = self.answer([show(each) for each in items[self._start :][: self._limit]])
        if "count" in self.options:
            response.headers["Fiware-Total-Count"] = str(len(items))
        return response

    def _header(self, name: str) -> str:
        return ",".join(self.request.headers.getall(name, []))

    def _count(self, parameter: str, default: int, least: int, most: int) -> int:
        number = fields.number(self.query.get(parameter, str(default)))
        if not isinstance(number, int) or not least <= number <= most:
            raise BadRequest(f"{parameter} must be a whole number from {least} to {most:,}")
        return number


def done(status: int = 204, location: str | None = None) -> web.Response:
    return web.Response(status=status, headers={"Location": location} if location else None)


Function = Callable[[Call], Awaitable[web.Response]]


class Routes(list[web.RouteDef]):
    def on(
        self, method: str, path: str, parameters: str = "", options: str = ""
    ) -> Callable[[Function], Function]:
        """Declares a handler, with all the parameters and options that it supports."""

        def add(function: Function) -> Function:
            async def handle(request: web.Request) -> web.StreamResponse:
                return await function(Call(request, parameters, options))

            # aiohttp's own pattern for a variable leaves out braces, which an id may contain.
            pattern = path.replace("}", ":[^/]+}")
            self.extend(web.route(method, pattern + end, handle) for end in ("", "/"))
            return function

        return add
