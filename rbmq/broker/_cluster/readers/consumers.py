"""On a follower: the consumers that read its copy of a shard, whose places the leader keeps."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from rbmq._wire.protocol import Commit, Ok, Read, Refused
from rbmq.broker._alarm import Alarm
from rbmq.broker._client import Client
from rbmq.broker._cluster.readers.messages import (
    CONNECTED_AGAIN,
    Answered,
    Committing,
    Left,
    Passed,
    Reading,
    Replaced,
    Stopped,
    ToFollower,
)
from rbmq.broker._cluster.readers.outbox import Outbox
from rbmq.broker._cluster.wire import Wire
from rocketbufs import ConnectionLost, Error

_REPORT_EVERY = 0.5


@dataclass
class _Reader:
    client: Client
    place: int | None = None
    """Its consumer's, as far as the leader has been told. None while a request may change it."""
    answer: asyncio.Future[Answered | None] | None = None
    stopped: str | None = None


class RemoteConsumers:
    """They share one connection to the leader. When that ends, so do theirs."""

    def __init__(self, dial: Callable[[], Awaitable[Wire]]) -> None:
        self.ending: str | None = None
        self._readers: dict[int, _Reader] = {}
        self._outbox = Outbox()
        self._alarm = Alarm(self._report)
        self._task = asyncio.create_task(self._listen(dial))

    async def take(self, client: Client, request: Read) -> tuple[Ok, Answered]:
        """Has the leader give the client its consumer. `note_started` is to follow."""
        reader, user = self._reader_for(client), client.user
        question = Reading(client.id, request, client.identity, user.name, user.is_admin)
        return await self._ask(reader, question)

    def note_started(self, client: Client, place: int | None) -> None:
        if (reader := self._readers.get(client.id)) is None or client.outlet is None:
            return
        reader.place = place
        if reader.stopped:
            client.outlet.stop_reading(reader.stopped)
        self._alarm.ring_within(_REPORT_EVERY)

    async def commit(self, client: Client, request: Commit) -> None:
        reader = self._reader_for(client)
        to = client.outlet.follow(request.offset) if client.outlet else request.offset
        _, answered = await self._ask(reader, Committing(client.id, request, to))
        reader.place = answered.place

    def leave(self, client: Client) -> None:
        """While it still has its outlet."""
        if (reader := self._readers.pop(client.id, None)) is None:
            return
        if skip := _take_skip(reader):
            self._outbox.put(Passed({client.id: skip}))
        self._outbox.put(Left(client.id))
        _settle(reader, None)

    def close(self, reason: str) -> None:
        self.ending = self.ending or reason
        self._task.cancel()
        self._outbox.close()
        self._alarm.cancel()
        while self._readers:
            _, reader = self._readers.popitem()
            reader.client.link.close(self.ending)
            _settle(reader, None)

    def _reader_for(self, client: Client) -> _Reader:
        if self.ending or client.outlet is None:
            raise ConnectionLost(self.ending or "the reader has gone")
        return self._readers.setdefault(client.id, _Reader(client))

    async def _ask(self, reader: _Reader, question: Reading | Committing) -> tuple[Ok, Answered]:
        before, reader.place = reader.place, None
        reader.answer = asyncio.get_running_loop().create_future()
        self._outbox.put(question)
        if (answered := await reader.answer) is None:
            raise ConnectionLost(self.ending or "the reader has gone")
        if isinstance(answered.answer, Refused):
            reader.place = before
            raise answered.answer.as_error()
        return answered.answer, answered

    async def _listen(self, dial: Callable[[], Awaitable[Wire]]) -> None:
        try:
            wire = await dial()
            try:
                self._outbox.start(wire)
                while True:
                    self._hear(await wire.receive(ToFollower))
            finally:
                wire.close()
        except Error as error:
            self.close(f"the connection to the log's leader has ended: {error}")

    def _hear(self, news: ToFollower) -> None:
        if (reader := self._readers.get(news.reader)) is None:
            return
        match news:
            case Answered():
                _settle(reader, news)
            case Stopped(_, reason):
                reader.stopped = reason
                if reader.client.outlet:
                    reader.client.outlet.stop_reading(reason)
            case Replaced():
                reader.client.link.close(CONNECTED_AGAIN)

    def _report(self) -> None:
        skips = {id: skip for id, each in self._readers.items() if (skip := _take_skip(each))}
        if skips:
            self._outbox.put(Passed(skips))
        if self._readers:
            self._alarm.ring_within(_REPORT_EVERY)


def local_request(request: Read, answer: Ok, answered: Answered, first_offset: int) -> Read:
    """Starts a copy that begins at `first_offset` where the leader has said that a reading does."""
    start = answer.offset
    # What the leader has removed lies before the place that it has given the consumer.
    if start is None and not answer.time and first_offset < answered.first_offset:
        start = answered.first_offset
    return replace(
        request,
        offset="earliest" if start is None else start,
        time=answer.time,
        until=request.until if answer.until is None else answer.until,
        consumer=None,
    )


def _take_skip(reader: _Reader) -> tuple[int, int] | None:
    """Moves its place past the messages that it has not wanted, if there are any."""
    if (place := reader.place) is None or reader.client.outlet is None or reader.stopped:
        return None
    reader.place = reader.client.outlet.follow(place)
    return (place, reader.place) if reader.place > place else None


def _settle(reader: _Reader, answered: Answered | None) -> None:
    if reader.answer and not reader.answer.done():
        reader.answer.set_result(answered)
