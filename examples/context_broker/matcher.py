"""Reads the state log through the subscriptions' filters, and queues the due notifications.

Subscriptions are in the same log as changes, so each change meets the subscriptions of its time.
The matcher commits only once its jobs and cursors are on disk. After a crash it reads the rest
again and makes the same jobs, because those depend on nothing but the log and the cursors.
"""

import asyncio
import contextlib
import logging

import rbmq
import rbmq.aio
from examples.context_broker.connection import (
    CHANGES,
    EDITS,
    STATE_TOPICS,
    Connection,
    changes_topic,
    queue_topic,
    through_outages,
)
from examples.context_broker.filters import Headers, filter_of
from examples.context_broker.ngsi.entities import Change
from examples.context_broker.ngsi.subscriptions import Subscription, Trigger
from examples.context_broker.state import Cursor, Unsubscribed, decode
from examples.context_broker.store import Store
from examples.context_broker.watches import Watch, Watches

_CONSUMER = "matcher"
_BATCH = 100
# A reader cannot drop a single filter, so it is replaced once this many are out of use.
_MAX_STALE_FILTERS = 1000

_log = logging.getLogger("context")


class Matcher:
    def __init__(self, connection: Connection, store: Store, jobs: rbmq.aio.Publisher) -> None:
        self._connection, self._store, self._jobs = connection, store, jobs
        self._watches, self._filters = Watches(), 0

    async def register(self) -> None:
        """From now on, the log keeps whatever the matcher has not finished with."""
        async with self._reader():
            pass

    async def run(self) -> None:
        while True:
            await through_outages("matching", self._follow)

    def _reader(self) -> rbmq.aio.Subscriber:
        return self._connection.reader(STATE_TOPICS, consumer=_CONSUMER, start="earliest")

    async def _follow(self) -> None:
        self._watches, self._filters = Watches(), 0
        # A consumer moves past whatever its reader does not match. So the reader matches
        # everything until it has all the filters.
        async with self._reader() as reader:
            await self._store.term.mark()  # The consumer may be that of a later term by now.
            await reader.subscribe(EDITS)
            for subscription_id in list(self._store.state.subscriptions):
                if cursor := self._store.state.row(Cursor, subscription_id):
                    await self._watch(reader, cursor)
            await reader.unsubscribe(STATE_TOPICS)
            while self._filters - len(self._watches.by_id) < _MAX_STALE_FILTERS:
                messages = await _up_to_an_edit(reader)
                valid = [each for each in messages if not self._store.term.is_late(each)]
                await self._queue(valid)
                if valid and valid[-1].topic == EDITS:
                    await self._edit(reader, valid[-1])
                await self._store.confirm()
                await reader.commit(messages[-1])

    async def _watch(self, reader: rbmq.aio.Subscriber, cursor: Cursor) -> None:
        where = filter_of(self._watches.add(cursor).trigger)
        topic = changes_topic(cursor.subscription.service)
        try:
            await reader.subscribe(topic, where=where)
        except ValueError as error:  # Such as when RBMQ is short of memory.
            _log.warning("subscription %s goes without a filter: %s", cursor.id, error)
            await reader.subscribe(topic)
        self._filters += 1

    async def _queue(self, messages: list[rbmq.Message]) -> None:
        # On a thread, because a regular expression on a long text takes a while.
        due = await asyncio.to_thread(_due, self._watches, messages)
        for watch, offset, change in due:
            await self._jobs.publish(*_job(watch.trigger, offset, change))
        if due:
            await self._jobs.flush()
        for watch in {watch for watch, _, _ in due if watch.trigger.terms.throttling}:
            await self._store.note(watch.cursor)

    async def _edit(self, reader: rbmq.aio.Subscriber, message: rbmq.Message) -> None:
        record = decode(message.data)
        assert isinstance(record, Subscription | Unsubscribed)
        assert message.offset is not None
        old = self._watches.by_id.get(record.id)
        if isinstance(record, Unsubscribed):
            self._watches.remove(record.id)
        elif old is None or old.cursor.offset < message.offset:
            cursor = Cursor(record, message.offset, old.cursor.notified if old else 0)
            await self._store.note(cursor)
            await self._watch(reader, cursor)


async def _up_to_an_edit(reader: rbmq.aio.Subscriber) -> list[rbmq.Message]:
    """What has arrived. A new filter applies only from where the receive calls have got to."""
    messages = [await reader.receive()]
    with contextlib.suppress(TimeoutError):
        while messages[-1].topic != EDITS and len(messages) < _BATCH:
            messages.append(await reader.receive(timeout=0))
    return messages


def _due(watches: Watches, messages: list[rbmq.Message]) -> list[tuple[Watch, int, Change]]:
    due = []
    for message in messages:
        if message.topic.startswith(CHANGES):
            offset, change = message.offset, decode(message.data)
            assert isinstance(change, Change)
            assert offset is not None
            due += [(watch, offset, change) for watch in watches.taking(offset, change)]
    return due


def _job(trigger: Trigger, offset: int, change: Change) -> tuple[str, bytes, Headers]:
    form = trigger.terms.notification.attrs_format
    headers: Headers = {"offset": offset, "path": change.entity.path, "form": form}
    return queue_topic(trigger.subscription.id), trigger.notification(change), headers
