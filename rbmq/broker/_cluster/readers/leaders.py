"""Finds who leads a shard, and whether this broker has a copy that is up to date."""

import time
from typing import NamedTuple, TypeVar

from rbmq.broker._cluster.shards.directory import Directory, Key
from rbmq.broker._cluster.shards.messages import Term
from rbmq.broker._cluster.shards.replicas import Replicas
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.shown_log import ShownLog
from rocketbufs import ConnectionLost

_Term = TypeVar("_Term", bound=Term)
# About as long as an election takes. A client that is refused tries again.
_PATIENCE, _PAUSE = 3.0, 0.1
NEW_LEADER = "the log has a new leader"


class Leadership(NamedTuple):
    """One epoch of one shard."""

    key: Key
    id: str
    epoch: int
    leader: str


class Leaders:
    def __init__(self, directory: Directory, replicas: Replicas) -> None:
        self._directory, self._replicas = directory, replicas

    def is_over(self, leadership: Leadership) -> bool:
        return self._now(leadership.key) != leadership

    def term(self, kind: type[_Term], leadership: Leadership) -> _Term:
        key, id, epoch, _ = leadership
        return kind(*key, id, epoch, self._directory.registry.revision)

    async def await_leader(self, key: Key) -> Leadership:
        directory = self._directory
        await directory.changed.until(
            lambda: self._now(key) or directory.shard(*key) is None, _PATIENCE
        )
        if (leadership := self._now(key)) is None:
            raise ConnectionLost(directory.trouble_with(*key))
        return leadership

    async def find(self, key: Key) -> tuple[Leadership, ShownLog | None]:
        """A copy that it gives shows all that was committed before the call.

        It waits for one that should soon be ready. Otherwise all the readers that a failover has
        cut off would come back before it, and be relayed for good.
        """
        deadline = time.monotonic() + _PATIENCE
        while True:
            leadership = await self.await_leader(key)
            copy, is_late = await self._replicas.current(*key), time.monotonic() > deadline
            if not self.is_over(leadership) and (copy or is_late or not self._is_in_sync(key)):
                return leadership, copy
            await self._directory.changed.wait(_PAUSE)

    async def led_in(self, term: Term) -> KeptLog:
        """For another broker, which may have heard of the term before this one."""
        await self._directory.registry.reach(term.revision)
        kept = await self._replicas.serving(term.log, term.shard)
        now = self._now((term.log, term.shard))
        if now is None or (now.id, now.epoch) != (term.id, term.epoch):
            raise ConnectionLost(NEW_LEADER)
        return kept

    def leads(self, kept: KeptLog) -> bool:
        return self._replicas.led(kept.name, kept.shard) is kept

    def _now(self, key: Key) -> Leadership | None:
        entry, leader = self._directory.shard(*key), self._directory.leader_of(*key)
        return Leadership(key, entry.id, entry.epoch, leader) if entry and leader else None

    def _is_in_sync(self, key: Key) -> bool:
        entry = self._directory.shard(*key)
        return entry is not None and self._directory.membership.id in entry.in_sync
