"""Which brokers have copies of each shard. One broker at a time plans for all of them.

A copy is moved by adding another first, and goes only once the rest are in sync.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from rbmq.broker._cluster.shards.directory import HIDDEN, Directory, Key, ShardEntry
from rbmq.broker._waiting import end_all
from rocketbufs import ConnectionLost

_MOST_MOVES = 4
_SETTLING_TIME, _RETRY = 0.05, 1.0


class Layout:
    """How the copies and the leaders are spread, as the mirror shows it and as it is planned."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self.entries = {
            key: its for key in directory.all_shards() if (its := directory.shard(*key))
        }
        self.members = sorted(
            id for id in directory.membership.members if not directory.is_removed(id)
        )
        self.working = [id for id in self.members if directory.membership.is_working(id)]
        self._copies, self._leads = Counter[str](), Counter[str]()
        for entry in self.entries.values():
            self._count(entry, 1)

    def place(self, copies: int) -> tuple[str, ...]:
        """For a new shard. Brokers that are down come last."""
        order = sorted(
            self.members, key=lambda id: (id not in self.working, self._copies[id], self._leads[id])
        )
        chosen = sorted(order[:copies], key=lambda id: (id not in self.working, self._leads[id]))
        self._copies.update(chosen)
        self._leads.update(chosen[:1])
        return tuple(chosen)

    def changes(self) -> Iterator[tuple[Key, ShardEntry]]:
        """The next step for each shard that has one."""
        moving = sum(bool(entry.leaving) for entry in self.entries.values())
        for key, entry in self.entries.items():
            wanted = self._wanted(key)
            after = self._mended(key, entry, wanted)
            is_at_rest = after == entry and set(entry.in_sync) == set(entry.copies)
            if is_at_rest and not entry.leaving and set(entry.copies) <= set(self.working):
                after = (moving < _MOST_MOVES and self._moved(entry)) or self._turned(entry)
                moving += bool(after.leaving)
            if after != entry:
                self._count(entry, -1)
                self._count(after, 1)
                yield key, after

    def _count(self, entry: ShardEntry, change: int) -> None:
        for index, id in enumerate(self._directory.staying(entry)):
            self._copies[id] += change
            self._leads[id] += change * (index == 0)

    def _wanted(self, key: Key) -> int:
        copies = self._directory.logs[key[0]].settings.copies or 1
        return min(copies, max(1, len(self.members))) if key[0].startswith(HIDDEN) else copies

    def _spare(self, copies: Collection[str]) -> str | None:
        others = (id for id in self.working if id not in copies)
        return min(others, key=self._copies.__getitem__, default=None)

    def _mended(self, key: Key, entry: ShardEntry, wanted: int) -> ShardEntry:
        staying, present = self._directory.staying(entry), self._directory.membership.present
        if wanted < entry.needed:
            return replace(entry, needed=wanted)
        if len(staying) < wanted:
            if back := [id for id in entry.leaving if not self._directory.is_removed(id)]:
                return replace(entry, leaving=tuple(id for id in entry.leaving if id != back[0]))
            if spare := self._spare(entry.copies):
                return replace(entry, copies=(*entry.copies, spare))
        if len(staying) > wanted:
            least_needed = max(
                reversed(staying),
                key=lambda id: (id not in entry.in_sync, id != entry.leader, self._copies[id]),
            )
            return replace(entry, leaving=(*entry.leaving, least_needed))
        in_sync = [id for id in staying if id in entry.in_sync]
        for id in set(entry.copies) - {*staying, self._directory.leader_of(*key)}:
            # One that runs stays until it has been replaced. One that does not is of no more use.
            enough = wanted if id in present else entry.needed if id in entry.in_sync else 0
            if len(in_sync) >= enough:
                return _without(entry, id)
        return entry

    def _moved(self, entry: ShardEntry) -> ShardEntry | None:
        fullest, spare = max(entry.copies, key=self._copies.__getitem__), self._spare(entry.copies)
        if spare is None or self._copies[fullest] - self._copies[spare] < 2:
            return None
        copies = [spare if id == fullest else id for id in entry.copies]
        return replace(entry, copies=(*copies, fullest), leaving=(fullest,))

    def _turned(self, entry: ShardEntry) -> ShardEntry:
        idlest = min(entry.copies, key=self._leads.__getitem__)
        if self._leads[entry.copies[0]] - self._leads[idlest] < 2:
            return entry
        return replace(entry, copies=(idlest, *(id for id in entry.copies if id != idlest)))


def _without(entry: ShardEntry, broker: str) -> ShardEntry:
    lists = {name: getattr(entry, name) for name in ("copies", "in_sync", "leaving")}
    return replace(
        entry, **{n: tuple(id for id in ids if id != broker) for n, ids in lists.items()}
    )


class Planner:
    """It is at work on the broker with the least id. Two at once would only waste their time."""

    def __init__(self, directory: Directory) -> None:
        self._directory, self._membership = directory, directory.membership
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(self._keep_planning())

    async def close(self) -> None:
        await end_all([self._task])

    async def _keep_planning(self) -> None:
        registry = self._directory.registry
        while True:
            seen, patience = registry.revision, None
            working = filter(self._membership.is_working, self._membership.present)
            if min(working, default=None) == self._membership.id:
                patience = _RETRY
                with contextlib.suppress(ConnectionLost):
                    await self._plan()
                    patience = None
            if registry.revision == seen:
                await self._directory.changed.wait(patience)
            await asyncio.sleep(_SETTLING_TIME)

    async def _plan(self) -> None:
        layout = Layout(self._directory)
        for key, entry in layout.changes():
            await self._directory.swap(key, layout.entries[key], entry)
        in_use = {id for entry in self._directory.shards.values() for id in entry.copies}
        for id in set(self._membership.members) - in_use:
            if self._directory.is_removed(id):
                await self._membership.forget(id)
