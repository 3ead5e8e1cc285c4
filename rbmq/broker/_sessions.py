"""What the broker keeps of a publisher or a live subscriber from one connection to the next."""

import asyncio
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from rbmq._wire.protocol import Attach, Closing, Hello, Ok, Waiting, Way, number_for
from rbmq.broker._client import Client
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._roll_call import RollCall
from rbmq.broker._routing import Outlet
from rbmq.broker._settings import BrokerSettings
from rocketnet._core import UsageError

_log = logging.getLogger("rbmq.broker")
# Any older roster includes the oldest clients, so a broker that waits for it learns theirs.
_ROSTER_KEEPERS = 3


@dataclass
class _Session:
    identity: str
    client: Client
    """Its last connection, which has its outlets."""
    token: int
    last_broker: str | None
    """If it has come from another."""
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    missed: bool | None = None
    """None until it is ready."""
    in_roster: bool = True
    is_leaving: bool = False
    is_dismissed: bool = False
    is_resuming: bool = False
    """It has come back, and not yet said that it knows how far its streams got."""
    expiry: asyncio.TimerHandle | None = None
    """It is set while the client is away."""
    told: set[Way] = field(default_factory=set)
    """The streams that the client knows to be waiting."""

    def outlets(self) -> dict[Way, Outlet]:
        client = self.client
        ways: dict[Way, Outlet | None]
        ways = {"inbox": client.outlet, "vault": client.vault, "urgent": client.express}
        return {way: outlet for way, outlet in ways.items() if outlet}


class Sessions:
    def __init__(
        self,
        dispatcher: LoopDispatcher,
        roll_call: RollCall,
        settings: BrokerSettings,
    ) -> None:
        self._dispatcher = dispatcher
        self._roll_call = roll_call
        self._resume_within = settings.resume_within
        self._most_away = settings.max_connections
        self.id = os.urandom(8).hex()
        """New each time that a broker starts."""
        self.on_ready: Callable[[int, str | None, Client], None] = lambda *_: None
        """Hears a client's number and its last broker."""
        self.on_leave: Callable[[int], None] = lambda _: None
        self._by_number: dict[int, _Session] = {}
        self._by_identity: dict[str, _Session] = {}
        self._by_outlet: dict[int, _Session] = {}
        self._away: dict[str, _Session] = {}
        self._is_closing = self._roster_is_due = False
        roll_call.on_change = self._tell_roster_soon

    def __bool__(self) -> bool:
        return bool(self._by_identity)

    def clients(self) -> Iterator[Client]:
        return (session.client for session in self._by_identity.values())

    def owner_of(self, outlet: int) -> Client | None:
        return session.client if (session := self._by_outlet.get(outlet)) else None

    @staticmethod
    def is_for(hello: Hello) -> bool:
        is_live = hello.role != "admin" and hello.log is None and hello.stage is None
        return is_live and bool(hello.identity) and "resume" in hello.capabilities

    def can_resume(self, client: Client, hello: Hello) -> bool:
        session = self._by_identity.get(hello.identity or "")
        return (
            session is not None
            and self.is_for(hello)
            and hello.session == session.id
            and not session.is_dismissed
            and session.client.user.is_same(client.user)
            and session.client.role == hello.role
        )

    def enter(self, client: Client, hello: Hello, make_outlet: Callable[[], Outlet | None]) -> Ok:
        """Gives the client its outlets: those that it had, or new ones."""
        identity = hello.identity or ""
        if self.can_resume(client, hello):
            session = self._resume(self._by_identity[identity], client, hello)
        else:
            if replaced := self._by_identity.get(identity):
                replaced.missed = False  # The roll call must go on waiting for this client.
                self._end(replaced)
            session = self._begin(client, hello, make_outlet)
        session.is_leaving |= hello.leaving
        # After the answer, which the client has to have first.
        asyncio.get_running_loop().call_soon(self._greet, session, client)
        roster = self._roll_call.roster
        return Ok(
            session=session.id, broker=self.id, roster=roster, resume_within=self._resume_within
        )

    def attach(self, client: Client, request: Attach) -> None:
        session = self._by_identity[client.identity]
        if (outlet := session.outlets().get(request.stream)) is None:
            raise UsageError(f"this {client.role} has no {request.stream}")
        outlet.attach(client.link, request.bid, request.position)
        session.told.discard(request.stream)

    def note_ready(self, client: Client) -> Ok:
        session = self._by_identity[client.identity]
        session.is_resuming = False
        return Ok(missed=self._note_ready(session))

    def is_preparing(self, client: Client) -> bool:
        """Whether it has yet to say that it has sent all its patterns."""
        session = self._by_identity.get(client.identity)
        return session is not None and session.missed is None

    def dismiss(self, number: int, reason: str) -> None:
        """The client will not be back for its session."""
        if not (session := self._by_number.get(number)):
            return
        if session.expiry:
            self._end(session)
        else:
            session.is_dismissed = True
            session.client.link.close(reason)

    def leave(self, client: Client) -> None:
        """Its connection is over."""
        session = self._by_identity.get(client.identity)
        if session is None or session.client is not client:
            return
        has_left = client.role == "subscriber" and client.watch_outlet() and not client.evicted
        if client.said_goodbye or has_left or session.is_dismissed or not self._resume_within:
            self._end(session)
            return
        for outlet in session.outlets().values():
            outlet.detach()
        loop = asyncio.get_running_loop()
        session.expiry = loop.call_later(self._resume_within, self._expire, session)
        self._away[session.identity] = session
        if len(self._away) > self._most_away:
            self._expire(next(iter(self._away.values())))

    # Stopping

    def begin_closing(self) -> None:
        self._is_closing = True
        for client in self.clients():
            client.tell(Closing())

    def deliver(self) -> bool:
        """Has clients make room for what waits. Returns whether every one has all that it should.

        A publisher that is away does not know how far it got, and would repeat itself.
        """
        is_done = True
        for session in self._by_identity.values():
            is_away = session.client.link.is_over or session.is_resuming
            is_done &= not (is_away and session.client.role == "publisher")
            for way, outlet in session.outlets().items():
                stats = outlet.stats()
                is_done &= not stats.unconfirmed
                if stats.starved and way != "vault" and session.client.role == "subscriber":
                    outlet.detach()
                    self._watch(session)
        return is_done

    def close(self) -> None:
        for session in list(self._by_identity.values()):
            session.in_roster = False
            self._end(session)

    # One session

    def _begin(
        self, client: Client, hello: Hello, make_outlet: Callable[[], Outlet | None]
    ) -> _Session:
        is_returning = hello.broker not in (None, self.id) and hello.roster is not None
        token = self._dispatcher.add(lambda _: self._watch(session))
        session = _Session(
            hello.identity or "", client, token, hello.broker if is_returning else None
        )
        client.vault = Outlet(client.tenant.router, token, "vault", resumes=True)
        try:
            client.outlet = make_outlet()
        except UsageError:
            client.close_outlets()
            self._dispatcher.remove(token)
            raise
        for outlet in session.outlets().values():
            outlet.bind(self._dispatcher.mailbox, token)
        for way, outlet in session.outlets().items():
            if hello.role == "subscriber" and way != "vault":
                self._by_outlet[outlet.id] = session
        self._by_identity[session.identity] = session
        self._by_number[number_for(session.identity)] = session
        self._roll_call.enter(session.identity, hello.roster if is_returning else None)
        self._tell_roster_soon()
        if hello.role == "publisher":
            self._note_ready(session)
        return session

    def _resume(self, session: _Session, client: Client, hello: Hello) -> _Session:
        if session.expiry:
            session.expiry.cancel()
        del self._away[session.identity]
        last, session.client, session.expiry = session.client, client, None
        client.outlet, client.vault, client.evicted = last.outlet, last.vault, last.evicted
        client.express, client.on_slow = last.express, last.on_slow
        last.outlet = last.vault = last.express = None
        session.told.clear()
        session.is_resuming = True
        self._tell_roster_soon()
        if hello.role == "publisher" and hello.reply_to is None and client.outlet:
            client.outlet.close()
            client.outlet = None
        return session

    def _greet(self, session: _Session, client: Client) -> None:
        if self._is_closing:
            client.tell(Closing())
        self._watch(session)

    def _note_ready(self, session: _Session) -> bool:
        if session.missed is None:
            client, last = session.client, session.last_broker
            in_time = not last or self._roll_call.note_ready(session.identity, client.tenant)
            session.missed = not in_time
            self.on_ready(number_for(session.identity), last, client)
        return session.missed

    def _watch(self, session: _Session) -> None:
        client = session.client
        is_over = client.watch_outlet()
        if is_over and client.role == "subscriber":
            self._leave_roster(session)
        session.is_leaving |= is_over
        if session.is_leaving and client.vault and not self._is_closing:
            client.vault.retire_vault()
        for way, outlet in {} if session.expiry else session.outlets().items():
            stats = outlet.stats()
            is_wanted = way != "urgent" or not is_over
            if stats.unconfirmed and is_wanted and not stats.attached and way not in session.told:
                session.told.add(way)
                client.tell(Waiting(way))

    def _expire(self, session: _Session) -> None:
        client = session.client
        if client.role == "subscriber" and not client.evicted:
            _log.warning("gave up on the subscriber %r: it is not back in time", client.label)
        self._end(session)

    def _end(self, session: _Session) -> None:
        if session.expiry:
            session.expiry.cancel()
        for outlet in session.outlets().values():
            self._by_outlet.pop(outlet.id, None)
        del self._by_identity[session.identity]
        self._by_number.pop(number_for(session.identity), None)
        self._away.pop(session.identity, None)
        self._dispatcher.remove(session.token)
        session.client.close_outlets()
        self._leave_roster(session)

    def _leave_roster(self, session: _Session) -> None:
        if session.in_roster:
            session.in_roster = False
            self._note_ready(session)  # It need not be waited for any more.
            self._roll_call.leave(session.identity)
            self.on_leave(number_for(session.identity))
            self._tell_roster_soon()

    def _tell_roster_soon(self) -> None:
        if not self._roster_is_due:
            self._roster_is_due = True
            asyncio.get_running_loop().call_soon(self._tell_roster)

    def _tell_roster(self) -> None:
        self._roster_is_due = False
        present = (
            each for each in self._by_identity.values() if each.in_roster and not each.expiry
        )
        for session in itertools.islice(present, _ROSTER_KEEPERS):
            session.client.tell(self._roll_call.roster)
