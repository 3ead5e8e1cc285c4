"""One shard that the broker keeps alone or leads: its consumers and its groups."""

import asyncio
import contextlib
import errno
import heapq
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from rbmq._wire.admin_requests import DeleteConsumer, ResetConsumer
from rbmq._wire.errors import LogError
from rbmq._wire.files import explained
from rbmq._wire.history import went_back
from rbmq._wire.log_settings import LogSettings
from rbmq._wire.protocol import Commit, Join, Ok, Read
from rbmq.broker._client import Client
from rbmq.broker._logs.consumers import RESET, Consumer, Consumers
from rbmq.broker._logs.disk import Place
from rbmq.broker._logs.epochs import begin_epoch
from rbmq.broker._logs.floor import Floor
from rbmq.broker._logs.journal import Journal
from rbmq.broker._logs.log import Log
from rbmq.broker._logs.queues.queues import Queues
from rbmq.broker._logs.replies import DefineGroup, DescribeGroups, Missing, Reply, ShardRequest
from rbmq.broker._logs.settings_file import write_settings
from rbmq.broker._logs.shown_log import ShownLog
from rbmq.broker._logs.starts import find_start, place_of
from rocketbufs import ConnectionLost, NotAuthorized
from rocketnet._core import UsageError, values

# How often the places that have followed the log are saved. A crash only makes them a little early.
_SAVE_EVERY = 1.0
_WAITS_FOR_ROOM = (0.05, 0.2, 0.75)
# A look for a similar name among more would hold up the loop.
_MOST_SUGGESTED = 1000


class KeptLog(ShownLog):
    """Making it, `supersede` and `close` wait for the disk. The rest runs on the loop."""

    is_leader = True

    def __init__(self, place: Place, settings: LogSettings, log: Log, journal: Journal) -> None:
        """It takes over the log, which has just been opened, unless it raises."""
        history = begin_epoch(log, place.folder)
        super().__init__(place, settings, log, history, journal.disk)
        self._journal = journal
        self.database, self.change = journal.databases.open, journal.change
        with contextlib.ExitStack() as undo:
            undo.callback(journal.databases.close)
            self._consumers = Consumers(journal.databases)
            self._floor = Floor(log, lambda: self.queues.floors())
            self.queues: Queues = Queues(self.name, log, history, journal, self._floor.review_soon)
            undo.pop_all()
        self._floor.places = {n: self._passed_by(c) for n, c in self._consumers.by_name.items()}
        self._turn = asyncio.Lock()
        self._holders: dict[str, Client] = {}
        self._unsaved: set[str] = set()
        self._saver: asyncio.Task[None] | None = None

    def _limit(self, settings: LogSettings) -> None:
        super()._limit(settings)
        self._floor.enable(settings.until_done)

    def holding_files(self) -> contextlib.AbstractContextManager[None]:
        """Meanwhile none goes for being done."""
        return self._floor.held()

    def supersede(self, before: LogSettings) -> None:
        """Stores its settings in place of those that it had before it was opened."""
        with explained(f"change the log {self.name!r}"):
            self._store(before, self.settings, self.log.stats().next_offset)

    async def update(self, settings: LogSettings) -> None:
        """They are on disk first, unless it takes the new limits to make room for them."""
        store = partial(self._store, self.settings, settings, None)
        with explained(f"change the log {self.name!r}"), contextlib.ExitStack() as undo:
            undo.callback(self._limit, self.settings)
            for pause in (*_WAITS_FOR_ROOM, None):
                try:
                    await self._disk.wait_for(store)
                    break
                except OSError as error:
                    if pause is None or error.errno not in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    self._limit(settings)
                    await asyncio.sleep(pause)
            undo.pop_all()
        self.apply(settings)

    def _store(self, before: LogSettings, after: LogSettings, end: int | None) -> None:
        self.former.add(set(before.topics) - set(after.topics), end)
        write_settings(self.folder, after)

    @property
    def fault(self) -> str | None:
        return self.log.stats().fault or self.queues.fault

    @property
    def is_in_trouble(self) -> bool:
        """A tenant that has reached its max_disk is not the broker's trouble."""
        stats = self.log.stats()
        return bool((stats.fault and not stats.is_over_quota) or self.queues.fault)

    def entry(self, most_consumers: int | None = None) -> dict[str, Any]:
        """With `most_consumers`, it lists those furthest behind, and counts and sums them all."""
        self._follow_all()
        known, extent = self._consumers.by_name, self.extent()
        end = extent["next_offset"]
        offsets = {
            name: extent["first_offset"] if each.offset is None else min(each.offset, end)
            for name, each in known.items()
            if each.offset is not None or self.settings.until_done  # It then keeps every file.
        }
        if most_consumers is None:
            names = sorted(offsets)
        else:
            names = heapq.nsmallest(most_consumers, offsets, key=offsets.__getitem__)
            extent["consumer_count"] = len(offsets)
            extent["total_lag"] = end * len(offsets) - sum(offsets.values())
        consumers = [
            {"name": name, "next_offset": offsets[name], "lag": end - offsets[name]}
            for name in names
        ]
        return extent | {
            "error": self.fault,
            "consumers": consumers,
            "groups": self.queues.entries(),
        }

    async def read(self, client: Client, request: Read) -> Ok:
        self._check_read(client, request)
        if (name := request.consumer) is None:
            return await self._start(client, request)
        async with self._turn:
            self._check_kept()
            self._consumers.check_room(name)
            with self._floor.held():
                return await self._read_as(name, client, request)

    async def _read_as(self, name: str, client: Client, request: Read) -> Ok:
        self._follow(name)
        before = self._consumers.by_name.get(name, Consumer(None, client.key, None))
        client.needs_admin = before.owner not in (None, client.user.name)
        if client.needs_admin and not client.user.is_admin:
            raise NotAuthorized(
                f"the consumer {name!r} belongs to another user; choose a name of your own"
            )
        oldest = self.log.stats().first_offset
        if request.log_id is not None:
            self._check_holder(client, name)
            # It may not have heard how far its place has followed the log, and so let files go.
            is_behind = isinstance(request.offset, int) and request.offset < oldest
            if is_behind and not request.again and oldest <= self._passed_by(before):
                request.offset = oldest
        elif before.offset is not None:
            self._check_place(name, before.offset, before.epoch)
            if not request.reads_on and not before.time:
                self._check_retained(name, before.offset)
            request.offset, request.time = before.offset, before.time
        answer = await self._start(client, request)
        after = before._replace(holder=client.key, owner=before.owner or client.user.name)
        # With no offset, a time is one that retention has overtaken: a gap to be told of.
        start = oldest if answer.offset is None and not answer.time else answer.offset or 0
        if before.offset is None and request.log_id is None:
            after = self._placed(after, start)._replace(time=answer.time)
        elif before.offset is not None and request.again and start < before.offset:
            # It has followed past what is now wanted. Its reader is told if that has let it go.
            lowest = min(oldest, before.offset) if self.settings.until_done else 0
            after = self._placed(after, max(start, lowest))
        if self._consumers.by_name.get(name) != after:
            await self._save(name, after)
        elif request.log_id is None:
            await self._journal.settle()
        self._evict(name, client.key)
        if client in self._readers:
            self._holders[name] = client
            self._saver = self._saver or asyncio.create_task(self._keep_saving())
        return answer

    async def join(self, client: Client, request: Join) -> Ok:
        if client in self._readers:
            raise UsageError("the reader of a log cannot become a worker")
        self._check_kept()
        self.check_patterns(client.outlet.patterns if client.outlet else ())
        with self._floor.held():
            return await self.queues.join(client, request, self.settings.topics)

    async def commit(self, client: Client, request: Commit) -> None:
        async with self._turn:
            self._check_kept()
            if (name := self._readers.get(client)) is None:
                raise LogError("only a named consumer commits")
            self._check_holder(client, name)
            if request.offset > (end := self.log.stats().next_offset):
                raise LogError(f"there is no offset {request.offset - 1}: the next will be {end}")
            known = self._consumers.by_name.get(name)
            after = Consumer(None, client.key, known.owner if known else client.user.name)
            offset = client.outlet.follow(request.offset) if client.outlet else request.offset
            if not self.settings.until_done or offset >= self._floor.places.get(name, 0):
                await self._save(name, self._placed(after, offset))
                return
            with self._floor.held():
                if offset < (first := self.log.stats().first_offset):
                    raise LogError(
                        f"the consumer {name!r} cannot go back to offset {offset}: it had "
                        f"committed a later one, and the log now starts at {first} (until_done)"
                    )
                await self._save(name, self._placed(after, offset))

    async def administer(self, request: ShardRequest) -> Reply:
        try:
            match request:
                case ResetConsumer():
                    await self._reset_consumer(request)
                case DeleteConsumer():
                    await self._delete_consumer(request.name)
                case DefineGroup():
                    self._check_kept()
                    self.check_patterns(request.patterns)
                    with self._floor.held():
                        return await self.queues.define(request)
                case DescribeGroups():
                    return self.queues.describe(request.group)
                case _:
                    return await self.queues.administer(request)
        except Missing as error:
            await self._journal.settle()
            return Reply(missing=str(error))
        return Reply()

    async def _reset_consumer(self, request: ResetConsumer) -> None:
        async with self._turn:
            before = self._consumer(request.name)
            with self._floor.held():
                start, time = await find_start(self.log, self._disk, request.offset, request.time)
                offset = place_of(self.log, self.name, start, time)
                after = before._replace(holder=RESET, time=time)
                await self._save(request.name, self._placed(after, offset))
            self._evict(request.name)

    async def _delete_consumer(self, name: str) -> None:
        async with self._turn:
            self._consumer(name)
            await self.change(partial(self._consumers.delete, name))
            self._consumers.note_deleted(name)
            self._unsaved.discard(name)
            self._floor.forget(name)
            self._evict(name)

    def place_of(self, consumer: str) -> int | None:
        return known.offset if (known := self._consumers.by_name.get(consumer)) else None

    async def copy_places_to(self, folder: Path) -> None:
        """Those of its consumers and groups, with the dead jobs."""
        async with self._turn:
            self._check_kept()
            await self._save_moved()
            await self._disk.wait_for(partial(self._consumers.copy_to, folder))
        await self.queues.copy_to(folder)

    def forget(self, client: Client) -> None:
        """While it still has its outlet."""
        self.queues.forget(client)
        if (name := self._readers.get(client)) and self._holders.get(name) is client:
            self._follow(name)
            del self._holders[name]
        super().forget(client)

    async def dismiss_readers(self) -> None:
        async with self._turn:
            await super().dismiss_readers()
            self._stop_saving()
            self._holders.clear()
            self._unsaved.clear()
            await self.queues.dismiss(self._gone or "")
            self._floor.enable(False)

    async def retire(self) -> None:
        await super().retire()
        self._floor.enable(False)
        async with self._turn:
            self._stop_saving()
            self._holders.clear()
            self._unsaved.clear()
            await self.queues.retire()

    def close(self) -> None:
        self._stop_saving()
        self._floor.enable(False)
        self.queues.close()
        super().close()
        if moved := self._moved():
            with contextlib.suppress(LogError):  # They resume a little early, and pass over more.
                self._consumers.write(moved)
        self._journal.databases.close()

    def _placed(self, consumer: Consumer, offset: int) -> Consumer:
        return consumer._replace(offset=offset, epoch=self.history.epoch_before(offset))

    async def _save(self, name: str, consumer: Consumer) -> None:
        await self._write({name: consumer})
        self._consumers.note(name, consumer)

    async def _write(self, consumers: Mapping[str, Consumer]) -> None:
        with self._floor.moving({name: self._passed_by(each) for name, each in consumers.items()}):
            await self.change(partial(self._consumers.write, consumers))

    def _passed_by(self, consumer: Consumer) -> int:
        """The offset before which it needs nothing. Without a place here, it may need all."""
        offset = consumer.offset or 0
        return offset if self.history.has(offset, consumer.epoch or self.log.id) else 0

    def _follow(self, name: str) -> None:
        """Moves a consumer's place past the messages after it that its reader has not wanted."""
        if (reader := self._holders.get(name)) is None or reader.outlet is None:
            return
        known = self._consumers.by_name[name]
        if known.offset is not None and (to := reader.outlet.follow(known.offset)) > known.offset:
            self._consumers.by_name[name] = self._placed(known, to)
            self._unsaved.add(name)

    def _follow_all(self) -> None:
        for name in self._holders:
            self._follow(name)

    def _moved(self) -> dict[str, Consumer]:
        return {name: self._consumers.by_name[name] for name in self._unsaved}

    async def _keep_saving(self) -> None:
        while self._holders or self._unsaved:
            await asyncio.sleep(_SAVE_EVERY)
            async with self._turn:
                await self._save_moved()
        self._saver = None

    async def _save_moved(self) -> None:
        self._follow_all()
        if moved := self._moved():
            # It is tried again, and a commit says why.
            with contextlib.suppress(LogError, ConnectionLost):
                await self._write(moved)
                self._unsaved = {n for n, now in self._moved().items() if moved.get(n) != now}

    def _stop_saving(self) -> None:
        if self._saver:
            self._saver.cancel()
            self._saver = None

    def _check_place(self, name: str, offset: int, epoch: str | None) -> None:
        if not self.history.has(offset, epoch or self.log.id):
            raise LogError(
                f"the log {self.name!r} {went_back(offset)}, after which the consumer {name!r} "
                "would resume; reset it to a start of your choice, with Admin.reset_consumer or "
                "`rbmq consumer reset`"
            )

    def _check_retained(self, name: str, offset: int) -> None:
        if offset < (first := self.log.stats().first_offset):
            raise LogError(
                f"retention has removed offset {offset}, where the consumer {name!r} would resume; "
                f"to go on from what is left (offset {first}), pass on_gap or reset it"
            )

    def _consumer(self, name: str) -> Consumer:
        self._check_kept()
        if name not in (known := self._consumers.by_name):
            hint = values.suggest(name, sorted(known)[:_MOST_SUGGESTED]) if known else "it has none"
            raise Missing(f"the log {self.name!r} has no consumer {name!r}; {hint}")
        return known[name]

    def _check_holder(self, client: Client, name: str) -> None:
        if self._consumers.holder_of(name) not in (None, client.key):
            raise LogError(self._consumers.why_lost(name))

    def _evict(self, name: str, unless_key: str | None = None) -> None:
        if (other := self._holders.pop(name, None)) and other.outlet and other.key != unless_key:
            other.outlet.stop_reading(self._consumers.why_lost(name))
