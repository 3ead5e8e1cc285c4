"""All the copies on this broker, and what other brokers ask of them."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from functools import partial

from rbmq._wire.errors import LogError
from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.directory import Key
from rbmq.broker._cluster.shards.messages import (
    Carry,
    CommitPoint,
    Follow,
    GoesOn,
    Poll,
    Standing,
    Term,
)
from rbmq.broker._cluster.shards.replica import Replica
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.settings_file import read_stored
from rbmq.broker._logs.shown_log import ShownLog
from rbmq.broker._waiting import end_all
from rocketbufs import ConnectionLost

_log = logging.getLogger("rbmq.broker")
# Damage that no reader meets must be found while another copy can still mend it.
_SCRUB_AFTER, _SCRUB_EVERY = 60.0, 86400.0
_SCRUB_SIZE, _SCRUB_PAUSE = 4 << 20, 0.25


class Replicas:
    def __init__(self, context: Context) -> None:
        self._context, self._directory = context, context.directory
        self._replicas: dict[Key, Replica] = {}
        self._scrubbing: asyncio.Task[None] | None = None
        context.peers.serve(Follow, self._serve_follower)
        context.peers.serve(Carry, self._serve_courier)
        context.peers.answer(Poll, self._answer_poll)
        context.peers.answer(GoesOn, self._answer_goes_on)
        context.peers.answer(CommitPoint, self._tell_commit_point)
        self._directory.on_change(self._note_change)

    @property
    def bytes_fed(self) -> int:
        leaders = (each.leader for each in self._replicas.values() if each.leader)
        return self._context.bytes_fed + sum(each.followers.bytes_fed for each in leaders)

    def start(self) -> None:
        """It waits for the disk."""
        self._sweep()
        self._scrubbing = asyncio.create_task(self._keep_scrubbing())
        for key in self._directory.all_shards():
            self._note_change(key)

    async def hand_over(self, timeout: float) -> None:
        """For a broker that has said that it is stopping."""

        def is_handing_over(replica: Replica) -> bool:
            return bool(replica.leader and replica.leader.followers.healthy())

        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout if self._directory.registry.is_reachable else 0):
                while any(map(is_handing_over, self._replicas.values())):
                    await asyncio.sleep(0.002)

    async def close(self) -> None:
        scrubbing, self._scrubbing = self._scrubbing, None
        for replica in self._replicas.values():
            replica.stop()
        await asyncio.gather(*(each.task for each in self._replicas.values()))
        await end_all([scrubbing])

    def on_lead(self, callback: Callable[[KeptLog], None]) -> None:
        self._context.on_lead.append(callback)

    def all_led(self) -> Iterator[KeptLog]:
        return (kept for key in sorted(self._replicas) if (kept := self.led(*key)))

    def led(self, name: str, shard: int) -> KeptLog | None:
        return replica.led if (replica := self._replicas.get((name, shard))) else None

    async def serving(self, name: str, shard: int) -> KeptLog:
        """As `led`, for a question to the leader: it has all that was committed before the call.

        It waits a moment for one that is starting.
        """
        replica = self._replicas.get((name, shard))
        if replica is None or (kept := await replica.serving()) is None:
            raise ConnectionLost(self._directory.trouble_with(name, shard))
        return kept

    async def current(self, name: str, shard: int) -> ShownLog | None:
        """The copy here, once it shows all that was committed before the call."""
        return await replica.current() if (replica := self._replicas.get((name, shard))) else None

    def faults(self) -> list[str]:
        copies = (each.copy for each in self._replicas.values())
        return [
            f"cannot open the copy of {each.key[0]!r}: {each.fault}"
            for each in copies
            if each.fault
        ]

    def _note_change(self, key: Key) -> None:
        if self._scrubbing is None:
            return
        if replica := self._replicas.get(key):
            replica.note_change()
        entry = self._directory.shard(*key)
        is_wanted = entry and self._context.membership.id in entry.copies
        if entry and is_wanted and (replica is None or replica.is_leaving):
            log, before = self._directory.logs[key[0]], replica.task if replica else None
            replica = self._replicas[key] = Replica(self._context, key, entry.id, log, before)
            replica.task.add_done_callback(partial(self._forget, key))

    def _forget(self, key: Key, task: asyncio.Task[None]) -> None:
        if self._scrubbing and self._replicas[key].task is task:
            del self._replicas[key]

    def _sweep(self) -> None:
        """Removes the copies that have been deleted or moved while this broker was away."""
        disk, me = self._context.disk, self._context.membership.id
        deleted = {id for each in self._directory.deleted.values() for id in each.shards}
        for place in disk.places():
            try:
                _, id = read_stored(place.folder)
            except LogError:
                continue
            entry = self._directory.shard(place.name, place.shard)
            if id in deleted or (entry and entry.id == id and me not in entry.copies):
                disk.discard(place.folder)
            elif id and (entry is None or entry.id != id):
                unknown = place.folder.rename(place.folder.with_name(f".{place.folder.name}.{id}"))
                _log.error("etcd does not know this copy of a log, which is now in %s", unknown)

    async def _replica_for(self, term: Term) -> Replica:
        await self._directory.registry.reach(term.revision)
        replica = self._replicas.get((term.log, term.shard))
        if replica is None or replica.copy.id != term.id:
            raise ConnectionLost("the broker has no copy of this shard")
        return replica

    async def _serve_follower(self, wire: Wire, term: Follow) -> None:
        await (await (await self._replica_for(term)).leader_in(term)).serve_follower(wire)

    async def _serve_courier(self, wire: Wire, term: Carry) -> None:
        await (await (await self._replica_for(term)).leader_in(term)).serve_courier(wire)

    async def _answer_poll(self, poll: Poll) -> Standing:
        return await (await self._replica_for(poll)).standing(poll)

    async def _answer_goes_on(self, term: GoesOn) -> bool:
        """A mirror that is behind will do: no broker leads before its own mirror says so."""
        entry = self._directory.shard(term.log, term.shard)
        return entry is not None and entry.id == term.id and entry.epoch <= term.epoch

    async def _tell_commit_point(self, term: CommitPoint) -> int:
        await (await self._replica_for(term)).leader_in(term)
        return (await self.serving(term.log, term.shard)).log.stats().next_offset

    async def _keep_scrubbing(self) -> None:
        await asyncio.sleep(_SCRUB_AFTER)
        while True:
            for replica in list(self._replicas.values()):
                with contextlib.suppress(LogError):  # The copy has heard of it.
                    await self._scrub(replica)
            await asyncio.sleep(_SCRUB_EVERY)

    async def _scrub(self, replica: Replica) -> None:
        copy, offset = replica.copy, 0
        while shared := copy.shared:
            if (reached := await copy.on_disk(partial(shared.scrub, offset, _SCRUB_SIZE))) is None:
                return
            offset = reached
            await asyncio.sleep(_SCRUB_PAUSE)
