"""Makes a client's requests from the broker's own loop, for a client that the broker stands for."""

import asyncio
from collections import deque
from collections.abc import Callable

import msgspec

from rbmq._wire import protocol
from rbmq._wire.control import Request
from rbmq._wire.protocol import Ok, Refused
from rbmq.broker._dispatcher import LoopDispatcher
from rocketbufs import BufferFull, Closed, Connection, ConnectionLost
from rocketnet._core import OUT


class Asker:
    """`on_loss` hears why the connection has ended, and has to call `close`."""

    def __init__(
        self,
        connection: Connection,
        dispatcher: LoopDispatcher,
        on_loss: Callable[[Exception], None],
    ) -> None:
        self.ending: str | None = None
        self.link = connection._link
        self._connection, self._dispatcher, self._on_loss = connection, dispatcher, on_loss
        self._awaited: deque[asyncio.Future[Ok | Refused | None]] = deque()
        self._token = dispatcher.add(self._hear)
        self.link.bind(dispatcher.mailbox, OUT, self._token)

    async def call(self, *requests: Request) -> Ok:
        """Sends them all at once. Returns the last answer, or raises the first refusal."""
        return [await self._result_of(each) for each in list(map(self._send, requests))][-1]

    def close(self, fault: str | None) -> None:
        self.ending = self.ending or fault or "the client has left"
        self.link.close(fault)
        self._dispatcher.remove(self._token)
        while self._awaited:
            self._settle(None)

    def _send(self, request: Request) -> asyncio.Future[Ok | Refused | None]:
        self._awaited.append(answer := asyncio.get_running_loop().create_future())
        try:
            self.link.send_control(OUT, protocol.encode(request))
        except BufferFull as error:
            self._on_loss(error)
        except (Closed, ConnectionLost):
            self._hear(self._token)  # A refusal may have come before the end.
        return answer

    async def _result_of(self, awaited: asyncio.Future[Ok | Refused | None]) -> Ok:
        if (answer := await awaited) is None:
            raise ConnectionLost(self.ending)
        if isinstance(answer, Refused):
            raise answer.as_error()
        return answer

    def _hear(self, token: int) -> None:
        try:
            while (data := self.link.take_control(OUT)) is not None:
                answer = protocol.decode_answer(data)
                if isinstance(answer, Ok | Refused) and self._awaited:
                    self._settle(answer)
        except (Closed, ConnectionLost, msgspec.DecodeError) as error:
            self._on_loss(error)

    def _settle(self, answer: Ok | Refused | None) -> None:
        if not (awaited := self._awaited.popleft()).done():
            awaited.set_result(answer)
