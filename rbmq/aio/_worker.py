"""`rbmq.aio.Worker`."""

from functools import partial
from typing import Self

from rbmq._client import worker as blocking
from rbmq._client.job import Job
from rbmq._client.reading import Starts
from rbmq.aio._driver import Driver
from rocketbufs import Closed
from rocketnet._core import ConfigLike, Deadline, Doorbell


class Worker(Driver[blocking.Worker]):
    """`rbmq.Worker` for asyncio. A job's answers never wait, so they are not awaited."""

    def __init__(
        self,
        address: str,
        *patterns: str,
        log: str,
        group: str,
        where: str | None = None,
        start: Starts = "earliest",
        ordered: bool = False,
        max_attempts: int = 5,
        ack_timeout: float | None = None,
        config: ConfigLike = None,
        name: str | None = None,
        token: str | None = None,
        timeout: float | None = 10,
    ) -> None:
        join = blocking.request_to_join(group, ordered, max_attempts, ack_timeout)
        core, doorbell = blocking.Worker.__new__(blocking.Worker), Doorbell()
        core._configure(address, patterns, log, where, start, join, config, name, token, doorbell)
        super().__init__(core, doorbell, timeout)

    @property
    def expired(self) -> int:
        """How many jobs it has acknowledged unseen because their `ttl` was up."""
        return self._core.expired

    async def receive(self, timeout: float | None = None) -> Job:
        """The next job."""
        if not self._turn_is_spent() and (job := self._core._receive_now()) is not None:
            return job
        return await self._retry(partial(self._core.receive, 0), Deadline(timeout))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Job:
        if not self._turn_is_spent() and (job := self._core._receive_now()) is not None:
            return job
        try:
            return await self.receive()
        except Closed:
            raise StopAsyncIteration from None

    async def receive_many(
        self, max_messages: int | None = None, *, timeout: float | None = None
    ) -> list[Job]:
        """Wait for one job, then take those that have arrived, as a list."""
        attempt = partial(self._core.receive_many, max_messages, timeout=0)
        return await self._retry(attempt, Deadline(timeout))

    async def flush(self, timeout: float | None = None) -> None:
        """Wait until all its answers so far are on the broker's disk."""
        self._require_loop()
        await self._retry(partial(self._core._start_flush(), 0), Deadline(timeout))

    async def close(self, timeout: float | None = None) -> None:
        """End every wait and iteration, flush, and give its unanswered jobs to other workers.

        After `timeout`, or 10 s, it closes anyway, and raises if that leaves answers unstored.
        """
        await self._close(timeout)
