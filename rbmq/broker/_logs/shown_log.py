"""One shard, as far as any copy of it can serve: to readers that have no consumer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rbmq._wire.errors import LogError
from rbmq._wire.history import History
from rbmq._wire.log_settings import LogSettings
from rbmq._wire.patterns import overlap, summary_of
from rbmq._wire.protocol import Ok, Read
from rbmq.broker._client import Client
from rbmq.broker._logs.disk import DataDir, Place
from rbmq.broker._logs.former_topics import FormerTopics
from rbmq.broker._logs.journal import LEADER_IS_CHANGING
from rbmq.broker._logs.log import Log
from rbmq.broker._logs.starts import find_start
from rocketbufs import ConnectionLost, Error
from rocketnet._core import UsageError


class ShownLog:
    """Making it and `close` wait for the disk. The rest runs on the loop."""

    is_leader = False

    def __init__(
        self, place: Place, settings: LogSettings, log: Log, history: History, disk: DataDir
    ) -> None:
        self.name, self.shard, self.folder = place
        self.settings, self.log, self.history = settings, log, history
        self.former = FormerTopics(self.folder, log.stats().next_offset)
        self.once_kept: tuple[str, ...] = ()
        """In a cluster, the patterns that etcd knows the log to have given up."""
        self._disk = disk
        self._readers: dict[Client, str | None] = {}
        self._visitors: set[Client] = set()
        self._on_close: list[Callable[[], None]] = []
        self._gone: str | None = None

    def apply(self, settings: LogSettings) -> None:
        """Puts them into effect. It needs no loop."""
        self.settings = settings
        self._limit(settings)

    def _limit(self, settings: LogSettings) -> None:
        self.log.set_limits(settings.max_age, settings.max_size)

    def extent(self) -> dict[str, Any]:
        stats = self.log.stats()
        return {
            "name": self.name,
            "shard": self.shard,
            "id": self.log.id,
            "first_offset": stats.first_offset,
            "next_offset": stats.next_offset,
            "bytes": stats.size,
        }

    def check_patterns(self, patterns: Sequence[str]) -> None:
        """Refuses them if all that they could do is wait for ever."""
        topics = [*self.settings.topics, *self.once_kept]
        topics += self.former.since(self.log.stats().first_offset)
        if patterns and not any(overlap(each, topic) for each in patterns for topic in topics):
            raise LogError(
                f"nothing in the log {self.name!r} can match {summary_of(patterns)}: "
                f"it keeps {summary_of(self.settings.topics)}"
            )

    def check_later_pattern(self, client: Client, pattern: str) -> None:
        """The patterns with which a reader starts are checked together, by `read`."""
        if client in self._readers:
            self.check_patterns([pattern])

    async def read(self, client: Client, request: Read) -> Ok:
        self._check_read(client, request)
        if request.consumer is not None:
            raise UsageError("only a log's leader keeps its consumers")
        return await self._start(client, request)

    def visit(self, client: Client) -> None:
        """Its connection ends when this copy retires, so that it finds the log again."""
        self._check_kept()
        self._visitors.add(client)

    def forget(self, client: Client) -> None:
        self._readers.pop(client, None)
        self._visitors.discard(client)

    def on_close(self, callback: Callable[[], None]) -> None:
        self._on_close.append(callback)

    async def dismiss_readers(self) -> None:
        self._gone = f"the log {self.name!r} has been deleted"
        self._visitors.clear()
        for client in self._readers:
            if client.outlet:
                client.outlet.stop_reading(self._gone)

    async def retire(self) -> None:
        """Before `close`, in a broker that goes on."""
        self._gone = self._gone or LEADER_IS_CHANGING
        while self._visitors:
            self._visitors.pop().link.close(LEADER_IS_CHANGING)
        while self._on_close:
            self._on_close.pop()()

    def close(self) -> None:
        self.log.close()

    def _check_read(self, client: Client, request: Read) -> None:
        if request.log_id not in (None, self.log.id):
            raise LogError(f"the log {self.name!r} has been deleted, and this one is new")
        if request.again != (client in self._readers) or (
            request.again and (request.log_id is None or request.consumer != self._readers[client])
        ):
            raise UsageError("a reading starts once, and `again` must name its log and consumer")
        self.check_patterns(client.outlet.patterns if client.outlet else ())

    async def _start(self, client: Client, request: Read) -> Ok:
        until, until_time = await self._find_end(request)
        start, time = await find_start(self.log, self._disk, request.offset, request.time)
        self._check_kept()
        if client.outlet is None:
            raise LogError("the reader has gone")
        sent = (start or 0) if request.received is None else request.received
        client.outlet.read_log(self.log, start, time, until, until_time, request.reads_on, sent)
        self._readers[client] = request.consumer
        found = None if until == request.until else until
        return Ok(offset=start, time=time, log_id=self.log.id, until=found)

    async def _find_end(self, request: Read) -> tuple[int | None, int]:
        """The offset at which a reading ends, or else the time, if that has yet to come."""
        if isinstance(request.until, str):
            return self.log.stats().next_offset, 0
        if request.until is not None or not request.until_time:
            return request.until, 0
        if request.time >= request.until_time:
            return 0, 0
        until, time = await self._disk.wait_for(partial(self.log.find_time, request.until_time))
        if until is None:  # Retention has removed all that was before it.
            return self.log.stats().first_offset, 0
        return (None, time) if time else (until, 0)

    def _check_kept(self) -> None:
        if self._gone:
            kind: type[Error] = ConnectionLost if self._gone == LEADER_IS_CHANGING else LogError
            raise kind(self._gone)
