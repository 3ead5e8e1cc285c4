"""Questions to one other broker, any number at a time, over one wire."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

import msgspec

from rbmq._wire.protocol import Refused
from rbmq.broker._cluster.wire import Wire, encode
from rocketbufs import ConnectionLost, Error


class Named(msgspec.Struct, array_like=True):
    """A Struct under the name of its class, which tells the receiver how to decode it."""

    kind: str
    body: msgspec.Raw

    @classmethod
    def of(cls, message: msgspec.Struct) -> "Named":
        return cls(type(message).__name__, msgspec.Raw(encode(message)))


class Questions(msgspec.Struct):
    """Opens such a wire."""


class Question(msgspec.Struct, array_like=True):
    id: int
    content: Named


class Answer(msgspec.Struct, array_like=True):
    id: int
    body: msgspec.Raw
    refusal: Refused | None = None


class Line:
    """It ends with its wire, and each question that is open then fails."""

    def __init__(self) -> None:
        self.trouble: str | None = None
        self._wire: Wire | None = None
        self._is_settled = asyncio.Event()
        self._ids = itertools.count()
        self._open: dict[int, asyncio.Future[Answer | None]] = {}

    async def run(self, dial: Callable[[], Awaitable[Wire]]) -> None:
        try:
            self._wire = await dial()
            if self.trouble is None:
                self._is_settled.set()
            while self.trouble is None:
                answer = await self._wire.receive(Answer)
                if (waiter := self._open.get(answer.id)) and not waiter.done():
                    waiter.set_result(answer)
        except Error as error:
            self.end(str(error))
        finally:
            self.end("this broker is closing")

    def end(self, trouble: str) -> None:
        self.trouble = self.trouble or trouble
        self._is_settled.set()
        if self._wire:
            self._wire.close()
        for waiter in self._open.values():
            if not waiter.done():
                waiter.set_result(None)

    async def ask(self, question: msgspec.Struct) -> msgspec.Raw:
        await self._is_settled.wait()
        if self._wire is None or self.trouble:
            raise ConnectionLost(self.trouble)
        id = next(self._ids)
        self._open[id] = asyncio.get_running_loop().create_future()
        try:
            await self._wire.send(Question(id, Named.of(question)))
            answer = await self._open[id]
        finally:
            del self._open[id]
        if answer is None:
            raise ConnectionLost(self.trouble)
        if answer.refusal:
            raise answer.refusal.as_error()
        return answer.body
