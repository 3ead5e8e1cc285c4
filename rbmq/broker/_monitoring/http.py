"""Just enough HTTP for monitoring: one GET on each connection, and one thread for them all."""

import asyncio
import contextlib
import logging
import os
import re
import selectors
import socket
import threading
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NamedTuple, TypeAlias

from rocketnet._core import Address

MOST_CONNECTIONS = 32

_log = logging.getLogger("rbmq.broker")
_EXCHANGE_TIME = 15.0
_ACCEPT_PAUSE = 0.1
_MOST_HEAD_BYTES = 16 << 10
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[!->@-~]*)(?:\?\S*)? HTTP/1\.[01]\r?\n")
_servers: "set[HttpServer]" = set()


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"

    @classmethod
    def saying(cls, status: HTTPStatus, *lines: str) -> "Response":
        return cls(status, "".join(f"{line}\n" for line in lines).encode())

    def head(self) -> bytes:
        return (
            f"HTTP/1.1 {self.status.value} {self.status.phrase}\r\n"
            f"Content-Type: {self.content_type}\r\nContent-Length: {len(self.body)}\r\n"
            "Allow: GET, HEAD\r\nX-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n"
        ).encode()


Pages: TypeAlias = Callable[[str], Awaitable[Response]]
"""Gives the page at a path. It runs on the server's thread."""


class HttpServer:
    """It owns `listening`, and its loop is its own, so that it can tell of another that hangs."""

    def __init__(self, listening: socket.socket) -> None:
        self.address = Address(None, *listening.getsockname()[:2])
        self._listening = listening
        # Unlike epoll, poll has no state in the kernel that a forked child would share.
        self._loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._closing = asyncio.Event()
        self._connections: set[socket.socket] = set()
        self._exchanges: dict[socket.socket, asyncio.Task[None]] = {}
        """Oldest first, and without those that have been cancelled."""
        self._awaiting_page: set[socket.socket] = set()
        self._thread = threading.Thread(target=self._run, name="rbmq-metrics", daemon=True)
        listening.setblocking(False)
        self._thread.start()
        _servers.add(self)

    def serve(self, pages: Pages) -> None:
        self._loop.call_soon_threadsafe(self._watch, pages)

    def close(self) -> None:
        """Waits for no client."""
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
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
                head = await self._read_head(connection)
                self._awaiting_page.add(connection)
                response = await _respond(head, pages)
                self._awaiting_page.discard(connection)
                body = b"" if head.startswith(b"HEAD ") else response.body
                await self._loop.sock_sendall(connection, response.head() + body)

    async def _read_head(self, connection: socket.socket) -> bytes:
        """Empty if it is too long, or ends too soon."""
        head = b""
        while not _END_OF_HEAD.search(head):
            room = _MOST_HEAD_BYTES - len(head)
            if not (room and (more := await self._loop.sock_recv(connection, room))):
                return b""
            head += more
        return head


async def _respond(head: bytes, pages: Pages) -> Response:
    if not (request := _REQUEST_LINE.match(head)):
        return Response.saying(HTTPStatus.BAD_REQUEST, "this port speaks plain HTTP/1.1")
    if request[1] not in (b"GET", b"HEAD"):
        return Response.saying(HTTPStatus.METHOD_NOT_ALLOWED, "use GET")
    try:
        return await pages(request[2].decode())
    except Exception:
        _log.exception("failed to serve %s", request[2].decode())
        return Response.saying(HTTPStatus.INTERNAL_SERVER_ERROR, "see the broker's log")


def _close_inherited_sockets() -> None:
    """Or the child would keep the port of a parent that has closed it, or died."""
    for server in _servers:
        for each in (server._listening, *server._connections):
            each.close()
    _servers.clear()


os.register_at_fork(after_in_child=_close_inherited_sockets)
