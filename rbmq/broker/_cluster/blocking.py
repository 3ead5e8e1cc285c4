"""Calls that block, as seen from the event loop."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from rocketnet._core import Daemon, SystemRefusal

_T = TypeVar("_T")


def start_thread(run: Callable[[], object], name: str) -> Daemon:
    thread = Daemon(run, name)
    try:
        thread.start()
    except RuntimeError as error:
        raise SystemRefusal(f"cannot start a thread: {error}; check `ulimit -u`") from None
    return thread


async def in_thread(
    work: Callable[[], _T], name: str, discard: Callable[[_T], object] = lambda _: None
) -> _T:
    """If the waiter is cancelled, the work goes on, and its result goes to `discard`.

    The standard library's pools stop when the main thread ends, and a broker works on.
    """
    loop = asyncio.get_running_loop()
    future: asyncio.Future[_T] = loop.create_future()

    def succeed(result: _T) -> None:
        if future.cancelled():
            discard(result)
        else:
            future.set_result(result)

    def fail(error: Exception) -> None:
        if not future.cancelled():
            future.set_exception(error)

    def run() -> None:
        try:
            result = work()
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(fail, error)
            return
        try:
            loop.call_soon_threadsafe(succeed, result)
        except RuntimeError:
            discard(result)

    start_thread(run, name)
    try:
        return await future
    except asyncio.CancelledError:
        if not future.cancelled() and future.exception() is None:
            discard(future.result())
        raise
