"""The control plane: clients come and go, and their requests are answered."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection, Coroutine, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from rbmq._wire import protocol
from rbmq._wire.errors import BROKER_IS_CLOSING
from rbmq._wire.protocol import AnyRequest, Hello, Ok, Refused
from rbmq.broker._access.limits import check_connections
from rbmq.broker._access.listeners import BrokerListener
from rbmq.broker._access.pending import PendingClients
from rbmq.broker._access.users import User, Users
from rbmq.broker._administration import Later
from rbmq.broker._client import Client, Guest
from rbmq.broker._cluster.identity import refuse_if_clustered
from rbmq.broker._cluster.settings import cluster_settings_of
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._drain import Drain
from rbmq.broker._groups import Groups
from rbmq.broker._inlets import Inlets
from rbmq.broker._logs.storage import Storage
from rbmq.broker._monitoring.drops import Drops
from rbmq.broker._monitoring.stats import entries_of
from rbmq.broker._requests import Requests
from rbmq.broker._roll_call import RollCall
from rbmq.broker._router import Router
from rbmq.broker._routing import Outlet
from rbmq.broker._sessions import Sessions
from rbmq.broker._settings import settings_of
from rbmq.broker._stalls import StallWatch
from rbmq.broker._waiting import Tasks, end_all
from rocketbufs import Config, Connection, ConnectionLost, Error, NotAuthorized
from rocketnet._core import IN

if TYPE_CHECKING:
    from rbmq.broker._cluster.node import Node
    from rbmq.broker._nats.client import NatsClient
    from rbmq.broker._nats.gateway import Gateway

_log = logging.getLogger("rbmq.broker")
_LINGER = 0.25
# How long one client's requests, or new connections, are served before the others have a turn.
# What is left over is bound to the mailbox again, which queues it behind the others that wait.
_TURN = 0.005


class Server:
    """Everything from `serve` on runs on the loop. One that never serves is to be `shut_down`."""

    def __init__(self, config: Config) -> None:
        settings = settings_of(config)
        self._listeners: list[BrokerListener] = []
        self._users = Users(settings.users)
        self._max_connections = settings.max_connections
        self._pending = PendingClients(config.peer_timeout, self._expel)
        self._refused = {"handshake": 0, "token": 0, "max_connections": 0, "permission": 0}
        self._router = Router(
            settings.max_message_size, settings.max_staged, settings.resume_within
        )
        self._dispatcher = LoopDispatcher()
        self._clients: dict[int, Client] = {}
        self._drops = Drops()
        self._descriptors = 0
        self._identities: dict[str, Client] = {}
        self._inlets = Inlets(
            self._router, self._dispatcher, self._name_of, self._on_held, config.peer_timeout
        )
        self._stalls: StallWatch | None = None
        if settings.max_stall is not None:
            self._stalls = StallWatch(settings.max_stall, self._all_guests, self._inlets)
        self._groups = Groups(self._router, self._dispatcher)
        self._roll_call = RollCall(self._router, self._inlets.hold, settings.resume_within)
        self._sessions = Sessions(self._router, self._dispatcher, self._roll_call, settings)
        self._is_closing = self._is_over = self._may_be_restart = False
        self._tasks = Tasks()
        self._nats: Gateway | None = None
        self._node: Node | None = None
        self._storage: Storage | Node
        if cluster_settings_of(config).etcd:
            from rbmq.broker._cluster import node  # A lone broker does without its imports.

            parts = self._router, self._dispatcher, self._inlets, self._sessions, self._roll_call
            host = node.Host(*parts, self._clients.values, self._adopt, self._guests)
            self._storage = self._node = node.Node(config, host)
        else:
            if settings.data_dir is not None:
                refuse_if_clustered(settings.data_dir)
            self._storage = Storage(config, self._router, self._dispatcher, self._inlets.replay)
        self._requests = Requests(
            self._router, self._inlets, self._sessions, self._groups, self._storage, self.stats
        )

    def listen_on(
        self, listeners: list[BrokerListener], address: str, *, may_be_restart: bool
    ) -> None:
        """A broker at a port of its own choosing cannot have clients from an earlier one."""
        self._listeners, self._address, self._may_be_restart = listeners, address, may_be_restart
        token = self._dispatcher.add(self._accept)
        for listener in listeners:
            listener.bind(self._dispatcher.mailbox, token)

    def listen_for_nats(self, address: str, config: Config) -> BrokerListener:
        from rbmq.broker._nats.gateway import Gateway
        from rbmq.broker._nats.host import Host

        parts = self._router, self._dispatcher, self._inlets, self._groups, self._storage
        host = Host(config, *parts, self._admit_nats, self._enter, self._note_forbidden)
        self._nats = Gateway(address, self._sessions.id, host)
        return self._nats.listener

    async def serve(self, stopping: asyncio.Event, on_ready: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        loop.add_reader(self._dispatcher.descriptor, self._dispatcher.dispatch)
        try:
            if isinstance(self._storage, Storage):
                self._roll_call.start(expects_clients=self._may_be_restart)
                self._tasks.spawn(self._storage.start())
            else:
                await self._storage.join(self._address, self._nats.address if self._nats else None)
                self._roll_call.start(expects_clients=False)
            if self._nats:
                self._nats.start()
            on_ready()
            await stopping.wait()
            await self._drain()
        finally:
            self._is_over = True
            await end_all(self._tasks)
            if self._nats:
                await self._nats.end_tasks()
            try:
                if self._node:
                    self._inlets.close()
                    await self._node.close()
            finally:
                loop.remove_reader(self._dispatcher.descriptor)
                self.shut_down()

    def stats(self, most_consumers: int | None = None) -> dict[str, Any]:
        names = self._inlets.name_of, self._owner_of
        clients = entries_of(self._clients.values(), self._nats_clients(), *names)
        refused = dict(self._refused)
        listeners = [*self._listeners, *([self._nats.listener] if self._nats else [])]
        refused["handshake"] += sum(listener.refusals for listener in listeners)
        more = {"connections": self._admitted(), "refused": refused}
        logs = self._storage.logs.own_entries(most_consumers)
        cluster = {"cluster": self._node.stats()} if self._node else {}
        groups = self._groups.entries()
        return self._router.stats() | more | clients | {"groups": groups, "logs": logs} | cluster

    def drops(self) -> list[tuple[str | None, int]]:
        for client in self._everyone():
            if client.outlet and client.on_slow:
                self._drops.note(client.name, client.outlet)
        return self._drops.latest_first()

    def faults(self) -> list[str]:
        logs = ((each.name, each.fault) for each in self._storage.logs.led())
        outages = [each.outage for each in self._listeners if each.outage]
        outages += self._node.faults() if self._node else ()
        return outages + [f"the log {name!r} is in trouble: {why}" for name, why in logs if why]

    def _admitted(self) -> int:
        return len(self._clients) - len(self._pending) + len(self._nats_clients())

    def _nats_clients(self) -> Collection["NatsClient"]:
        return self._nats.admitted if self._nats else ()

    def _guests(self) -> list[Guest]:
        return [*self._clients.values(), *self._nats_clients()]

    def _all_guests(self) -> list[Guest]:
        return [*self._everyone(), *self._nats_clients()]

    def _everyone(self) -> set[Client]:
        """Those who are away too."""
        return {*self._clients.values(), *self._sessions.clients()}

    def _owner_of(self, outlet: int) -> Guest | None:
        own = self._sessions.owner_of(outlet) or self._clients.get(outlet)
        return own or (self._nats.owners.get(outlet) if self._nats else None)

    def _name_of(self, outlet: int) -> str | None:
        return owner.label if (owner := self._owner_of(outlet)) else None

    def _on_held(self) -> None:
        if self._stalls:
            self._stalls.start()

    # Clients

    def _accept(self, token: int) -> None:
        turn = time.monotonic() + _TURN
        for listener in self._listeners:
            while connection := listener.poll():
                self._enter(connection)
                if time.monotonic() > turn:
                    listener.bind(self._dispatcher.mailbox, token)
                    break

    def _enter(self, connection: Connection) -> Client:
        client = Client(connection, self._dispatcher.add(self._hear), self._drops)
        self._clients[client.id] = client
        self._descriptors += client.link.descriptors
        self._pending.enter(client)
        client.link.bind(self._dispatcher.mailbox, IN, client.id)
        return client

    def _adopt(self, connection: Connection) -> None:
        self._enter(connection).is_relayed = True

    def _expel(self, client: Client, reason: str) -> None:
        self._hear(client.id)  # Its hello may be waiting.
        if client.role or client.busy or client.id not in self._clients:
            return
        _log.warning("refused %s: %s", client.link.peer, reason)
        self._refused["handshake"] += 1
        client.link.close(reason)
        self._forget(client)

    def _hear(self, token: int) -> None:
        client, turn = self._clients[token], time.monotonic() + _TURN
        for request in () if client.busy or self._is_over else client.requests():
            hello = request if isinstance(request, Hello) and client.role is None else None
            peers = self._node.peers if self._node else None
            if hello and hello.role == "broker" and peers:
                self._let_go(client)
                peers.accept(client.connection, hello)
                return
            answer: Ok | Refused | Later | None
            try:
                if hello:
                    answer = self._greet(client, hello)
                else:
                    answer = self._requests.carry_out(client, request)
            except Error as error:
                answer = self._refuse(client, request, error)
            except Exception:
                client.give_up()
                continue
            if isinstance(answer, Coroutine):
                client.busy = True
                self._tasks.spawn(self._answer_later(client, request, answer))
                break
            client.answer(request, answer)
            if client.gone:
                break
            if time.monotonic() > turn:
                client.link.bind(self._dispatcher.mailbox, IN, token)
                break
        client.watch_outlet()
        if client.gone:
            client.link.close("it was refused")  # unless it is over already
            self._forget(client)

    async def _answer_later(self, client: Client, request: AnyRequest, work: Later) -> None:
        try:
            try:
                answer: Ok | Refused | None = await work
            except Error as error:
                answer = self._refuse(client, request, error)
            client.answer(request, answer)
        except Exception:
            client.give_up()
        client.busy = False
        if client.id in self._clients:
            self._hear(client.id)

    def _refuse(self, client: Client, request: AnyRequest, error: Error) -> Refused:
        if (client.gone and not self._is_closing) or isinstance(error, NotAuthorized):
            _log.warning("refused %r: %s", client.label, error)
            self._refused["permission"] += not client.gone
        if client.role and client.reads and isinstance(error, ConnectionLost):
            client.link.close(str(error))  # It then asks again, of the log's next leader.
        return Refused.of(error, request.id)

    def _forget(self, client: Client) -> None:
        if self._node and client.reads:
            self._node.readers.leave(client)
        client.disconnect()
        self._sessions.leave(client)
        self._let_go(client)
        self._identities.pop(client.identity, None)
        self._inlets.orphan(client)
        if client.stage:
            self._tasks.spawn(self._storage.stages.leave(client.stage.name, client.link))

    def _let_go(self, client: Client) -> None:
        self._pending.leave(client)
        del self._clients[client.id]
        self._descriptors -= client.link.descriptors
        self._dispatcher.remove(client.id)

    # Greeting

    def _greet(self, client: Client, hello: Hello) -> Ok | Later:
        if hello.version != protocol.VERSION:
            raise ConnectionLost(
                f"the client speaks RBMQ version {hello.version} and the broker version "
                f"{protocol.VERSION}; upgrade the older side"
            )
        refusal = self._node.refusal_of(hello) if self._node else None
        if refusal or hello.role == "broker":
            client.gone = True
            raise ConnectionLost(refusal or "this broker is in no cluster")
        with self._or_hang_up(client, "token"):
            client.user = self._users.identify(hello.token)
        # A client may notice before the broker does that their last connection is dead.
        if hello.identity in self._identities:
            self._forget(self._identities[hello.identity])
        if self._is_closing and not self._sessions.can_resume(client, hello):
            client.gone = True
            raise ConnectionLost(BROKER_IS_CLOSING)
        with self._or_hang_up(client, "max_connections"):
            others = self._admitted() - (client not in self._pending)
            is_admin = hello.role == "admin" and client.user.is_admin
            self._check_room(others, is_admin, client.link.descriptors * (client in self._pending))
        client.reads = client.log = None
        if hello.role == "publisher" and hello.stage is not None:
            self._pending.leave(client)
            return self._greet_at_stage(client, hello, client.user.own(hello.stage))
        if hello.role == "subscriber" and hello.log is not None:
            self._storage.logs.check_reader(hello.log, hello.shard, client.user)
            client.reads = hello.log, hello.shard or 0
            if not isinstance(self._storage, Storage):
                self._pending.leave(client)
                return self._greet_reader(client, hello, self._storage)
            client.log = self._storage.logs.shards_of(hello.log)[hello.shard or 0]
        return self._admit(client, hello)

    def _check_room(self, others: int, is_admin: bool, descriptors: int) -> None:
        taken = self._descriptors - self._pending.descriptors + len(self._nats_clients())
        listeners = len(self._listeners) + bool(self._nats)
        check_connections(others, is_admin, self._max_connections, taken + descriptors, listeners)

    def _admit_nats(self, token: str | None, name: str | None, is_new: bool) -> User:
        """Raises `NotAuthorized`, or `ConnectionLost` if it is to try elsewhere or later."""
        if refusal := BROKER_IS_CLOSING if self._is_closing else self._node and self._node.refusal:
            raise ConnectionLost(refusal)
        with self._counting("token"):
            user = self._users.identify(token)
            if name and user.name not in (None, name):
                raise NotAuthorized(f"its password is not the token of the user {name!r}")
        if is_new:
            with self._counting("max_connections"):
                self._check_room(self._admitted(), False, 1)
        return user

    def _note_forbidden(self) -> None:
        self._refused["permission"] += 1

    async def _greet_reader(self, client: Client, hello: Hello, node: "Node") -> Ok:
        with self._or_hang_up(client, "handshake"):
            client.log = await node.readers.enter(client, hello)
            if hello.identity in self._identities:
                raise ConnectionLost("the reader has connected again meanwhile")
            return self._admit(client, hello)

    @contextlib.contextmanager
    def _counting(self, cause: str) -> Iterator[None]:
        try:
            yield
        except Error:
            self._refused[cause] += 1
            raise

    @contextlib.contextmanager
    def _or_hang_up(self, client: Client, cause: str) -> Iterator[None]:
        """A refusal in here is the last answer that the client gets."""
        try:
            with self._counting(cause):
                yield
        except Error:
            client.gone = True
            raise

    async def _greet_at_stage(self, client: Client, hello: Hello, name: str) -> Ok:
        with self._or_hang_up(client, "handshake"):
            if not client.user.publish.patterns:
                raise NotAuthorized(f"the user {client.user.name!r} may publish on no topic")
            stage = await self._storage.stages.open(name, client.link)
            try:
                if hello.identity in self._identities:
                    raise ConnectionLost("the publisher has connected again meanwhile")
                welcome = self._admit(client, hello)
            except Error:
                await self._storage.stages.leave(name, client.link)
                raise
        client.stage = stage
        return welcome

    def _admit(self, client: Client, hello: Hello) -> Ok:
        welcome = Ok()
        assert hello.role != "broker"
        if client.reads and hello.shard is not None:
            welcome.shards = self._storage.logs.settings_of(client.reads[0]).shards
        if hello.role == "subscriber" and not client.reads:
            client.on_slow = hello.on_slow
        if self._sessions.is_for(hello):
            make_outlet = partial(self._make_outlet, client, hello, resumes=True)
            welcome = self._sessions.enter(client, hello, make_outlet)
        elif outlet := self._make_outlet(client, hello, resumes=False):
            try:
                outlet.attach(client.link, protocol.INBOX, 0)
            except Error:
                outlet.close()
                raise
            outlet.bind(self._dispatcher.mailbox, client.id)
            client.outlet = outlet
        client.role, client.name = hello.role, hello.name
        client.capabilities = hello.capabilities
        client.identity = hello.identity or client.identity
        self._identities[client.identity] = client
        self._pending.leave(client)
        if client.may_send.permit:
            welcome.size = client.announce(client.may_send.patterns).size
        welcome.capabilities = protocol.CAPABILITIES
        if self._node:
            welcome.addresses = self._node.addresses
            self._node.crossing.note(client)
        return welcome

    def _make_outlet(self, client: Client, hello: Hello, *, resumes: bool) -> Outlet | None:
        make = partial(Outlet, self._router, size=hello.buffer_size, resumes=resumes)
        if hello.role == "subscriber":
            policy, vault = "log" if client.reads else hello.on_slow, client.sender.vault
            return make(client.id, policy, hears_gaps="gaps" in hello.capabilities, vault=vault)
        if hello.role == "publisher" and hello.reply_to is not None:
            return make(hello.reply_to, "replies", permit=client.user.publish.permit)
        return None

    # Stopping

    def _stop_listening(self) -> None:
        while self._listeners:
            self._refused["handshake"] += (listener := self._listeners.pop()).refusals
            listener.close()

    async def _drain(self) -> None:
        self._is_closing = True
        if self._nats:
            await self._nats.begin_closing()
        if self._node:
            await self._node.hand_over()
        elif not self._sessions:  # Otherwise a client that is cut off must be able to come back.
            self._stop_listening()
        drain = Drain(self._router, self._inlets, self._sessions)
        part = self._node.crossing.drain if self._node else None
        await drain.run(self._clients.values(), self._tasks, part, routes=self._roll_call.stop())
        if self._nats:
            await self._nats.deliver(drain.until)

    def shut_down(self) -> None:
        self._stop_listening()
        self._dispatcher.close()
        self._pending.close()
        if self._stalls:
            self._stalls.stop()
        self._roll_call.stop()
        # First, so that no publisher is told of records as delivered that are then given up.
        self._inlets.close()
        for client in self._everyone():
            client.warn_of_undelivered()
            client.link.close()
        if self._nats:
            self._nats.close()
        self._sessions.close()
        for client in self._clients.values():
            client.disconnect()
        self._groups.close()
        deadline = time.monotonic() + _LINGER
        for client in self._clients.values():
            client.link.linger(max(0, deadline - time.monotonic()))
        self._clients.clear()
        self._identities.clear()
        if isinstance(self._storage, Storage):
            self._storage.close()
