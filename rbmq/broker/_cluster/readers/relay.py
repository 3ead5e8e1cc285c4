"""A client that the leader of its shard serves, through this broker."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator

import msgspec

from rbmq._wire import protocol
from rbmq._wire.protocol import INBOX, Hello, Ok, Refused, Request, Subscribe, Where
from rbmq.broker._client import Client
from rbmq.broker._cluster.readers.splice import Splice
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._dispatcher import LoopDispatcher
from rocketbufs import BufferFull, Closed, ConnectionLost
from rocketnet._core import OUT

# In characters of a filter, for each of which JSON may take six bytes.
_PIECE = 640
# Requests in flight: well inside the window for control messages.
_PIPELINE = 128


class Relay:
    """The leader has `upstream` as a client's connection. When that ends, so does the client's."""

    def __init__(self, client: Client, upstream: Wire, dispatcher: LoopDispatcher) -> None:
        self._client, self._link, self._dispatcher = client, upstream.link, dispatcher
        self._awaited: deque[asyncio.Future[Ok | Refused | None]] = deque()
        self._ending: str | None = None
        self._splice = Splice(client.link, self._link, INBOX)
        self._connection = upstream.detach()
        self._token = dispatcher.add(self._hear)
        self._link.bind(dispatcher.mailbox, OUT, self._token)

    async def introduce(self, hello: Hello, selection: Iterable[tuple[str, str | None]]) -> None:
        """Tells the leader what the client has said so far."""
        requests = [hello, *_requests_for(selection), *_pieces_of(self._client.where)]
        for start in range(0, len(requests), _PIPELINE):
            for answer in [self._send(each) for each in requests[start : start + _PIPELINE]]:
                await self._result_of(answer)

    async def call(self, request: Request) -> Ok:
        return await self._result_of(self._send(request))

    def close(self, fault: str | None) -> None:
        """Without a `fault`, the leader hears a goodbye, and does not expect the client back."""
        self._ending = self._ending or fault or "the client has left"
        self._link.close(fault)
        self._splice.close()
        self._dispatcher.remove(self._token)
        while self._awaited:
            self._settle(None)

    def _send(self, request: Request) -> asyncio.Future[Ok | Refused | None]:
        self._awaited.append(answer := asyncio.get_running_loop().create_future())
        try:
            self._link.send_control(OUT, protocol.encode(request))
        except BufferFull as error:
            self._lose(error)
        except (Closed, ConnectionLost):
            self._hear(self._token)  # A refusal may have come before the end.
        return answer

    async def _result_of(self, awaited: asyncio.Future[Ok | Refused | None]) -> Ok:
        if (answer := await awaited) is None:
            raise ConnectionLost(self._ending)
        if isinstance(answer, Refused):
            raise answer.as_error()
        return answer

    def _hear(self, token: int) -> None:
        try:
            while (data := self._link.take_control(OUT)) is not None:
                answer = protocol.decode_answer(data)
                if isinstance(answer, Ok | Refused) and self._awaited:
                    self._settle(answer)
        except (Closed, ConnectionLost, msgspec.DecodeError) as error:
            self._lose(error)

    def _settle(self, answer: Ok | Refused | None) -> None:
        if not (awaited := self._awaited.popleft()).done():
            awaited.set_result(answer)

    def _lose(self, cause: Exception) -> None:
        self.close(f"the connection to the log's leader has ended: {cause}")
        # After an answer that came before the end has been passed on.
        asyncio.get_running_loop().call_soon(self._client.link.close, self._ending)


def _requests_for(selection: Iterable[tuple[str, str | None]]) -> Iterator[Request]:
    for pattern, where in selection:
        yield from _pieces_of(where or "")
        yield Subscribe(pattern, where=None if where is None else "")


def _pieces_of(where: str) -> Iterator[Where]:
    return (Where(where[start : start + _PIECE]) for start in range(0, len(where), _PIECE))
