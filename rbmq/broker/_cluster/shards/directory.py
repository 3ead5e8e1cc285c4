"""What etcd says of the logs and their shards."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import msgspec

from rbmq._wire.errors import LogError
from rbmq._wire.log_settings import LogSettings
from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._waiting import Bell
from rocketbufs import ConnectionLost
from rocketnet._core import Timeout

Key: TypeAlias = tuple[str, int]
"""A log's name, and the number of one of its shards."""

HIDDEN = "~"
"""It starts the name of a log that the cluster keeps for itself."""
_LONGEST_PAUSE = 0.25


class LogEntry(msgspec.Struct, frozen=True):
    id: str
    """That of its first shard."""
    settings: LogSettings
    former: tuple[str, ...] = ()
    """Patterns that it once kept."""


class ShardEntry(msgspec.Struct, frozen=True):
    id: str
    copies: tuple[str, ...]
    """The first that can is to lead."""
    in_sync: tuple[str, ...]
    """Each has all that is committed."""
    needed: int
    """With fewer in sync, nothing more is committed."""
    epoch: int = 0
    leader: str | None = None
    session: str | None = None
    """The leader's. The epoch is over once that is."""
    leaving: tuple[str, ...] = ()
    """Those of `copies` that go once the others are in sync."""


class Deleted(msgspec.Struct, frozen=True):
    """A broker removes a copy of a log that is gone only if it finds the copy's id here."""

    shards: tuple[str, ...]


class Directory:
    def __init__(self, membership: Membership, peers: Peers) -> None:
        self.membership, self.registry = membership, membership.registry
        self.logs = self.registry.table("logs/", LogEntry)
        self.shards = self.registry.table("shards/", ShardEntry)
        self.deleted = self.registry.table("deleted/", Deleted)
        self.changed = Bell()
        self._peers = peers
        for table in (self.logs, self.shards, membership.present, membership.members):
            table.on_change(self.changed.ring)

    async def refresh(self) -> bool:
        """The mirror then has all that came before the call. False if etcd is away."""
        if self.registry.is_reachable:
            with contextlib.suppress(ConnectionLost):
                await self.registry.refresh()
                return True
        return False

    def all_shards(self) -> Iterator[Key]:
        for name in sorted(self.logs):
            yield from ((name, shard) for shard in range(self.logs[name].settings.shards))

    def shard(self, name: str, shard: int) -> ShardEntry | None:
        return self.shards.get(path_of(name, shard)) if name in self.logs else None

    def leader_of(self, name: str, shard: int) -> str | None:
        entry = self.shard(name, shard)
        presence = self.membership.present.get(entry.leader or "") if entry else None
        return entry.leader if entry and presence and presence.session == entry.session else None

    def on_change(self, callback: Callable[[Key], None]) -> None:
        """Whenever a shard's entry or its log's changes, or it may have lost its leader."""

        def for_all(_: str) -> None:
            for key in list(self.all_shards()):
                callback(key)

        def for_log(name: str) -> None:
            for shard in range(self.logs[name].settings.shards if name in self.logs else 0):
                callback((name, shard))

        def for_shard(path: str) -> None:
            name, _, shard = path.rpartition("/")
            if shard.isdecimal():
                callback((name, int(shard)))

        self.shards.on_change(for_shard)
        self.logs.on_change(for_log)
        self.membership.present.on_change(for_all)
        self.membership.members.on_change(for_all)

    async def swap(self, key: Key, before: ShardEntry, after: ShardEntry) -> bool:
        """False if the shard's entry is no longer `before`."""
        path, shards = path_of(*key), self.shards
        return shards.get(path) == before and await self.registry.swap(
            [shards.unchanged(path)], [shards.put(path, after)]
        )

    def is_removed(self, broker: str) -> bool:
        return (member := self.membership.members.get(broker)) is None or member.removed

    def staying(self, entry: ShardEntry) -> list[str]:
        return [id for id in entry.copies if id not in entry.leaving and not self.is_removed(id)]

    def trouble_with(self, name: str, shard: int) -> str:
        """For someone whom the shard keeps waiting."""
        if (entry := self.shard(name, shard)) is None:
            return f"there is no log {name!r}"
        what = f"the log {name!r}"
        if name.startswith(HIDDEN):
            what = f"the cluster's own log of {name.removeprefix(HIDDEN)}"
        elif self.logs[name].settings.shards > 1:
            what = f"shard {shard} of {what}"
        alive = [id for id in entry.in_sync if id in self.membership.present]
        leader = self.leader_of(name, shard)
        if len(alive) < entry.needed:
            why = (
                f"has {len(alive)} of its copies in sync and running, and needs {entry.needed}; "
                "start the brokers that are down, or add one"
            )
        elif leader is None:
            why = "has no leader at the moment"
        else:
            why = f"waits for its leader, the broker {leader}, or for a copy that is in sync"
        aside = "" if self.registry.is_reachable else " (and etcd does not answer)"
        return f"{what} {why}{aside}"

    async def ask_leader(
        self,
        name: str,
        shard: int,
        question: msgspec.Struct,
        answer_kind: Any,
        on_retry: Callable[[], None] = lambda: None,
    ) -> Any:
        """Waits for an answer for as long as one broker leads, and for a leader through a failover.

        A leader that did not answer may have acted, and the next is asked all the same.
        """
        clock, pause, deadline = asyncio.get_running_loop().time, 0.01, None
        while True:
            if self.shard(name, shard) is None:
                raise LogError(f"the log {name!r} has been deleted")
            if leader := self.leader_of(name, shard):
                try:
                    return await self._peers.ask(leader, question, answer_kind, None)
                except (ConnectionLost, Timeout):
                    on_retry()
            if clock() > (deadline := deadline or clock() + self.membership.lease + 2):
                raise ConnectionLost(self.trouble_with(name, shard))
            await self.changed.wait(pause := min(2 * pause, _LONGEST_PAUSE))


def path_of(name: str, shard: int) -> str:
    return f"{name}/{shard}"
