"""One epoch in which this broker leads a shard."""

import asyncio
import contextlib
import logging
from functools import partial

from msgspec.structs import replace

from rbmq._wire.errors import LogError
from rbmq.broker._cluster.shards import files
from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.copy import Copy
from rbmq.broker._cluster.shards.copying import Intake, Shared
from rbmq.broker._cluster.shards.directory import ShardEntry
from rbmq.broker._cluster.shards.followers import Followers
from rbmq.broker._cluster.shards.messages import STREAM, Offer, Start, Subscribed
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._waiting import Bell, end_all, to_the_end
from rocketbufs import ConnectionLost

_log = logging.getLogger("rbmq.broker")
_LOOK_EVERY, _LOOK_AT_JOINER_EVERY = 0.5, 0.02
_ASK_ETCD_AFTER = 0.05
_OVER = "the broker no longer leads this shard"


class Leader:
    """`on_ready` rings once it serves clients, which is when all that it has is committed."""

    def __init__(
        self, context: Context, copy: Copy, shared: Shared, entry: ShardEntry, on_ready: Bell
    ) -> None:
        self.epoch = entry.epoch
        self.kept: KeptLog | None = None
        self.is_ready = False
        self.followers = Followers(context, copy, shared, entry)
        self._context, self._copy, self._shared = context, copy, shared
        self._directory, self._lease = context.directory, context.membership.lease
        self._on_ready = on_ready
        self._intakes: dict[Wire, Intake] = {}
        self._is_over = False
        self._clock = asyncio.get_running_loop().time
        self._began = self._accompanied_at = self._clock()

    async def run(self) -> None:
        """Until it is cancelled, or has resigned."""
        starting = None
        try:
            try:
                await to_the_end(self._take_office())
            except LogError as error:
                self._copy.unfit_until = self._clock() + 2 * self._lease
                await resign(self._context, self._copy, self.epoch, str(error))
                return
            starting = asyncio.create_task(self._start_serving())
            while (reason := await self._review()) is None:
                has_joiner = self.followers.has_joiner
                await self._copy.changed.wait(_LOOK_AT_JOINER_EVERY if has_joiner else _LOOK_EVERY)
            await resign(self._context, self._copy, self.epoch, reason)
        finally:
            self._is_over, self.is_ready = True, False
            await to_the_end(self._leave_office(starting))

    def note_entry(self, entry: ShardEntry) -> None:
        if entry.epoch == self.epoch and not self._is_over:
            self.followers.note_entry(entry)

    async def confirm(self) -> bool:
        """Whether this broker would know of any leader that had replaced it before the call.

        Its followers can vouch for that, and so can etcd, which is asked if they are slow to.
        """
        asking = asyncio.create_task(self.followers.agree())
        try:
            await asyncio.wait([asking], timeout=_ASK_ETCD_AFTER)
            is_agreed = asking.done() and asking.result()
            return is_agreed or await self._directory.refresh() or await asking
        finally:
            asking.cancel()

    async def serve_follower(self, wire: Wire) -> None:
        kept, copy = self._check(), self._copy
        if wire.peer not in self.followers.entry.copies:
            raise ConnectionLost(f"the broker {wire.peer} is to have no copy of this shard")
        first, size = self._shared.oldest_file()
        header = await copy.on_disk(partial(files.read_header, kept.folder, first, size))
        end = kept.log.stats().synced_offset
        await wire.send(Offer(kept.history.epochs, first, end, header, not copy.is_damaged))
        start = await wire.receive(Start)
        self._check()
        await self.followers.serve(wire, start)

    async def serve_courier(self, wire: Wire) -> None:
        intake = self._intakes[wire] = Intake(self._check().log, wire.link, STREAM)
        try:
            await wire.send(Subscribed())
            await wire.closed()
        finally:
            intake.close()
            self._intakes.pop(wire, None)

    def _check(self) -> KeptLog:
        if self._is_over or self.kept is None:
            raise ConnectionLost(_OVER)
        return self.kept

    async def _take_office(self) -> None:
        copy, log = self._copy, self._shared.log
        settings, journal = copy.log_entry.settings, self.followers.journal
        self.kept = await copy.on_disk(partial(KeptLog, copy.place, settings, log, journal))
        if courier := self._context.couriers.get(copy.id):
            courier.attach_log(log)
        self._on_ready.ring()

    async def _start_serving(self) -> None:
        kept = self._check()
        if not await self._copy.await_commit(self._copy.end):
            return
        self._copy.is_trusted = True
        # Its databases may have a last change that the others lack, and no file goes for that.
        with kept.holding_files(), contextlib.suppress(ConnectionLost):
            kept.queues.serve(self._context.surroundings)
            kept.apply(self._copy.log_entry.settings)
            kept.once_kept = self._copy.log_entry.former
            self.is_ready = True
            self._on_ready.ring()
            for callback in self._context.on_lead:
                callback(kept)
            await self.followers.journal.settle()

    async def _leave_office(self, starting: asyncio.Task[None] | None) -> None:
        # First, since a log that closes lets go of its appends as if they were committed.
        if courier := self._context.couriers.get(self._copy.id):
            courier.detach(self._shared.log)
        while self._intakes:
            wire, intake = self._intakes.popitem()
            intake.close()
            wire.close(_OVER)
        self.followers.close()
        await end_all([starting])
        if self.kept:
            entry = self._directory.shard(*self._copy.key)
            if entry is None or entry.id != self._copy.id:
                await self.kept.dismiss_readers()
            await self.kept.retire()
        await self._copy.close(self.kept.close if self.kept else None)

    async def _review(self) -> str | None:
        """Returns why it is to resign, if it is."""
        with contextlib.suppress(ConnectionLost):  # Without etcd, the set stays as it is.
            await self.followers.review()
        if entry := self._directory.shard(*self._copy.key):
            self.note_entry(entry)
        reason = self._reason_to_resign() if self._directory.registry.is_reachable else None
        if reason is None and self._copy.is_damaged:
            self._copy.note_unmended()
        return reason

    def _reason_to_resign(self) -> str | None:
        entry, now, me = self.followers.entry, self._clock(), self._context.membership.id
        healthy, staying = self.followers.healthy(), self._directory.staying(entry)
        heirs = {id: each for id, each in healthy.items() if each.is_sound and each.applied >= 0}
        others = [
            id for id in entry.in_sync if id != me and self._directory.membership.is_working(id)
        ]
        if self.followers.has_company or not others:
            self._accompanied_at = now
        if now - self._accompanied_at > 2 * self._lease:
            self._copy.unfit_until = now + 2 * self._lease
            return "it cannot reach the other copies"
        if not heirs:
            return None
        if not self._directory.membership.is_working(me):
            return ""
        if self._copy.is_damaged:
            return "its copy is damaged"
        stats = self._shared.log.stats()
        if (fault := stats.fault) and not stats.is_over_quota and now - self._began > self._lease:
            self._copy.unfit_until = now + 10 * self._lease
            return fault
        if me not in staying and heirs.keys() & staying:
            return ""
        # The first copy is to lead, which spreads the leaders, once it has been back for a while.
        first = heirs.get(staying[0]) if staying else None
        return "" if first and now - first.since > 2 * self._lease else None


async def resign(context: Context, copy: Copy, epoch: int, reason: str) -> None:
    """Returns once that epoch is over. One without a `reason` is routine."""
    if reason:
        _log.warning("giving up the lead of %r: %s", copy.place.folder.name, reason)
    while (entry := context.directory.shard(*copy.key)) and entry.epoch == epoch and entry.leader:
        try:
            await context.directory.swap(copy.key, entry, replace(entry, leader=None, session=None))
        except ConnectionLost:
            await asyncio.sleep(_LOOK_EVERY)
