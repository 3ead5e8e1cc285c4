"""Keeps the state in a log: writes each record there, rebuilds from it, and keeps it short.

Memory runs ahead of the disk, so that many requests can share one sync. Nothing that was read
from memory may therefore be answered before `confirm` has returned.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import msgspec

from examples.context_broker import filters
from examples.context_broker.connection import (
    EDITS,
    OUTAGE,
    PATIENCE,
    STATE_LOG,
    STATE_TOPICS,
    Connection,
    changes_topic,
    through_outages,
)
from examples.context_broker.ngsi.entities import Change
from examples.context_broker.ngsi.errors import NoResourcesAvailable, ServiceUnavailable
from examples.context_broker.ngsi.subscriptions import Subscription
from examples.context_broker.state import (
    Cursor,
    Deliveries,
    Record,
    State,
    Unsubscribed,
    decode,
    key_of,
)
from examples.context_broker.term import Term, records_in

MAX_RECORD = 2 << 20
MAX_STATE = 256 << 20
# A checkpoint is due once a start would read this much more than twice the state.
SLACK = 4 << 20

# The consumer whose position is where the last complete checkpoint begins.
_CHECKPOINT = "checkpoint"
_COPIES_AT_ONCE = 100
# The matcher does not read this topic.
_QUIET = "ngsi.state.quiet"


class Store:
    def __init__(self, connection: Connection, term: Term) -> None:
        self.state, self.term, self._connection = State(), term, connection
        self._lock = asyncio.Lock()
        self._written = self._confirmed = 0
        self._since_checkpoint = 0
        self._checkpoint_is_due = asyncio.Event()

    async def load(self) -> None:
        async with self._connection.reader(STATE_TOPICS, consumer=_CHECKPOINT, end="latest") as log:
            async for data in records_in(log):
                self.state.apply(decode(data))
                self._count(len(data))

    @contextlib.asynccontextmanager
    async def writing(self) -> AsyncIterator[None]:
        """For reading the state and then calling `write`, with no other writer in between."""
        try:
            async with asyncio.timeout(PATIENCE), self._lock:
                yield
        except OUTAGE as error:
            raise _unavailable(error) from None

    async def write(self, record: Record) -> None:
        """Only within `writing`. If it raises, nothing is written."""
        if isinstance(record, Change | Subscription):
            self._check_room(record)
        if isinstance(record, Change):
            await self._send(
                changes_topic(record.entity.service), record, filters.headers_of(record)
            )
        elif isinstance(record, Subscription | Unsubscribed):
            await self._send(EDITS, record)
        else:
            await self._send(_QUIET, record)
        self.state.apply(record)

    async def note(self, record: Cursor | Deliveries) -> None:
        """Writes the progress of a subscription, unless that has been deleted meanwhile."""
        async with self.writing():
            if record.id in self.state.subscriptions:
                await self.write(record)

    async def confirm(self) -> None:
        """Waits until all that is in memory is on disk, and counts there."""
        if (written := self._written) > self._confirmed:
            try:
                await self.term.mark()
            except OUTAGE as error:
                raise _unavailable(error) from None
            self._confirmed = max(self._confirmed, written)

    async def keep_short(self) -> None:
        while True:
            await self._checkpoint_is_due.wait()
            await through_outages("a checkpoint", self._checkpoint)
            self._checkpoint_is_due.clear()
            self._count(0)

    async def _checkpoint(self) -> None:
        """Writes the whole state again, between the requests. The log before it can then go."""
        older = self._since_checkpoint
        start = await self.term.mark()
        async with self.writing():
            keys = list(self.state.records)
        for first in range(0, len(keys), _COPIES_AT_ONCE):
            async with self.writing():
                for key in keys[first : first + _COPIES_AT_ONCE]:
                    if record := self.state.records.get(key):
                        await self._send(_QUIET, record)
        await self.confirm()
        admin = self._connection.admin
        await asyncio.to_thread(admin.reset_consumer, STATE_LOG, _CHECKPOINT, start)
        self._since_checkpoint -= older

    async def _send(
        self, topic: str, record: Record, headers: filters.Headers | None = None
    ) -> None:
        data = msgspec.json.encode(record)
        await self.term.publish(topic, data, headers)
        self._written += 1
        self._count(len(data))

    def _count(self, size: int) -> None:
        self._since_checkpoint += size
        if self._since_checkpoint > 2 * self.state.size + SLACK:
            self._checkpoint_is_due.set()

    def _check_room(self, record: Change | Subscription) -> None:
        kept = record.entity if isinstance(record, Change) else record
        size = len(msgspec.json.encode(kept))
        growth = size - self.state.sizes.get(key_of(kept), 0)
        if size > MAX_RECORD:
            raise NoResourcesAvailable(f"stored, it would take more than {MAX_RECORD >> 20} MiB")
        if growth > 0 and self.state.size + growth > MAX_STATE:
            raise NoResourcesAvailable(
                f"entities and subscriptions may take at most {MAX_STATE >> 20} MiB together"
            )


def _unavailable(error: Exception) -> ServiceUnavailable:
    cause = str(error) or f"no answer within {PATIENCE} s"
    return ServiceUnavailable(f"RBMQ has not confirmed a change, which may yet be made: {cause}")
