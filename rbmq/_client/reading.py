"""Where in a log a subscriber reads, from one connection to the next."""

import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Literal, TypeAlias

import msgspec

from rbmq._client.channel import Channel
from rbmq._wire.errors import LogError
from rbmq._wire.history import History, went_back
from rbmq._wire.message import Message
from rbmq._wire.protocol import Commit, Epochs, Read, check_name
from rocketnet._core import UsageError

if TYPE_CHECKING:
    from datetime import datetime

Start: TypeAlias = "Literal['earliest', 'latest'] | int | datetime"
End: TypeAlias = "Literal['latest'] | int | datetime"
Starts: TypeAlias = "Start | Mapping[int, Start]"
Ends: TypeAlias = "End | Mapping[int, End]"
Committed: TypeAlias = Message | int | Mapping[int, int]

_ENDS = "'latest', an offset or a datetime with a time zone"
_STARTS = f"'earliest', {_ENDS}"
_OFFSETS = range(1 << 62)


class Reading:
    """With `epoch`, the log must have the very place that `end`, an offset, is in that epoch."""

    def __init__(
        self,
        log: str,
        start: "Start | None",
        consumer: str | None,
        end: "End | None" = None,
        epoch: str | None = None,
    ) -> None:
        check_name(log, "a log's name")
        check_name(consumer, "a consumer's name")
        if consumer == "":
            raise UsageError("a consumer's name cannot be empty; pass None for no name")
        self.log = log
        self.has_end = end is not None
        if start is None:
            start = "earliest" if self.has_end else "latest"
        self.request = request_for(start)
        self.request.consumer = consumer
        if end is not None:
            self.request.until, self.request.until_time = until_for(end)
        self._until_epoch = epoch
        self._history: History | None = None

    def restore(
        self, channel: Channel, offset: int | None, received: int, *, reads_on: bool
    ) -> None:
        """Start reading, or carry on at `offset`. With `reads_on`, gaps are no errors.

        `received` is the offset after the last message or gap that the program has had, or 0.
        """
        request = self.request
        request.reads_on = reads_on and "gaps" in channel.capabilities
        self._move_to(offset, received)
        # Before any message can come, so that the history is that of all that has been read.
        self._history = self._check_history(channel) if "epochs" in channel.capabilities else None
        (answer,) = channel.call([request])
        request.offset = "earliest" if answer.offset is None else answer.offset
        request.time, request.log_id = answer.time, answer.log_id
        if answer.until is not None:
            request.until, request.until_time = answer.until, 0
            self._until_epoch = self._history.epoch_before(answer.until) if self._history else None
        if request.received is None:
            request.received = answer.offset or 0

    def rewind(self, channel: Channel, offset: int | None, received: int) -> None:
        """Have the broker, which reads ahead, go back to `offset`. The rest is as for `restore`."""
        self._move_to(offset, received)
        channel.call([msgspec.structs.replace(self.request, again=True)])

    def commit_of(self, offset: int) -> Commit:
        offset = _offset(offset, "commit takes a message or its offset")
        if isinstance(end := self.request.until, int) and offset >= end:
            raise UsageError(f"cannot commit offset {offset}: this reader ends before offset {end}")
        return Commit(offset + 1)

    def _move_to(self, offset: int | None, received: int) -> None:
        if offset is not None:
            self.request.offset = offset
        if received:
            self.request.received, self.request.time = received, 0

    def _check_history(self, channel: Channel) -> History:
        """Returns the log's history, if that still has the places which this reading holds."""
        request, before = self.request, self._history
        history = msgspec.convert(channel.fetch(*channel.call([Epochs()])), History)
        if request.log_id != history.log_id:
            return history  # It holds no place yet, or the broker will refuse it as another log's.
        places = [(request.until, self._until_epoch)]
        if before and isinstance(request.offset, int):
            places.append((request.offset, before.epoch_before(request.offset)))
        for offset, epoch in places:
            if isinstance(offset, int) and not history.has(offset, epoch):
                raise LogError(
                    f"the log {self.log!r} {went_back(offset)}; "
                    "make a new reader, with a start of your choice"
                )
        return history


def _offset(number: object, expected: str) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{expected}, not {type(number).__name__}")
    if (offset := operator.index(number)) not in _OFFSETS[:-1]:
        raise UsageError(f"there is no offset {offset}: a log numbers its messages from 0")
    return offset


def _offset_or_time(place: object, name: str, forms: str) -> tuple[int | None, int]:
    """An offset and 0, or None and microseconds since 1970."""
    from datetime import UTC, datetime, timedelta  # Only the readers of logs pay for it.

    if isinstance(place, str):
        raise UsageError(f"{name} is {forms}, not {place!r}")
    if not isinstance(place, datetime):
        return _offset(place, f"{name} is {forms}"), 0
    if place.utcoffset() is None:
        raise UsageError(f"{name} has no time zone, so it is ambiguous; give it one, such as UTC")
    since = place - datetime(1970, 1, 1, tzinfo=UTC)
    return None, max(1, since // timedelta(microseconds=1))


def until_for(end: End) -> tuple[int | Literal["latest"] | None, int]:
    return ("latest", 0) if end == "latest" else _offset_or_time(end, "end", _ENDS)


def request_for(start: Start) -> Read:
    if isinstance(start, str) and start in ("earliest", "latest"):
        return Read(start)
    offset, time = _offset_or_time(start, "start", _STARTS)
    return Read("earliest" if offset is None else offset, time)
