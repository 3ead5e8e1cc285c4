"""The broker's statistics at intervals, through outages and restarts."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from typing import NamedTuple

import rbmq
from rbmq.cli._options import ONE_TRY
from rbmq.cli._signals import GLANCE
from rbmq.cli._top.rates import Entry, rates_between
from rocketnet._core import Deadline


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
        self._admin = rbmq.Admin(address, config=config, token=token, timeout=ONE_TRY)
        self._background = ThreadPoolExecutor(1)
        self._probe: Future[Entry] | None = None
        self._last: _Reading | None = None
        self._answered = time.monotonic()

    def every(self, seconds: float) -> Iterator[Sample]:
        while True:
            interval = Deadline(seconds)
            while left := interval.left():
                time.sleep(min(left, GLANCE))
            yield self.take()

    def take(self) -> Sample:
        last, self._last = self._last, None
        reconnects = self._admin.reconnects
        if not self._admin.connected:
            self._raise_if_refused()
            return self._missed("the broker is away")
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
        return Sample(datetime.now(UTC), _address_in(stats) or self._address, stats, rates)

    def close(self) -> None:
        self._admin.close()
        self._background.shutdown()

    def _raise_if_refused(self) -> None:
        """Only a call tells whether the admin has given up, and a call may wait for the broker."""
        if self._probe and not self._probe.done():
            return
        if self._probe:
            with contextlib.suppress(TimeoutError):
                self._probe.result()
        self._probe = self._background.submit(self._admin.stats)

    def _missed(self, why: str) -> Sample:
        error = f"{why}; it last answered {time.monotonic() - self._answered:.0f} s ago"
        return Sample(datetime.now(UTC), self._address, error=error)


def _address_in(stats: Entry) -> str | None:
    """In a cluster, that of the broker which has answered: the admin moves on if its own goes."""
    cluster = stats.get("cluster", {"brokers": []})
    return next((b["address"] for b in cluster["brokers"] if b["id"] == cluster["id"]), None)
