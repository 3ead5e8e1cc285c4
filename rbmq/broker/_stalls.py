"""`max_stall`: cuts off a blocking subscriber that holds publishers back and frees nothing."""

import asyncio
import time
from collections.abc import Callable, Iterable

from rbmq.broker._client import Guest
from rbmq.broker._inlets import Inlets
from rbmq.broker._routing import Outlet


class StallWatch:
    """It looks only while some publisher is held, so an idle broker sleeps."""

    def __init__(
        self, max_stall: float, clients: Callable[[], Iterable[Guest]], inlets: Inlets
    ) -> None:
        self._max_stall = max_stall
        self._clients = clients
        self._inlets = inlets
        # By outlet: how far it had got, and since when.
        self._stuck: dict[int, tuple[int, float]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._timer is None:
            pause = min(self._max_stall / 10, 1)
            self._timer = asyncio.get_running_loop().call_later(pause, self._look)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _look(self) -> None:
        self._timer = None
        before, self._stuck = self._stuck, {}
        if holders := self._inlets.holders():
            for client in self._clients():
                for outlet in client.blocking_outlets():
                    self._judge(outlet, before.get(outlet.id), holders)
        if self._inlets.any_watched():
            self.start()

    def _judge(self, outlet: Outlet, before: tuple[int, float] | None, holders: set[int]) -> None:
        stats, now = outlet.stats(closely=True), time.monotonic()
        if not stats.full:
            return
        since = before[1] if before and before[0] == stats.progress else now
        self._stuck[outlet.id] = stats.progress, since
        if outlet.id in holders and now - since >= self._max_stall:
            outlet.evict()
