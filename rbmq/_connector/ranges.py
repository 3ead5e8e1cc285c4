"""Finds out which offsets a log has, reads a fixed range of them, and says how far that has got."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rbmq._client.admin import Admin
from rbmq._client.channel import Channel
from rbmq._client.reading import End, Reading, Start
from rbmq._client.subscriber import Subscriber
from rbmq._wire.admin_requests import Query
from rbmq._wire.protocol import Commit
from rbmq._wire.rows import Columns
from rocketnet._core import ConfigLike

if TYPE_CHECKING:
    import pyarrow

# Larger batches fall out of the processor's cache on their way to Spark.
_BATCH_ROWS = 10_000
_LONG_AGO = -(1 << 62)
_Batch = TypeVar("_Batch")


def _to_the_end(receive: Callable[[], _Batch]) -> Iterator[_Batch]:
    with contextlib.suppress(EOFError):
        while True:
            yield receive()


class LogOffsets(Admin):
    @property
    def addresses(self) -> str:
        """Those that it was given, and then those of all the brokers of a cluster."""
        return str(self._session.brokers)

    def extents(self, log: str | None = None) -> list[dict[str, Any]]:
        """The name, id, offsets, bytes and epochs of each shard that its user may read.

        With `log`, it waits for the leader of no other log, and may leave the others out.
        """
        extents: list[dict[str, Any]] = self._fetch(Query("extents", log), self._timeout)[1]
        return extents


class RangeReader(Subscriber):
    """A subscriber to one shard, with an `end`, `until`, that another process has chosen.

    With `log_id`, it refuses a log that has been deleted and made again, and with `epoch` one
    that has gone back from the place at `until`. It gives up on a broker that has been gone for
    `patience` seconds. With `keeps_expired`, it is given messages whatever their `ttl`.
    """

    def __init__(
        self,
        address: str,
        patterns: Iterable[str],
        log: str,
        start: Start,
        until: End,
        *,
        patience: float,
        shard: int = 0,
        where: str | None = None,
        log_id: str | None = None,
        epoch: str | None = None,
        keeps_expired: bool = False,
        config: ConfigLike = None,
        token: str | None = None,
    ) -> None:
        self._configure(address, patterns, None, where, "block", True, config, None, token, None)
        self._keeps_expired, self.skew = keeps_expired, 0
        """By how many microseconds the broker's clock is surely ahead of this machine's."""
        self._reading = Reading(log, start, None, until, epoch)
        self._reading.request.log_id, self._hello.log = log_id, log
        self._hello.shard, self._reads_one_shard = shard, True
        self._connect(patience)
        self._session.limit_patience(patience)

    @property
    def end(self) -> int | None:
        """As an offset. None if it is a time before which the shard may yet get a message."""
        assert self._reading is not None
        return until if isinstance(until := self._reading.request.until, int) else None

    def records(self) -> Iterator[Columns]:
        """As `batches`, with the headers still encoded."""
        return _to_the_end(partial(self._receive_columns, _BATCH_ROWS, None))

    def batches(self) -> "Iterator[pyarrow.RecordBatch]":
        """All of the range. An error, and never silence, says that some of it is missing."""
        return _to_the_end(partial(self.receive_arrow, _BATCH_ROWS))

    def _skew_in(self, channel: Channel) -> int:
        self.skew = channel.skew
        return _LONG_AGO if self._keeps_expired else channel.skew


class ConsumerPlace(Subscriber):
    """Holds a consumer's name in one shard, for a program that reads it by other means.

    It has no pattern, so it is sent nothing, and the place moves only when it is told to. A new
    consumer starts at the oldest message.
    """

    def __init__(
        self,
        address: str,
        log: str,
        consumer: str,
        *,
        patience: float,
        shard: int = 0,
        config: ConfigLike = None,
        token: str | None = None,
    ) -> None:
        self._patience = patience
        self._moved_to: int | None = None
        self._configure(address, (), None, None, "block", True, config, consumer, token, None)
        # What retention has removed is for those who read to find.
        self._gaps.callback = lambda _: None
        self._choose_log(log, "earliest", None, consumer)
        self._hello.shard, self._reads_one_shard = shard, True
        self._connect(patience)

    def move_to(self, offset: int) -> None:
        """In either direction. It is durable on return."""
        if offset != self._moved_to:
            self._run(lambda channel: channel.call([Commit(offset)]), self._patience)
            self._moved_to = offset
