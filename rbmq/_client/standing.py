"""A client's side of its session with a broker, and what it carries to the next broker.

Only the session's thread changes any of it.
"""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from rbmq._client.channel import Channel
from rbmq._client.inbox import Inbox
from rbmq._client.receiving import Receiving
from rbmq._client.session import Session
from rbmq._client.stream import Stream
from rbmq._client.vault import Vault
from rbmq._wire.protocol import Attach, Hello, Ok, Way
from rocketbufs._streams import ON_ARRIVALS

_BUFFER_SIZE = 256 << 10
# Above the ids of a publisher's own buffers.
FIRST_RETURNS = 1 << 31


@dataclass(frozen=True)
class Meeting:
    """How a new connection follows the last."""

    is_resumed: bool
    returns: list[Stream]
    """To be opened: what it has for groups, from a broker that is gone."""
    was_given_up: bool = False
    """A broker may have gone on without it."""
    follows_crash: bool = False

    def may_have_missed(self, *, blocks: bool) -> bool:
        """Publishers keep their messages only for the subscribers that may hold them back."""
        return self.was_given_up or (self.follows_crash and not blocks)


class Standing:
    """`streams` is the client's list, to which it adds its own."""

    def __init__(self, session: Session, hello: Hello, streams: list[Stream]) -> None:
        self.most_patience = math.inf
        self._session, self._hello, self._streams = session, hello, streams
        self._channel: Channel | None = None
        self._resume_within = self._staying_since = 0.0
        self._origin = 0
        self._vault: Vault | None = None
        self._bids = itertools.count(FIRST_RETURNS)

    @property
    def has_session(self) -> bool:
        return self._hello.session is not None

    def prepare_hello(self) -> None:
        if self._channel and self._channel.roster:
            known = self._hello.roster or self._channel.roster
            self._hello.roster = max(known, self._channel.roster, key=lambda each: each.version)
        if self._vault is not None:
            self._vault.sort()
        for stream in [each for each in self._streams if each.bid >= FIRST_RETURNS]:
            if stream.is_empty:
                self._streams.remove(stream)

    def meet(
        self, channel: Channel, welcome: Ok, leave_hand: Callable[[], bytes] = bytes
    ) -> Meeting:
        """`leave_hand` gives up what a group has dealt, and returns it."""
        hello, last = self._hello, self._channel
        is_resumed = self.has_session and welcome.session == hello.session
        is_restart = self.has_session and welcome.broker != hello.broker
        was_overdue = self._session.unseen_for > self._resume_within
        is_taken_on = is_restart and bool(welcome.session)
        returns = [] if is_resumed else self._start_over(leave_hand, is_taken_on)
        hello.session, hello.broker, hello.roster = welcome.session, welcome.broker, welcome.roster
        self._channel, self._resume_within = channel, welcome.resume_within
        self._staying_since = 0
        if is_resumed or last is None or not self._session.ready.done():
            return Meeting(is_resumed, returns)
        if not is_taken_on:
            return Meeting(False, returns, was_given_up=True)
        return Meeting(False, returns, was_overdue, follows_crash=not last.said_goodbye)

    def _start_over(self, leave_hand: Callable[[], bytes], returns: bool) -> list[Stream]:
        """A broker that has merely given up on the client has its own copies."""
        records = leave_hand()
        if self._vault is not None:
            records += self._vault.returns()
            self._vault._close_inboxes()
        self._origin += 1
        streams = []
        if returns and records:
            streams.append(Stream(self._session, next(self._bids), _BUFFER_SIZE, records))
            self._streams += streams
        self._vault = None
        return streams

    def place(self, inbox: Inbox, receiver: Receiving) -> None:
        """Makes a new inbox follow the receiver's last."""
        inbox.origin, inbox.skipped_before = self._origin, receiver._skipped
        for last in receiver._inboxes[-1:]:
            if last.origin == inbox.origin:
                inbox.start, inbox.skipped_before = last.end, last.skipped_before

    def attach(
        self, channel: Channel, inbox: Inbox, bid: int, receiver: Receiving, way: Way = "inbox"
    ) -> None:
        """A broker that gives no sessions has attached the inbox by itself."""
        if self.has_session and not receiver._is_closed:
            channel.waiting.discard(way)
            channel.call([Attach(bid, way, inbox.start)])
            inbox.is_attached = True

    def tend(self, channel: Channel) -> None:
        if "vault" in channel.waiting and not channel.has_vault:
            self._open_vault(channel)
        if self._vault is not None:
            self._vault.sort()

    def _open_vault(self, channel: Channel) -> None:
        if self._vault is None:
            self._vault = Vault()
            self._vault._prepare(self._session, None, True)
        inbox = Inbox(channel.link, bid := next(channel.bids), _BUFFER_SIZE, False, ON_ARRIVALS)
        inbox.bind(channel.mailbox, 0)
        self.place(inbox, self._vault)
        self._vault._add_inbox(inbox)
        channel.has_vault = True
        self.attach(channel, inbox, bid, self._vault, "vault")

    # For a client that is closing, on any thread.

    def has_keepsakes(self) -> bool:
        """Whether it has messages that another broker would need, if one were to come."""
        vault = self._vault
        if not self.has_session:
            return False
        if not all(stream.is_empty for stream in self._streams.copy()):
            return True
        return vault is not None and (any(i.unread_size for i in vault._inboxes) or bool(vault))

    def is_worth_staying(self) -> bool:
        """It waits `resume_within` for a broker to come, and as long for one to deliver."""
        patience = min(self._resume_within, self.most_patience)
        channel, link = self._channel, self._session.link
        if self._session.ended.done() or channel is None:
            return False
        if link is None or link.is_over:
            return self._session.away_for <= patience
        self._staying_since = self._staying_since or time.monotonic()
        return channel.is_closing or time.monotonic() - self._staying_since < self._resume_within
