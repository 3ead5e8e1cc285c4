"""This broker's copy of one shard: opening it, how sound it is, and bringing it into line."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from rbmq._wire.errors import LogError
from rbmq._wire.files import explained, sync
from rbmq._wire.history import History
from rbmq.broker._cluster.shards import files
from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.copying import Shared
from rbmq.broker._cluster.shards.directory import Key, LogEntry
from rbmq.broker._cluster.shards.messages import Health, Offer
from rbmq.broker._logs.epochs import read_epochs
from rbmq.broker._logs.folders import make_shard, open_shard, watch_faults
from rbmq.broker._logs.settings_file import read_stored, write_settings
from rbmq.broker._waiting import Bell, to_the_end

_T = TypeVar("_T")
_log = logging.getLogger("rbmq.broker")


class Copy:
    """One task at a time uses it. Each role takes an opening of its own."""

    def __init__(self, context: Context, key: Key, id: str, log: LogEntry) -> None:
        self.key, self.id, self.log_entry = key, id, log
        self.place = context.disk.place_of(*key)
        self.shared: Shared | None = None
        self.fault: str | None = None
        """Why it did not open."""
        self.end = 0
        """As it was when it was last opened or closed."""
        self.is_trusted = False
        self.unfit_until = 0.0
        """It has failed as a leader, and lets the others try."""
        self.changed = Bell()
        self._context = context
        self._damaged: int | None = None
        self._unmended_since: float | None = None
        self._has_aside = False
        self._awaited: list[int] = []
        self._tokens: list[int] = []

    @property
    def health(self) -> Health:
        if self.fault or self._has_aside:
            return "broken"
        is_unfit = asyncio.get_running_loop().time() < self.unfit_until
        return "flawed" if is_unfit or self.is_damaged else "sound"

    @property
    def is_damaged(self) -> bool:
        if self.shared and (file := self.shared.stats().damaged) is not None:
            self._note_damage(file)
        return self._damaged is not None

    def note_unmended(self) -> None:
        """Readers that meet the damage wait for a sound copy, but are told if none comes."""
        now = asyncio.get_running_loop().time()
        self._unmended_since = since = self._unmended_since or now
        patience = 2 * self._context.membership.lease if self.log_entry.settings.copies != 1 else 0
        if self.shared and now - since >= patience:
            self.shared.bear_damage()

    async def on_disk(self, work: Callable[[], _T]) -> _T:
        with explained(f"keep a copy of the log {self.place.name!r}"):
            return await to_the_end(self._context.disk.wait_for(work))

    async def open(self) -> None:
        """If it cannot, `fault` says why."""
        if self.shared is None:
            await to_the_end(self._open())

    async def close(self, closing: Callable[[], None] | None = None) -> None:
        """`closing` closes the log, with whatever has taken it over."""
        if shared := self.shared:
            await to_the_end(self._close(shared, closing or shared.log.close))

    async def await_commit(self, offset: int, timeout: float | None = None) -> bool:
        """Whether this opening has committed all before `offset` in time."""
        shared = self.shared

        def is_over() -> bool:
            if shared is None or shared is not self.shared or _has_committed(shared, offset):
                return True
            shared.await_commit(min(self._awaited))
            return False

        self._awaited.append(offset)
        try:
            await self.changed.until(is_over, timeout)
        finally:
            self._awaited.remove(offset)
            self.changed.ring()
        return shared is not None and shared is self.shared and _has_committed(shared, offset)

    async def align(self, offer: Offer) -> tuple[Shared, History]:
        """Makes it a prefix of the leader's log, and opens it."""
        await self.open()
        if self.fault or (self.is_damaged and offer.is_sound):
            await self._set_aside()
        if (shared := self.shared) and (end := await self._common_end(shared, offer)) is not None:
            if end < self.end:
                _log.info("cutting %r back to offset %d", self.place.folder.name, end)
                place = await self.on_disk(partial(shared.locate, end))
                await self._change(partial(files.cut, self.place.folder, *place), end)
        else:
            # What is before the leader's oldest offset, retention has removed there too.
            clear = files.remove_from if self.end <= offer.first else files.set_aside_from
            await self._change(partial(self._start_anew, clear, offer), 0)
        if self.shared is None:
            raise LogError(self.fault)
        await self.on_disk(partial(files.adopt_epochs, self.place.folder, self.end, offer.epochs))
        older = await self.on_disk(partial(read_epochs, self.shared.log, self.place.folder))
        return self.shared, History(self.id, tuple(sorted({*older, *offer.epochs})))

    async def note_caught_up(self) -> None:
        self.is_trusted = True
        if self._has_aside:
            await self.on_disk(partial(files.remove_aside, self.place.folder))
            self._has_aside = False
            _log.warning("the copy of %r is whole again", self.place.folder.name)

    async def remove(self) -> None:
        await self.close()
        await self.on_disk(self._remove)

    def _note_damage(self, file: int) -> None:
        if self._damaged is None:
            _log.error("%s is damaged, or missing", self.place.folder / f"{file:020}.log")
        self._damaged = min(file, file if self._damaged is None else self._damaged)

    async def _common_end(self, shared: Shared, offer: Offer) -> int | None:
        """None if it cannot go on from there."""
        mine = await self.on_disk(partial(read_epochs, shared.log, self.place.folder))
        end = files.common_end(mine, self.end, offer.epochs, offer.end)
        return end if end >= max(offer.first, shared.log.stats().first_offset) else None

    async def _set_aside(self) -> None:
        """From the damage on, until what is left opens."""
        folder = self.place.folder
        _log.warning("copying %r again from its leader: %s", folder.name, self.fault or "damage")
        self.is_trusted, self._has_aside = False, True
        while offsets := await self.on_disk(partial(files.first_offsets, folder)):
            start = offsets[-1] if self._damaged is None else self._damaged
            await self._change(partial(files.set_aside_from, folder, start), 0)
            self._damaged = None
            if self.shared:
                return

    async def _change(self, work: Callable[[], None], end: int) -> None:
        await self.close()
        self.end = min(self.end, end)
        await self.on_disk(work)
        await self.open()

    async def _open(self) -> None:
        dispatcher = self._context.surroundings.dispatcher
        try:
            shared, missing = await self.on_disk(self._open_folder)
        except LogError as error:
            if self.fault is None:
                _log.error("cannot open the copy of %r: %s", self.place.folder.name, error)
            self.fault, self.is_trusted = str(error), False
            return
        if missing is not None:
            self._note_damage(missing)
        end = shared.log.stats().synced_offset
        if end < self.end:
            _log.error("the copy of %r has lost offsets from %d on", self.place.folder.name, end)
            self.is_trusted = False
        self.shared, self.fault, self.end = shared, None, end
        self._tokens = [
            watch_faults(shared.log, self.place.folder.name, dispatcher),
            dispatcher.add(self.changed.ring),
        ]
        shared.bind(dispatcher.mailbox, self._tokens[-1])

    async def _close(self, shared: Shared, closing: Callable[[], None]) -> None:
        _ = self.is_damaged  # which remembers it
        self.shared = self._unmended_since = None
        self.changed.ring()
        while self._tokens:
            self._context.surroundings.dispatcher.remove(self._tokens.pop())
        await self.on_disk(closing)
        self.end = shared.log.stats().synced_offset

    # These wait for the disk.

    def _open_folder(self) -> tuple[Shared, int | None]:
        tenants, folder = self._context.surroundings.tenants, self.place.folder
        settings = self.log_entry.settings
        if not folder.exists():
            make_shard(tenants, self._context.disk, self.place, settings, self.id)
        self._has_aside = files.has_aside(folder)
        missing, stored = files.first_missing(folder), None
        with contextlib.suppress(LogError):  # etcd has the settings, and the files have the id.
            stored = read_stored(folder)
        shared = Shared(open_shard(tenants, self.place, settings, self.id))
        if stored != (settings, self.id):
            with contextlib.suppress(OSError):  # A log opens on a full disk.
                write_settings(folder, settings, self.id)
        return shared, missing

    def _start_anew(self, clear: Callable[[Path, int], None], offer: Offer) -> None:
        clear(self.place.folder, 0)
        files.begin_at(self.place.folder, offer.first, offer.header)

    def _remove(self) -> None:
        if self.place.folder.exists():
            self._context.disk.discard(self.place.folder)
            sync(self._context.disk.logs)


def _has_committed(shared: Shared, offset: int) -> bool:
    return (committed := shared.stats().committed) is not None and committed >= offset
