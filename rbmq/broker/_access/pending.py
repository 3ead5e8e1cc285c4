"""Connections that have finished the link's handshake, and have yet to say hello."""

import asyncio
from collections.abc import Callable

from rbmq.broker._client import Client
from rocketnet._core import spare_descriptors


class PendingClients:
    """Each is expelled after `timeout`, heartbeats or not. Past a limit, the oldest go first."""

    def __init__(self, timeout: float, expel: Callable[[Client, str], None]) -> None:
        self._timeout = timeout
        self._expel = expel
        self._timers: dict[Client, asyncio.TimerHandle] = {}
        self.descriptors = 0

    def __len__(self) -> int:
        return len(self._timers)

    def __contains__(self, client: Client) -> bool:
        return client in self._timers

    def enter(self, client: Client) -> None:
        self._timers[client] = asyncio.get_running_loop().call_later(
            self._timeout, self._send_away, client, "it said no hello within peer_timeout"
        )
        self.descriptors += client.link.descriptors
        while self.descriptors > spare_descriptors():
            self._send_away(next(iter(self._timers)), "too many connections have said no hello")

    def leave(self, client: Client) -> None:
        if timer := self._timers.pop(client, None):
            timer.cancel()
            self.descriptors -= client.link.descriptors

    def close(self) -> None:
        for client in list(self._timers):
            self.leave(client)

    def _send_away(self, client: Client, reason: str) -> None:
        self._expel(client, reason)
        self.leave(client)
