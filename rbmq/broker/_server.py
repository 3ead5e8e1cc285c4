"""The control plane: clients come and go, and their requests are answered."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from rbmq._wire import protocol
from rbmq._wire.errors import BROKER_IS_CLOSING
from rbmq._wire.protocol import AnyRequest, Hello, Ok, Refused
from rbmq.broker._access.admission import Admission
from rbmq.broker._access.limits import check_connections
from rbmq.broker._access.listeners import BrokerListener
from rbmq.broker._access.pending import PendingClients
from rbmq.broker._access.reloading import Revision, read_users, review
from rbmq.broker._access.users import NOBODY
from rbmq.broker._administration import Later
from rbmq.broker._client import Client, Guest
from rbmq.broker._cluster.identity import refuse_if_clustered
from rbmq.broker._cluster.settings import cluster_settings_of
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._drain import Drain
from rbmq.broker._greeter import Greeter
from rbmq.broker._groups import Groups
from rbmq.broker._inlets import Inlets
from rbmq.broker._logs.storage import Storage
from rbmq.broker._logs.tenant_logs import TenantLogs
from rbmq.broker._monitoring.drops import Drops, Name
from rbmq.broker._monitoring.stats import entries_of, totals_of
from rbmq.broker._requests import Requests
from rbmq.broker._roll_call import RollCall
from rbmq.broker._sessions import Sessions
from rbmq.broker._settings import settings_of
from rbmq.broker._stalls import StallWatch
from rbmq.broker._tenants import DEFAULT, Tenants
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
        users, self._tenants = read_users(config), Tenants(settings)
        self._admission = Admission(users, tenants := self._tenants)
        self._max_connections = settings.max_connections
        self._pending = PendingClients(config.peer_timeout, self._expel)
        self._dispatcher = LoopDispatcher()
        self._clients: dict[int, Client] = {}
        self._drops = Drops()
        self._descriptors = 0
        self._inlets = Inlets(self._dispatcher, self._name_of, self._on_held, config.peer_timeout)
        self._stalls: StallWatch | None = None
        if settings.max_stall is not None:
            self._stalls = StallWatch(settings.max_stall, self._all_guests, self._inlets)
        self._groups = Groups(tenants, self._dispatcher)
        self._roll_call = RollCall(tenants, self._inlets.hold, settings.resume_within)
        self._sessions = Sessions(self._dispatcher, self._roll_call, settings)
        self._is_closing = self._is_over = self._may_be_restart = False
        self._tasks = Tasks()
        self._nats: Gateway | None = None
        self._node: Node | None = None
        self._storage: Storage | Node
        if cluster_settings_of(config).etcd:
            from rbmq.broker._cluster import node  # A lone broker does without its imports.

            parts = tenants, self._dispatcher, self._inlets, self._sessions, self._roll_call
            host = node.Host(*parts, self._clients.values, self._adopt, self._guests)
            self._storage = self._node = node.Node(config, host)
        else:
            if settings.data_dir is not None:
                refuse_if_clustered(settings.data_dir)
            self._storage = Storage(config, tenants, self._dispatcher, self._inlets.replay)
        self._requests = Requests(
            tenants, self._inlets, self._sessions, self._groups, self._storage, self.stats
        )
        parts_of_greeter = self._admission, self._pending, self._sessions, self._dispatcher
        self._greeter = Greeter(*parts_of_greeter, self._storage, self._check_room, self._forget)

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

        parts = self._admission, self._dispatcher, self._inlets, self._groups, self._storage
        host = Host(config, *parts, self._check_open, self._check_room, self._enter)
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

    def stats(self, viewer: str = DEFAULT, most_consumers: int | None = None) -> dict[str, Any]:
        """As an admin of that tenant sees them."""
        clients = [each for each in self._clients.values() if viewer in (DEFAULT, each.user.tenant)]
        others = [each for each in self._nats_clients() if viewer in (DEFAULT, each.user.tenant)]
        entries = entries_of(clients, others, self._inlets.name_of, self._owner_of)
        stats = totals_of(self._tenants.seen_by(viewer)) | entries
        logs = TenantLogs(self._storage.logs, viewer) if viewer else self._storage.logs
        stats["logs"] = logs.own_entries(most_consumers)
        stats["connections"] = sum(each not in self._pending for each in clients) + len(others)
        if not viewer:
            stats["refused"]["handshake"] += sum(each.refusals for each in self._all_listeners())
            stats |= {"cluster": self._node.stats()} if self._node else {}
        return stats

    def drops(self) -> list[tuple[Name, int]]:
        for client in self._everyone():
            if client.outlet and client.on_slow:
                self._drops.note(client.user.tenant, client.name, client.outlet)
        return self._drops.latest_first()

    def faults(self) -> list[str]:
        logs = ((each.name, each.fault) for each in self._storage.logs.led() if each.is_in_trouble)
        outages = [each.outage for each in self._listeners if each.outage]
        outages += self._node.faults() if self._node else ()
        return outages + [f"the log {name!r} is in trouble: {why}" for name, why in logs]

    def _all_listeners(self) -> list[BrokerListener]:
        return [*self._listeners, *([self._nats.listener] if self._nats else [])]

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
        client = self._enter(connection)
        client.is_relayed = client.is_vouched_for = True

    def _expel(self, client: Client, reason: str) -> None:
        self._hear(client.id)  # Its hello may be waiting.
        if client.role or client.busy or client.id not in self._clients:
            return
        _log.warning("refused %s: %s", client.link.peer, reason)
        self._admission.count(client, "handshake")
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
                    answer = self._greeter.greet(client, hello, is_closing=self._is_closing)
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
            if not client.gone:
                self._admission.count(client, "permission")
        if client.role and client.reads and isinstance(error, ConnectionLost):
            client.link.close(str(error))  # It then asks again, of the log's next leader.
        return Refused.of(error, request.id)

    def _forget(self, client: Client) -> None:
        if self._node and client.reads:
            self._node.readers.leave(client)
        client.disconnect()
        self._sessions.leave(client)
        self._let_go(client)
        self._greeter.forget(client)
        self._inlets.orphan(client)
        if client.stage:
            self._tasks.spawn(self._storage.stages.leave(client.stage.name, client.link))

    def _let_go(self, client: Client) -> None:
        self._pending.leave(client)
        del self._clients[client.id]
        self._descriptors -= client.link.descriptors
        self._dispatcher.remove(client.id)

    def _check_open(self) -> None:
        if refusal := BROKER_IS_CLOSING if self._is_closing else self._node and self._node.refusal:
            raise ConnectionLost(refusal)

    def _check_room(self, client: Client | None = None, is_admin: bool = False) -> None:
        """For that client, or else for a NATS client."""
        is_new = client is None or client in self._pending
        taken = self._descriptors - self._pending.descriptors + len(self._nats_clients())
        taken += is_new * (client.link.descriptors if client else 1)
        listeners = len(self._listeners) + bool(self._nats)
        others = self._admitted() - (not is_new)
        check_connections(others, is_admin, self._max_connections, taken, listeners)

    # Reloading

    def reload(self, revision: Revision) -> Future[None]:
        done: Future[None] = Future()

        async def run() -> None:
            try:
                self._storage.logs.check_config(revision.logs)
                self._revise(revision)  # First, so that no revocation waits for a disk or for etcd.
                await self._storage.logs.reconfigure(revision.logs)
                done.set_result(None)
            except Exception as error:
                done.set_exception(error)

        self._tasks.spawn(run())
        return done

    def _revise(self, revision: Revision) -> None:
        limits = {tenant: tenant.max_payload for tenant in self._tenants}
        self._tenants.configure(revision.settings)
        if self._node:
            self._node.crossing.note_reload()
        self._admission.users = revision.users
        if revision.tls:
            for listener in self._all_listeners():
                listener.renew(revision.tls)
        if self._nats:
            self._nats.listener.renew_info()
        for guest in self._all_guests():
            if reason := review(guest, revision.users):
                _log.warning("disconnected %r: %s", guest.label, reason)
                self._sessions.dismiss(protocol.number_for(guest.identity), reason)
                (guest.hang_up if revision.users.know(guest.credentials) else guest.revoke)(reason)
            elif guest.user is not NOBODY and guest.tenant.max_payload != limits[guest.tenant]:
                guest.tell(protocol.Reloaded())

    # Stopping

    def _stop_listening(self) -> None:
        while self._listeners:
            listener = self._listeners.pop()
            self._tenants.default.refused["handshake"] += listener.refusals
            listener.close()

    async def _drain(self) -> None:
        self._is_closing = True
        if self._nats:
            await self._nats.begin_closing()
        if self._node:
            await self._node.hand_over()
        elif not self._sessions:  # Otherwise a client that is cut off must be able to come back.
            self._stop_listening()
        drain = Drain(self._tenants, self._inlets, self._sessions)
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
        self._greeter.close()
        if isinstance(self._storage, Storage):
            self._storage.close()
