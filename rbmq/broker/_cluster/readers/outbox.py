"""Sends messages on a wire for callers that cannot wait."""

import asyncio
import contextlib

import msgspec

from rbmq.broker._cluster.wire import Wire
from rocketbufs import ConnectionLost


class Outbox:
    """They leave in the order in which they are put, until it is closed."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[msgspec.Struct] = asyncio.Queue()
        self._sender: asyncio.Task[None] | None = None

    def start(self, wire: Wire) -> None:
        self._sender = asyncio.create_task(self._send_all(wire))

    def put(self, message: msgspec.Struct) -> None:
        self._queue.put_nowait(message)

    def close(self) -> None:
        if self._sender:
            self._sender.cancel()

    async def _send_all(self, wire: Wire) -> None:
        with contextlib.suppress(ConnectionLost):  # Whoever receives on the wire finds that too.
            while True:
                await wire.send(await self._queue.get())
