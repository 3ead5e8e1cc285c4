"""Runs the control plane on uvloop, in a thread."""

import asyncio
import contextlib
import threading
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

import uvloop

from rbmq.broker._server import Server
from rocketbufs import Closed


class LoopThread:
    """`owner` stays alive for as long as the thread serves."""

    def __init__(self, server: Server, owner: object) -> None:
        self._loop = uvloop.new_event_loop()
        self._server = server
        self._stopping = asyncio.Event()
        self._ended: Future[Any] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(owner,), name="rbmq-broker", daemon=True
        )
        self._thread.start()

    def stats(self) -> dict[str, Any]:
        answer: Future[dict[str, Any]] = Future()
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(lambda: answer.set_result(self._server.stats()))
        wait([answer, self._ended], return_when=FIRST_COMPLETED)
        if not answer.done():
            raise Closed("the broker is closed")
        return answer.result()

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def _run(self, owner: object) -> None:
        try:
            self._loop.run_until_complete(self._server.serve(self._stopping))
        finally:
            self._loop.close()
            self._ended.set_result(None)
