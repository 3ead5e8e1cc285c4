"""The logs of a cluster. etcd has their settings, and each shard's leader all the rest."""

import asyncio
import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from rbmq._wire.admin_requests import DeleteConsumer, DeleteGroup
from rbmq._wire.errors import LogError
from rbmq._wire.log_settings import LogSettings
from rbmq.broker._cluster.registry import Change
from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.directory import HIDDEN, Deleted, LogEntry, ShardEntry, path_of
from rbmq.broker._cluster.shards.placement import Layout
from rbmq.broker._cluster.shards.replicas import Replicas
from rbmq.broker._cluster.shards.routes import Routes
from rbmq.broker._logs.entries import Entry
from rbmq.broker._logs.keeper import Keeper
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.logs import AllLogs, check_log, describe, essence
from rbmq.broker._logs.replies import Reply, ShardRequest
from rocketbufs import Error

COPIES = 3
_MOST_FORMER = 1000


class Describe(msgspec.Struct):
    log: str
    shard: int
    in_full: bool


class Administer(msgspec.Struct):
    shard: int
    request: ShardRequest
    is_repeated: bool = False


class Reach(msgspec.Struct):
    """It is answered once the broker acts on all that etcd had at that revision."""

    revision: int


class _Stamp(msgspec.Struct, frozen=True):
    """Every change to the logs puts it anew, since each is checked against all the others."""


class ClusterLogs(AllLogs):
    def __init__(
        self,
        context: Context,
        replicas: Replicas,
        routes: Routes,
        configured: Mapping[str, LogSettings],
    ) -> None:
        super().__init__(configured)
        self._context, self._replicas, self._routes = context, replicas, routes
        self._directory, self._registry = context.directory, context.membership.registry
        self._stamps = self._registry.table("stamps/", _Stamp)
        self._settings: dict[str, LogSettings] = {}
        for name in self._directory.logs:
            self._note_change(name)
        self._directory.logs.on_change(self._note_change)
        context.peers.answer(Describe, self._answer_describe)
        context.peers.answer(Administer, self._answer_administer)
        context.peers.answer(Reach, lambda question: self._registry.reach(question.revision))

    @property
    def settings(self) -> Mapping[str, LogSettings]:
        return self._settings

    def led(self) -> Iterator[KeptLog]:
        return self._replicas.all_led()

    def keeper(self, name: str) -> Keeper:
        return self._routes.keepers[name]

    async def create(self, name: str, settings: LogSettings) -> None:
        await self._registry.refresh()
        while self._is_new(name, settings):
            self._check_copies(name, settings.copies or COPIES)
            await self._swap(
                self._creation(name, replace(settings, copies=settings.copies or COPIES))
            )
        await self._spread()

    async def update(self, name: str, changes: Mapping[str, object]) -> None:
        if "copies" in changes:
            changes = {**changes, "copies": LogSettings.read(**changes).copies or COPIES}
        await self._registry.refresh()
        while settings := self._changed(name, changes):
            if settings.copies and settings.copies > (self._settings[name].copies or 1):
                self._check_copies(name, settings.copies)
            await self._swap(self._update(name, settings))
        await self._spread()

    async def delete(self, name: str) -> None:
        await self._registry.refresh()
        self.settings_of(name)
        directory, id = self._directory, self._directory.logs[name].id
        while (log := directory.logs.get(name)) and log.id == id:
            paths = [path_of(name, shard) for shard in range(log.settings.shards)]
            ids = tuple(directory.shards[path].id for path in paths if path in directory.shards)
            changes = [directory.logs.delete(name), directory.deleted.put(id, Deleted(ids))]
            await self._swap([*changes, *map(directory.shards.delete, paths)])
        await self._spread()

    async def ensure_hidden(self, name: str, shards: int) -> None:
        while name not in self._directory.logs:
            await self._swap(self._creation(name, LogSettings(copies=COPIES, shards=shards)))

    async def declare(self, name: str, settings: LogSettings) -> None:
        """Its publishers wait, if the brokers that it needs have yet to start."""
        settings = replace(settings, copies=settings.copies or COPIES)
        while (before := self._settings.get(name)) is None or essence(before) != essence(settings):
            self.check_declared(name, settings, {})
            await self._swap((self._update if before else self._creation)(name, settings))

    async def adopt(self, name: str, log: LogEntry, ids: Sequence[str]) -> None:
        """For a log that this broker has kept alone. Its shards have those ids."""
        me = (self._context.membership.id,)
        while name not in self._settings:
            check_log(name, log.settings, self._settings)
            await self._swap(self._entries(name, log, [ShardEntry(id, me, me, 1) for id in ids]))

    def _note_change(self, name: str) -> None:
        if (log := self._directory.logs.get(name)) and not name.startswith(HIDDEN):
            self._settings[name] = log.settings
        else:
            self._settings.pop(name, None)

    def _check_copies(self, name: str, copies: int) -> None:
        if copies > (brokers := len(Layout(self._directory).members)):
            raise LogError(
                f"the log {name!r} cannot have {copies} copies: the cluster has {brokers} "
                f"broker{'s' * (brokers != 1)}; add brokers, or ask for fewer copies"
            )

    def _creation(self, name: str, settings: LogSettings) -> list[Change]:
        layout, shards, wanted = Layout(self._directory), [], settings.copies or 1
        for _ in range(settings.shards):
            copies = layout.place(wanted)
            needed = min(2, len(copies) if name.startswith(HIDDEN) else wanted)
            presence = self._context.membership.present.get(copies[0])
            id = f"{int.from_bytes(os.urandom(8)) | 1:016x}"
            # Every copy has all of a log that is empty, so the first can lead at once.
            session = presence.session if presence else None
            shards.append(ShardEntry(id, copies, copies, needed, 1, copies[0], session))
        return self._entries(name, LogEntry(shards[0].id, settings), shards)

    def _entries(self, name: str, log: LogEntry, shards: Sequence[ShardEntry]) -> list[Change]:
        changes = [
            self._directory.shards.put(path_of(name, k), its) for k, its in enumerate(shards)
        ]
        return [*changes, self._directory.logs.put(name, log)]

    def _update(self, name: str, settings: LogSettings) -> list[Change]:
        log = self._directory.logs[name]
        former = [
            each for each in (*log.former, *log.settings.topics) if each not in settings.topics
        ]
        after = LogEntry(log.id, settings, tuple(dict.fromkeys(former))[-_MOST_FORMER:])
        return [self._directory.logs.put(name, after)]

    async def _swap(self, changes: list[Change]) -> None:
        stamp = self._stamps.put("logs", _Stamp())
        await self._registry.swap([self._stamps.unchanged("logs")], [*changes, stamp])

    async def _spread(self) -> None:
        """A broker that does not answer within its lease has lost it, or soon hears from etcd."""
        membership, question = self._context.membership, Reach(self._registry.revision)

        async def tell(broker: str) -> None:
            with contextlib.suppress(Error):
                await self._context.peers.ask(broker, question, None, membership.lease)

        await asyncio.gather(*map(tell, list(membership.present)))

    async def _describe(self, name: str, shard: int, *, in_full: bool) -> Entry:
        question = Describe(name, shard, in_full)
        entry: Entry = await self._directory.ask_leader(name, shard, question, dict[str, Any])
        return entry

    async def _administer(self, shard: int, request: ShardRequest) -> Reply:
        question = Administer(shard, request)

        def note_retry() -> None:
            question.is_repeated = True

        reply: Reply = await self._directory.ask_leader(
            request.log, shard, question, Reply, note_retry
        )
        return reply

    async def _answer_describe(self, question: Describe) -> Entry:
        kept = await self._replicas.serving(question.log, question.shard)
        return describe(kept, in_full=question.in_full)

    async def _answer_administer(self, question: Administer) -> Reply:
        kept = await self._replicas.serving(question.request.log, question.shard)
        reply = await kept.administer(question.request)
        is_deletion = isinstance(question.request, DeleteConsumer | DeleteGroup)
        # The last leader may have done it.
        return Reply() if is_deletion and question.is_repeated else reply
