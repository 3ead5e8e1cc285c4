"""`rbmq.aio.Subscriber`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Self, TypeVar

from rbmq._client import subscriber as blocking
from rbmq._client.gaps import Gap, OnGap, check_on_gap
from rbmq._client.reading import Committed, Ends, Starts
from rbmq._wire.message import Message
from rbmq._wire.protocol import OnSlow
from rbmq.aio._driver import Driver
from rocketbufs import Closed
from rocketnet._core import ConfigLike, Deadline, Doorbell

if TYPE_CHECKING:
    import pyarrow

_NO_DEADLINE = Deadline(None)
_T = TypeVar("_T")


class _AtGap(Exception):
    """Carries a gap out of the blocking core, to where its callback can be awaited."""


def _stop_at(gap: Gap) -> None:
    raise _AtGap(gap)


class Subscriber(Driver[blocking.Subscriber]):
    """`rbmq.Subscriber` for asyncio. `async for` yields messages until it is closed, or at `end`.

    `on_gap` may be a coroutine function.
    """

    def __init__(
        self,
        address: str,
        *patterns: str,
        group: str | None = None,
        where: str | None = None,
        on_slow: OnSlow | None = None,
        copy: bool = True,
        log: str | None = None,
        start: "Starts | None" = None,
        end: "Ends | None" = None,
        consumer: str | None = None,
        on_gap: OnGap | None = None,
        config: ConfigLike = None,
        name: str | None = None,
        token: str | None = None,
        timeout: float | None = 10,
    ) -> None:
        check_on_gap(on_gap, can_await=True)
        core, doorbell = blocking.Subscriber.__new__(blocking.Subscriber), Doorbell()
        core._configure(
            address, patterns, group, where, on_slow, copy, config, name, token, doorbell
        )
        core._choose_log(log, start, end, consumer)
        super().__init__(core, doorbell, timeout)
        if on_gap is not None:
            self._on_gap, core._gaps.callback = on_gap, _stop_at
        self._receive_now = core._receive_now
        self._receive_or_time_out = partial(core.receive, 0)

    @property
    def dropped(self) -> int:
        """How many messages it has missed under `on_slow="drop"` or "drop_oldest"."""
        return self._core.dropped

    @property
    def expired(self) -> int:
        """How many messages it has passed over because their `ttl` was up."""
        return self._core.expired

    async def subscribe(
        self, pattern: str, *, group: str | None = None, where: str | None = None
    ) -> None:
        """Add a pattern. Every later publish that matches it arrives, once."""
        await self._run(self._core._tasks_to_subscribe(pattern, group, where))

    async def unsubscribe(self, pattern: str) -> None:
        """Remove a pattern, with all its filters. What has arrived can still be received."""
        await self._run(self._core._tasks_to_unsubscribe(pattern))

    async def commit(self, message: Committed, *, timeout: float | None = None) -> None:
        """Have this consumer resume after that message, or offset. It is durable on return."""
        await self._run(self._core._tasks_to_commit(message), timeout)

    async def receive(self, timeout: float | None = None) -> Message:
        """The next message."""
        if not self._turn_is_spent() and (message := self._receive_now()) is not None:
            return message
        return await self._receive(self._receive_or_time_out, Deadline(timeout))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        if not self._turn_is_spent() and (message := self._receive_now()) is not None:
            return message
        return await self._receive(self._receive_or_time_out, _NO_DEADLINE, iterating=True)

    async def receive_many(
        self, max_messages: int | None = None, *, timeout: float | None = None
    ) -> list[Message]:
        """Wait for one message, then take those that have arrived, as a list."""
        attempt = partial(self._core.receive_many, max_messages, timeout=0)
        return await self._receive(attempt, Deadline(timeout))

    async def receive_arrow(
        self, max_messages: int | None = None, *, timeout: float | None = None
    ) -> "pyarrow.RecordBatch":
        """As `receive_many`, with the columns topic, value, headers, offset and timestamp."""
        attempt = partial(self._core.receive_arrow, max_messages, timeout=0)
        return await self._receive(attempt, Deadline(timeout))

    async def read_all(self, *, timeout: float | None = None) -> "pyarrow.Table":
        """All that is left before `end`, with the columns of `receive_arrow`.

        If it raises or is cancelled, the next `read_all` starts with the rows that it had received.
        """
        attempt, deadline = partial(self._core._gather, 0), Deadline(timeout)
        while (table := await self._receive(attempt, deadline)) is None:
            pass
        return table

    async def close(self) -> None:
        """End every wait and iteration, send its replies, and drop what was not received."""
        await self._close(None)

    async def _receive(
        self, attempt: Callable[[], _T], deadline: Deadline, *, iterating: bool = False
    ) -> _T:
        while True:
            try:
                return await self._retry(attempt, deadline)
            except _AtGap as stop:
                (gap,) = stop.args
            except (Closed, EOFError):
                if iterating:
                    raise StopAsyncIteration from None
                raise
            if inspect.isawaitable(result := self._on_gap(gap)):
                await result
