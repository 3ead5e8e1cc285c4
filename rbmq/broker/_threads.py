"""Threads for the broker's event loops, each of which needs one to itself."""

from asyncio import AbstractEventLoop
from collections.abc import Callable

from rocketnet._core import Daemon, greenlets


class LoopHost:
    """An event loop, and a thread for it that is the operating system's even under gevent."""

    def __init__(self, make_loop: Callable[[], AbstractEventLoop]) -> None:
        self._pool = None
        if greenlets.in_use():
            from gevent.threadpool import ThreadPool

            self._pool = ThreadPool(1)
        # gevent's selectors work only in the thread that made them.
        self.loop: AbstractEventLoop = (
            make_loop() if self._pool is None else self._pool.apply(make_loop)
        )

    def start(self, run: Callable[[], None], name: str) -> None:
        if self._pool is None:
            self._thread = Daemon(run, name)
            self._thread.start()
        else:
            self._running = self._pool.spawn(run)

    def join(self) -> None:
        if self._pool is None:
            self._thread.join()
        else:
            self._running.wait()
            self._pool.kill()
