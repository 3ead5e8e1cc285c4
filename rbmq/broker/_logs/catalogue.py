"""The logs of a lone broker: opening them all, and making, changing and deleting one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from rbmq._wire.errors import InvalidTopic, LogError
from rbmq._wire.files import explained, sync
from rbmq._wire.log_settings import LogSettings
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._logs.disk import DataDir, Place
from rbmq.broker._logs.entries import Entry
from rbmq.broker._logs.folders import make_shard, open_shard, watch_faults
from rbmq.broker._logs.journal import Journal
from rbmq.broker._logs.keeper import Keeper
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.logs import AllLogs, check_log, check_shards, describe, essence
from rbmq.broker._logs.queues.group import Surroundings
from rbmq.broker._logs.replies import Reply, ShardRequest
from rbmq.broker._logs.settings_file import read_settings
from rbmq.broker._tenants import Tenants
from rocketnet._core import UsageError

NO_DATA_DIR = "the broker has no data directory; set data_dir under [broker], or pass --data-dir"
_PARTIAL = ".partial"


class Catalogue(AllLogs):
    """The constructor and `close` wait for the disk.

    The config's settings replace those of a stored log of the same name. Without a `disk` it has
    no logs, and makes none.
    """

    def __init__(
        self,
        tenants: Tenants,
        dispatcher: LoopDispatcher,
        disk: DataDir | None,
        configured: Mapping[str, LogSettings],
        resume_within: float,
    ) -> None:
        super().__init__(configured)
        self._surroundings = Surroundings(tenants, dispatcher, resume_within)
        self._tenants = tenants
        self._dispatcher = dispatcher
        self._disk = disk
        self._settings: dict[str, LogSettings] = {}
        self._shards: dict[str, list[KeptLog]] = {}
        self._keepers: dict[str, Keeper] = {}
        self._tokens: dict[KeptLog, int] = {}
        self._turn = asyncio.Lock()
        if disk:
            with contextlib.ExitStack() as undo:
                undo.callback(self.close)
                self._open_all(disk, {name: _alone(name, its) for name, its in configured.items()})
                undo.pop_all()

    @property
    def settings(self) -> Mapping[str, LogSettings]:
        return self._settings

    def led(self) -> Iterator[KeptLog]:
        return (kept for name in sorted(self._shards) for kept in self._shards[name])

    def shards_of(self, name: str) -> list[KeptLog]:
        self.settings_of(name)
        return self._shards[name]

    async def create(self, name: str, settings: LogSettings) -> None:
        if (disk := self._disk) is None:
            raise LogError(NO_DATA_DIR)
        async with self._turn:
            if self._is_new(name, settings := _alone(name, settings)):
                await disk.wait_for(partial(self._make, disk, name, settings))
                self._serve(await disk.wait_for(partial(self._open, disk, name, settings)))

    async def update(self, name: str, changes: Mapping[str, object]) -> None:
        async with self._turn:
            copies = _alone(name, LogSettings.read(**changes)).copies
            if settings := self._changed(name, {**changes, "copies": copies}):
                await self._update(name, settings)

    def check_declared(
        self, name: str, settings: LogSettings, brought: Mapping[str, LogSettings]
    ) -> None:
        if self._disk is None:
            raise LogError(NO_DATA_DIR)
        super().check_declared(name, _alone(name, settings), brought)

    async def declare(self, name: str, settings: LogSettings) -> None:
        if name not in self._settings:
            await self.create(name, settings)
        async with self._turn:
            if essence(self.settings_of(name)) != essence(settings := _alone(name, settings)):
                self.check_declared(name, settings, {})
                await self._update(name, settings)

    async def delete(self, name: str) -> None:
        async with self._turn:
            shards, disk = self.shards_of(name), self._disk
            if disk is None:
                raise LogError(NO_DATA_DIR)
            del self._settings[name], self._shards[name]
            keeper = self._keepers.pop(name)
            for kept in shards:
                self._dispatcher.remove(self._tokens.pop(kept))
                await kept.dismiss_readers()
            keeper.keep(self._tenants.router_of(name), ())
            await disk.wait_for(partial(_remove, disk, shards))

    @contextlib.asynccontextmanager
    async def pinned(self) -> AsyncIterator[list[KeptLog]]:
        """Meanwhile no log is made, changed or deleted, and none loses a file."""
        async with self._turn:
            with contextlib.ExitStack() as pins:
                for each in self.led():
                    each.log.pin()
                    pins.callback(each.log.unpin)
                yield list(self.led())

    def close(self) -> None:
        self._settings.clear()
        while self._shards:
            name, shards = self._shards.popitem()
            self._keepers.pop(name).keep(self._tenants.router_of(name), ())
            for kept in shards:
                kept.close()

    async def _update(self, name: str, settings: LogSettings) -> None:
        # A broker that starts goes by the first shard's settings.
        for kept in reversed(self._shards[name]):
            await kept.update(settings)
        self._keep(name, settings)

    async def _describe(self, name: str, shard: int, *, in_full: bool) -> Entry:
        return describe(self.shards_of(name)[shard], in_full=in_full)

    async def _administer(self, shard: int, request: ShardRequest) -> Reply:
        return await self.shards_of(request.log)[shard].administer(request)

    def _open_all(self, disk: DataDir, configured: Mapping[str, LogSettings]) -> None:
        stored = _stored_logs(disk)
        wanted = dict(configured)
        for name, settings in stored.items():
            if name in wanted:
                check_shards(name, settings, wanted[name])
                continue
            try:
                check_log(name, settings, wanted)
            except (UsageError, InvalidTopic, LogError) as error:
                raise LogError(f"cannot open {disk.logs / name}: {error}") from None
            wanted[name] = replace(settings, copies=None)
        for name, settings in wanted.items():
            if name not in stored:
                self._make(disk, name, settings)
            self._serve(shards := self._open(disk, name, settings))
            for kept in reversed(shards):
                if (before := read_settings(kept.folder)) != settings:
                    kept.supersede(before)

    def _make(self, disk: DataDir, name: str, settings: LogSettings) -> None:
        with explained(f"create the log {name!r}"), _whole_or_none(disk, name, settings):
            for shard in range(settings.shards):
                make_shard(self._tenants, disk, disk.place_of(name, shard), settings)

    def _open(self, disk: DataDir, name: str, settings: LogSettings) -> list[KeptLog]:
        shards = []
        with contextlib.ExitStack() as undo:
            for shard in range(settings.shards):
                shards.append(self._open_shard(disk, disk.place_of(name, shard), settings))
                undo.callback(shards[-1].close)
            undo.pop_all()
        return shards

    def _open_shard(self, disk: DataDir, place: Place, settings: LogSettings) -> KeptLog:
        with contextlib.ExitStack() as undo:
            undo.callback((log := open_shard(self._tenants, place, settings)).close)
            kept = KeptLog(place, settings, log, Journal(disk, place.folder))
            undo.pop_all()
        return kept

    def _serve(self, shards: list[KeptLog]) -> None:
        name, settings = shards[0].name, shards[0].settings
        self._shards[name], self._keepers[name] = (
            shards,
            Keeper((kept.log for kept in shards), name),
        )
        for kept in shards:
            self._tokens[kept] = watch_faults(kept.log, kept.folder.name, self._dispatcher)
            kept.queues.serve(self._surroundings)
            kept.apply(settings)
        self._keep(name, settings)

    def _keep(self, name: str, settings: LogSettings) -> None:
        self._settings[name] = settings
        self._keepers[name].keep(self._tenants.router_of(name), settings.topics)


def discard_partial_logs(disk: DataDir) -> None:
    """What a crash has left of those with shards that were being made or deleted."""
    with explained("list the logs"):
        for sign in disk.logs.glob(f".*{_PARTIAL}"):
            _discard_partial(disk, sign)


def _stored_logs(disk: DataDir) -> dict[str, LogSettings]:
    discard_partial_logs(disk)
    places = disk.places()
    stored = {each.name: read_settings(each.folder) for each in places if not each.shard}
    for name in {each.name for each in places}:
        count = stored[name].shards if name in stored else 1
        if lacking := {disk.place_of(name, shard) for shard in range(count)} - set(places):
            raise LogError(
                f"{min(lacking).folder} is missing, which is a shard of the log {name!r}; "
                "restore it, or remove the log's other folders"
            )
    return stored


def _alone(name: str, settings: LogSettings) -> LogSettings:
    if settings.copies not in (None, 1):
        raise LogError(
            f"the log {name!r} cannot have {settings.copies} copies: this broker is in no cluster"
        )
    return replace(settings, copies=None)


@contextlib.contextmanager
def _whole_or_none(disk: DataDir, name: str, settings: LogSettings) -> Iterator[None]:
    """One folder comes and goes by a rename. Several need a sign that they are not all there."""
    if settings.shards == 1:
        yield
        return
    (sign := disk.logs / f".{name}{_PARTIAL}").touch()
    sync(disk.logs)
    try:
        yield
    except BaseException:
        _discard_partial(disk, sign)
        raise
    sign.unlink()
    sync(disk.logs)


def _discard_partial(disk: DataDir, sign: Path) -> None:
    for place in disk.places():
        if sign.name == f".{place.name}{_PARTIAL}":
            disk.discard(place.folder)
    sync(disk.logs)
    sign.unlink()
    sync(disk.logs)


def _remove(disk: DataDir, shards: list[KeptLog]) -> None:
    name, settings = shards[0].name, shards[0].settings
    for kept in shards:
        kept.close()
    with explained(f"delete the log {name!r}"), _whole_or_none(disk, name, settings):
        for kept in shards:
            disk.discard(kept.folder)
        sync(disk.logs)
