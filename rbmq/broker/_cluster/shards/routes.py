"""The ways from this broker's publishers to the leaders of all shards."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rbmq._wire.protocol import Held
from rbmq.broker._client import Client
from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.directory import Key
from rbmq.broker._cluster.shards.messages import STREAM, Carry, Subscribed
from rbmq.broker._logs.keeper import Courier, Keeper
from rbmq.broker._tenants import split_name
from rbmq.broker._waiting import Tasks, end_all
from rocketbufs import Error

_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5
_LOOK_EVERY, _STALLED_AFTER, _TELL_AGAIN_AFTER = 0.25, 0.75, 60.0


@dataclass
class _Route:
    id: str
    courier: Courier
    leads_to: tuple[str | None, int] = (None, 0)
    """A leader, and its epoch."""
    task: asyncio.Task[None] | None = None


class Routes:
    def __init__(self, context: Context, clients: Callable[[], Iterable[Client]]) -> None:
        self.keepers: dict[str, Keeper] = {}
        self._context, self._directory, self._clients = context, context.directory, clients
        self._tenants = context.surroundings.tenants
        self._routes: dict[Key, _Route] = {}
        self._tasks = Tasks()
        self._watching: asyncio.Task[None] | None = None
        self._directory.on_change(self._note_change)

    def start(self) -> None:
        self._watching = asyncio.create_task(self._watch())
        for key in self._directory.all_shards():
            self._note_change(key)

    async def close(self) -> None:
        """Once nothing is routed any more, since what the couriers have then counts as done."""
        watching, self._watching = self._watching, None
        for name in list(self.keepers):
            self._remove(name)
        await end_all([watching, *self._tasks])

    def _note_change(self, key: Key) -> None:
        if self._watching is None:
            return
        name, log = key[0], self._directory.logs.get(key[0])
        if name in self.keepers and (log is None or log.id != self._routes[name, 0].id):
            self._remove(name)
        if log and (name in self.keepers or self._add(name, log.settings.shards)):
            self.keepers[name].keep(self._tenants.router_of(name), log.settings.topics)
            self._steer(key)

    def _add(self, name: str, shards: int) -> bool:
        entries = [entry for k in range(shards) if (entry := self._directory.shard(name, k))]
        if len(entries) < shards:
            return False
        for shard, entry in enumerate(entries):
            self._routes[name, shard] = route = _Route(entry.id, Courier())
            self._context.couriers[entry.id] = route.courier
        self.keepers[name] = Keeper((self._routes[name, k].courier for k in range(shards)), name)
        return True

    def _remove(self, name: str) -> None:
        (keeper := self.keepers.pop(name)).keep(self._tenants.router_of(name), ())
        for shard in range(len(keeper.shards)):
            route = self._routes.pop((name, shard))
            self._context.couriers.pop(route.id).close()
            if route.task:
                route.task.cancel()

    def _steer(self, key: Key) -> None:
        """A leader on this broker attaches the courier by itself."""
        route, entry = self._routes.get(key), self._directory.shard(*key)
        leader = self._directory.leader_of(*key)
        if route is None or entry is None or route.leads_to == (leader, entry.epoch):
            return
        route.leads_to = leader, entry.epoch
        if route.task:
            route.task.cancel()
        if leader and leader != self._context.membership.id:
            route.task = self._tasks.spawn(self._carry(key, route.courier, leader))

    async def _carry(self, key: Key, courier: Courier, leader: str) -> None:
        pause = _FIRST_PAUSE
        while True:
            with contextlib.suppress(Error):
                wire = await self._context.peers.dial(leader, self._context.term(Carry, key))
                try:
                    await wire.receive(Subscribed)
                    courier.attach(wire.link, STREAM)
                    pause = _FIRST_PAUSE
                    await wire.closed()
                finally:
                    courier.detach(wire.link)
                    wire.close()
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _watch(self) -> None:
        """Tells publishers why they are kept waiting."""
        told: dict[Client, tuple[str, float]] = {}
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            now, stalls, before, told = time.monotonic(), self._stalls(), told, {}
            for client in self._clients() if stalls else ():
                if keys := client.stream_keys & stalls.keys():
                    held = stalls[min(keys)]
                    reason, at = told[client] = before.get(client, ("", now))
                    if reason != held.reason or now - at > _TELL_AGAIN_AFTER:
                        told[client] = held.reason, now
                        client.tell(held)

    def _stalls(self) -> dict[int, Held]:
        """By the key of each stream that waits."""
        stalls: dict[int, Held] = {}
        for key, route in self._routes.items():
            if (seconds := route.courier.stalled_for()) > _STALLED_AFTER:
                held = Held(
                    split_name(key[0])[1], round(seconds, 1), self._directory.trouble_with(*key)
                )
                stalls |= dict.fromkeys(route.courier.review(), held)
        return stalls
