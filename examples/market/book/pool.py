"""The demo's processes: some workers and a writer, which it can kill."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Event
from typing import Any

from examples.market.book.exchange import ORDERS, Exchange
from examples.market.book.worker import work
from examples.market.book.writer import write
from examples.market.processes import started

_SECONDS_WITHOUT_PROGRESS = 60


def _run(
    parent: Connection, role: Callable[[Exchange], None], exchange: Exchange, go: Event
) -> None:
    parent.send(os.getpid())
    go.wait()
    role(exchange)


class Pool(ExitStack):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__()
        self._exchange = exchange
        self._go = multiprocessing.get_context("spawn").Event()

    def start(self, workers: int) -> None:
        """They all begin as this returns, so a clock that starts then leaves out their imports."""
        self._admin = self.enter_context(self._exchange.admin())
        self._workers = [self._spawn(work) for _ in range(workers)]
        self._writer = self._spawn(write)
        self._go.set()

    def replace_a_worker(self) -> None:
        os.kill(self._workers.pop(0), signal.SIGKILL)
        self._workers.append(self._spawn(work))

    def replace_the_writer(self) -> None:
        os.kill(self._writer, signal.SIGKILL)
        self._writer = self._spawn(write)

    def await_jobs(self, count: int) -> dict[str, Any]:
        """Waits until so many are done, and returns the group's statistics."""
        done, since = 0, time.monotonic()
        while time.monotonic() < since + _SECONDS_WITHOUT_PROGRESS:
            (orders,) = (entry for entry in self._admin.logs() if entry["name"] == ORDERS)
            groups: list[dict[str, Any]] = orders["groups"]
            for group in (each for each in groups if each["name"] == self._exchange.name):
                if group["done"] >= count:
                    return group
                if group["done"] > done:
                    done, since = group["done"], time.monotonic()
            time.sleep(0.02)
        raise ChildProcessError("the workers have stopped matching")

    def finish_writing(self) -> None:
        os.kill(self._writer, signal.SIGKILL)
        write(self._exchange, to_end=True)

    def _spawn(self, role: Callable[[Exchange], None]) -> int:
        return int(self.enter_context(started(_run, role, self._exchange, self._go))())
