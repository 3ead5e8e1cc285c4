"""`Subscriber`: receives the messages that match its patterns."""

import logging
import time
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, get_args

from rbmq._client.base import Client
from rbmq._client.channel import Channel
from rbmq._client.gaps import OnGap, check_on_gap
from rbmq._client.inbox import Inbox
from rbmq._client.interest import Interest
from rbmq._client.reading import Reading, Start
from rbmq._client.receiving import Receiving
from rbmq._client.responder import Responder
from rbmq._client.session import Job
from rbmq._client.stream import Stream
from rbmq._filter import check_filter
from rbmq._wire.encoding import check_pattern
from rbmq._wire.message import Message
from rbmq._wire.protocol import INBOX, REPLY_BUFFER_SIZE, OnSlow, Unsubscribe, check_name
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


class Subscriber(Receiving, Client):
    """Receives every message that is published, on a matching topic, after it is made.

    In a pattern, `*` is any one token and a final `>` is one or more. Subscribers with the same
    `group` share the messages out. `where` is a SQL condition on headers, which the broker applies.
    `on_slow` says what happens when its buffer is full: "block" holds the publishers back, "drop"
    skips messages, and "disconnect" ends it. With `copy=False`, `Message.data` is a view into that
    buffer. Iterating yields messages until it is closed.

    With `log`, it reads that log from `start` on, at its own pace, and then what is appended. A
    named `consumer` starts there only the first time, and later after its last `commit`.

    `on_gap` is called with a `Gap` for messages that it has missed, by the receiving call, before
    the first message after them. With it, a reader that retention overtakes reads on.
    """

    _stage = Stage.RECEIVER
    _role = "subscriber"

    def __init__(
        self,
        address: str,
        *patterns: str,
        group: str | None = None,
        where: str | None = None,
        on_slow: OnSlow | None = None,
        copy: bool = True,
        log: str | None = None,
        start: Start = "latest",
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
        self._choose_log(log, start, consumer)
        self._connect(timeout)

    @property
    def dropped(self) -> int:
        """How many messages the broker has skipped, under `on_slow="drop"`."""
        return self._skipped

    def subscribe(
        self, pattern: str, *, group: str | None = None, where: str | None = None
    ) -> None:
        """Add a pattern. Every later publish that matches it arrives, once."""
        self._run(self._job_to_subscribe(pattern, group, where))

    def unsubscribe(self, pattern: str) -> None:
        """Remove a pattern, with all its filters. What has arrived can still be received."""
        self._run(self._job_to_unsubscribe(pattern))

    def commit(self, message: Message | int, *, timeout: float | None = None) -> None:
        """Have this consumer resume after that message, or offset. It is durable on return."""
        self._run(self._job_to_commit(message), timeout)

    def receive_arrow(
        self, max_messages: int | None = None, *, timeout: float | None = None
    ) -> "pyarrow.RecordBatch":
        """As `receive_many`, with the columns topic, value, headers, offset and timestamp."""
        from rbmq._wire.arrow import batch_of

        return batch_of(self._receive_columns(max_messages, timeout))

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
        self._first_group = group
        self._check_group(group)
        check_filter(where)
        self._interests = {_interest(pattern, group, where): None for pattern in patterns}
        if on_slow not in (None, *get_args(OnSlow)):
            raise UsageError(f"on_slow is 'block', 'drop', 'disconnect' or None, not {on_slow!r}")
        self._make_session(address, resolve_config(config), name, token, doorbell)
        self._hello.on_slow = on_slow or ("block" if self._config.flow_control else "drop")
        self._streams.append(Stream(self._session, 0, REPLY_BUFFER_SIZE))
        self._responder = Responder(self._session, self._streams[0])
        self._prepare(self._session, self._responder, copy)
        self._logged_drops, self._logged_at = 0, -_WARNING_GAP

    def _choose_log(self, log: str | None, start: Start, consumer: str | None) -> None:
        if log is None:
            if consumer is not None or start != "latest":
                raise UsageError("start and consumer are for the reader of a log; add log=")
            return
        self._reading = Reading(log, start, consumer)
        self._check_group(self._first_group)
        self._hello.log, self._hello.on_slow = log, "block"

    def _check_group(self, group: str | None) -> None:
        check_name(group, "a group")
        if group == "":
            raise UsageError("a group's name cannot be empty; pass None for no group")
        if group is not None and self._reading:
            raise UsageError(
                "a group cannot read a log; give each reader its own patterns and consumer name"
            )

    def _job_to_commit(self, message: Message | int) -> Job:
        if self._reading is None:
            raise UsageError("only the reader of a log commits; make it with log= and consumer=")
        commit = self._reading.commit_of(message)
        return lambda channel: channel.call([commit])

    def _job_to_subscribe(self, pattern: str, group: str | None, where: str | None) -> Job:
        check_filter(where)
        self._check_group(group)
        return partial(self._add_interest, _interest(pattern, group, where))

    def _job_to_unsubscribe(self, pattern: str) -> Job:
        check_pattern(pattern)
        return partial(self._remove_pattern, pattern)

    def _add_interest(self, interest: Interest, channel: Channel) -> None:
        for inbox in self._inboxes:
            inbox.skips |= interest.group is not None
        channel.call(interest.requests())
        is_new = interest not in self._interests
        self._interests[interest] = None
        if is_new and self._reading and "rewind" in channel.capabilities:
            self._reading.rewind(channel, *self._rewind())

    def _remove_pattern(self, pattern: str, channel: Channel) -> None:
        self._interests = {each: None for each in self._interests if each.pattern != pattern}
        channel.call([Unsubscribe(pattern)])

    def _restore(self, channel: Channel) -> None:
        self._check_room_for_inbox()
        skips = self._hello.on_slow != "block" or any(each.group for each in self._interests)
        inbox = Inbox(channel.link, INBOX, self._config.buffer_size, skips, False)
        inbox.bind(channel.mailbox, 0)
        subscribes = [request for each in self._interests for request in each.requests()]
        if self._reading:
            # The log has all that was not received, and may have messages above today's limit.
            offset = self._replace_inbox(inbox)
            channel.call([self._hello, *subscribes])
            reads_on = self._gaps.callback is not None
            self._reading.restore(channel, offset, self._received, reads_on=reads_on)
        else:
            self._add_inbox(inbox)
            inbox.max_payload = self._resume(channel, self._streams, with_hello=True)
            channel.call(subscribes)

    def _was_evicted(self) -> bool:
        return any(inbox.evicted for inbox in self._inboxes)

    def _tend(self) -> float | None:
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

    def _begin_close(self) -> None:
        self._close_inboxes()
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
        self._close_inboxes()
        if unsent := len(self._responder.waiting) if self._is_open() else 0:
            _log.warning("closed %s with %d replies not sent", self._session.label, unsent)
        return super()._let_go()


def _interest(pattern: str, group: str | None, where: str | None) -> Interest:
    check_pattern(pattern)
    return Interest(pattern, group, where)
