"""Connections to the other brokers of the cluster, and from them."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar, overload

import msgspec

from rbmq._wire import protocol
from rbmq._wire.errors import BROKER_IS_CLOSING
from rbmq.broker._cluster.blocking import in_thread
from rbmq.broker._cluster.calls import Answer, Line, Named, Question, Questions
from rbmq.broker._cluster.handshake import examine, introduce
from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.wire import Wire, decode, encode
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._waiting import Tasks, end_all
from rocketbufs import Config, Connection, ConnectionLost, Error
from rocketnet._core import IN, OUT, Timeout, UsageError, spare_descriptors

_T = TypeVar("_T")
_S = TypeVar("_S", bound=msgspec.Struct)
_log = logging.getLogger("rbmq.broker")
_FAILED = "the broker failed to serve another broker; see its log"


class Peers:
    """Openings and questions are told apart by the names of their classes."""

    def __init__(self, config: Config, membership: Membership, dispatcher: LoopDispatcher) -> None:
        self.refusals = 0
        """How many connections have claimed to be a broker's, and not proved it."""
        self._config, self._membership, self._dispatcher = config, membership, dispatcher
        self._servers: dict[str, tuple[type, Callable[[Wire, Any], Awaitable[object]]]] = {}
        self._answerers: dict[str, tuple[type, Callable[[Any], Awaitable[object]]]] = {}
        self._lines: dict[str, tuple[str, Line]] = {}
        self._wires: weakref.WeakSet[Wire] = weakref.WeakSet()
        self._unproven: dict[Wire, None] = {}
        self._tasks = Tasks()
        self._is_closed = False
        self.serve(Questions, self._hear_questions)
        membership.present.on_change(self._on_presence)

    def serve(self, kind: type[_S], handler: Callable[[Wire, _S], Awaitable[object]]) -> None:
        """The dialer gets an `Error` that it raises. The wire is closed when it returns."""
        _register(self._servers, kind, handler)

    def answer(self, kind: type[_S], handler: Callable[[_S], Awaitable[object]]) -> None:
        """The handler runs to its end even if the asker gives up."""
        _register(self._answerers, kind, handler)

    async def dial(self, broker_id: str, opening: msgspec.Struct) -> Wire:
        """A new connection, which the caller closes. Any failure is a `ConnectionLost`."""
        self._check_open()
        if (member := self._membership.members.get(broker_id)) is None:
            raise ConnectionLost(f"the cluster has no broker {broker_id}")
        patience = self._config.peer_timeout
        connect = partial(Connection, member.address, config=self._config, timeout=patience)
        try:
            with contextlib.ExitStack() as undo:
                connection = await in_thread(connect, "rbmq-dial", _hang_up)
                undo.callback(_hang_up, connection)
                self._check_open()
                undo.callback((wire := self._wire(connection, OUT, broker_id)).close)
                async with asyncio.timeout(patience):
                    await introduce(wire, self._membership)
                await wire.send(Named.of(opening))
                undo.pop_all()
        except (Error, TimeoutError) as error:
            why = str(error) or "it does not answer"
            raise ConnectionLost(f"the broker {broker_id} at {member.address}: {why}") from None
        return wire

    @overload
    async def ask(
        self, broker_id: str, question: msgspec.Struct, answer_kind: type[_T], timeout: float | None
    ) -> _T: ...
    @overload
    async def ask(
        self, broker_id: str, question: msgspec.Struct, answer_kind: Any, timeout: float | None
    ) -> Any: ...
    async def ask(
        self, broker_id: str, question: msgspec.Struct, answer_kind: Any, timeout: float | None
    ) -> Any:
        """After `ConnectionLost` or `Timeout`, the question may or may not have been acted on."""
        self._check_open()
        try:
            async with asyncio.timeout(timeout) as limit:
                if broker_id == self._membership.id:
                    return await self._ask_self(question)
                return decode(await self._line_to(broker_id).ask(question), answer_kind)
        except TimeoutError:
            if not limit.expired():
                raise
            raise Timeout(f"the broker {broker_id} did not answer within {timeout:g} s") from None

    def accept(self, connection: Connection, hello: protocol.Hello) -> None:
        """Takes over a connection whose hello has the role "broker", and is yet to be answered."""
        if self._is_closed:
            connection._link.close(BROKER_IS_CLOSING)
            return
        wire = self._wire(connection, IN, hello.name or "")
        self._unproven[wire] = None
        while sum(each.link.descriptors for each in self._unproven) > spare_descriptors():
            del self._unproven[oldest := next(iter(self._unproven))]
            oldest.close("too many connections have yet to prove that they are brokers")
        self._tasks.spawn(self._receive(wire, hello))

    async def close(self) -> None:
        self._is_closed = True
        for _, line in self._lines.values():
            line.end("this broker is closing")
        await end_all(self._tasks)
        for wire in list(self._wires):
            wire.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise ConnectionLost(BROKER_IS_CLOSING)

    def _wire(self, connection: Connection, end: int, peer: str) -> Wire:
        self._wires.add(wire := Wire(connection, end, self._dispatcher, peer))
        return wire

    # Connections that come in

    async def _receive(self, wire: Wire, hello: protocol.Hello) -> None:
        try:
            try:
                await self._admit(wire, hello)
                opening = await wire.receive(Named)
                kind, handler = _find(self._servers, opening.kind)
                await handler(wire, decode(opening.body, kind))
            except Error as error:
                with contextlib.suppress(ConnectionLost, TimeoutError):
                    async with asyncio.timeout(self._config.peer_timeout):
                        await wire.refuse(error)
        except Exception:
            _log.exception("failed to serve the broker %s", wire.peer)
            wire.close(_FAILED)
        finally:
            wire.close()

    async def _admit(self, wire: Wire, hello: protocol.Hello) -> None:
        try:
            if hello.version != protocol.VERSION:
                raise ConnectionLost("the brokers speak different versions; upgrade the older")
            async with asyncio.timeout(self._config.peer_timeout):
                await examine(wire, self._membership)
        except (Error, TimeoutError) as error:
            why = error if isinstance(error, Error) else ConnectionLost("it gave no proof in time")
            _log.warning("refused %s as a broker: %s", wire.link.peer, why)
            self.refusals += 1
            raise why from None
        finally:
            self._unproven.pop(wire, None)
        # A broker that has just joined may be quicker than the news of that.
        if wire.peer not in self._membership.present and self._membership.registry.is_reachable:
            with contextlib.suppress(ConnectionLost):
                await self._membership.registry.refresh()

    # Questions

    def _line_to(self, broker_id: str) -> Line:
        if (presence := self._membership.present.get(broker_id)) is None:
            raise ConnectionLost(f"the broker {broker_id} is down")
        if broker_id not in self._lines or self._lines[broker_id][1].trouble:
            self._lines[broker_id] = presence.session, (line := Line())
            self._tasks.spawn(line.run(partial(self.dial, broker_id, Questions())))
        return self._lines[broker_id][1]

    def _on_presence(self, broker_id: str) -> None:
        presence, known = self._membership.present.get(broker_id), self._lines.get(broker_id)
        if known and (presence is None or presence.session != known[0]):
            self._lines.pop(broker_id)[1].end(f"the broker {broker_id} is down")

    async def _ask_self(self, question: msgspec.Struct) -> object:
        task = self._tasks.spawn(self._outcome(type(question).__name__, lambda _: question))
        await asyncio.wait([task])
        if task.cancelled():
            raise ConnectionLost(BROKER_IS_CLOSING)
        if isinstance(outcome := task.result(), Error):
            raise outcome
        return outcome

    async def _hear_questions(self, wire: Wire, _opening: Questions) -> None:
        while True:
            self._tasks.spawn(self._reply(wire, await wire.receive(Question)))

    async def _reply(self, wire: Wire, question: Question) -> None:
        outcome = await self._outcome(question.content.kind, partial(decode, question.content.body))
        refusal = protocol.Refused.of(outcome, 0) if isinstance(outcome, Error) else None
        try:
            body = msgspec.Raw(encode(None if refusal else outcome))
            await wire.send(Answer(question.id, body, refusal))
        except ConnectionLost:
            return
        except Exception:
            _log.exception("failed to answer the broker %s", wire.peer)
            wire.close(_FAILED)

    async def _outcome(self, name: str, read: Callable[[type], object]) -> object:
        """The answer, or the `Error` in its place."""
        try:
            kind, handler = _find(self._answerers, name)
            return await handler(read(kind))
        except Error as error:
            return error
        except Exception:
            _log.exception("failed to answer a %s", name)
            return ConnectionLost(_FAILED)


def _register(handlers: dict[str, Any], kind: type, handler: object) -> None:
    if kind.__name__ in handlers:
        raise TypeError(f"two kinds of message between brokers are named {kind.__name__}")
    handlers[kind.__name__] = kind, handler


def _find(handlers: dict[str, _T], name: str) -> _T:
    if name not in handlers:
        raise UsageError(f"the broker does not know the request {name!r}; upgrade it")
    return handlers[name]


def _hang_up(connection: Connection) -> None:
    """`Connection.close` would wait for the peer."""
    connection._link.close()
