"""Answers a client's hello: lets it in, and gives it what its role needs."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

from rbmq._wire import protocol
from rbmq._wire.errors import BROKER_IS_CLOSING
from rbmq._wire.protocol import URGENT_BUFFER_SIZE, Hello, Ok
from rbmq.broker._access.admission import Admission
from rbmq.broker._access.pending import PendingClients
from rbmq.broker._access.users import Credentials
from rbmq.broker._administration import Later
from rbmq.broker._client import Client
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._logs.storage import Storage
from rbmq.broker._logs.tenant_logs import TenantLogs
from rbmq.broker._routing import Outlet
from rbmq.broker._sessions import Sessions
from rbmq.broker._tenants import full_name, split_name
from rocketbufs import ConnectionLost, Error, NotAuthorized

if TYPE_CHECKING:
    from rbmq.broker._cluster.node import Node


class Greeter:
    """`check_room` takes a client and whether it is an admin. `evict` ends a connection."""

    def __init__(
        self,
        admission: Admission,
        pending: PendingClients,
        sessions: Sessions,
        dispatcher: LoopDispatcher,
        storage: "Storage | Node",
        check_room: Callable[[Client, bool], None],
        evict: Callable[[Client], None],
    ) -> None:
        self._admission, self._pending, self._sessions = admission, pending, sessions
        self._dispatcher, self._storage = dispatcher, storage
        self._node = None if isinstance(storage, Storage) else storage
        self._check_room, self._evict = check_room, evict
        self._identities: dict[str, Client] = {}

    def greet(self, client: Client, hello: Hello, *, is_closing: bool) -> Ok | Later:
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
            self._identify(client, hello)
        # A client may notice before the broker does that their last connection is dead.
        if hello.identity in self._identities:
            self._evict(self._identities[hello.identity])
        if is_closing and not self._sessions.can_resume(client, hello):
            client.gone = True
            raise ConnectionLost(BROKER_IS_CLOSING)
        with self._or_hang_up(client, "max_connections"):
            is_admin = hello.role == "admin" and client.user.is_admin
            self._check_room(client, is_admin and client.user.is_operator)
            self._admission.seat(client, is_admin=is_admin)
        client.reads = client.log = None
        if hello.role == "publisher" and hello.stage is not None:
            self._pending.leave(client)
            return self._greet_at_stage(client, hello, client.user.own(hello.stage))
        if hello.role == "subscriber" and hello.log is not None:
            tenant = client.user.tenant
            name = split_name(hello.log)[1] if client.is_relayed else hello.log
            TenantLogs(self._storage.logs, tenant).check_reader(name, hello.shard, client.user)
            hello.log = full_name(tenant, name)
            client.reads = hello.log, hello.shard or 0
            if not isinstance(self._storage, Storage):
                self._pending.leave(client)
                return self._greet_reader(client, hello, self._storage)
            client.log = self._storage.logs.shards_of(hello.log)[hello.shard or 0]
        return self._admit(client, hello)

    def forget(self, client: Client) -> None:
        self._identities.pop(client.identity, None)
        self._admission.unseat(client)

    def close(self) -> None:
        self._identities.clear()

    def _identify(self, client: Client, hello: Hello) -> None:
        credentials = Credentials.of(hello.token, client.link.credentials)
        if client.is_vouched_for:
            credentials = Credentials(credentials.digest, hello.certified)
        self._admission.identify(client, credentials)
        hello.certified = () if hello.token else credentials.names
        # A broker that passes a reader on may have had a reload that this one has not.
        if client.is_relayed and split_name(hello.log or "")[0] != client.user.tenant:
            raise NotAuthorized("the brokers differ on this client's tenant; reload them all")

    async def _greet_reader(self, client: Client, hello: Hello, node: "Node") -> Ok:
        with self._or_hang_up(client, "handshake"):
            client.log = await node.readers.enter(client, hello)
            if hello.identity in self._identities:
                raise ConnectionLost("the reader has connected again meanwhile")
            return self._admit(client, hello)

    @contextlib.contextmanager
    def _or_hang_up(self, client: Client, cause: str) -> Iterator[None]:
        """A refusal in here is the last answer that the client gets."""
        try:
            with self._admission.counting(client, cause):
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
        client.role, client.name, client.reply_to = hello.role, hello.name, hello.reply_to or 0
        client.capabilities = hello.capabilities
        client.identity = hello.identity or client.identity
        self._identities[client.identity] = client
        self._pending.leave(client)
        welcome.size, welcome.capabilities = client.announce_permission(), protocol.CAPABILITIES
        if "handling" in hello.capabilities:
            welcome.time = time.time_ns() // 1000
        if self._node:
            welcome.addresses = self._node.addresses
            self._node.crossing.note(client)
        return welcome

    def _make_outlet(self, client: Client, hello: Hello, *, resumes: bool) -> Outlet | None:
        user, router = client.user, client.tenant.router
        make = partial(Outlet, router, size=hello.buffer_size, resumes=resumes)
        if hello.role == "publisher" and hello.reply_to is not None:
            return make(user.own_address(hello.reply_to), "replies", permit=user.publish.permit)
        if hello.role != "subscriber":
            return None
        is_handler, policy = "handling" in hello.capabilities, hello.on_slow
        make = partial(make, hears_gaps="gaps" in hello.capabilities, drops_expired=is_handler)
        if resumes and is_handler:
            # Until it is attached, one that blocks has no room. So a flush waits for that.
            size = 0 if policy == "block" else URGENT_BUFFER_SIZE
            client.express = make(self._dispatcher.new_token(), policy, size=size)
        express, vault = client.express.id if client.express else 0, client.sender.vault
        return make(client.id, "log" if client.reads else policy, vault=vault, express=express)
