"""One NATS connection: who it is, and its subscriptions."""

import logging
import os
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from rbmq._wire.control import MAX_NAME, Control
from rbmq._wire.encoding import check_pattern, is_inbox
from rbmq._wire.errors import InvalidTopic
from rbmq._wire.protocol import Members, Reloaded
from rbmq.broker._access.limits import BrokerIsFull
from rbmq.broker._access.users import Credentials, User
from rbmq.broker._client import Guest
from rbmq.broker._nats.forms import Options, one_line, read_object
from rbmq.broker._nats.host import Host
from rbmq.broker._nats.link import NatsLink
from rbmq.broker._routing import Outlet, cost_of
from rocketbufs import ConnectionLost, Error, NotAuthorized

_log = logging.getLogger("rbmq.broker")
_MOST_SUBSCRIPTIONS = 100_000
# Each is given copies, in memory of its own.
_MOST_IN_GROUPS = 10_000
_MOST_SID = 255
# Bytes that may wait for the socket, for one subscription. A member has less, so that a slow one
# keeps little from the others.
_WINDOW, _MEMBERS_WINDOW = 1 << 20, 256 << 10
_RING_SIZE = 1 << 20


def _refusal_for(error: Error) -> bytes | None:
    """Clients know these by their first words."""
    if isinstance(error, BrokerIsFull):
        is_usual = str(error).startswith("the broker has") and "max_memory" not in str(error)
        return b"maximum connections exceeded" + (b"" if is_usual else one_line(f": {error}"))
    return b"Authorization Violation" if isinstance(error, NotAuthorized) else None


class NatsClient(Guest):
    """`owners` has each outlet's client by the outlet's id. `info` gives the broker's INFO."""

    def __init__(
        self,
        link: NatsLink,
        id: int,
        host: Host,
        owners: dict[int, "NatsClient"],
        info: Callable[[], dict[str, Any]],
    ) -> None:
        super().__init__(id)
        self.link, self._host, self._owners, self._info = link, host, owners, info
        self.token: str | None = None
        self.is_admitted = False
        self.unsettled: list[int] = []
        """The outlets of which other brokers have yet to hear."""
        self._options = Options()
        self._key = int.from_bytes(os.urandom(8)) | 1
        self._outlets: dict[bytes, Outlet] = {}
        self._members: set[bytes] = set()
        self._messages = self._bytes = 0  # of the subscriptions that have ended

    @property
    def label(self) -> str:
        return self.name or self.link.peer

    @property
    def has_subscriptions(self) -> bool:
        return bool(self._outlets)

    def tell(self, message: Control) -> None:
        if isinstance(message, Members | Reloaded):
            self.send_info()

    def send_info(self) -> None:
        if self._options.protocol:
            info = self._info() | {"client_id": self.link.id}
            if self.is_admitted:
                info["max_payload"] = self.tenant.max_payload
            self.link.send(b"INFO %s\r\n" % msgspec.json.encode(info))

    def hang_up(self, reason: str) -> None:
        """A client that is told an error it does not know would not reconnect."""
        _log.warning("hung up on the NATS client %r: %s", self.label, reason)
        self.link.close()

    def revoke(self, reason: str) -> None:
        self.link.close(b"User Authentication Revoked")

    def blocking_outlets(self) -> Iterable[Outlet]:
        return list(self._outlets.values())

    def check_rights(self, user: User) -> None:
        for outlet in self._outlets.values():
            self._check_outlet(outlet, (p for p in outlet.patterns if not is_inbox(p)), user)

    def take_on(self, user: User) -> None:
        self.user = user
        self.link.set_terms(self._options, user.publish.permit, user.subscribe.permit)

    # What it sends

    def connect(self, text: bytes) -> None:
        """`text` is empty if the client has left CONNECT out."""
        try:
            options = msgspec.convert(read_object(text), Options)
        except msgspec.MsgspecError:
            self.link.close(b"Parser Error")
            return
        if options.protocol not in (0, 1):
            self.link.close(b"invalid client protocol")
        elif options.no_responders and not options.headers:
            self.link.close(b"no responders requires headers support")
        elif self._identify(options) and text:
            self._confirm()

    def subscribe(self, subject: bytes, group: bytes, sid: bytes) -> None:
        if (known := self._outlets.get(sid)) and known.stats().over:
            self._end(sid)
        try:
            check_pattern(pattern := subject.decode())
            name = group.decode() or None
            if not is_inbox(pattern):
                self.user.subscribe.check(pattern)
        except (UnicodeDecodeError, InvalidTopic):
            self._say_error("Invalid Subject")
        except NotAuthorized as error:
            _log.warning("refused %r: %s", self.label, error)
            self._host.admission.count(self, "permission")
            using = f' using queue "{name}"' if name else ""
            self._say_error(f'Permissions Violation for Subscription to "{pattern}"{using}')
        else:
            if max(len(sid), len(name or "")) > _MOST_SID:
                self.link.close(b"a sid or a queue group's name is over 255 characters")
            elif not self._has_room_for(pattern, name):
                self._say_error("maximum subscriptions exceeded")
            else:
                self._confirm()
                if sid not in self._outlets:
                    self._begin(sid, pattern, name)

    def unsubscribe(self, sid: bytes, most: int) -> None:
        if sid in self._outlets and most:
            self._outlets[sid].set_ration(most)
        elif sid in self._outlets and not self._may_copy_rest(self._outlets[sid]):
            self._outlets[sid].set_ration(1)  # It has had that, and ends once the rest is sent.
        elif sid in self._outlets:
            self._end(sid)
        self._confirm()

    def close(self) -> None:
        if self._members and (unsent := self.link.state().unsent):
            _log.warning(
                "the NATS client %r, which is in a group, has gone with %d bytes not sent to it",
                self.label,
                unsent,
            )
        for sid in list(self._outlets):
            self._end(sid)
        self.link.close()

    def _identify(self, options: Options) -> bool:
        token, is_new = options.auth_token or options.password or None, not self.is_admitted
        self.name = options.name[:MAX_NAME] or self.name
        try:
            self._host.check_open()
            self._check_user(Credentials.of(token, self.link.credentials), options, is_new)
            if is_new:
                self._enter()
        except (NotAuthorized, ConnectionLost) as error:
            _log.warning("refused the NATS client %r: %s", self.label, error)
            self.link.close(_refusal_for(error))
            return False
        self.token, self._options = token, options
        self.take_on(self.user)
        if is_new and self.tenant.max_payload < self.tenant.router.max_payload:
            self.send_info()
        return True

    def _check_user(self, credentials: Credentials, options: Options, is_new: bool) -> None:
        admission = self._host.admission
        with admission.counting(self, "token"):
            user = admission.users.identify(credentials)
            if options.password and options.user and user.name not in (None, options.user):
                raise NotAuthorized(f"its password is not the token of the user {options.user!r}")
        if is_new:
            admission.identify(self, credentials)
        elif not user.is_same(self.user):
            raise NotAuthorized("it has connected as another user already")

    def _enter(self) -> None:
        host = self._host
        with host.admission.counting(self, "max_connections"):
            host.check_room()
            host.admission.seat(self)
            size = min(host.config.buffer_size, _RING_SIZE)
            try:
                inlet = self.link.open_inlet(self.tenant.router, size, self._key)
            except ConnectionLost as error:
                raise BrokerIsFull(str(error)) from None
        host.inlets.add(self, inlet, size)
        self.is_admitted = True

    def _has_room_for(self, pattern: str, group: str | None) -> bool:
        refusal = self.tenant.router.refusal_of(cost_of(pattern, 0), in_reserve=False)
        is_full = len(self._outlets) >= _MOST_SUBSCRIPTIONS
        return not (refusal or is_full or (group and len(self._members) >= _MOST_IN_GROUPS))

    def _may_copy_rest(self, outlet: Outlet) -> bool:
        size = outlet.stats().backlog
        return not (size and self.tenant.router.refusal_of(4 * size, in_reserve=False))

    def _confirm(self) -> None:
        if self._options.verbose:
            self.link.send(b"+OK\r\n")

    def _say_error(self, text: str) -> None:
        self.link.send(b"-ERR '%s'\r\n" % one_line(text))

    # Subscriptions

    def _begin(self, sid: bytes, pattern: str, group: str | None) -> None:
        host, deaf_to = self._host, 0 if self._options.echo else self._key
        id = host.dispatcher.add(lambda _: self._end_if_over(sid))
        size = _MEMBERS_WINDOW if group else _WINDOW
        outlet = Outlet(self.tenant.router, id, "block", size=size, deaf_to=deaf_to)
        self._outlets[sid] = outlet
        self._owners[id] = self
        self.link.subscribe(outlet, sid, b"" if group else pattern.encode())
        outlet.bind(host.dispatcher.mailbox, id)
        if group:
            self._members.add(sid)
        if host.node:
            host.node.crossing.note_outlet(outlet, self.user.tenant)
            self.unsettled.append(id)
        membership = host.groups.membership(group, self.user, pattern, None, f"nats {deaf_to}")
        outlet.subscribe(pattern, membership, None, None)

    def _end_if_over(self, sid: bytes) -> None:
        """Its last messages stay in its outlet, where they are shared with other subscriptions."""
        stats = (outlet := self._outlets[sid]).stats()
        if stats.over and not stats.backlog:
            self._end(sid)
        elif stats.over:
            for pattern in outlet.patterns:
                outlet.unsubscribe(pattern)

    def _end(self, sid: bytes) -> None:
        outlet = self._outlets.pop(sid)
        stats = outlet.stats()
        self._messages += stats.messages
        self._bytes += stats.bytes
        self._members.discard(sid)
        del self._owners[outlet.id]
        self._host.dispatcher.remove(outlet.id)
        outlet.close()

    # For the statistics

    def entry(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "user": self.user.name,
            "tenant": self.user.tenant or None,
            "peer": self.link.peer,
            "transport": "nats",
            "encrypted": self._host.config.tls is not None,
        }

    def receiving(self) -> dict[str, Any] | None:
        """The rest of its entry as a subscriber, if it is one. An inbox's name is a secret."""
        if not self._outlets:
            return None
        stats = [outlet.stats() for outlet in self._outlets.values()]
        patterns = (pattern for outlet in self._outlets.values() for pattern in outlet.patterns)
        return {
            "patterns": list(dict.fromkeys("_INBOX" if is_inbox(p) else p for p in patterns)),
            "on_slow": "block",
            "log": None,
            "group": None,
            "messages": self._messages + sum(each.messages for each in stats),
            "bytes": self._bytes + sum(each.bytes for each in stats),
            "backlog": sum(each.backlog for each in stats),
            "dropped": sum(each.dropped for each in stats),
        }
