"""Which brokers run.

A broker has the key `alive/ID` on its lease, and `present/ID`, with its session, on none. When the
lease lapses, another broker deletes the presence, but only one that has itself been in steady touch
with etcd. An etcd that was paused, or cut off from all brokers, lets every lease lapse; each broker
then takes a new lease for the session that it has, and nobody has looked dead.
"""

import asyncio
import contextlib
import logging
import math

import msgspec
from msgspec.structs import replace

from rbmq.broker._cluster.identity import new_id
from rbmq.broker._cluster.registry import Change, Condition, Registry
from rbmq.broker._cluster.renewal import Renewal
from rbmq.broker._cluster.settings import cluster_settings_of
from rbmq.broker._settings import settings_of
from rocketbufs import Config, ConfigError, ConnectionLost

_log = logging.getLogger("rbmq.broker")
_RETRY = 0.2
# etcd looks for lapsed leases twice a second, and a new leader of its own extends them by one.
_LAPSE_MARGIN = 1.5
_FAREWELL = 2.0


class Presence(msgspec.Struct, frozen=True):
    session: str
    stopping: bool = False
    max_message_size: int = 0


class Barred(msgspec.Struct, frozen=True):
    """A broker that was removed, and may never be present again."""

    address: str


class _Alive(msgspec.Struct, frozen=True):
    session: str


class Attendance:
    def __init__(self, config: Config, registry: Registry, id: str) -> None:
        self._config, self._registry, self._id = config, registry, id
        self._settings = cluster_settings_of(config)
        self.present = registry.table("present/", Presence)
        self.barred = registry.table("barred/", Barred)
        self._alive = registry.table("alive/", _Alive)
        self._own = Presence("", max_message_size=settings_of(config).max_message_size)
        self._renewal: Renewal | None = None
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def session(self) -> str | None:
        seen = self.present.get(self._id)
        return seen.session if seen and seen.session == self._own.session else None

    async def outlast(self, id: str, objection: str) -> None:
        """Waits for the lease of a broker that was killed to lapse. A live one's does not."""
        while id in self._alive:
            seen, lease = self._alive.unchanged(id), self._alive.lease_of(id)
            before = await self._registry.ask("LeaseTimeToLive", ID=lease)
            if await self._await_change(id, seen, before.grantedTTL + _LAPSE_MARGIN):
                continue
            after = await self._registry.ask("LeaseTimeToLive", ID=lease)
            # An election in etcd renews every lease.
            if not lease or (after.TTL > 0 and after.header.raft_term == before.header.raft_term):
                raise ConfigError(objection)

    async def appear(self, conditions: list[Condition], changes: list[Change]) -> bool:
        """Begins its first session, in one transaction with these."""
        self._renewal = self._renewal or Renewal(self._settings, self._config.peer_timeout)
        # If all brokers were killed, none was left to do this.
        await self._bury(self._lapsed())
        if not await self._take_lease(self._renewal, conditions, changes):
            return False
        self._tasks = [
            asyncio.create_task(each(self._renewal)) for each in (self._stay, self._tend)
        ]
        return True

    async def begin_stopping(self) -> None:
        self._own = replace(self._own, stopping=True)
        await self._say_farewell([self.present.put(self._id, self._own)])

    async def leave(self) -> None:
        for task in self._tasks:
            task.cancel()
        renewal, self._renewal = self._renewal, None
        if renewal:
            renewal.stop()
            # The lease then holds no key, and lapses by itself.
            await self._say_farewell(self.erase(self._id))
        self._own = replace(self._own, session="")

    def erase(self, id: str) -> list[Change]:
        return [self.present.delete(id), self._alive.delete(id)]

    async def _say_farewell(self, changes: list[Change]) -> None:
        """A broker that stops does not wait long for etcd."""
        with contextlib.suppress(ConnectionLost, TimeoutError):
            async with asyncio.timeout(_FAREWELL):
                while self.session and self._registry.is_reachable:
                    if await self._registry.swap([self.present.unchanged(self._id)], changes):
                        return

    async def _await_change(self, id: str, seen: Condition, timeout: float | None) -> bool:
        return await self._registry.wait_until(lambda: self._alive.unchanged(id) != seen, timeout)

    async def _take_lease(
        self, renewal: Renewal, conditions: list[Condition], changes: list[Change]
    ) -> bool:
        """For its session, or for a new one if that has ended. A lease that goes unused lapses."""
        id, seconds = self._id, math.ceil(self._settings.lease)
        lease = renewal.lease_id = (await self._registry.ask("LeaseGrant", TTL=seconds)).ID
        conditions = [*conditions, self._alive.absent(id), self.barred.absent(id)]
        conditions.append(self.present.unchanged(id))
        if self.session is None:
            self._own = replace(self._own, session=new_id())
            changes = [*changes, self.present.put(id, self._own)]
        alive = self._alive.put(id, _Alive(self._own.session), lease)
        return await self._registry.swap(conditions, [*changes, alive])

    async def _stay(self, renewal: Renewal) -> None:
        def is_well() -> bool:
            return self.session is not None and self._id in self._alive

        while True:
            await self._registry.wait_until(lambda: not is_well(), None)
            try:
                await self._registry.refresh()  # The last attempt may have had no answer.
                if self._id in self.barred:
                    _log.warning("this broker has been removed from the cluster; stop it")
                    return
                if self._id not in self._alive:
                    _log.warning("this broker's lease in etcd has lapsed; it takes a new one")
                    await self._take_lease(renewal, [], [])
                elif not is_well():
                    _log.error("another broker has taken the id %s; stop one of them", self._id)
                    renewal.lease_id = 0
                    await self._await_change(self._id, self._alive.unchanged(self._id), None)
            except ConnectionLost:
                await asyncio.sleep(_RETRY)

    def _lapsed(self) -> list[str]:
        return [id for id in self.present if id not in self._alive]

    async def _tend(self, renewal: Renewal) -> None:
        while True:
            await self._registry.wait_until(self._lapsed, None)
            if renewal.is_steady and self._id in self._alive:
                with contextlib.suppress(ConnectionLost):
                    await self._bury(self._lapsed())
                    continue
            await asyncio.sleep(_RETRY)

    async def _bury(self, ids: list[str]) -> None:
        for id in ids:
            conditions = [self._alive.absent(id), self.present.unchanged(id)]
            await self._registry.swap(conditions, [self.present.delete(id)])
