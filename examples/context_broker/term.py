"""Which context broker may change the state. The order of the log decides that.

A context broker begins its term with a message, whose offset is the term's number, and so ends the
term before. Each record names its term. One that lands after its term has ended does not count,
and the context broker that wrote it never acknowledges it.
"""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import NoReturn

import rbmq
import rbmq.aio
from examples.context_broker.connection import PATIENCE, Connection
from examples.context_broker.filters import Headers

_BEGUN, _MARK = "ngsi.state.started", "ngsi.state.mark"


class Term:
    def __init__(
        self, number: int, publisher: rbmq.aio.Publisher, reader: rbmq.aio.Subscriber
    ) -> None:
        self._number, self._publisher = number, publisher
        self._marks: dict[bytes, asyncio.Future[int]] = {}
        self._following: asyncio.Future[int] = asyncio.create_task(self._follow(reader))

    async def publish(self, topic: str, data: bytes, headers: Headers | None = None) -> None:
        await self._publisher.publish(topic, data, {**(headers or {}), "term": self._number})

    async def mark(self) -> int:
        """Waits until all that has been published is on disk, and raises unless that is within
        the term. Returns an offset after it."""
        name, marked = os.urandom(16), asyncio.Future[int]()
        self._marks[name] = marked
        try:
            async with asyncio.timeout(PATIENCE):
                await self.publish(_MARK, name)
                await self._publisher.flush()
                await asyncio.wait([marked, self._following], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._marks[name]
        return (marked if marked.done() else self._following).result()

    async def last(self) -> None:
        """Raises when the term ends."""
        await asyncio.shield(self._following)

    def is_late(self, message: rbmq.Message) -> bool:
        """Whether an earlier term has put the message into this one."""
        return _term_of(message) < self._number < _offset_of(message)

    async def aclose(self) -> None:
        self._following.cancel()
        await asyncio.gather(self._following, return_exceptions=True)

    async def _follow(self, reader: rbmq.aio.Subscriber) -> NoReturn:
        while (message := await reader.receive()).topic == _MARK:
            if marked := self._marks.get(bytes(message.data)):
                marked.set_result(_offset_of(message))
        raise rbmq.LogError("another context broker has taken over")


@contextlib.asynccontextmanager
async def new_term(connection: Connection) -> AsyncIterator[Term]:
    name = os.urandom(16)
    async with (
        connection.publisher("ngsi-state") as publisher,
        connection.reader(_BEGUN, _MARK) as reader,
    ):
        await publisher.publish(_BEGUN, name, timeout=PATIENCE)
        await publisher.flush(PATIENCE)
        while (message := await reader.receive(PATIENCE)).data != name:
            pass
        async with contextlib.aclosing(Term(_offset_of(message), publisher, reader)) as term:
            yield term


async def records_in(log: rbmq.aio.Subscriber) -> AsyncIterator[bytes | memoryview]:
    """Those that count. The reading starts at the log's beginning, or at a mark."""
    present = 0
    async for message in log:
        present = max(present, term := _term_of(message))
        if term == present and message.topic not in (_BEGUN, _MARK):
            yield message.data


def _term_of(message: rbmq.Message) -> int:
    return _offset_of(message) if message.topic == _BEGUN else int(message.headers["term"])


def _offset_of(message: rbmq.Message) -> int:
    assert message.offset is not None
    return message.offset
