"""`rbmq.aio.Publisher`."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from rbmq._client import publisher as blocking
from rbmq._wire.message import Message
from rbmq.aio._driver import Driver, wake
from rocketnet._core import ConfigLike, Deadline, Doorbell, Timeout

if TYPE_CHECKING:
    import pyarrow

    from rbmq._wire.arguments import BatchItem, Headers
    from rbmq._wire.rows import Rows
    from rocketnet._core import BytesLike

# So many messages, and what sends them from the one at an index on, without waiting.
_Chunk: TypeAlias = tuple[int, Callable[[int], None]]
_ROWS_AT_ONCE = 4096
_Item = TypeVar("_Item")


def _in_chunks(
    items: Iterable[_Item], publish: Callable[[Iterable[_Item]], None]
) -> Iterator[_Chunk]:
    def put(chunk: list[_Item], start: int) -> None:
        publish(chunk[start:])

    # This checks the arguments, even if there is nothing to send.
    is_text = issubclass(type(items), str | bytes | bytearray)
    publish(items if is_text else ())
    # Only a list's items are taken ahead: a generator may refill one object each time.
    size = _ROWS_AT_ONCE if isinstance(items, list | tuple) else 1
    rest = iter(items)
    while chunk := list(itertools.islice(rest, size)):
        yield len(chunk), partial(put, chunk)


class Publisher(Driver[blocking.Publisher]):
    """`rbmq.Publisher` for asyncio."""

    def __init__(
        self,
        address: str,
        *,
        config: ConfigLike = None,
        name: str | None = None,
        token: str | None = None,
        timeout: float | None = 10,
        give_up_after: float | None = None,
    ) -> None:
        core, doorbell = blocking.Publisher.__new__(blocking.Publisher), Doorbell()
        core._configure(address, config, name, token, give_up_after, doorbell)
        super().__init__(core, doorbell, timeout)
        self._publish_now = core._publish_now
        self._requests: dict[int, asyncio.Future[None]] = {}
        self._arrived: list[int] = []
        core._replies.arrived = self._arrived

    async def publish(
        self,
        topic: str,
        data: "BytesLike | str",
        headers: "Headers" = None,
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None:
        """Queue one message. Waits while the buffer is full; it leaves without a `flush`."""
        if not self._turn_is_spent():
            try:
                return self._publish_now(topic, data, headers, ttl, urgent)
            except Timeout:
                pass
        return await self._retry(
            partial(self._publish_now, topic, data, headers, ttl, urgent),
            Deadline(timeout),
            hopeful=True,
        )

    async def publish_many(
        self,
        topic: str,
        payloads: "Iterable[BytesLike | str]",
        headers: "Headers" = None,
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None:
        """Publish each payload. On any error, even a cancellation, `sent` is how many were."""
        publish = partial(
            self._core.publish_many, topic, headers=headers, timeout=0, ttl=ttl, urgent=urgent
        )
        await self._send_chunks(_in_chunks(payloads, publish), Deadline(timeout))

    async def publish_batch(
        self,
        messages: "Iterable[BatchItem]",
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None:
        """Publish each `(topic, data)` or `(topic, data, headers)`, as `publish_many` does."""
        publish = partial(self._core.publish_batch, timeout=0, ttl=ttl, urgent=urgent)
        await self._send_chunks(_in_chunks(messages, publish), Deadline(timeout))

    @contextlib.asynccontextmanager
    async def claim(
        self,
        topic: str,
        size: int,
        headers: "Headers" = None,
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> AsyncIterator[memoryview]:
        """For `async with`: a message to write in place, as `rbmq.Publisher.claim` gives."""
        claim = self._core._claim(topic, size, headers, 0, ttl, urgent)
        try:
            yield await self._retry(partial(claim._open, 0), Deadline(timeout), hopeful=True)
            await self._retry(partial(claim._publish, 0), Deadline(timeout), hopeful=True)
        finally:
            claim._close()

    async def publish_arrow(
        self,
        batch: "pyarrow.RecordBatch | pyarrow.Table",
        *,
        topic: str | None = None,
        header_columns: Iterable[str] = (),
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None:
        """Publish each row, as `rbmq.Publisher.publish_arrow` does."""
        core = self._core

        def put(rows: "Rows", first: int, start: int) -> None:
            core._put_rows(rows, topic, first + start, first + _ROWS_AT_ONCE, 0, False, ttl, urgent)

        def chunks() -> Iterator[_Chunk]:
            for rows in core._checked_rows(batch, topic, header_columns, ttl, urgent):
                for first in range(0, rows.count, _ROWS_AT_ONCE):
                    yield min(_ROWS_AT_ONCE, rows.count - first), partial(put, rows, first)

        await self._send_chunks(chunks(), Deadline(timeout))

    async def request(
        self,
        topic: str,
        data: "BytesLike | str",
        headers: "Headers" = None,
        *,
        timeout: float | None = 10,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> Message:
        """Publish a message that expects a reply, and return the first one."""
        deadline, replies = Deadline(timeout), self._core._replies
        token = replies.expect(topic)
        try:
            await self._retry(
                partial(self._core._send_request, token, topic, data, headers, 0, ttl, urgent),
                deadline,
            )
            waiter = self._requests[token] = self._loop.create_future()
            self._sort_replies()
            await self._sleep(waiter, deadline.left())
            return replies.collect(token, 0)
        finally:
            self._requests.pop(token, None)
            replies.forget(token)
            self._hand_out_replies()

    async def create_topic(
        self, topic: str, buffer_size: int | str | None = None, *, timeout: float | None = None
    ) -> None:
        """Give `topic` a buffer of its own, so that its back-pressure holds up no other topic."""
        deadline, core = Deadline(timeout), self._core
        await self._run([(core._session, core._job_for_topic(topic, buffer_size))], timeout)
        await self._retry(partial(core._dedicate, topic, core._topics[topic], 0), deadline)

    async def flush(self, timeout: float | None = None) -> None:
        """Wait until the broker has routed all that was published, and synced what logs keep."""
        self._require_loop()
        self._core._check_open()
        await self._retry(
            partial(self._core._await_marks, self._core._mark(), 0), Deadline(timeout)
        )

    async def close(self, timeout: float | None = None) -> None:
        """Flush, then close. After `timeout` it closes anyway, and says how much was not sent."""
        await self._close(timeout)

    async def _send_chunks(self, chunks: Iterator[_Chunk], deadline: Deadline) -> None:
        before = done = 0

        def attempt(send: Callable[[int], None]) -> None:
            nonlocal done
            try:
                send(done)
            except BaseException as error:
                done += getattr(error, "sent", 0)
                raise

        self._require_loop()
        try:
            for count, send in chunks:
                await self._retry(partial(attempt, send), deadline, hopeful=True)
                before, done = before + count, 0
        except BaseException as error:
            vars(error)["sent"] = before + done
            raise

    def _on_doorbell(self) -> None:
        super()._on_doorbell()
        if self._requests:
            self._sort_replies()

    def _sort_replies(self) -> None:
        self._doorbell.arm()
        self._core._replies.sort()
        self._hand_out_replies()
        if self._core._session.fault:
            self._wake_all()

    def _hand_out_replies(self) -> None:
        while self._arrived:
            if waiter := self._requests.get(self._arrived.pop()):
                wake(waiter)

    def _wake_all(self) -> None:
        super()._wake_all()
        for waiter in self._requests.values():
            wake(waiter)
