"""A worker: matches messages of orders, and writes what came of each to the journal."""

import bisect
import contextlib
from collections.abc import Iterator

import msgspec

import rbmq
from examples.market.book.exchange import ORDERS, Exchange
from examples.market.book.intake import submit
from examples.market.book.journal import Entry, History, Journal
from examples.market.book.matching import Book
from examples.market.book.messages import OUTPUTS, to_lines

# The most that a queue allows. A job that died would leave its orders out of the book.
_ATTEMPTS = 1_000_000
_IDLE_SECONDS = 1


class Books:
    """A worker's copies. The queue gives a symbol's next job to any worker, so they fall behind."""

    def __init__(self) -> None:
        self._copies: dict[str, tuple[int, Book]] = {}  # Each with the offset of its last job.

    def match(self, symbol: str, offset: int, data: bytes, history: History) -> Entry:
        book = self.up_to_date(symbol, history)
        results = submit(book, symbol, offset, data)
        self._copies[symbol] = offset, book
        outputs = {kind: to_lines(getattr(results, kind)) for kind in OUTPUTS}
        # Snapshots then cost about as much as the orders, and catching up as much as a snapshot.
        if history.size_of_jobs + len(data) >= len(history.snapshot):
            return Entry(symbol, offset, outputs, True, book.snapshot())
        return Entry(symbol, offset, outputs, False, data)

    def up_to_date(self, symbol: str, history: History) -> Book:
        if not history.snapshot:
            return Book()
        offset, book = self._copies.pop(symbol, (-1, None))
        # A copy is ahead if the queue has given this worker the same job twice.
        if book is None or not history.snapshot_offset <= offset <= history.offset:
            offset, book = history.snapshot_offset, Book.restored(history.snapshot)
        first = bisect.bisect_right(history.jobs, offset, key=lambda job: job[0])
        for missed, data in history.jobs[first:]:
            submit(book, symbol, missed, data)
        return book


def work(exchange: Exchange) -> None:
    """Runs until the process is stopped, which is safe at any point."""
    books = Books()
    with (
        exchange.publisher() as publisher,
        exchange.admin(timeout=None) as admin,
        contextlib.closing(Journal(exchange, admin)) as journal,
        rbmq.Worker(
            exchange.address,
            f"{ORDERS}.>",
            log=ORDERS,
            group=exchange.name,
            ordered=True,
            max_attempts=_ATTEMPTS,
            config=exchange.config,
        ) as worker,
    ):
        while True:
            try:
                jobs = worker.receive_many(timeout=_IDLE_SECONDS)
            except TimeoutError:
                jobs = []
            journal.catch_up()
            # Sent together, the entries share one disk sync.
            entries = [msgspec.msgpack.encode(each) for each in _match(jobs, books, journal)]
            publisher.publish_many(exchange.topic("journal"), entries)
            publisher.flush()
            for job in jobs:
                job.ack()


def _match(jobs: list[rbmq.Job], books: Books, journal: Journal) -> Iterator[Entry]:
    """Passes over a job that the journal already has, from an earlier attempt."""
    for job in jobs:
        assert job.offset is not None
        symbol = job.topic.removeprefix(f"{ORDERS}.")
        if job.offset > (history := journal.history(symbol)).offset:
            yield books.match(symbol, job.offset, job.data, history)
