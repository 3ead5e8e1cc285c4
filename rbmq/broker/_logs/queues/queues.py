"""The groups of workers on one log, which are saved together."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rbmq._wire.admin_requests import AnyGroupRequest, DeadJobs, DeleteGroup, PurgeDead, Redrive
from rbmq._wire.errors import LogError
from rbmq._wire.history import History
from rbmq._wire.protocol import MOST_ATTEMPTS, Join, Ok
from rbmq.broker._alarm import Alarm
from rbmq.broker._client import Client
from rbmq.broker._logs.journal import LEADER_IS_CHANGING, Journal
from rbmq.broker._logs.log import Log
from rbmq.broker._logs.queues.group import Group, Surroundings
from rbmq.broker._logs.queues.queue import Queue
from rbmq.broker._logs.queues.store import LARGEST_JOB, Record, Store
from rbmq.broker._logs.queues.terms import Terms
from rbmq.broker._logs.replies import DefineGroup, GroupState, Missing, Reply
from rbmq.broker._logs.starts import find_start, place_of
from rocketbufs import ConnectionLost
from rocketnet._core import UsageError, values

_log = logging.getLogger("rbmq.broker")
_MOST_GROUPS = 1000
# Of dead jobs in memory at a time, to be listed or done again.
_PORTION, _PORTION_SIZE = 10_000, 8 << 20
# Of the redriven jobs, how many of the first a worker may have received without that being saved.
_MOST_CLAIMED = 250_000
_RETRY_AFTER = 0.25
# How far a client's clock may be ahead, when it asks for a start at its present time.
_SKEW = 60


class Queues:
    """The constructor and `close` wait for the disk. After `serve`, the rest runs on the loop."""

    def __init__(
        self, name: str, log: Log, history: History, journal: Journal, on_saved: Callable[[], None]
    ) -> None:
        self._name, self._log, self._history, self._disk = name, log, history, journal.disk
        self._on_saved, self._journal = on_saved, journal
        self._store = Store(journal.databases)
        self._groups: dict[str, Group] = {}
        self._turn = asyncio.Lock()
        self._saves_begun = self._last_good_save = 0
        self._alarm = Alarm(self._start_saver)
        self._saver: asyncio.Task[None] | None = None
        self._is_save_due = False
        self._save_fault: str | None = None
        self._gone: str | None = None
        self._is_retired = False
        with contextlib.ExitStack() as undo:
            undo.callback(self._let_go)
            for record, sheets in self._store.load():
                self._restore(record, sheets)
            undo.pop_all()

    @property
    def fault(self) -> str | None:
        faults = (self._save_fault, *(group.fault for group in self._groups.values()))
        return next(filter(None, faults), None)

    def floors(self) -> list[int]:
        """For each group, the offset before which it is on disk that all is finished."""
        return [group.saved_floor for group in self._groups.values()]

    def entries(self) -> list[dict[str, Any]]:
        return [self._groups[name].entry() for name in sorted(self._groups)]

    def serve(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        for group in self._groups.values():
            group.serve(surroundings, self._save_within)

    # Workers

    async def join(self, client: Client, request: Join, topics: Sequence[str]) -> Ok:
        """`topics` are the log's."""
        outlet = client.outlet
        if not request.group or outlet is None or not (outlet.patterns or request.pulls):
            raise UsageError("a worker needs a group with a name, and at least one pattern")
        if self._surroundings.tenants.default.router.max_payload > LARGEST_JOB:
            raise LogError(
                f"a dead job is at most {LARGEST_JOB >> 20} MiB; "
                "to have workers, lower broker.max_message_size to that"
            )
        async with self._turn:
            self._check_leading()
            group = (self._named if request.pulls else self._groups.get)(request.group)
            if request.group_id not in (None, group and group.record.id):
                raise LogError(self._deleted(request.group))
            if group is None:
                selection = frozenset(outlet.selection)
                terms = Terms(request.group, client.user.name, selection, False, 1, None)
                group = await self._create(terms.joined_by(request), request)
            if client.outlet is None:
                raise LogError("the worker has gone")
            end = self._log.stats().next_offset
            warning = group.admit(client, client.outlet, request, end, topics)
        # Workers must be able to empty a queue that has filled its disk.
        with contextlib.suppress(LogError):
            await self._save()
        if request.group_id is None:
            await self._journal.settle()
        return Ok(group_id=group.record.id, warning=warning)

    def resume(self, client: Client) -> None:
        self._group_of(client).resume(client)

    async def flush(self, client: Client, *, leaving: bool) -> Ok:
        group = self._group_of(client)
        answer = Ok(count=group.queue.take_stale(client.key))
        # If the broker dies, it must still know the worker whose rejections it has not stored.
        if leaving and group.buried < group.queue.tick().condemned:
            await self._save_whole(group)
        if leaving and group.has(client):
            group.leave(client, for_good=True)
        await self._save_whole(group)
        return answer

    async def _save_whole(self, group: Group) -> None:
        """A dead job's payload may have to be read from the log first."""
        condemned = group.queue.tick().condemned if self._has(group) else 0
        await self._save()
        while group.buried < condemned and self._has(group):
            if group.news.fault:
                raise LogError(group.news.fault)
            await asyncio.sleep(0.001)
            await self._save()
        await self._journal.settle()
        self._check_leading()

    def _has(self, group: Group) -> bool:
        return self._groups.get(group.terms.name) is group

    def forget(self, client: Client) -> None:
        if (group := self._groups.get(client.group or "")) and group.has(client):
            group.leave(client, for_good=client.said_goodbye)

    def _check_leading(self) -> None:
        if self._is_retired:
            raise ConnectionLost(LEADER_IS_CHANGING)

    def _group_of(self, client: Client) -> Group:
        self._check_leading()
        if (group := self._groups.get(client.group or "")) is None or not group.has(client):
            raise LogError(self._gone or self._deleted(client.group))
        return group

    def _deleted(self, group: str | None) -> str:
        return f"the group {group!r} of the log {self._name!r} has been deleted"

    # Groups

    async def administer(self, request: AnyGroupRequest) -> Reply:
        with contextlib.suppress(LogError):  # so that it has those that have just died
            await self._save()
        async with self._turn:
            group, store, change = self._named(request.group), self._store, self._journal.change
            match request:
                case DeadJobs(limit=limit, after=after):
                    most = min(limit, _PORTION)
                    graves = partial(store.dead, group.record, after, most, _PORTION_SIZE)
                    return Reply(graves=await self._disk.wait_for(graves))
                case Redrive():
                    count = await change(partial(store.redrive, group.record))
                    self._save_within(0)
                    return Reply(count=count)
                case PurgeDead():
                    return Reply(count=await change(partial(store.purge, group.record)))
                case DeleteGroup():
                    await change(partial(store.delete, group.record))
                    self._remove(group, self._deleted(request.group))
                    return Reply()

    async def define(self, request: DefineGroup) -> Reply:
        async with self._turn:
            self._check_leading()
            if group := self._groups.get(request.group):
                group.check_owner(request.user, request.is_admin)
                group.define(request.pulling, request.max_attempts)
            else:
                selection = frozenset((pattern, None) for pattern in request.patterns)
                attempts = request.max_attempts or MOST_ATTEMPTS
                terms = Terms(request.group, request.user, selection, False, attempts, None)
                await self._create(replace(terms, pulling=request.pulling), request)
        await self._save()
        await self._journal.settle()
        return self.describe(request.group)

    def describe(self, name: str | None) -> Reply:
        self._check_leading()
        groups = map(self._named, sorted(self._groups) if name is None else [name])
        return Reply(groups=[GroupState(each.terms, each.queue.pull_stats()) for each in groups])

    async def copy_to(self, folder: Path) -> None:
        with contextlib.suppress(LogError):  # The copy then has what a crash would leave.
            await self._save()
        async with self._turn:
            await self._disk.wait_for(partial(self._store.copy_to, folder))

    async def dismiss(self, reason: str) -> None:
        """The log is being deleted."""
        async with self._turn:
            self._gone = reason
            self._stop_saving()
            for group in list(self._groups.values()):
                self._remove(group, reason)

    async def retire(self) -> None:
        """Another broker is to lead, and has all that has been confirmed."""
        async with self._turn:
            self._is_retired = True
            self._stop_saving()
            self._store.unwritten = []
            while self._groups:
                (group := self._groups.popitem()[1]).retire()
                group.close()

    def close(self) -> None:
        """Once its workers are cut off."""
        self._stop_saving()
        for group in self._groups.values():
            group.prepare_to_close()
        try:
            while self._store.unwritten or self._collect():
                self._store.write()
        except LogError as error:
            _log.error("closing with the last answers of workers not saved: %s", error)
        self._let_go()

    def _let_go(self) -> None:
        while self._groups:
            self._groups.popitem()[1].close()

    def _named(self, name: str) -> Group:
        self._check_leading()
        if name not in self._groups:
            known = values.suggest(name, sorted(self._groups)) if self._groups else "it has none"
            raise Missing(self._gone or f"the log {self._name!r} has no group {name!r}; {known}")
        return self._groups[name]

    def _restore(self, record: Record, sheets: dict[int, bytes]) -> None:
        if (terms := record.terms) is None:
            return
        queue = Queue(self._log, record.progress.horizon, record.progress.reach)
        self._groups[terms.name] = Group(self._name, self._history, record, terms, queue)
        try:
            for number, sheet in sheets.items():
                queue.restore(number, sheet)
        except LogError as error:
            raise self._store.damaged(str(error)) from None
        if terms.workers:
            for offset, serial in self._store.redriven_jobs(record, _MOST_CLAIMED):
                queue.expect_redriven(offset, serial)

    async def _create(self, terms: Terms, request: Join | DefineGroup) -> Group:
        """It is on disk before it has a worker, so that its start is never chosen twice."""
        if len(self._groups) >= _MOST_GROUPS:
            raise LogError(f"a log has at most {_MOST_GROUPS:,} groups; delete those not in use")
        start = await self._find_start(request)
        if self._gone:
            raise LogError(self._gone)
        queue = Queue(self._log, 0, 0)
        queue.start_at(start)
        group = Group(self._name, self._history, Record(os.urandom(8).hex()), terms, queue)
        self._groups[terms.name] = group
        group.serve(self._surroundings, self._save_within)
        try:
            await self._write_all()
        except LogError:
            if group.record.terms is None:
                self._remove(group, "")
                raise
        return group

    async def _find_start(self, request: Join | DefineGroup) -> int:
        if request.time > (time.time() + _SKEW) * 1e6:
            raise UsageError(
                "a group cannot start in the future; start at 'latest' when it is time"
            )
        offset, since = await find_start(self._log, self._disk, request.offset, request.time)
        if isinstance(request, DefineGroup):
            # JetStream starts at the first message that is left, where a worker would be told.
            offset = max(offset or 0, self._log.stats().first_offset)
        return place_of(self._log, self._name, offset, since)

    def _remove(self, group: Group, reason: str) -> None:
        del self._groups[group.terms.name]
        self._store.unwritten = [s for s in self._store.unwritten if s.record is not group.record]
        group.dismiss_all(reason)
        group.close()
        self._on_saved()

    # Saving

    async def _save(self) -> None:
        """Puts on disk all that has happened so far. Callers that wait share one write."""
        wanted = self._saves_begun + 1
        async with self._turn:
            self._check_leading()
            if self._last_good_save < wanted:
                await self._write_all()

    async def _write_all(self) -> None:
        self._saves_begun += 1
        try:
            await self._write()  # what has failed before
            self._collect()
            await self._write()
        except LogError as error:
            if self._save_fault is None:
                _log.error("the groups of the log %r are in trouble: %s", self._name, error)
            self._save_fault = str(error)
            self._save_within(_RETRY_AFTER)
            raise
        if self._save_fault:
            _log.warning("the groups of the log %r can be saved again", self._name)
        self._save_fault, self._last_good_save = None, self._saves_begun
        for group in self._groups.values():
            try:
                await self._bring_redriven(group)
            except LogError as error:
                group.note_grave_fault(str(error))
                self._save_within(_RETRY_AFTER)

    def _collect(self) -> bool:
        self._store.unwritten = [save for g in self._groups.values() if (save := g.collect())]
        return bool(self._store.unwritten)

    async def _write(self) -> None:
        if saves := self._store.unwritten:
            await self._journal.change(self._store.write)
            self._on_saved()
        for save in saves:
            group = self._groups[save.terms.name]
            group.buried, group.floor = save.changes.buried, save.changes.floor
            group.queue.note_saved()

    async def _bring_redriven(self, group: Group) -> None:
        """A portion of the records that its jobs lack, or else of the jobs that are new to it."""
        record, store = group.record, self._store
        if group.is_refused or not record.progress.redriven:
            return
        size, jobs, lacking = group.queue.room_to_redrive()
        if lacking:
            graves = await self._disk.wait_for(partial(store.of_jobs, record, lacking, size))
        elif jobs and group.fed_to < record.progress.redriven_to:
            read = partial(store.redriven, record, group.fed_to, min(jobs, _PORTION), size)
            graves = await self._disk.wait_for(read)
            group.fed_to = graves[-1].serial if graves else record.progress.redriven_to
        else:
            return
        for grave in graves:
            group.queue.redrive(grave)
        group.note_grave_fault(None)
        self._save_within(0)

    def _save_within(self, seconds: float) -> None:
        self._alarm.ring_within(max(seconds, _RETRY_AFTER) if self._save_fault else seconds)

    def _start_saver(self) -> None:
        self._is_save_due = True
        if self._saver is None or self._saver.done():
            self._saver = asyncio.create_task(self._save_while_due())

    async def _save_while_due(self) -> None:
        while self._is_save_due:
            self._is_save_due = False
            # A fault is logged and tried again. After a change of leader, nothing is to be saved.
            with contextlib.suppress(LogError, ConnectionLost):
                await self._save()

    def _stop_saving(self) -> None:
        self._alarm.cancel()
        if self._saver:
            self._saver.cancel()
        self._saver = None
