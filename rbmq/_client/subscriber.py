"""`Subscriber`: receives the messages that match its patterns."""

import logging
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, get_args

from rbmq._client.channel import Channel
from rbmq._client.express import Express
from rbmq._client.gaps import OnGap, check_on_gap
from rbmq._client.inbox import Inbox
from rbmq._client.interest import Interest, Interests
from rbmq._client.merge import Merge
from rbmq._client.reading import (
    Committed,
    End,
    Ends,
    Reading,
    Start,
    Starts,
    request_for,
    until_for,
)
from rbmq._client.receiving import Receiving
from rbmq._client.responder import Responder
from rbmq._client.session import Task
from rbmq._client.shards import Places, ShardedClient, check_has_shard, check_shard, needs_shard
from rbmq._client.stream import Stream
from rbmq._filter import check_filter
from rbmq._wire.encoding import check_pattern
from rbmq._wire.message import Message
from rbmq._wire.protocol import (
    CAPABILITIES,
    INBOX,
    REPLY_BUFFER_SIZE,
    URGENT_BUFFER_SIZE,
    Commit,
    OnSlow,
    Ready,
    Unsubscribe,
    check_name,
)
from rocketbufs import ConnectionLost
from rocketbufs._streams import GROWS, NUDGING, ON_ARRIVALS, ON_SKIPS, SHRINKS, sizing_of
from rocketnet._core import (
    PATIENCE,
    ConfigLike,
    Deadline,
    Doorbell,
    Stage,
    Timeout,
    UsageError,
    resolve_config,
)

if TYPE_CHECKING:
    import pyarrow

_log = logging.getLogger("rbmq")
# Rises of `dropped` that follow each other this closely share a warning.
_WARNING_GAP = 1.0
_REPLY_TURN = 0.05
# Of those that earlier connections have left unread.
_MOST_INBOXES = 1000
# What a broker that is stopping may leave with a subscriber, and the least size of each part.
_MOST_SPILLED, _SPILL_SIZE = 1 << 30, 1 << 20


class Subscriber(Receiving, ShardedClient):
    """Receives every message that is published, on a matching topic, after it is made.

    In a pattern, `*` is any one token and a final `>` is one or more. Subscribers with the same
    `group` share the messages out. `where` is a SQL condition on headers, which the broker applies.
    `on_slow` says what happens when its buffer is full: "block" holds the publishers back, "drop"
    skips new messages, "drop_oldest" old ones, and "disconnect" ends it. With `copy=False`,
    `Message.data` is a view into that buffer. Iterating yields messages until it is closed.

    With `log`, it reads that log from `start` on, at its own pace, and then what is appended. A
    named `consumer` starts there only the first time, and later after its last `commit`. With
    `end`, iterating stops before that place, and receiving then raises `EOFError`. `start` is
    "earliest" by default if there is an `end`, and otherwise "latest". On a log with several
    shards, offsets in `start` and `end` are given as a dict of shard to offset.

    `on_gap` is called with a `Gap` for messages that it has missed, by the receiving call, before
    the first message after them. With it, a reader that retention overtakes reads on.
    """

    _stage = Stage.RECEIVER
    _role = "subscriber"
    _express: Express | None = None

    def __init__(
        self,
        address: str,
        *patterns: str,
        group: str | None = None,
        where: str | None = None,
        on_slow: OnSlow | None = None,
        copy: bool = True,
        log: str | None = None,
        start: "Starts | None" = None,
        end: "Ends | None" = None,
        consumer: str | None = None,
        on_gap: OnGap | None = None,
        config: ConfigLike = None,
        name: str | None = None,
        token: str | None = None,
        timeout: float | None = 10,
    ) -> None:
        check_on_gap(on_gap, can_await=False)
        self._configure(address, patterns, group, where, on_slow, copy, config, name, token, None)
        self._gaps.callback = on_gap
        self._choose_log(log, start, end, consumer)
        self._connect(timeout)

    @property
    def dropped(self) -> int:
        """How many messages it has missed under `on_slow="drop"` or "drop_oldest"."""
        urgent = self._express._skipped if self._express else 0
        return self._skipped + urgent + self._gaps.passed["dropped"]

    @property
    def expired(self) -> int:
        """How many messages it has passed over because their `ttl` was up."""
        return sum(each._gaps.passed["expired"] for each in self._all)

    def subscribe(
        self, pattern: str, *, group: str | None = None, where: str | None = None
    ) -> None:
        """Add a pattern. Every later publish that matches it arrives, once."""
        self._run_each(self._tasks_to_subscribe(pattern, group, where))

    def unsubscribe(self, pattern: str) -> None:
        """Remove a pattern, with all its filters. What has arrived can still be received."""
        self._run_each(self._tasks_to_unsubscribe(pattern))

    def commit(self, message: Committed, *, timeout: float | None = None) -> None:
        """Have this consumer resume after that message, or offset. It is durable on return.

        A message commits its own shard, and a dict of shard to offset those that it names.
        """
        self._run_each(self._tasks_to_commit(message), timeout)

    def receive_arrow(
        self, max_messages: int | None = None, *, timeout: float | None = None
    ) -> "pyarrow.RecordBatch":
        """As `receive_many`, with the columns topic, value, headers, offset and timestamp, and
        on a log with several shards, shard."""
        from rbmq._wire.arrow import batch_of

        columns = self._receive_columns(max_messages, timeout)
        return batch_of(columns, is_sharded=self._shard_count > 1)

    def read_all(self, *, timeout: float | None = None) -> "pyarrow.Table":
        """All that is left before `end`, with the columns of `receive_arrow`.

        If it raises, the next `read_all` starts with the rows that this one had received.
        """
        deadline = Deadline(timeout)
        while (table := self._gather(deadline.left())) is None:
            pass
        return table

    def close(self) -> None:
        """End every wait and iteration, send its replies, and drop what was not received."""
        self._close(None)

    def _configure(
        self,
        address: str,
        patterns: Iterable[str],
        group: str | None,
        where: str | None,
        on_slow: OnSlow | None,
        copy: bool,
        config: ConfigLike,
        name: str | None,
        token: str | None,
        doorbell: Doorbell | None,
    ) -> None:
        self._reading: Reading | None = None
        self._places: tuple[Places[Start | None], Places[End | None]] | None = None
        patterns = tuple(patterns)
        self._first_arguments = address, patterns, group, where, on_slow, copy
        self._gathered: list[pyarrow.RecordBatch] = []
        self._first_group = group
        self._check_group(group)
        check_filter(where)
        self._interests = Interests(Interest.checked(pattern, group, where) for pattern in patterns)
        if on_slow not in (None, *get_args(OnSlow)):
            choices = ", ".join(map(repr, get_args(OnSlow)))
            raise UsageError(f"on_slow is {choices} or None, not {on_slow!r}")
        self._make_session(address, resolve_config(config), name, token, doorbell)
        self._hello.on_slow = on_slow or ("block" if self._config.flow_control else "drop")
        self._hello.buffer_size = self._config.buffer_size
        self._is_ready = False
        self._streams.append(Stream(self._session, 0, REPLY_BUFFER_SIZE))
        self._responder = Responder(self._session, self._streams[0])
        self._prepare(self._session, self._responder, copy)
        self._keeps_newest = on_slow == "drop_oldest"
        self._logged_drops, self._logged_at = 0, -_WARNING_GAP

    def _choose_log(
        self, log: str | None, start: "Starts | None", end: "Ends | None", consumer: str | None
    ) -> None:
        if log is None:
            if consumer is not None or start not in (None, "latest") or end is not None:
                raise UsageError("start, end and consumer are for the reader of a log; add log=")
            return
        starts = Places["Start | None"]("start", start, "earliest", request_for)
        ends = Places["End | None"]("end", end, "latest", until_for)
        shard, self._places = self._hello.shard or 0, (starts, ends)
        self._reading = Reading(log, starts.of(shard), consumer, ends.of(shard))
        self._check_group(self._first_group)
        self._hello.log, self._hello.on_slow = log, "block"

    def _check_places(self) -> None:
        for places in self._places or ():
            places.check(self._hello.log, self._shard_count)

    def _reader_of(self, shard: int) -> "Subscriber":
        if not (self._places and self._reading):
            return super()._reader_of(shard)
        hello, other = self._hello, Subscriber.__new__(Subscriber)
        other._configure(*self._first_arguments, self._config, hello.name, hello.token, None)
        other._gaps.callback = self._gaps.callback
        starts, ends = self._places
        other._choose_log(
            hello.log, starts.of(shard), ends.of(shard), self._reading.request.consumer
        )
        return other

    def _make_merge(self) -> Merge:
        return Merge(self, list(self._others))

    def _check_group(self, group: str | None) -> None:
        check_name(group, "a group")
        if group == "":
            raise UsageError("a group's name cannot be empty; pass None for no group")
        if group is not None and self._reading:
            raise UsageError(
                "a group cannot read a log; give each reader its own patterns and consumer name"
            )

    def _gather(self, timeout: float | None) -> "pyarrow.Table | None":
        """One step of `read_all`. The last returns the table."""
        from rbmq._wire.arrow import table_of

        if not (self._reading and self._reading.has_end):
            raise UsageError(
                "read_all needs an end; make the subscriber with log= and end='latest'"
            )
        if not (self._interests.has_plain or self._has_read_all() or self._is_closed):
            raise UsageError("read_all needs a pattern; '>' matches every topic")
        try:
            batch = self.receive_arrow(timeout=timeout)
        except EOFError:
            if not self._has_read_all():
                raise  # It is the program's own, from `on_gap`.
            batches, self._gathered = self._gathered, []
            return table_of(batches, is_sharded=self._shard_count > 1)
        self._gathered.append(batch)
        return None

    def _has_read_all(self) -> bool:
        return all(each._is_at_end for each in self._all)

    def _tasks_to_commit(self, what: Committed) -> list[Task]:
        if self._reading is None:
            raise UsageError("only the reader of a log commits; make it with log= and consumer=")
        if self._reading.request.consumer is None:
            raise UsageError("only a named consumer commits; make the subscriber with consumer=")
        readers = {each._hello.shard: each for each in self._all}
        tasks: list[Task] = []
        for shard, offset in self._offsets_in(what).items():
            check_has_shard(self._hello.log, self._shard_count, shard, "the commit")
            if not ((reader := readers.get(shard)) and reader._reading):
                raise UsageError(f"cannot commit on shard {shard}, which this does not read")
            tasks.append((reader._session, partial(_commit, reader._reading.commit_of(offset))))
        return tasks

    def _offsets_in(self, what: Committed) -> dict[int, int]:
        if isinstance(what, Mapping):
            return {check_shard(shard, "the commit"): offset for shard, offset in what.items()}
        if isinstance(what, Message):
            if what.shard is None or what.offset is None:
                raise UsageError("this message is live, and has no offset to commit")
            return {what.shard: what.offset}
        if self._others and hasattr(what, "__index__"):
            raise needs_shard(self._hello.log, self._shard_count, "commit a message, or", what)
        return {self._hello.shard or 0: what}

    def _tasks_to_subscribe(self, pattern: str, group: str | None, where: str | None) -> list[Task]:
        check_filter(where)
        self._check_group(group)
        interest = Interest.checked(pattern, group, where)
        return [(each._session, partial(each._add_interest, interest)) for each in self._all]

    def _tasks_to_unsubscribe(self, pattern: str) -> list[Task]:
        check_pattern(pattern)
        return [(each._session, partial(each._remove_pattern, pattern)) for each in self._all]

    def _add_interest(self, interest: Interest, channel: Channel) -> None:
        for inbox in self._inboxes:
            inbox.skips |= interest.group is not None
        self._hand.is_member |= interest.group is not None
        self._hand.is_mixed |= interest.group is None
        channel.call(interest.requests())
        can_rewind = "rewind" in channel.capabilities and not self._is_at_end
        if self._interests.add(interest) and self._reading and can_rewind:
            self._reading.rewind(channel, *self._rewind())

    def _remove_pattern(self, pattern: str, channel: Channel) -> None:
        self._interests.remove(pattern)
        self._hand.tell_last()
        channel.call([Unsubscribe(pattern)])
        if self._interests.forget_groups_of(pattern):
            self._hand.give_back()
        self._hand.is_mixed = self._interests.has_plain

    def _make_inbox(self, channel: Channel, bid: int, size: int) -> Inbox:
        skips = self._hello.on_slow != "block" or self._interests.has_groups
        # With less room it would only be sent less, or lose more.
        sizing = sizing_of(self._config) & ~(SHRINKS if skips else 0)
        inbox = Inbox(channel.link, bid, size, skips, ON_SKIPS, sizing, borrows=True)
        inbox.bind(channel.mailbox, 0)
        return inbox

    def _restore(self, channel: Channel) -> None:
        if not self._standing.has_session and not self._has_room(8 * self._config.buffer_size):
            raise ConnectionLost("what earlier connections brought has not been received")
        if self._gaps.callback is None:
            self._hello.capabilities = tuple(each for each in CAPABILITIES if each != "gaps")
        size = self._config.buffer_size
        if self._reading:
            # The log has all that was not received, and may have messages above today's limit.
            sizing = sizing_of(self._config) & GROWS
            inbox = Inbox(channel.link, INBOX, size, False, ON_ARRIVALS, sizing)
            offset = self._replace_inbox(inbox)
            self._note_shard(self._greet_shard(channel, *self._interests.requests()))
            self._skew, reads_on = self._skew_in(channel), self._gaps.callback is not None
            self._reading.restore(channel, offset, self._received, reads_on=reads_on)
        else:
            self._restore_live(channel, self._make_inbox(channel, INBOX, size))

    def _skew_in(self, channel: Channel) -> int:
        """What a reader adds to this machine's clock, to tell whether a message has expired."""
        return channel.skew

    def _restore_live(self, channel: Channel, inbox: Inbox) -> None:
        standing, hand = self._standing, self._hand
        hand.is_member |= self._interests.has_groups
        hand.is_mixed = self._interests.has_plain
        meeting = standing.meet(channel, self._greet(channel), self._leave_hand)
        self._is_ready &= meeting.is_resumed
        self._skew = channel.skew
        if hand.is_member and not meeting.is_resumed:
            self._pass_given_back()
        if self._hello.leaving and not meeting.is_resumed:
            self._close_inboxes()
        inbox.max_payload = self._largest_incoming
        inbox.follows_gap = meeting.may_have_missed(blocks=self._hello.on_slow == "block")
        standing.place(inbox, self)
        try:
            if self._has_room(self._config.buffer_size):
                standing.attach(channel, inbox, INBOX, self)
            if not self._is_ready:
                ready = [Ready()] if standing.has_session else []
                answers = channel.call([*self._interests.requests(self._hello.leaving), *ready])
                inbox.follows_gap |= any(answer.missed for answer in answers[-1:])
                self._is_ready = True
        finally:
            # Only now, so that nothing is received ahead of the gap.
            self._add_inbox(inbox)
            hand.report_on(inbox)
        self._open_streams(channel, meeting.returns)

    def _has_room(self, most_unread: int) -> bool:
        """For another inbox. Each reconnect must not add a buffer of messages to its memory."""
        inboxes = self._inboxes
        return len(inboxes) < _MOST_INBOXES and sum(i.unread_size for i in inboxes) <= most_unread

    def _make_room(self, channel: Channel) -> None:
        """Attaches an inbox that had to wait, or another for a broker that is about to stop."""
        inbox, size = self._inboxes[-1], self._config.buffer_size
        is_spent = inbox.has_ended and "inbox" in channel.waiting and not inbox.evicted
        if (inbox.is_attached and not is_spent) or self._is_closed:
            return
        if not self._has_room(_MOST_SPILLED + size if channel.is_closing else size):
            return
        bid = INBOX
        if inbox.is_attached:
            bid = next(channel.bids)
            inbox = self._make_inbox(channel, bid, max(size, _SPILL_SIZE))
            inbox.max_payload = self._largest_incoming
            self._standing.place(inbox, self)
            self._add_inbox(inbox)
        self._standing.attach(channel, inbox, bid, self)
        self._hand.report_on(inbox)

    def _open_express(self, channel: Channel) -> None:
        self._express = express = self._express or Express(self)
        if len(express._inboxes) >= _MOST_INBOXES or not all(
            each.has_ended for each in express._inboxes
        ):
            return
        bid, skips = next(channel.bids), self._hello.on_slow != "block"
        inbox = Inbox(channel.link, bid, URGENT_BUFFER_SIZE, skips, NUDGING)
        inbox.max_payload, express._skew = self._largest_incoming, channel.skew
        self._standing.place(inbox, express)
        express._add_inbox(inbox)
        self._standing.attach(channel, inbox, bid, self, "urgent")

    def _close_inboxes(self) -> None:
        super()._close_inboxes()
        if self._express:
            self._express._close_inboxes()

    def _was_evicted(self) -> bool:
        return any(inbox.evicted for inbox in self._inboxes)

    def _tend(self, channel: Channel) -> float | None:
        super()._tend(channel)
        if "urgent" in channel.waiting and not self._is_closed:
            self._open_express(channel)
        self._gaps.report(channel)
        if self._standing.has_session and self._inboxes:
            self._make_room(channel)
            if channel.is_closing and not self._is_closed:
                self._hand.keep()
        self._responder.send_waiting(_REPLY_TURN)
        early = self._logged_at + _WARNING_GAP - time.monotonic()
        if early <= 0:
            self._log_drops()
        losses_due = self._gaps.log_losses()
        if self._responder.waiting:
            return 0
        return early if early > 0 and self.dropped > self._logged_drops else losses_due

    def _log_drops(self) -> None:
        if (dropped := self.dropped) > (before := self._logged_drops):
            self._logged_drops, self._logged_at = dropped, time.monotonic()
            _log.warning(
                "%s is too slow, and has dropped %d messages (%d in all)",
                self._session.label,
                dropped - before,
                dropped,
            )

    def _owes_next_broker(self) -> bool:
        return super()._owes_next_broker() or self._keeps_jobs()

    def _keeps_jobs(self) -> bool:
        """Whether a broker that stopped has left it messages of its group, or may yet."""
        if not self._hand.keeps or self._is_closed:
            return False
        return self._has_link or bool(self._peek_at_hand())

    def _begin_close(self) -> None:
        if self._hand.keeps:
            self._stop_reading()
        else:
            self._close_inboxes()
        self._gathered = []
        super()._begin_close()
        self._session.limit_patience(0)  # A requester would not wait for a reconnect either.
        self._log_drops()
        self._gaps.log_losses(now=True)

    def _time_to_drain(self, deadline: Deadline) -> Deadline:
        return Deadline(PATIENCE)

    def _drain(self, timeout: float | None) -> None:
        deadline = Deadline(timeout)
        while self._responder.waiting and self._session.link:
            if deadline.left() == 0:
                raise Timeout("timed out sending replies")
            time.sleep(0.001)
        super()._drain(deadline.left())

    def _let_go(self) -> str | None:
        if not self._keeps_jobs():
            self._close_inboxes()
        if unsent := len(self._responder.waiting) if self._is_open() else 0:
            _log.warning("closed %s with %d replies not sent", self._session.label, unsent)
        try:
            return super()._let_go()
        finally:
            self._close_inboxes()


def _commit(commit: Commit, channel: Channel) -> None:
    channel.call([commit])
