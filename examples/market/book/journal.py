"""The journal: a log with an entry for each job, from which any process can rebuild any book.

A job can have several entries, since a worker can die after it has written one, or wake up and
write one long after another worker did. The first counts. A job is acknowledged only once it has
an entry, and its successor waits for that, so the entries that count are in the jobs' order.
"""

import logging
from collections.abc import Iterator

import msgspec
from msgspec import Struct

import rbmq
from examples.market.book.exchange import Exchange

_log = logging.getLogger(__name__)


class Entry(Struct, array_like=True):
    symbol: str
    offset: int  # Of the job, in the log of orders.
    outputs: dict[str, bytes]  # The lines for each output log.
    is_snapshot: bool
    data: bytes  # The book after the job, or else the job's orders.


class History(Struct, array_like=True):
    """What it takes to rebuild one book: its last snapshot, and the jobs since then by offset."""

    snapshot: bytes = b""
    snapshot_offset: int = -1
    jobs: list[tuple[int, bytes]] = []
    size_of_jobs: int = 0

    @property
    def offset(self) -> int:
        return self.jobs[-1][0] if self.jobs else self.snapshot_offset

    def add(self, entry: Entry) -> bool:
        """Returns whether it counts."""
        if entry.offset <= self.offset:
            return False
        if entry.is_snapshot:
            self.snapshot, self.snapshot_offset = entry.data, entry.offset
            self.jobs, self.size_of_jobs = [], 0
        else:
            self.jobs.append((entry.offset, entry.data))
            self.size_of_jobs += len(entry.data)
        return True


class Checkpoint(Struct, array_like=True):
    """All that the journal's entries before `position` have led to."""

    position: int = 0
    histories: dict[str, History] = {}
    ends: dict[str, int] = {}  # The offset at which each output log goes on from there.


_ENTRY = msgspec.msgpack.Decoder(Entry)


class Journal:
    """Follows the journal from its last checkpoint. It keeps bytes, and decodes no book."""

    def __init__(self, exchange: Exchange, admin: rbmq.Admin) -> None:
        self._exchange, self._admin = exchange, admin
        checkpoint = Checkpoint()
        if end := exchange.end(admin, "checkpoints"):
            with exchange.reader("checkpoints", end - 1) as reader:
                checkpoint = msgspec.msgpack.decode(reader.receive().data, type=Checkpoint)
        self.position, self._histories = checkpoint.position, checkpoint.histories
        self.ends_at_start = checkpoint.ends
        self._reader = exchange.reader("journal", self.position)

    def history(self, symbol: str) -> History:
        return self._histories.get(symbol) or History()

    def receive(self, timeout: float | None = None) -> Iterator[Entry]:
        """Waits for entries, and yields those that count."""
        for message in self._reader.receive_many(timeout=timeout):
            self.position += 1
            entry = _ENTRY.decode(message.data)
            if self._histories.setdefault(entry.symbol, History()).add(entry):
                yield entry

    def catch_up(self) -> None:
        """Afterwards it knows of every job that was acknowledged before the call."""
        end = self._exchange.end(self._admin, "journal")
        while self.position < end:
            for _ in self.receive():
                pass

    def save_checkpoint(self, publisher: rbmq.Publisher, ends: dict[str, int]) -> int:
        """Returns its size."""
        data = msgspec.msgpack.encode(Checkpoint(self.position, self._histories, ends))
        try:
            publisher.publish(self._exchange.topic("checkpoints"), data)
        except rbmq.MessageTooLarge as error:
            _log.warning("the books do not fit a checkpoint, so restarts get slower: %s", error)
        return len(data)

    def close(self) -> None:
        self._reader.close()
