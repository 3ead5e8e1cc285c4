"""A broker that is stopping first delivers what it has accepted, so that a restart neither loses
nor repeats it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial

from rbmq.broker._client import Client
from rbmq.broker._inlets import Inlets
from rbmq.broker._sessions import Sessions
from rbmq.broker._tenants import Tenants
from rocketbufs import Closed, ConnectionLost
from rocketnet._core import PATIENCE

_log = logging.getLogger("rbmq.broker")
_POLL = 0.002


class Drain:
    def __init__(self, tenants: Tenants, inlets: Inlets, sessions: Sessions) -> None:
        self._tenants, self._inlets, self._sessions = tenants, inlets, sessions
        self._deadline = time.monotonic() + PATIENCE

    async def run(
        self,
        clients: Collection[Client],
        tasks: Collection[object],
        part: Callable[[], Awaitable[None]] | None,
        *,
        routes: bool,
    ) -> None:
        """A broker that has yet to route has acknowledged nothing, and leaves all to the next.

        `part` settles all that is between this broker and the others of its cluster.
        """
        self._inlets.stop()
        for tenant in self._tenants:
            tenant.router.begin_closing()
        self._sessions.begin_closing()
        if part:
            await part()
        await self.until(partial(self._is_delivered, tasks if routes else ()))
        for client, stats in self._inlets.busy() if routes else ():
            if stats.backlog:
                _log.warning(
                    "closing with %d bytes from %r not delivered: %r holds them back",
                    stats.backlog,
                    client.label,
                    self._inlets.name_of(stats.held_by),
                )
        receivers = [each for each in clients if _may_lack_data(each)]
        for client, flush in [(client, client.link.start_flush()) for client in receivers]:
            await self.until(partial(_is_flushed, client, flush))

    def _is_delivered(self, tasks: Collection[object]) -> bool:
        # In the order in which messages move, so that none is missed between two looks.
        is_routed = not tasks and not self._inlets.is_routing()
        is_dealt = self._tenants.have_dealt()
        return self._sessions.deliver() and is_routed and is_dealt

    async def until(self, done: Callable[[], bool]) -> None:
        while not done() and time.monotonic() < self._deadline:
            await asyncio.sleep(_POLL)


def _may_lack_data(client: Client) -> bool:
    """Those with a session have confirmed all that they will."""
    return not (client.reads or client.vault) and bool(
        client.link.unsent or client.link.unconfirmed
    )


def _is_flushed(client: Client, flush: int) -> bool:
    try:
        with contextlib.suppress(Closed, ConnectionLost):
            client.link.await_flush(flush, 0)
    except TimeoutError:
        return False
    return True
