"""A broker that the cluster has gone on without sends its clients to the others.

If etcd is down for everybody, nothing changes, and the broker works on. If it alone has lost etcd,
it cannot hear of new leaders, and only the other brokers can tell it so.
"""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterable

import msgspec

from rbmq.broker._client import Guest
from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._waiting import end_all
from rocketbufs import Error

_log = logging.getLogger("rbmq.broker")
_LOOK_EVERY = 0.5


class IsAbsent(msgspec.Struct):
    broker: str


class Exile:
    def __init__(
        self, membership: Membership, peers: Peers, clients: Callable[[], Iterable[Guest]]
    ) -> None:
        self.reason: str | None = None
        self._membership, self._peers, self._clients = membership, peers, clients
        self._task: asyncio.Task[None] | None = None
        peers.answer(IsAbsent, self._answer)

    def start(self) -> None:
        self._task = asyncio.create_task(self._watch())

    async def close(self) -> None:
        await end_all([self._task])

    async def _answer(self, question: IsAbsent) -> bool:
        membership = self._membership
        return membership.registry.is_reachable and question.broker not in membership.present

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            before, self.reason = self.reason, await self._find_reason()
            if self.reason and not before:
                _log.warning("sending all clients away: %s", self.reason)
                for client in self._clients():
                    client.hang_up(self.reason)

    async def _find_reason(self) -> str | None:
        membership = self._membership
        if membership.id in membership.barred:
            return "the broker has been removed from its cluster"
        if membership.registry.is_reachable:
            return None
        others = [id for id in membership.present if id != membership.id]
        if self.reason or any(await asyncio.gather(*map(self._has_given_up, others))):
            return "the broker cannot reach etcd, and its cluster has gone on without it"
        return None

    async def _has_given_up(self, broker: str) -> bool:
        with contextlib.suppress(Error):
            return await self._peers.ask(broker, IsAbsent(self._membership.id), bool, _LOOK_EVERY)
        return False
