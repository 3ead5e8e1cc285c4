"""The leader of the stages' log decides each batch, and applies it. The next leader applies again
whatever it finds decided and not marked as applied."""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import Coroutine
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rbmq._wire.admin_requests import Apply
from rbmq._wire.errors import LogError
from rbmq._wire.protocol import Ok
from rbmq.broker._cluster.staging.ledger import Decision, Ledger, Share
from rbmq.broker._cluster.staging.questions import REPORT_EVERY, ReportStages
from rbmq.broker._cluster.staging.store import Store
from rbmq.broker._cluster.staging.targets import Targets
from rbmq.broker._logs.batches import Gatherer, answer_to_repeat, mark_of, unfinished
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.log import Mark
from rbmq.broker._settings import BrokerSettings
from rbmq.broker._tenants import Tenants
from rocketbufs import ConnectionLost, Error

_T = TypeVar("_T")
_log = logging.getLogger("rbmq.broker")
_ANSWER_WITHIN = 2.0
_KEEP_REFUSALS_FOR = 60.0
_TRY_AGAIN_AFTER = 5.0
_TIDY_EVERY = 4 * REPORT_EVERY
DEPOSED = "this broker does not lead the log that has the stages"


class Coordinator:
    """It lasts for as long as this broker leads. Once it is closed, it raises `ConnectionLost`."""

    def __init__(
        self,
        kept: KeptLog,
        disk: DataDir,
        gatherer: Gatherer,
        targets: Targets,
        settings: BrokerSettings,
        tenants: Tenants,
    ) -> None:
        self._log, self._disk = kept.log, disk
        self._gatherer, self._targets = gatherer, targets
        self._ledger = Ledger(kept, disk)
        self._store = Store(kept.log, self._ledger, settings, tenants)
        self._writers = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._commits: dict[Mark, asyncio.Task[Ok]] = {}
        self._finishers: dict[str, asyncio.Task[None]] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = False
        self._loading = self._spawn(self._store.load())
        self._spawn(self._keep_up())

    async def enter(self, name: str, gateway: str) -> int:
        await self._outcome_of(self._loading)
        return await self._outcome_of(self._spawn(self._store.enter(name, gateway)))

    async def hear(self, report: ReportStages) -> dict[str, str]:
        await self._outcome_of(self._loading)
        return self._store.hear(report)

    async def commit(self, request: Apply, names: list[str]) -> Ok | None:
        """None if that takes long. It goes on, and a later call has the outcome."""
        await self._outcome_of(self._loading)
        mark = mark_of(request)
        if (task := self._commits.get(mark)) is None:
            task = self._commits[mark] = self._spawn(self._commit(request, mark, names))
            later = asyncio.get_running_loop().call_later
            task.add_done_callback(lambda _: later(_KEEP_REFUSALS_FOR, self._forget, mark, task))
        await asyncio.wait([task], timeout=_ANSWER_WITHIN)
        if not task.done():
            return None
        self._forget(mark, task)
        return await self._outcome_of(task)

    def close(self) -> None:
        self._is_closed = True
        for task in self.tasks:
            task.cancel()

    def _forget(self, mark: Mark, task: asyncio.Task[Ok]) -> None:
        if self._commits.get(mark) is task:
            del self._commits[mark]

    def _spawn(self, work: Coroutine[None, None, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self._reap)
        if self._is_closed:
            task.cancel()
        return task

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and not isinstance(error := task.exception(), Error | None):
            _log.error("failed to serve a stage", exc_info=error)

    async def _outcome_of(self, task: asyncio.Task[_T]) -> _T:
        """The task goes on if its caller is cancelled. What fails as this broker stops leading is
        for the next leader to judge."""
        if not task.done():
            await asyncio.wait([task])
        if self._is_closed:
            raise ConnectionLost(DEPOSED)
        return task.result()

    async def _commit(self, request: Apply, mark: Mark, names: list[str]) -> Ok:
        writer = request.writer
        async with self._writers.setdefault(writer, asyncio.Lock()):
            await self._finish(writer)
            # A request that names no stage that is left may have been held up on its way, and the
            # writer's present stages would then be those of a later batch.
            is_current = self._store.has_any(names)
            try:
                answer = answer_to_repeat(mark, await self._last_mark(request, mark))
                if answer is None:
                    await self._decide(request, mark, names)
                    return Ok()
            except LogError:
                await self._turn_down(writer, discards=is_current)
                raise
            await self._turn_down(writer, discards=is_current)
            return answer

    async def _turn_down(self, writer: str, *, discards: bool) -> None:
        """A leader that has been replaced unawares would go by what is no longer true."""
        if discards:
            self._store.discard_all_of(writer)
        with contextlib.suppress(LogError):
            await self._ledger.confirm()

    async def _last_mark(self, request: Apply, mark: Mark) -> Mark | None:
        if last := self._ledger.decisions.get(request.writer):
            return last.mark if self._targets.exists(last.log, last.log_id) else None
        return await self._targets.find_mark(mark.key, request.tenant, request.topic)

    async def _decide(self, request: Apply, mark: Mark, names: list[str]) -> None:
        target = self._targets.keeper_of(request.tenant, request.topic)
        with self._store.committing(names, request.batch, request.messages) as share:
            gathered = await self._gather(share, target.topics, mark)
        self._store.discard(names)
        self._store.discard_all_of(request.writer)
        await self._apply(request.writer, Decision(mark, target.name, target.id, share), gathered)

    async def _finish(self, writer: str) -> None:
        if writer in self._ledger.unapplied:
            await self._apply(writer, self._ledger.decisions[writer], None)

    async def _apply(self, writer: str, decision: Decision, gathered: Path | None) -> None:
        assert decision.share
        try:
            with contextlib.ExitStack() as leftovers:
                if gathered:
                    leftovers.callback(self._gatherer.remove, gathered)
                # Also one that was found here: not all copies may have had it.
                await self._ledger.decide(writer, decision)
                if self._targets.exists(decision.log, decision.log_id):
                    if gathered is None:
                        gathered = await self._gather(decision.share, (">",), decision.mark)
                        leftovers.callback(self._gatherer.remove, gathered)
                    batch = await self._disk.wait_for(partial(self._gatherer.open, gathered))
                    leftovers.callback(batch.close)
                    await self._gatherer.apply(decision.log, batch, decision.mark)
            await self._ledger.mark_applied(writer)
        except LogError as error:
            raise unfinished(decision.mark.value, error) from None

    async def _gather(self, share: Share, topics: tuple[str, ...], mark: Mark) -> Path:
        where = share.keys, share.start, share.until
        return await self._gatherer.gather((self._log,), topics, share.messages, mark, where)

    async def _keep_up(self) -> None:
        try:
            await asyncio.shield(self._loading)
        except Error as error:
            _log.error("no exactly-once batch can be committed: %s", error)
            return
        while True:
            for writer in self._ledger.unapplied.keys() - self._finishers.keys():
                self._finishers[writer] = self._spawn(self._finish_unasked(writer))
            self._store.tidy()
            with contextlib.suppress(Error):  # It is tried again, and a commit says why.
                await self._ledger.flush()
            await asyncio.sleep(_TIDY_EVERY)

    async def _finish_unasked(self, writer: str) -> None:
        try:
            async with self._writers.setdefault(writer, asyncio.Lock()):
                await self._finish(writer)
        except Error as error:
            _log.error("%s", error)
            await asyncio.sleep(_TRY_AGAIN_AFTER)
        del self._finishers[writer]
