"""The broker's statistics at intervals, through outages and restarts."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import rbmq
from rbmq.cli._top.rates import Entry, rates_between

_TIMEOUT = 5


class Sample(NamedTuple):
    time: datetime
    address: str
    stats: Entry | None = None
    rates: Entry | None = None
    """None also where the sample before is missing, or may be of another broker."""
    error: str | None = None


class _Reading(NamedTuple):
    stats: Entry
    moment: float
    reconnects: int


class Sampler:
    def __init__(self, address: str, config: str | None, token: str | None) -> None:
        self._address = address
        self._connect = partial(rbmq.Admin, address, config=config, token=token, timeout=_TIMEOUT)
        self._admin = self._connect()
        self._last: _Reading | None = None
        self._answered = time.monotonic()

    def every(self, seconds: float) -> Iterator[Sample]:
        while True:
            time.sleep(seconds)
            yield self.take()

    def take(self) -> Sample:
        last, self._last = self._last, None
        if not self._admin.connected:
            # A call would wait for the broker. A new client says at once whether it is back, and
            # raises if it now refuses this user.
            self._admin.close()
            try:
                self._admin, last = self._connect(), None
            except (rbmq.ConnectionLost, TimeoutError):
                return self._missed("the broker is away")
        reconnects = self._admin.reconnects
        try:
            stats = self._admin.stats()
        except TimeoutError:
            return self._missed("the broker does not answer")
        self._answered = time.monotonic()
        self._last = _Reading(stats, self._answered, reconnects)
        rates = None
        # A broker that has restarted counts from 0, and gives the same ids to other clients.
        if last and last.reconnects == self._admin.reconnects:
            rates = rates_between(last.stats, stats, self._answered - last.moment)
        return Sample(datetime.now(UTC), self._address, stats, rates)

    def close(self) -> None:
        self._admin.close()

    def _missed(self, why: str) -> Sample:
        error = f"{why}; it last answered {time.monotonic() - self._answered:.0f} s ago"
        return Sample(datetime.now(UTC), self._address, error=error)
