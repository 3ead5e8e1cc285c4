"""Drives a blocking client from an event loop.

Each call is tried with a timeout of 0, which takes effect whole or not at all. Between tries the
task waits for the client's doorbell, so a cancellation never finds a message half-way.
"""

import asyncio
import contextlib
import enum
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from types import TracebackType
from typing import Generic, Self, TypeVar

from rbmq._client.base import CUT_SHORT, GOODBYE_TIME, Client
from rbmq._client.session import Task, submit, withdraw
from rbmq.aio._turn import Turn
from rocketbufs import Closed, Error
from rocketnet._core import PATIENCE, Deadline, Doorbell, Mailbox, Timeout, UsageError, is_failure

_log = logging.getLogger("rbmq")
_Core = TypeVar("_Core", bound=Client)
_T = TypeVar("_T")
# No doorbell rings when a close runs out of patience.
_CLOSE_POLL = 0.1


class _State(enum.Enum):
    NEW = enum.auto()
    CONNECTING = enum.auto()
    LISTENING = enum.auto()
    CLOSED = enum.auto()


def wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class Driver(Generic[_Core]):
    """It belongs to the event loop that enters it."""

    def __init__(self, core: _Core, doorbell: Doorbell, timeout: float | None) -> None:
        Deadline(timeout)
        self._core = core
        self._doorbell = doorbell
        self._news: Mailbox | None = None
        self._timeout = timeout
        self._waiters: set[asyncio.Future[None]] = set()
        self._state = _State.NEW
        # Every call asks this first, so until there is a loop it stands in for a check of state.
        self._turn_is_spent: Callable[[], bool] = self._refuse

    @property
    def connected(self) -> bool:
        """Whether it has a connection to the broker at this moment."""
        return self._core.connected

    @property
    def reconnects(self) -> int:
        """How often it has lost its connection and made a new one."""
        return self._core.reconnects

    async def __aenter__(self) -> Self:
        if self._state is not _State.NEW:
            raise UsageError("this client has been connected or closed already; make a new one")
        self._state = _State.CONNECTING
        self._loop = asyncio.get_running_loop()
        self._core._start(self._timeout)
        try:
            await self._await_ready([self._core._session.ready])
            await self._await_ready(self._core._start_others())
            self._news = self._core._join_others()
        except BaseException:
            self._abandon()
            raise
        self._listen()
        return self

    async def _await_ready(self, futures: list[Future[None]]) -> None:
        for future in futures:
            await self._await(future)
        if not self._core._is_open():
            raise Closed("the client is closed")

    def _listen(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._doorbell.fileno(), self._on_doorbell)
        if self._news:
            self._loop.add_reader(self._news.fileno(), self._on_news, self._news)
        self._state = _State.LISTENING
        self._turn_is_spent = Turn(self._begin_turn).is_spent

    def _begin_turn(self, end: Callable[[], None]) -> None:
        """The loop is checked here and before each wait, which costs a message nothing."""
        if asyncio.get_running_loop() is self._loop:
            self._loop.call_soon(end)
        else:
            end()
            self._check_loop()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            await self._close(PATIENCE if is_failure(error) else None)
        except Error as loss:
            if error is None:
                raise
            _log.warning("%s", loss)

    async def _close(self, timeout: float | None) -> None:
        core = self._core
        if self._doorbell._inherited:
            return
        if self._state is not _State.LISTENING:
            self._abandon()
            return
        if self._loop.is_closed():
            # What it has queued is still to be delivered, and no other loop can do that.
            self._waiters.clear()
            self._listen()
        self._check_loop()
        deadline, cause = core._time_to_drain(Deadline(timeout)), None
        core._begin_closing_all()
        self._wake_all()
        try:
            await self._retry(lambda: core._drain_all(0), deadline, at_least_every=_CLOSE_POLL)
        except CUT_SHORT as error:
            cause = error
        finally:
            self._stop_listening()
            core._finish_close(cause)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(GOODBYE_TIME):
                for each in core._all:
                    await self._await(each._session.ended)

    def _abandon(self) -> None:
        self._core._let_all_go()
        self._doorbell.close()
        self._state = _State.CLOSED

    def _refuse(self) -> bool:
        if self._state is _State.CLOSED:
            raise Closed("the client is closed")
        raise Closed("the client is not connected; use it in `async with`")

    def _require_loop(self) -> None:
        self._check_loop()
        self._turn_is_spent()

    def _check_loop(self) -> None:
        if self._state is _State.LISTENING and asyncio.get_running_loop() is not self._loop:
            fate = "has ended with its asyncio.run" if self._loop.is_closed() else "is not this one"
            raise UsageError(
                f"{self._core._session.label} belongs to the event loop that entered it, which "
                f"{fate}; make a client in each loop"
            )

    def _stop_listening(self) -> None:
        if self._state is _State.LISTENING:
            self._state = _State.CLOSED
            self._loop.remove_reader(self._doorbell.fileno())
            if self._news:
                self._loop.remove_reader(self._news.fileno())
                self._news.close()
        self._doorbell.close()
        self._wake_all()

    def _on_doorbell(self) -> None:
        self._doorbell.answer()
        for waiter in self._waiters:
            wake(waiter)

    def _on_news(self, news: Mailbox) -> None:
        # Each shard has one notice, and the sessions share one. A flood must not keep it here.
        for _ in range(len(self._core._others) + 2):
            if news.poll() is None:
                break
        self._wake_all()

    def _wake_all(self) -> None:
        for waiter in self._waiters:
            wake(waiter)

    async def _run(self, tasks: Iterable[Task], timeout: float | None = None) -> None:
        self._require_loop()
        limit, futures = asyncio.timeout(timeout), submit(tasks)
        try:
            async with limit:
                for future in futures:
                    answer = asyncio.wrap_future(future, loop=self._loop)
                    await (answer if len(futures) == 1 else asyncio.shield(answer))
        except Timeout:
            raise  # The broker's own, which says more.
        except TimeoutError:
            raise self._core._unanswered() from None
        finally:
            withdraw(futures)

    async def _await(self, future: Future[None]) -> None:
        await asyncio.wrap_future(future, loop=self._loop)

    async def _sleep(self, waiter: asyncio.Future[None], timeout: float | None) -> None:
        timer = None if timeout is None else self._loop.call_later(timeout, wake, waiter)
        try:
            await waiter
        finally:
            if timer:
                timer.cancel()

    async def _retry(
        self,
        attempt: Callable[[], _T],
        deadline: Deadline,
        *,
        hopeful: bool = False,
        at_least_every: float | None = None,
    ) -> _T:
        self._check_loop()
        if self._turn_is_spent():
            await asyncio.sleep(0)
        # Arming ends a burst, so what is likely to succeed is tried without.
        if hopeful:
            with contextlib.suppress(Timeout):
                return attempt()
        while True:
            self._doorbell.arm()
            try:
                return attempt()
            except Timeout:
                if (left := deadline.left()) == 0:
                    raise
            waiter = self._loop.create_future()
            self._waiters.add(waiter)
            try:
                limits = left, at_least_every, self._core._looks_again_in()
                await self._sleep(waiter, min(filter(None, limits), default=None))
            finally:
                self._waiters.discard(waiter)
