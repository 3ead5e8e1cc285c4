"""Whole messages between two brokers, over the control messages of a link.

A message is MessagePack, cut into pieces. The first byte of each piece has its flags.
"""

import asyncio
import contextlib
import functools
from typing import Any, TypeVar, overload

import msgspec

from rbmq._wire.protocol import Refused
from rbmq.broker._dispatcher import LoopDispatcher
from rocketbufs import BufferFull, Closed, Connection, ConnectionLost, Error, MessageTooLarge

_T = TypeVar("_T")
MOST_BYTES = 2 << 30
"""In one message."""
_PIECE = 4095
_FIRST, _LAST, _REFUSAL = 1, 2, 4
_PIECES_IN_A_TURN = 128
_PAUSES = 0.001, 0.05

encode = msgspec.msgpack.Encoder().encode


@functools.cache
def _decoder(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    return msgspec.msgpack.Decoder(kind)


def decode(data: bytes | bytearray | msgspec.Raw, kind: Any) -> Any:
    try:
        return _decoder(kind).decode(data)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise ConnectionLost(f"protocol error: a broker's message is malformed: {error}") from None


class Wire:
    """It takes from the link only what is asked for, so a slow receiver holds the sender back.

    Any number of tasks may send, and one may receive. Both can be cancelled at any point.
    """

    def __init__(
        self, connection: Connection, end: int, dispatcher: LoopDispatcher, peer: str
    ) -> None:
        self.connection, self.link, self.peer = connection, connection._link, peer
        self.most_bytes = MOST_BYTES
        """Of a message that it receives."""
        self.is_detached = False
        self._end, self._dispatcher = end, dispatcher
        self._sending = asyncio.Lock()
        self._news = asyncio.Event()
        self._partial: bytearray | None = None
        self._taken = 0
        self._over: str | None = None
        self._token = dispatcher.add(self._hear)
        self.link.bind(dispatcher.mailbox, end, self._token)

    async def send(self, message: object) -> None:
        await self._send(encode(message), 0)

    async def refuse(self, error: Error) -> None:
        """The peer's `receive` raises it."""
        await self._send(encode(Refused.of(error, 0)), _REFUSAL)

    @overload
    async def receive(self, kind: type[_T]) -> _T: ...
    @overload
    async def receive(self, kind: Any) -> Any: ...
    async def receive(self, kind: Any) -> Any:
        """`kind` may be a union of tagged Structs. Anything else that comes ends the wire."""
        try:
            data, flags = await self._assemble()
            message = decode(data, Refused if flags & _REFUSAL else kind)
        except ConnectionLost as error:
            if not self.is_detached:
                self.close(str(error))
            raise
        if flags & _REFUSAL:
            raise message.as_error()
        return message

    def close(self, reason: str | None = None) -> None:
        """Without a reason, the peer takes it for a clean end. A detached link stays open."""
        if not self.is_detached:
            self.link.close(reason)
            self._stop(reason or f"the connection to the broker {self.peer} is closed")

    async def closed(self) -> None:
        """Returns once it is over, though messages may still wait to be received."""
        while self._over is None and self.link.ending(self._end) is None:
            await self._news.wait()

    def detach(self) -> Connection:
        """Whatever has come after the last message that was received stays in the link."""
        self.is_detached = True
        self._stop(f"the connection to the broker {self.peer} has been handed over")
        return self.connection

    def _stop(self, why: str) -> None:
        self._over = self._over or why
        self._dispatcher.remove(self._token)
        self._hear(self._token)

    def _hear(self, _token: int) -> None:
        self._news.set()
        self._news.clear()

    def _check(self) -> None:
        if self._over is not None:
            raise ConnectionLost(self._over)

    async def _send(self, data: bytes, flags: int) -> None:
        if len(data) > MOST_BYTES:
            raise MessageTooLarge(f"a message between brokers has at most {MOST_BYTES:,} bytes")
        async with self._sending:
            for count, start in enumerate(range(0, len(data), _PIECE), 1):
                ends = _FIRST * (start == 0) | _LAST * (start + _PIECE >= len(data))
                await self._put(bytes([flags | ends]) + data[start : start + _PIECE])
                if count % _PIECES_IN_A_TURN == 0:
                    await asyncio.sleep(0)

    async def _put(self, piece: bytes) -> None:
        pause, longest = _PAUSES
        while True:
            self._check()
            try:
                return self.link.send_control(self._end, piece)
            except Closed:
                raise self._hung_up() from None
            except BufferFull:  # The link does not announce that its window has opened.
                await asyncio.sleep(pause)
                pause = min(2 * pause, longest)

    async def _take(self) -> bytes:
        self._taken += 1
        if self._taken % _PIECES_IN_A_TURN == 0:
            await asyncio.sleep(0)
        while True:
            self._check()
            try:
                if (piece := self.link.take_control(self._end)) is not None:
                    return piece
            except Closed:
                raise self._hung_up() from None
            await self._news.wait()

    async def _assemble(self) -> tuple[bytearray, int]:
        while True:
            piece = await self._take()
            if not piece or piece[0] > _FIRST | _LAST | _REFUSAL:
                raise self._foreign(piece)
            # A sender that was cancelled leaves its message unfinished.
            if piece[0] & _FIRST:
                self._partial = bytearray()
            if self._partial is None:
                raise ConnectionLost("protocol error: a broker's message has no beginning")
            self._partial += memoryview(piece)[1:]
            if len(self._partial) > self.most_bytes:
                raise ConnectionLost(f"protocol error: a message is over {self.most_bytes} bytes")
            if piece[0] & _LAST:
                data, self._partial = self._partial, None
                return data, piece[0]

    def _hung_up(self) -> ConnectionLost:
        return ConnectionLost(f"the broker {self.peer} has closed the connection")

    def _foreign(self, piece: bytes) -> ConnectionLost:
        """A broker that is in no cluster refuses the hello as it would a client's."""
        with contextlib.suppress(ValueError, RecursionError, msgspec.DecodeError):
            refusal = msgspec.json.decode(piece, type=Refused)
            return ConnectionLost(f"{self.link.peer} refuses this broker: {refusal.message}")
        return ConnectionLost("protocol error: a broker's message has unknown flags")
