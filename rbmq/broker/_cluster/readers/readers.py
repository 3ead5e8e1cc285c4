"""Decides who serves each client of a log: this broker, the shard's leader, or both."""

import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from rbmq._wire.errors import BROKER_IS_CLOSING, LogError
from rbmq._wire.protocol import AnyRequest, Commit, Hello, Join, Ok, Open, Read
from rbmq.broker._client import Client
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._cluster.readers.consumers import RemoteConsumers, local_request
from rbmq.broker._cluster.readers.leaders import NEW_LEADER, Leaders, Leadership
from rbmq.broker._cluster.readers.messages import (
    CONNECTED_AGAIN,
    Agreed,
    KeepConsumers,
    RelayClient,
)
from rbmq.broker._cluster.readers.relay import Relay
from rbmq.broker._cluster.readers.stand_ins import StandIns
from rbmq.broker._cluster.shards.directory import Directory, Key
from rbmq.broker._cluster.shards.messages import Term
from rbmq.broker._cluster.shards.replicas import Replicas
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._logs.shown_log import ShownLog
from rocketbufs import Connection, ConnectionLost
from rocketnet._core import UsageError

_Later: TypeAlias = Coroutine[None, None, Ok | None]


@dataclass(eq=False)
class _Visit:
    """One connection of a client that reads a log."""

    client: Client
    hello: Hello
    leadership: Leadership
    copy: ShownLog | None
    """None if it is relayed, or is to be at its first request."""
    relay: Relay | None = None
    consumers: RemoteConsumers | None = None
    is_reading: bool = False
    """From a follower's copy."""


class Readers:
    """`adopt` has the server take a connection from another broker as that of a client."""

    def __init__(
        self,
        dispatcher: LoopDispatcher,
        peers: Peers,
        directory: Directory,
        replicas: Replicas,
        adopt: Callable[[Connection], None],
    ) -> None:
        self._dispatcher, self._peers, self._adopt = dispatcher, peers, adopt
        self._replicas, self._leaders = replicas, Leaders(directory, replicas)
        self._visits: dict[Client, _Visit] = {}
        self._on_leader: dict[str, Client] = {}
        """Those that have a shard which this broker leads, by their identity."""
        self._away: dict[Key, set[_Visit]] = {}
        """The others."""
        self._consumers: dict[Key, tuple[Leadership, RemoteConsumers]] = {}
        self._stand_ins: set[StandIns] = set()
        peers.serve(RelayClient, self._take_client)
        peers.serve(KeepConsumers, self._keep_consumers)
        directory.on_change(self._note_change)

    async def enter(self, client: Client, hello: Hello) -> ShownLog | None:
        """The copy that serves the client, unless that is on another broker."""
        assert hello.log is not None
        leadership, copy = await self._leaders.find((hello.log, hello.shard or 0))
        if client.link.is_over:
            raise ConnectionLost("the reader has gone")
        if client.is_relayed and not (copy and copy.is_leader):
            raise ConnectionLost(NEW_LEADER)
        self.leave(client)  # An earlier hello may have been refused.
        if copy:
            copy.visit(client)
        self._visits[client] = visit = _Visit(client, hello, leadership, copy)
        if not (copy and copy.is_leader):
            self._away.setdefault(leadership.key, set()).add(visit)
        elif hello.identity:
            self._replace(hello.identity)
            self._on_leader[hello.identity] = client
        return copy

    def intercept(self, client: Client, request: AnyRequest) -> _Later | None:
        """The work for a request, unless the server is to treat it as a lone broker would."""
        if (visit := self._visits.get(client)) is None or isinstance(request, Hello | Open):
            return None
        if visit.copy and (visit.copy.is_leader or not isinstance(request, Read | Commit | Join)):
            return None
        return self._serve(visit, request)

    def leave(self, client: Client) -> None:
        """While it still has its outlet."""
        if (visit := self._visits.pop(client, None)) is None:
            return
        if self._on_leader.get(identity := visit.hello.identity or "") is client:
            del self._on_leader[identity]
        if visit.consumers:
            visit.consumers.leave(client)
        if visit.copy and client.log is not visit.copy:
            visit.copy.forget(client)
        if visit.relay:
            visit.relay.close(None if client.said_goodbye else "its relayed connection has ended")
        if others := self._away.get(visit.leadership.key):
            others.discard(visit)
            if not others:
                del self._away[visit.leadership.key]

    def close(self) -> None:
        for client in list(self._visits):
            self.leave(client)
        for _, consumers in self._consumers.values():
            consumers.close(BROKER_IS_CLOSING)
        self._consumers.clear()

    # Away from the leader

    async def _serve(self, visit: _Visit, request: AnyRequest) -> Ok | None:
        if visit.copy and isinstance(request, Commit):
            if visit.consumers is None:
                raise LogError("only a named consumer commits")
            await visit.consumers.commit(visit.client, request)
            return None
        if visit.copy and isinstance(request, Read) and not _needs_leader(visit, request):
            return await self._read(visit, visit.copy, request)
        if visit.is_reading:
            raise UsageError("the reader of a log cannot become a worker")
        return await (visit.relay or await self._start_relay(visit)).call(request)

    async def _read(self, visit: _Visit, copy: ShownLog, request: Read) -> Ok:
        client = visit.client
        if visit.consumers is None and (request.consumer is None or visit.is_reading):
            await self._catch_up(copy, request)
            answer = await copy.read(client, request)
            visit.is_reading = True
            return answer
        copy.check_patterns(client.outlet.patterns if client.outlet else ())
        visit.consumers = visit.consumers or self._consumers_in(visit.leadership)
        answer, answered = await visit.consumers.take(client, request)
        here = local_request(request, answer, answered, copy.log.stats().first_offset)
        await self._catch_up(copy, here)
        await copy.read(client, here)
        visit.is_reading = True
        visit.consumers.note_started(client, answered.place)
        return answer

    async def _catch_up(self, copy: ShownLog, request: Read) -> None:
        """If what the request means depends on where the log ends."""
        start, is_timed = request.offset, request.time or request.until_time
        is_ahead = isinstance(start, int) and start > copy.log.stats().next_offset
        is_relative = is_ahead or is_timed or "latest" in (start, request.until)
        if is_relative and await self._replicas.current(copy.name, copy.shard) is not copy:
            raise ConnectionLost("this broker's copy of the log is no longer up to date")

    def _consumers_in(self, leadership: Leadership) -> RemoteConsumers:
        if self._leaders.is_over(leadership):
            raise ConnectionLost(NEW_LEADER)
        if (key := leadership.key) not in self._consumers or self._consumers[key][1].ending:
            dial = partial(self._dial, KeepConsumers, leadership)
            self._consumers[key] = leadership, RemoteConsumers(dial)
        return self._consumers[key][1]

    async def _dial(self, kind: type[Term], leadership: Leadership) -> Wire:
        return await self._peers.dial(leadership.leader, self._leaders.term(kind, leadership))

    async def _start_relay(self, visit: _Visit) -> Relay:
        client, leadership = visit.client, visit.leadership
        wire = await self._dial(RelayClient, leadership)
        try:
            await wire.receive(Agreed)
            if self._leaders.is_over(leadership) or client not in self._visits:
                raise ConnectionLost(NEW_LEADER)
            selection = client.outlet.selection if client.outlet else []
            visit.relay = relay = Relay(client, wire, self._dispatcher)
        finally:
            wire.close()
        if visit.consumers:
            visit.consumers.leave(client)
        if visit.copy:
            visit.copy.forget(client)
        visit.copy = visit.consumers = client.log = None
        client.close_outlets()
        await relay.introduce(visit.hello, selection)
        return relay

    def _note_change(self, key: Key) -> None:
        """A leader that is cut off, or frozen, would not end its connections itself."""
        if key in self._consumers and self._leaders.is_over(self._consumers[key][0]):
            self._consumers.pop(key)[1].close(NEW_LEADER)
        for visit in self._away.get(key, ()):
            if self._leaders.is_over(visit.leadership):
                visit.client.link.close(NEW_LEADER)
                if visit.relay:
                    visit.relay.close(NEW_LEADER)

    # On the leader

    async def _take_client(self, wire: Wire, opening: RelayClient) -> None:
        await self._leaders.led_in(opening)
        await wire.send(Agreed())
        self._adopt(wire.detach())

    async def _keep_consumers(self, wire: Wire, opening: KeepConsumers) -> None:
        stand_ins = StandIns(wire, await self._leaders.led_in(opening), self._replace)
        self._stand_ins.add(stand_ins)
        try:
            await stand_ins.serve()
        finally:
            self._stand_ins.discard(stand_ins)

    def _replace(self, identity: str) -> None:
        """The server knows only of its own clients, and so cannot do this between brokers."""
        for stand_ins in self._stand_ins:
            stand_ins.replace(identity)
        if earlier := self._on_leader.pop(identity, None):
            earlier.link.close(CONNECTED_AGAIN)
            if earlier.log:
                earlier.log.forget(earlier)


def _needs_leader(visit: _Visit, request: Read) -> bool:
    """Only the leader knows when no more messages can get a time before the end."""
    is_open = request.until is None and request.until_time > time.time() * 1e6
    return is_open and not visit.is_reading
