"""Ways for a task to wait, and to keep and end other tasks."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

_T = TypeVar("_T")


class Bell:
    """Wakes all who wait, so that they look again."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def ring(self, *_: object) -> None:
        self._event.set()
        self._event.clear()

    async def wait(self, timeout: float | None = None) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._event.wait()

    async def until(self, find: Callable[[], _T], timeout: float | None = None) -> _T:
        """What `find` gives, once that is true or the time is up."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not find():
                    await self._event.wait()
        return find()


async def to_the_end(work: Awaitable[_T]) -> _T:
    """A cancellation waits for it, so that what follows cannot overtake work on the disk."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.gather(task, return_exceptions=True)
        raise


class Tasks(set[asyncio.Task[Any]]):
    """Those that have yet to end. The loop alone would not keep them alive."""

    def spawn(self, work: Coroutine[None, None, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self.discard)
        return task


async def end_all(tasks: Iterable["asyncio.Task[Any] | None"]) -> None:
    """Cancels them, and waits until they have ended."""
    running = [each for each in tasks if each]
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
