"""On a leader: stand-ins for the consumers that read the copy on one follower.

The log takes each for a reader of its own, so names and places have one set of rules.
"""

import asyncio
from collections.abc import Callable
from typing import cast

from rbmq._wire.protocol import Commit, Ok, Read, Refused
from rbmq.broker._access.users import User
from rbmq.broker._client import Client
from rbmq.broker._cluster.readers.messages import (
    Answered,
    Committing,
    Left,
    Passed,
    Reading,
    Replaced,
    Stopped,
    ToLeader,
)
from rbmq.broker._cluster.readers.outbox import Outbox
from rbmq.broker._cluster.readers.spans import check_span
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.log import Log
from rbmq.broker._monitoring.drops import Drops
from rbmq.broker._routing import Outlet
from rbmq.broker._settings import UserSettings
from rbmq.broker._waiting import Tasks
from rocketbufs import Error


class _FarOutlet:
    """As much of an `Outlet` as a log uses, for one that is on the follower."""

    patterns = ()
    """The follower has checked them."""

    def __init__(self, reader: int, outbox: Outbox) -> None:
        self.skip = 0, 0
        self._reader, self._outbox = reader, outbox

    def read_log(
        self,
        log: Log,
        offset: int | None,
        time: int,
        until: int | None,
        until_time: int,
        reads_on: bool,
        sent: int,
    ) -> None:
        check_span(log, offset, time, until, reads_on)
        self.skip = 0, 0

    def follow(self, offset: int) -> int:
        start, end = self.skip
        return end if start <= offset < end else offset

    def note_skip(self, start: int, end: int) -> None:
        """The log looks only now and then, so one that adjoins the last is added to that."""
        before = self.skip
        self.skip = (before[0] if before[0] <= start <= before[1] else start), end

    def stop_reading(self, reason: str) -> None:
        self._outbox.put(Stopped(self._reader, reason))


class _StandIn(Client):
    def __init__(self, wire: Wire, reading: Reading, outbox: Outbox) -> None:
        super().__init__(wire.connection, reading.reader, Drops())
        self.identity = reading.identity
        self.user = User(reading.user, UserSettings(admin=reading.is_admin))
        self.consumer: str | None = None
        self.far = _FarOutlet(reading.reader, outbox)
        self.outlet = cast(Outlet, self.far)


class StandIns:
    """`on_arrival` is called with the identity of each new one, before the log hears of it."""

    def __init__(self, wire: Wire, kept: KeptLog, on_arrival: Callable[[str], None]) -> None:
        self._wire, self._kept, self._on_arrival = wire, kept, on_arrival
        self._outbox = Outbox()
        self._by_id: dict[int, _StandIn] = {}
        self._by_identity: dict[str, _StandIn] = {}
        self._tasks = Tasks()

    async def serve(self) -> None:
        """Until the connection ends, as it does when the log is closed."""
        self._kept.visit(follower := Client(self._wire.connection, 0, Drops()))
        self._outbox.start(self._wire)
        try:
            while True:
                self._hear(await self._wire.receive(ToLeader))
        finally:
            self._outbox.close()
            self._kept.forget(follower)
            for stand_in in self._by_id.values():
                self._dismiss(stand_in)
            # Not cancelled, or a place could be on disk and not in memory.
            if self._tasks:
                await asyncio.wait(self._tasks)

    def replace(self, identity: str) -> None:
        """If that client is here, it has connected again: nothing that it says here counts."""
        if stand_in := self._by_identity.get(identity):
            self._dismiss(stand_in)
            self._outbox.put(Replaced(stand_in.id))

    def _dismiss(self, stand_in: _StandIn) -> None:
        if stand_in.outlet:
            del self._by_identity[stand_in.identity]
            self._kept.forget(stand_in)
            stand_in.outlet = None

    def _hear(self, message: ToLeader) -> None:
        match message:
            case Reading(reader, request):
                if reader not in self._by_id:
                    self._on_arrival(message.identity)
                    stand_in = _StandIn(self._wire, message, self._outbox)
                    self._by_id[reader] = self._by_identity[message.identity] = stand_in
                self._tasks.spawn(self._answer(self._by_id[reader], request))
            case Committing(reader, request, follows_to):
                self._by_id[reader].far.note_skip(request.offset, follows_to)
                self._tasks.spawn(self._answer(self._by_id[reader], request))
            case Passed(skips):
                for reader, skip in skips.items():
                    self._by_id[reader].far.note_skip(*skip)
            case Left(reader):
                self._dismiss(self._by_id.pop(reader))

    async def _answer(self, stand_in: _StandIn, request: Read | Commit) -> None:
        kept = self._kept
        answer: Ok | Refused = Ok()
        try:
            if isinstance(request, Read):
                answer = await kept.read(stand_in, request)
                stand_in.consumer = request.consumer
            else:
                await kept.commit(stand_in, request)
        except Error as error:
            answer = Refused.of(error, request.id)
        except Exception:
            stand_in.give_up()
        if self._wire.link.is_over:
            return
        place = kept.place_of(stand_in.consumer) if stand_in.consumer else None
        self._outbox.put(Answered(stand_in.id, answer, place, kept.log.stats().first_offset))
