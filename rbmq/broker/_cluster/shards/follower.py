"""One connection on which this broker follows a shard's leader."""

import asyncio
import contextlib
from functools import partial

from rbmq._wire.errors import LogError
from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.copy import Copy
from rbmq.broker._cluster.shards.copying import Shared
from rbmq.broker._cluster.shards.journal import receive_journal
from rbmq.broker._cluster.shards.messages import STREAM, CommitPoint, Follow, Offer, Start
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._logs.shown_log import ShownLog
from rbmq.broker._waiting import end_all, to_the_end
from rocketbufs import Error

# A reader that this copy would keep waiting for longer is passed on to the leader.
_PATIENCE = 1.0
_LOOK_WHILE_DAMAGED, _LOOK_WHILE_BEHIND = 1.0, 0.01


class Following:
    def __init__(self, context: Context, copy: Copy, leader: str) -> None:
        self.shown: ShownLog | None = None
        self._context, self._copy, self._leader = context, copy, leader
        self._start = 0
        """What it had when it began, of which it cannot tell how much is committed."""
        self._asking = asyncio.Lock()
        self._questions = 0
        self._answer: tuple[int, int | None] = (0, None)

    async def run(self) -> None:
        """It ends with an `Error` that says why, or when it has found damage."""
        context, copy = self._context, self._copy
        await copy.open()
        wire = await context.peers.dial(self._leader, context.term(Follow, copy.key))
        tasks: list[asyncio.Task[None]] = []
        try:
            offer = await wire.receive(Offer)
            shared, history = await copy.align(offer)
            log = copy.log_entry
            make = partial(ShownLog, copy.place, log.settings, shared.log, history, context.disk)
            shown = await copy.on_disk(make)
            self._start, shown.once_kept = copy.end, log.former
            shared.follow(wire.link, STREAM)
            self.shown = shown
            await wire.send(Start(copy.end, copy.health != "flawed"))
            tasks.append(asyncio.create_task(receive_journal(wire, copy)))
            tasks.append(asyncio.create_task(self._watch(shared, offer)))
            for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
                task.result()
        finally:
            await to_the_end(self._stop(wire, tasks))

    async def current(self) -> ShownLog | None:
        """Once it shows all that was committed before the call."""
        if (shown := self.shown) is None or (offset := await self._commit_point()) is None:
            return None
        is_there = await self._copy.await_commit(max(offset, self._start), _PATIENCE)
        return shown if is_there and shown is self.shown else None

    async def _commit_point(self) -> int | None:
        """Callers that wait share one question, which is asked after they came."""
        wanted = self._questions + 1
        async with self._asking:
            if self._answer[0] < wanted:
                self._questions += 1
                offset = None
                with contextlib.suppress(Error):
                    question = self._context.term(CommitPoint, self._copy.key)
                    offset = await self._context.peers.ask(self._leader, question, int, _PATIENCE)
                self._answer = self._questions, offset
            return self._answer[1]

    async def _watch(self, shared: Shared, offer: Offer) -> None:
        """The leader's end covers all that it or any earlier leader had committed."""
        copy, has_caught_up = self._copy, False
        while True:
            if not has_caught_up and shared.log.stats().synced_offset >= offer.end:
                has_caught_up = True
                await copy.note_caught_up()
            if failure := shared.stats().failure:
                raise LogError(failure)
            if copy.is_damaged and offer.is_sound:
                return
            if copy.is_damaged:
                copy.note_unmended()
            pause = _LOOK_WHILE_DAMAGED if copy.is_damaged else None
            await copy.changed.wait(pause if has_caught_up else _LOOK_WHILE_BEHIND)

    async def _stop(self, wire: Wire, tasks: list[asyncio.Task[None]]) -> None:
        shown, self.shown = self.shown, None
        wire.close("the follower has stopped")
        await end_all(tasks)
        if shown is None:
            return
        entry = self._context.directory.shard(*self._copy.key)
        if entry is None or entry.id != self._copy.id:
            await shown.dismiss_readers()
        await shown.retire()
        await self._copy.close()
