"""Keeps a lease in etcd alive."""

import asyncio
import math
import threading
import time

from rbmq.broker._cluster.blocking import start_thread
from rbmq.broker._cluster.etcd import Etcd
from rbmq.broker._cluster.settings import ClusterSettings
from rocketbufs import Error

_RETRY = 0.1


class Renewal:
    """It has a thread and a connection of its own, so a busy event loop costs no lease.

    A loop that is stuck for `patience` seconds does: that broker serves nobody.
    """

    def __init__(self, settings: ClusterSettings, patience: float) -> None:
        self.lease_id = 0
        self._etcd = Etcd(settings)
        # Two addresses may each be silent for a quarter of the lease, and the third is in time.
        self._interval, self._timeout = settings.lease / 6, settings.lease / 4
        self._patience = max(patience, settings.lease)
        self._lease = settings.lease
        self._last_renewal, self._last_gap = time.monotonic(), -math.inf
        self._stopped = threading.Event()
        self._beat()
        start_thread(self._run, "rbmq-lease")

    @property
    def is_steady(self) -> bool:
        """Whether etcd has answered for so long that any other broker could have renewed too."""
        now = time.monotonic()
        return now - self._last_renewal < self._lease / 2 and now - self._last_gap > self._lease

    def stop(self) -> None:
        self._timer.cancel()
        self._stopped.set()
        self._etcd.close()

    def _beat(self) -> None:
        self._last_beat = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(self._interval, self._beat)

    def _run(self) -> None:
        pause = self._interval
        while not self._stopped.wait(pause):
            pause = self._interval
            if self.lease_id and time.monotonic() - self._last_beat < self._patience:
                try:
                    self._renew()
                except Error:  # The registry reports it.
                    pause = _RETRY

    def _renew(self) -> None:
        if self._etcd.call("LeaseKeepAlive", self._timeout, ID=self.lease_id).TTL > 0:
            now = time.monotonic()
            if now - self._last_renewal >= self._lease / 2:
                self._last_gap = now
            self._last_renewal = now
