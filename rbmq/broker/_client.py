"""What the broker knows of one connection."""

import abc
import contextlib
import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from rbmq._wire import protocol
from rbmq._wire.control import Control
from rbmq._wire.protocol import PART_SIZE, AnyRequest, Ok, OnSlow, Refused, Reloaded, Role
from rbmq.broker._access.users import NOBODY, Credentials, Permission, User
from rbmq.broker._logs.keeper import Keeper
from rbmq.broker._monitoring.drops import Drops
from rbmq.broker._router import Charge
from rbmq.broker._routing import Inlet, Outlet, Sender
from rbmq.broker._tenants import Tenant
from rocketbufs import BufferFull, Closed, Connection, ConnectionLost, NotAuthorized
from rocketnet._core import IN, UsageError

if TYPE_CHECKING:
    from rbmq.broker._logs.shown_log import ShownLog

_log = logging.getLogger("rbmq.broker")


class OpenStage(NamedTuple):
    name: str
    keeper: Keeper
    key: int | None = None
    """That of its publisher's first stream, in place of the usual one. It may have no other."""


class Guest(abc.ABC):
    """A connection, in our protocol or in NATS's. It has a `tenant` once it has a user."""

    tenant: Tenant

    def __init__(self, id: int) -> None:
        self.id = id
        self.identity = os.urandom(16).hex()
        """What it calls itself on every connection that it makes, if it says."""
        self.name: str | None = None
        self.user, self.credentials = NOBODY, Credentials()
        self.is_vouched_for = False
        """A broker has made the connection, for a client whose certificate it has seen."""
        self.charge: Charge | None = None
        self.inlets: dict[int, Inlet] = {}
        self.buffer_sizes: dict[int, int] = {}
        """Of those that this connection has opened."""
        self.stage: OpenStage | None = None

    @property
    @abc.abstractmethod
    def label(self) -> str: ...

    @abc.abstractmethod
    def tell(self, message: Control) -> None: ...

    @abc.abstractmethod
    def hang_up(self, reason: str) -> None: ...

    @abc.abstractmethod
    def blocking_outlets(self) -> Iterable[Outlet]:
        """Those that may hold publishers back."""

    @abc.abstractmethod
    def check_rights(self, user: User) -> None:
        """Raises `NotAuthorized` if what it has is more than that version of its user may."""

    @abc.abstractmethod
    def take_on(self, user: User) -> None:
        """Goes on with a new version of its user."""

    def revoke(self, reason: str) -> None:
        """For one that has no user any more."""
        self.hang_up(reason)

    def _check_outlet(self, outlet: Outlet, patterns: Iterable[str], user: User) -> None:
        for pattern in patterns:
            user.subscribe.check(pattern)
        for membership in outlet.memberships:
            if membership.group != user.own_group(membership.name):
                raise NotAuthorized(f"who shares the group {membership.name!r} has changed")


class Client(Guest):
    def __init__(self, connection: Connection, id: int, drops: Drops) -> None:
        super().__init__(id)
        self._drops = drops
        self.connection = connection
        self.link = connection._link
        self.role: Role | None = None
        self.capabilities: tuple[str, ...] = ()
        self.on_slow: OnSlow | None = None
        self.outlet: Outlet | None = None
        """A subscriber's messages, or the replies to a publisher."""
        self.vault: Outlet | None = None
        """It has one if it has a session."""
        self.express: Outlet | None = None
        """For a live subscriber's urgent messages."""
        self.reply_to = 0
        self.dropped_itself = 0
        self.reads: tuple[str, int] | None = None
        """The log and the shard that a subscriber reads."""
        self.log: ShownLog | None = None
        """The copy of that shard which serves it, unless that is on another broker."""
        self.is_relayed = False
        """Another broker has passed it on."""
        self.stream_keys: set[int] = set()
        self.group: str | None = None
        """That of a worker."""
        self.pulls: Iterable[str] = ()
        """The patterns of that group, if it has none of its own."""
        self.needs_admin = False
        """It has another user's consumer or group."""
        self.where = ""
        """The pieces so far of the filter for its next `Subscribe`."""
        self.included: list[str] = []
        self.document = memoryview(b"")
        """What it has yet to fetch of the last one that was announced."""
        self.busy = False
        """A request waits for the disk, and so the later ones wait for it."""
        self.evicted = False
        self.gone = False
        self.said_goodbye = False

    @property
    def key(self) -> str:
        """Stands for its identity, which is a secret, on disk."""
        return hashlib.blake2b(self.identity.encode(), digest_size=16).hexdigest()

    @property
    def may_send(self) -> Permission:
        """A subscriber sends replies, each on the topic of a request that it has received."""
        return self.user.subscribe if self.role == "subscriber" else self.user.publish

    @property
    def sender(self) -> Sender:
        resumes, user = "resume" in self.capabilities, protocol.number_for(self.user.name)
        return Sender(
            self.role != "publisher",
            resumes,
            user,
            self.vault.id if self.vault else 0,
            not self.user.settings.zero_copy,
            0 if self.user.name is None else self.user.own_address(self.reply_to),
        )

    def key_of_stream(self, bid: int) -> int:
        if self.stage and self.stage.key is not None:
            if bid:
                raise UsageError("the publisher to a stage has one buffer, whose id is 0")
            return self.stage.key
        name = f"{bid}:{self.identity}".encode()
        return int.from_bytes(hashlib.blake2b(name, digest_size=8).digest(), "little")

    @property
    def label(self) -> str:
        return self.link.peer if self.name is None else self.name

    def requests(self) -> Iterator[AnyRequest]:
        """Those that have come. Sets `gone` once no more can."""
        try:
            while (data := self.link.take_control(IN)) is not None:
                try:
                    yield protocol.decode_request(data)
                except (ValueError, RecursionError, msgspec.DecodeError) as error:
                    self.link.close(f"protocol error: a request is malformed: {error}")
        except Closed:
            self.gone = self.said_goodbye = True
        except ConnectionLost as error:
            _log.warning("%s %r: %s", self.role or "client", self.label, error)
            self.gone = True

    def tell(self, message: Control) -> None:
        """A client is spared what it would not understand."""
        if message.needs() not in (None, *self.capabilities):
            return
        try:
            with contextlib.suppress(Closed, ConnectionLost):
                self.link.send_control(IN, protocol.encode(message))
        except BufferFull:
            self.link.close("it does not read the broker's answers")

    def hang_up(self, reason: str) -> None:
        self.link.close(reason)

    def blocking_outlets(self) -> Iterable[Outlet]:
        return filter(None, (self.outlet, self.express)) if self.on_slow == "block" else []

    def check_rights(self, user: User) -> None:
        if self.needs_admin or (self.role == "admin" and self.user.is_admin):
            user.check_admin()
        if self.outlet:
            self._check_outlet(self.outlet, (*self.outlet.patterns, *self.pulls), user)
        shares_memory = self.connection.transport != "tcp"
        if shares_memory and self.user.settings.zero_copy > user.settings.zero_copy:
            raise NotAuthorized(f"the user {user.name!r} no longer has zero_copy")

    def take_on(self, user: User) -> None:
        before, self.user = self.may_send.patterns, user
        for inlet in self.inlets.values():
            inlet.set_permits(self.may_send.permit, user.publish.permit)
        if self.outlet and self.role == "publisher":
            self.outlet.set_permit(user.publish.permit)
        if self.may_send.patterns != before:
            self.tell(Reloaded())

    def announce_permission(self) -> int:
        """Returns the document's size, or 0 if it may send on any topic."""
        return self.announce(self.may_send.patterns).size if self.may_send.permit else 0

    def answer(self, request: AnyRequest, answer: Ok | Refused | None) -> None:
        answer = answer or Ok()
        answer.id = request.id
        self.tell(answer)

    def give_up(self) -> None:
        """While an exception that no request should cause is being handled."""
        _log.exception("failed to serve %r", self.label)
        self.link.close("the broker failed to serve a request")

    def announce(self, document: object) -> Ok:
        self.document = memoryview(protocol.encode(document))
        return Ok(size=len(self.document))

    def next_part(self) -> Ok:
        part = bytes(self.document[:PART_SIZE])
        self.document = self.document[PART_SIZE:] or memoryview(b"")
        return Ok(part=part)

    def watch_outlet(self) -> bool:
        """Returns whether that is over, in which case its groups no longer count on it."""
        if self.outlet and self.express and self.express.stats().evicted and not self.evicted:
            self.outlet.evict()
        if self.outlet is None or not (stats := self.outlet.stats()).over:
            return False
        if self.express and not self.express.stats().over:
            self.express.evict()
        if stats.evicted and not self.evicted:
            self.evicted = True
            cause = "max_stall" if self.on_slow == "block" else 'on_slow="disconnect"'
            _log.warning("cut off the slow subscriber %r (%s)", self.label, cause)
        for pattern in () if self.reads else self.outlet.patterns:
            self.outlet.unsubscribe(pattern)
        return True

    def disconnect(self) -> None:
        """Its inlets stay, until they have routed what they hold, and so may its session."""
        self.link.close()
        if self.log:
            self.log.forget(self)
        if not self.vault:
            self.close_outlets()

    def warn_of_undelivered(self) -> None:
        unconfirmed = self.outlet.stats().unconfirmed if self.outlet else 0
        if not self.reads and (size := unconfirmed or self.link.unsent):
            _log.warning("closing with %d bytes not delivered to %r", size, self.label)

    def close_outlets(self) -> None:
        if self.outlet and self.on_slow:
            self._drops.note_last(self.user.tenant, self.name, self.outlet)
        for outlet in filter(None, (self.outlet, self.vault, self.express)):
            outlet.close()
        self.outlet = self.vault = self.express = None

    def entry(self) -> dict[str, Any]:
        """The start of its entry in the statistics."""
        transport = self.connection.transport
        return {
            "id": self.id,
            "name": self.name,
            "user": self.user.name,
            "tenant": self.user.tenant or None,
            "peer": self.link.peer,
            "transport": transport,
            "encrypted": transport == "tcp" and self.connection._config.tls is not None,
        }
