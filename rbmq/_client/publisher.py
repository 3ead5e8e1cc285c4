"""`Publisher`: sends messages and requests to the broker."""

import random
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from rbmq._client.base import URGENT, Client
from rbmq._client.channel import Channel
from rbmq._client.claim import Claim
from rbmq._client.inbox import Inbox
from rbmq._client.publishing import Publishing
from rbmq._client.replies import Replies
from rbmq._client.session import Job
from rbmq._client.stream import REQUEST, Stream
from rbmq._wire.encoding import check_topic
from rbmq._wire.message import Message
from rbmq._wire.protocol import (
    INBOX,
    REPLY_ADDRESSES,
    REPLY_BUFFER_SIZE,
    URGENT_BUFFER_SIZE,
    Ok,
    Ready,
)
from rocketbufs import Closed, Config, MessageTooLarge, NotAuthorized
from rocketbufs._streams import GROWS, ON_REQUESTS, sizing_of
from rocketnet._core import (
    PATIENCE,
    ConfigLike,
    Deadline,
    Doorbell,
    Stage,
    UsageError,
    resolve_config,
)

if TYPE_CHECKING:
    import pyarrow

    from rbmq._wire.arguments import Headers
    from rbmq._wire.rows import Rows
    from rocketnet._core import BytesLike


class Publisher(Publishing, Client):
    """Publishes messages. `name` labels it in statistics and warnings; `token` is its user's
    secret; `timeout` bounds the first connect. With `give_up_after`, a call that waits for a broker
    that has been gone so many seconds raises `ConnectionLost`. Closing it, dropping it, or the end
    of the program delivers what is queued."""

    _stage = Stage.SENDER
    _role = "publisher"
    _raises_loss = True

    def __init__(
        self,
        address: str,
        *,
        config: ConfigLike = None,
        name: str | None = None,
        token: str | None = None,
        timeout: float | None = 10,
        give_up_after: float | None = None,
    ) -> None:
        self._configure(address, config, name, token, give_up_after, None)
        self._connect(timeout)

    def claim(
        self,
        topic: str,
        size: int,
        headers: "Headers" = None,
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> AbstractContextManager[memoryview]:
        """For `with`: gives a writable `memoryview` of `size` bytes, aligned for NumPy.

        Leaving the block publishes them, unless an exception ends it. Entering it and leaving it
        may each wait for room, for up to `timeout`.
        """
        return self._claim(topic, size, headers, timeout, ttl, urgent)

    def publish_arrow(
        self,
        batch: "pyarrow.RecordBatch | pyarrow.Table",
        *,
        topic: str | None = None,
        header_columns: Iterable[str] = (),
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None:
        """Publish each row: its `value`, on `topic` or else on the row's own, with those headers
        and those of its `headers` and `key`.

        A bad row raises before any is sent. After a timeout, the error's `sent` is how many were.
        """
        deadline, sent = Deadline(timeout), 0
        for rows in self._checked_rows(batch, topic, header_columns, ttl, urgent):
            try:
                self._put_rows(rows, topic, 0, rows.count, deadline.left(), False, ttl, urgent)
            except BaseException as error:
                vars(error)["sent"] = sent + getattr(error, "sent", 0)
                raise
            sent += rows.count

    def request(
        self,
        topic: str,
        data: "BytesLike | str",
        headers: "Headers" = None,
        *,
        timeout: float | None = 10,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> Message:
        """Publish a message that expects a reply, and return the first one.

        Raises `NoResponders` at once if no subscriber matches.
        """
        deadline, token = Deadline(timeout), self._replies.expect(topic)
        try:
            self._send_request(token, topic, data, headers, timeout, ttl, urgent)
            return self._replies.collect(token, deadline.left())
        finally:
            self._replies.forget(token)

    def create_topic(
        self, topic: str, buffer_size: int | str | None = None, *, timeout: float | None = None
    ) -> None:
        """Give `topic` a buffer of its own, so that its back-pressure holds up no other topic.

        It first waits for the broker to route what was published on `topic` before.
        """
        deadline = Deadline(timeout)
        self._run(self._job_for_topic(topic, buffer_size), timeout)
        self._dedicate(topic, self._topics[topic], deadline.left())

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the broker has routed all that was published, and synced what logs keep."""
        self._check_open()
        self._await_marks(self._mark(), timeout)

    def close(self, timeout: float | None = None) -> None:
        """Flush, then close. After `timeout` it closes anyway, and says how much was not sent."""
        self._close(timeout)

    def _configure(
        self,
        address: str,
        config: ConfigLike,
        name: str | None,
        token: str | None,
        give_up_after: float | None,
        doorbell: Doorbell | None,
    ) -> None:
        self._make_session(address, resolve_config(config), name, token, doorbell)
        if give_up_after is not None:
            if not give_up_after >= 0:
                raise UsageError(
                    f"give_up_after is None or seconds from 0 up, not {give_up_after!r}"
                )
            if Deadline(give_up_after).left() is not None:
                self._session.limit_patience(give_up_after)
                self._standing.most_patience = give_up_after
        self._address = self._hello.reply_to = random.SystemRandom().choice(REPLY_ADDRESSES)
        self._replies = Replies()
        self._replies._prepare(self._session, None, True)
        self._topics: dict[str, Stream] = {}
        self._hello.buffer_size = REPLY_BUFFER_SIZE
        self._express = Stream(
            self._session, URGENT, min(self._config.buffer_size, URGENT_BUFFER_SIZE)
        )
        self._express.is_dormant, self._express.withdrawn = True, self._replies.unheard
        self._streams += self._make_stream(0, None), self._express
        self._share(self._streams[0])

    def _make_stream(self, bid: int, size: int | None) -> Stream:
        stream = Stream(self._session, bid, size or self._config.buffer_size)
        stream.sizing = sizing_of(self._config) & ~(GROWS if size else 0)
        stream.withdrawn, stream.express = self._replies.unheard, self._express
        return stream

    def _claim(
        self,
        topic: str,
        size: int,
        headers: "Headers",
        timeout: float | None,
        ttl: float | None,
        urgent: bool,
    ) -> Claim:
        check_topic(topic)
        return Claim(self._stream_for(topic), topic, size, headers, timeout, ttl, urgent)

    def _check_open(self) -> None:
        if not self._is_open():
            raise Closed("the publisher is closed, or belongs to the process that forked this one")

    def _checked_rows(
        self,
        batch: object,
        topic: str | None,
        header_columns: Iterable[str],
        ttl: float | None,
        urgent: bool,
    ) -> "list[Rows]":
        from rbmq._wire.arrow import rows_of

        self._check_open()
        if topic is not None:
            check_topic(topic)
        parts = rows_of(batch, topic is None, header_columns)
        for rows in parts:
            self._put_rows(rows, topic, 0, rows.count, None, True, ttl, urgent)
        return parts

    def _send_request(
        self,
        token: int,
        topic: str,
        data: "BytesLike | str",
        headers: "Headers",
        timeout: float | None,
        ttl: float | None,
        urgent: bool,
    ) -> None:
        check_topic(topic)
        self._check_payload(data)
        self._stream_for(topic).send(
            REQUEST, self._address, token, topic, data, headers, timeout, ttl, urgent
        )

    def _job_for_topic(self, topic: str, buffer_size: int | str | None) -> Job:
        check_topic(topic)
        size = None if buffer_size is None else Config(buffer_size=buffer_size).buffer_size
        return partial(self._open_topic, topic, size)

    def _open_topic(self, topic: str, size: int | None, channel: Channel) -> None:
        if topic not in self._topics:
            stream = self._make_stream(len(self._topics) + 1, size)
            self._open_streams(channel, [stream])
            self._streams.append(stream)
            self._topics[topic] = stream
        elif size not in (None, self._topics[topic].capacity):
            raise UsageError(f"the topic {topic!r} has a buffer already, of another size")

    def _restore(self, channel: Channel) -> None:
        inbox = None
        if self._hello.reply_to is not None:
            self._replies.sort()
            inbox = Inbox(channel.link, INBOX, REPLY_BUFFER_SIZE, False, ON_REQUESTS)
            inbox.bind(channel.mailbox, 0)
        welcome = self._greet(channel)
        meeting = self._standing.meet(channel, welcome)
        self._forget_topic()
        if inbox is not None:
            inbox.max_payload = self._largest_incoming
            self._standing.place(inbox, self._replies)
            self._replies._add_inbox(inbox)
            self._standing.attach(channel, inbox, INBOX, self._replies)
        self._open_streams(channel, meeting.returns)
        if meeting.is_resumed:
            channel.call([Ready()])

    def _await_marks(self, marks: list[tuple[Stream, int]], timeout: float | None) -> None:
        super()._await_marks(marks, timeout)
        if forbidden := self._take_count("forbidden"):
            raise NotAuthorized(
                f"{self._session.label} dropped {forbidden} unsent messages: since it reconnected, "
                "their topics are outside the publish permission of its user"
            )
        if too_large := self._take_count("too_large"):
            raise MessageTooLarge(
                f"{self._session.label} gave up {too_large} unconfirmed messages: the broker's "
                f"limit is now {self._max_message_size} bytes; {self._way_out}"
            )

    def _take_count(self, cause: str) -> int:
        """How many messages its streams have given up for that cause since it last asked."""
        total = 0
        for stream in self._streams.copy():
            total += getattr(stream, cause)
            setattr(stream, cause, 0)
        return total

    def _tend(self, channel: Channel) -> float | None:
        # Replies that came too late would otherwise fill the inbox, and wait in the broker.
        self._replies.sort()
        if self._replies.arrived:
            self._session.ring()
        if not (self._express.is_dormant or self._express.has_been_opened()):
            self._open_streams(channel, [self._express])
            self._session.stir()
        return super()._tend(channel)

    def _take_permission(self, channel: Channel, announcement: Ok) -> None:
        super()._take_permission(channel, announcement)
        self._forget_topic()

    def _begin_close(self) -> None:
        super()._begin_close()
        self._session.limit_patience(PATIENCE)
        self._hello.reply_to = None  # It may have to reconnect to finish, but wants no replies.
        self._replies._close_inboxes()
        for stream in self._streams.copy():
            stream.stop()

    def _let_go(self) -> str | None:
        self._replies._close_inboxes()
        return super()._let_go()
