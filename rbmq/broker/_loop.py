"""Runs the control plane on uvloop, in a thread."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, TypeVar

from rbmq.broker._access.reloading import Revision
from rbmq.broker._server import Server
from rbmq.broker._threads import LoopHost
from rocketbufs import Closed
from rocketnet._core import greenlets

_Answer = TypeVar("_Answer")


def _kind_of_loop() -> Callable[[], asyncio.AbstractEventLoop]:
    # Under gevent, the threads that the loop starts are greenlets, which uvloop would starve.
    if not greenlets.in_use():
        # It imports the standard thread pool, which cannot be once the main thread has ended.
        with contextlib.suppress(RuntimeError):
            import uvloop

            return uvloop.new_event_loop
    return asyncio.SelectorEventLoop


class LoopThread:
    """`owner` stays alive for as long as the thread serves. The server is then the thread's."""

    def __init__(self, server: Server, owner: object) -> None:
        self.is_stopping = False
        self._host = LoopHost(_kind_of_loop())
        self._loop = self._host.loop
        self._server = server
        self._stopping = asyncio.Event()
        self._ended: Future[Any] = Future()
        self._ready: Future[Any] = Future()
        self._host.start(lambda: self._run(owner), "rbmq-broker")

    def await_ready(self) -> None:
        """Raises what has kept the server from starting."""
        try:
            self._ready.result()
        except BaseException:
            self.stop()
            raise

    def ask(self, question: Callable[[Server], _Answer]) -> Future[_Answer]:
        """Calls it on the loop. One that has ended never answers."""
        answer: Future[_Answer] = Future()
        answer.set_running_or_notify_cancel()

        def reply() -> None:
            try:
                answer.set_result(question(self._server))
            except Exception as error:
                answer.set_exception(error)

        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(reply)
        return answer

    def stats(self) -> dict[str, Any]:
        return self._result_of(self.ask(Server.stats))

    def reload(self, revision: Revision) -> None:
        self._result_of(self._result_of(self.ask(lambda server: server.reload(revision))))

    def _result_of(self, answer: Future[_Answer]) -> _Answer:
        wait([answer, self._ended], return_when=FIRST_COMPLETED)
        if not answer.done():
            raise Closed("the broker is closed")
        return answer.result()

    def stop(self) -> None:
        self.is_stopping = True
        with contextlib.suppress(RuntimeError):  # The loop has closed already.
            self._loop.call_soon_threadsafe(self._stopping.set)
        self._host.join()

    def _run(self, owner: object) -> None:
        try:
            on_ready = partial(self._ready.set_result, None)
            self._loop.run_until_complete(self._server.serve(self._stopping, on_ready))
        except BaseException as error:
            if self._ready.done():
                raise
            self._ready.set_exception(error)
        finally:
            self._loop.close()
            self._ended.set_result(None)
