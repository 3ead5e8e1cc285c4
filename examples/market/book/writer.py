"""The writer: copies the outputs of the journal's entries to their logs, each exactly once.

A log cannot tell that two processes have published the same thing. So it is made to listen to one
only: every topic ends in the id of a writer, and a new writer changes the log to keep just its own.
What an earlier writer still publishes then goes nowhere, however late that is.
"""

import contextlib
import math
import secrets

import rbmq
from examples.market.book.exchange import Exchange
from examples.market.book.intake import is_symbol
from examples.market.book.journal import Entry, Journal
from examples.market.book.messages import OUTPUTS

NO_SYMBOL = "_"  # In the topic of a notice that an order's symbol is not valid.
# The bytes of entries between two checkpoints, unless the checkpoints are large themselves.
CHECKPOINT_EVERY = 8 * 2**20
_IDLE_SECONDS = 1


class Replaced(rbmq.Error):
    """Another writer has taken over."""


class Output:
    """An output log, which this takes from whichever writer had it."""

    def __init__(
        self, exchange: Exchange, admin: rbmq.Admin, publisher: rbmq.Publisher, kind: str, id: str
    ) -> None:
        self._exchange, self._admin, self._publisher = exchange, admin, publisher
        self._kind, self._id = kind, id
        self._topics = exchange.kept_topics(kind, id)
        self.ahead = 0  # How many of the outputs to come an earlier writer has stored.
        admin.update_log(exchange.log(kind), topics=self._topics)
        # Once the marker is on disk, so is all that the log took before, and readers see it.
        publisher.publish(exchange.topic("marker", kind, id), b"")
        publisher.flush()

    def resume(self, start: int) -> None:
        self.ahead = sum(1 for _ in self._exchange.read(self._kind, start))

    def write(self, entry: Entry) -> None:
        lines = entry.outputs[self._kind].splitlines()
        stored = min(self.ahead, len(lines))
        self.ahead -= stored
        symbol = entry.symbol if is_symbol(entry.symbol) else NO_SYMBOL
        topic = self._exchange.topic(self._kind, symbol, self._id)
        self._publisher.publish_many(topic, lines[stored:])

    def confirm(self) -> int:
        """Checks that the log has kept all that was written, and returns where that ends."""
        self._publisher.flush()
        end = self._exchange.end(self._admin, self._kind)
        # An id never comes back. So if the log is ours now, it was ours at every moment before.
        if set(self._exchange.entry(self._admin, self._kind)["topics"]) != set(self._topics):
            raise Replaced(f"another writer has taken {self._exchange.log(self._kind)!r} over")
        return end


def write(exchange: Exchange, *, to_end: bool = False) -> None:
    """Runs until the process is stopped, which is safe at any point, or it is `Replaced`.

    With `to_end`, it returns once the logs have all that the journal holds now.
    """
    with exchange.publisher() as publisher, exchange.admin(timeout=None) as admin:
        id = secrets.token_hex(6)
        outputs = {kind: Output(exchange, admin, publisher, kind, id) for kind in OUTPUTS}
        with contextlib.closing(Journal(exchange, admin)) as journal:
            for kind, output in outputs.items():
                output.resume(journal.ends_at_start.get(kind, 0))
            end = exchange.end(admin, "journal") if to_end else math.inf
            _copy(journal, end, outputs, publisher)


def _copy(
    journal: Journal, end: float, outputs: dict[str, Output], publisher: rbmq.Publisher
) -> None:
    def confirm() -> dict[str, int]:
        return {kind: output.confirm() for kind, output in outputs.items()}

    until_checkpoint = CHECKPOINT_EVERY
    while journal.position < end:
        try:
            for entry in journal.receive(_IDLE_SECONDS):
                for output in outputs.values():
                    output.write(entry)
                until_checkpoint -= len(entry.data) + sum(map(len, entry.outputs.values()))
        except TimeoutError:
            confirm()
        if until_checkpoint <= 0 and not any(output.ahead for output in outputs.values()):
            size = journal.save_checkpoint(publisher, confirm())
            until_checkpoint = max(CHECKPOINT_EVERY, 4 * size)
    confirm()
