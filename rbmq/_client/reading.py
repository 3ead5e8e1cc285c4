"""Where in a log a subscriber reads, from one connection to the next."""

import operator
from typing import TYPE_CHECKING, Literal, TypeAlias

from rbmq._client.channel import Channel
from rbmq._wire.message import Message
from rbmq._wire.protocol import Commit, Read, check_name
from rocketnet._core import UsageError

if TYPE_CHECKING:
    from datetime import datetime

Start: TypeAlias = "Literal['earliest', 'latest'] | int | datetime"

_STARTS = "'earliest', 'latest', an offset or a datetime with a time zone"
_OFFSETS = range(1 << 62)


class Reading:
    """`until` ends it before that offset."""

    def __init__(
        self, log: str, start: Start, consumer: str | None, until: int | None = None
    ) -> None:
        check_name(log, "a log's name")
        check_name(consumer, "a consumer's name")
        if consumer == "":
            raise UsageError("a consumer's name cannot be empty; pass None for no name")
        self.log = log
        self.request = _request_for(start)
        self.request.consumer, self.request.until = consumer, until

    def restore(self, channel: Channel, offset: int | None, *, reads_on: bool) -> None:
        """Start reading, or carry on at `offset`. With `reads_on`, gaps are no errors."""
        request = self.request
        request.reads_on = reads_on and "gaps" in channel.capabilities
        if offset is not None:
            request.offset = offset
        (answer,) = channel.call([request])
        request.offset = "earliest" if answer.offset is None else answer.offset
        request.time, request.log_id = answer.time, answer.log_id

    def commit_of(self, message: Message | int) -> Commit:
        if self.request.consumer is None:
            raise UsageError("only a named consumer commits; make the subscriber with consumer=")
        offset = message.offset if isinstance(message, Message) else message
        if offset is None:
            raise UsageError("this message is live, and has no offset to commit")
        return Commit(_offset(offset, "commit takes a message or its offset") + 1)


def _offset(number: object, expected: str) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{expected}, not {type(number).__name__}")
    if (offset := operator.index(number)) not in _OFFSETS[:-1]:
        raise UsageError(f"there is no offset {offset}: a log numbers its messages from 0")
    return offset


def _request_for(start: Start) -> Read:
    from datetime import UTC, datetime, timedelta  # Only the readers of logs pay for it.

    if isinstance(start, str):
        if start not in ("earliest", "latest"):
            raise UsageError(f"start is {_STARTS}, not {start!r}")
        return Read(start)
    if not isinstance(start, datetime):
        return Read(_offset(start, f"start is {_STARTS}"))
    if start.utcoffset() is None:
        raise UsageError("start has no time zone, so it is ambiguous; give it one, such as UTC")
    since = start - datetime(1970, 1, 1, tzinfo=UTC)
    return Read("earliest", max(1, since // timedelta(microseconds=1)))
