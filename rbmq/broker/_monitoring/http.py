"""The monitors' connections: one GET on each, and one thread for them all. h11 speaks the HTTP.

A whole server, such as aiohttp's, has no bound on its connections and does not let go of them in a
forked child, so the sockets are kept here.
"""

import asyncio
import contextlib
import logging
import os
import selectors
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple, TypeAlias

import h11

from rbmq.broker._threads import LoopHost
from rocketnet._core import Address

MOST_CONNECTIONS = 32

_log = logging.getLogger("rbmq.broker")
_EXCHANGE_TIME = 15.0
_ACCEPT_PAUSE = 0.1
_MOST_HEAD_BYTES = 16 << 10
_servers: "set[HttpServer]" = set()


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"

    @classmethod
    def saying(cls, status: HTTPStatus, *lines: str) -> "Response":
        return cls(status, "".join(f"{line}\n" for line in lines).encode())


Pages: TypeAlias = Callable[[str], Awaitable[Response]]
"""Gives the page at a path. It runs on the server's thread."""


class HttpServer:
    """It owns `listening`, and its loop is its own, so that it can tell of another that hangs."""

    def __init__(self, listening: socket.socket) -> None:
        self.address = Address(None, *listening.getsockname()[:2])
        self._listening = listening
        # Unlike epoll, poll has no state in the kernel that a forked child would share.
        self._host = LoopHost(lambda: asyncio.SelectorEventLoop(selectors.PollSelector()))
        self._loop = self._host.loop
        self._closing = asyncio.Event()
        self._connections: set[socket.socket] = set()
        self._exchanges: dict[socket.socket, asyncio.Task[None]] = {}
        """Oldest first, and without those that have been cancelled."""
        self._awaiting_page: set[socket.socket] = set()
        listening.setblocking(False)
        self._host.start(self._run, "rbmq-metrics")
        _servers.add(self)

    def serve(self, pages: Pages) -> None:
        self._loop.call_soon_threadsafe(self._watch, pages)

    def close(self) -> None:
        """Waits for no client."""
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._closing.set)
        self._host.join()
        _servers.discard(self)

    def _run(self) -> None:
        # On leaving, the runner cancels every task and waits for it.
        with self._listening, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closing.wait())
            self._loop.remove_reader(self._listening)

    def _watch(self, pages: Pages) -> None:
        if not self._closing.is_set():
            self._loop.add_reader(self._listening, self._accept, pages)

    def _accept(self, pages: Pages) -> None:
        try:
            connection, _ = self._listening.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # The process has no descriptor to spare, and the socket stays readable.
            self._loop.remove_reader(self._listening)
            self._loop.call_later(_ACCEPT_PAUSE, self._watch, pages)
            return
        self._connections.add(connection)
        connection.setblocking(False)
        if len(self._exchanges) >= MOST_CONNECTIONS:
            # The oldest of those that keep the server waiting, if any does.
            self._exchanges.pop(min(self._exchanges, key=self._awaiting_page.__contains__)).cancel()
        task = self._exchanges[connection] = self._loop.create_task(
            self._exchange(connection, pages)
        )
        task.add_done_callback(lambda _: self._hang_up(connection))

    def _hang_up(self, connection: socket.socket) -> None:
        self._exchanges.pop(connection, None)
        self._awaiting_page.discard(connection)
        connection.close()
        self._connections.discard(connection)

    async def _exchange(self, connection: socket.socket, pages: Pages) -> None:
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_EXCHANGE_TIME):
                http, request = await self._read_request(connection)
                self._awaiting_page.add(connection)
                response = await _respond(request, pages)
                self._awaiting_page.discard(connection)
                await self._loop.sock_sendall(connection, _encode(http, request, response))

    async def _read_request(
        self, connection: socket.socket
    ) -> tuple[h11.Connection, h11.Request | None]:
        """There is no request if it is malformed, is too long, or ends too soon."""
        head = b""
        # h11 lets out the ValueError of a Content-Length with too many digits for `int`.
        with contextlib.suppress(h11.RemoteProtocolError, ValueError):
            while (room := _MOST_HEAD_BYTES - len(head)) and (
                more := await self._loop.sock_recv(connection, room)
            ):
                head += more
                http = h11.Connection(h11.SERVER)
                # A simple probe may send no Host, which h11 allows only in HTTP/1.0.
                http.receive_data(head.replace(b" HTTP/1.1", b" HTTP/1.0", 1))
                if isinstance(request := http.next_event(), h11.Request):
                    return http, request
        return h11.Connection(h11.SERVER), None


async def _respond(request: h11.Request | None, pages: Pages) -> Response:
    if request is None:
        return Response.saying(HTTPStatus.BAD_REQUEST, "this port speaks plain HTTP/1.1")
    if request.method not in (b"GET", b"HEAD"):
        return Response.saying(HTTPStatus.METHOD_NOT_ALLOWED, "use GET")
    # h11 admits only printable ASCII here.
    path = request.target.decode().partition("?")[0]
    try:
        return await pages(path)
    except Exception:
        _log.exception("failed to serve %s", path)
        return Response.saying(HTTPStatus.INTERNAL_SERVER_ERROR, "see the broker's log")


def _encode(http: h11.Connection, request: h11.Request | None, response: Response) -> bytes:
    status, body, content_type = response
    headers = [
        ("Content-Type", content_type),
        ("Content-Length", str(len(body))),
        ("Allow", "GET, HEAD"),
        ("X-Content-Type-Options", "nosniff"),
        ("Connection", "close"),
    ]
    head = http.send(h11.Response(status_code=status, reason=status.phrase, headers=headers))
    return head if request and request.method == b"HEAD" else head + http.send(h11.Data(body))


def _close_inherited_sockets() -> None:
    """Or the child would keep the port of a parent that has closed it, or died."""
    for server in _servers:
        for each in (server._listening, *server._connections):
            each.close()
    _servers.clear()


os.register_at_fork(after_in_child=_close_inherited_sockets)
