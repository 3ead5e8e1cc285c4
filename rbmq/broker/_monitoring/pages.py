"""The address that `broker.metrics` names, and its two pages."""

import asyncio
import contextlib
import errno
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus

from rbmq.broker._loop import LoopThread
from rbmq.broker._monitoring.http import HttpServer, Response
from rbmq.broker._monitoring.metrics import CONTENT_TYPE, MOST_NAMED, exposition, plain
from rbmq.broker._server import Server
from rocketnet._core import SystemRefusal, choose_to_listen, parse_address, resolve

_log = logging.getLogger("rbmq.broker")
_HEALTH_TIME = 2.0
_SCRAPE_TIME = 8.0


def listen_for_monitors(address: str) -> HttpServer:
    with contextlib.ExitStack() as undo:
        server = HttpServer(undo.enter_context(_listen(address)))
        undo.pop_all()
    if not ipaddress.ip_address(server.address.host).is_loopback:
        _log.warning(
            "other machines can reach the metrics on %s, which have no TLS and no token: whoever "
            "connects sees the names of clients and logs; use 127.0.0.1, or a firewall",
            server.address,
        )
    return server


def _listen(address: str) -> socket.socket:
    try:
        place = choose_to_listen(resolve(parse_address(address)))
        return socket.create_server(
            place.sockaddr,
            family=place.family,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=place.ip == "::",
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            cause = "the port is in use; stop what listens there, or change"
        else:
            cause = f"{str(error.strerror or error).partition(' (while')[0]}; check"
        raise SystemRefusal(
            error.errno, f"cannot serve metrics on {address}: {cause} metrics under [broker]"
        ) from None


class Monitor:
    def __init__(self, control: LoopThread) -> None:
        self._control = control
        self._metrics = _SharedPage(self._scrape, _SCRAPE_TIME)
        self._health = _SharedPage(self._examine, _HEALTH_TIME)

    async def page(self, path: str) -> Response:
        match path:
            case "/metrics":
                return await self._metrics.get()
            case "/healthz" if self._control.is_stopping:
                return Response.saying(HTTPStatus.SERVICE_UNAVAILABLE, "the broker is draining")
            case "/healthz":
                return await self._health.get()
        return Response.saying(HTTPStatus.NOT_FOUND, "there are /metrics and /healthz")

    async def _scrape(self) -> Response:
        stats, drops = await asyncio.wrap_future(
            self._control.ask(
                lambda server: (server.stats(most_consumers=MOST_NAMED), server.drops())
            )
        )
        return Response(HTTPStatus.OK, exposition(stats, drops), CONTENT_TYPE)

    async def _examine(self) -> Response:
        faults = await asyncio.wrap_future(self._control.ask(Server.faults))
        if not faults:
            return Response.saying(HTTPStatus.OK, "ok")
        return Response.saying(HTTPStatus.SERVICE_UNAVAILABLE, *map(plain, faults))


class _SharedPage:
    """Requests that overlap get one answer, so none pile up before a control plane that is busy."""

    def __init__(self, make: Callable[[], Awaitable[Response]], patience: float) -> None:
        self._make = make
        self._patience = patience
        self._making: asyncio.Future[Response] | None = None

    async def get(self) -> Response:
        if self._making is None or self._making.done():
            self._making = asyncio.ensure_future(self._make())
        done, _ = await asyncio.wait([self._making], timeout=self._patience)
        if done:
            return done.pop().result()
        reason = f"the control plane has not answered for {self._patience:g} s"
        return Response.saying(HTTPStatus.SERVICE_UNAVAILABLE, reason)
