"""A log's named consumers, in an SQLite file beside its messages."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from rbmq._wire.errors import LogError
from rbmq.broker._logs.database import Databases

_MOST_CONSUMERS = 100_000
# Of deleted consumers, whose last readers may yet come back.
_MOST_REMEMBERED = 10_000
# In place of a holder, so that no reader has the name any more.
RESET, _DELETED = "reset", "deleted"
# Each makes the next version from the one before.
_STEPS = (
    """CREATE TABLE consumers (
        name TEXT PRIMARY KEY, next_offset INTEGER, holder TEXT NOT NULL, owner TEXT
    ) WITHOUT ROWID""",
    """ALTER TABLE consumers ADD time INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE consumers ADD epoch TEXT""",
)


class Consumer(NamedTuple):
    offset: int | None
    """Where it resumes. Version 1 stored none before the first commit."""
    holder: str
    """The client that took the name last, or `RESET`."""
    owner: str | None
    """The first user that took it. None while the broker has had no users."""
    time: int = 0
    """Until it commits, the time at which it starts, if `offset` does not settle that."""
    epoch: str | None = None
    """That of the message before `offset`."""


class Consumers:
    """The constructor, `write`, `delete` and `copy_to` wait for the disk, in turn."""

    def __init__(self, databases: Databases) -> None:
        self._database = databases.open("consumers.db", _STEPS)
        rows = self._database.select("SELECT * FROM consumers")
        stored = {name: Consumer(*rest) for name, *rest in rows}
        self.by_name = {name: each for name, each in stored.items() if each.holder != _DELETED}
        deleted = stored.keys() - self.by_name.keys()
        self._deleted = dict.fromkeys(sorted(deleted, key=lambda name: stored[name].time))

    def holder_of(self, name: str) -> str | None:
        if name in self.by_name:
            return self.by_name[name].holder
        return _DELETED if name in self._deleted else None

    def why_lost(self, name: str) -> str:
        """For a reader that is no longer the holder."""
        if (holder := self.holder_of(name)) == _DELETED:
            return f"the consumer {name!r} has been deleted"
        if holder == RESET:
            return f"the consumer {name!r} has been reset; a new reader starts at its new position"
        return f"another reader has taken over the consumer {name!r}; give each a name of its own"

    def check_room(self, name: str) -> None:
        if name not in self.by_name and len(self.by_name) >= _MOST_CONSUMERS:
            raise LogError(
                f"a log has at most {_MOST_CONSUMERS:,} consumers; delete those not in use"
            )

    def write(self, consumers: Mapping[str, Consumer]) -> None:
        """`note` is to follow, unless `by_name` has them."""
        rows = [(name, *each) for name, each in consumers.items()]
        with self._database.changing() as database:
            database.executemany("REPLACE INTO consumers VALUES (?, ?, ?, ?, ?, ?)", rows)

    def note(self, name: str, consumer: Consumer) -> None:
        self.by_name[name] = consumer
        self._deleted.pop(name, None)

    def delete(self, name: str) -> None:
        """`note_deleted` is to follow."""
        with self._database.changing() as database:
            database.execute(
                "REPLACE INTO consumers VALUES (?, NULL, ?, NULL, ?, NULL)",
                (name, _DELETED, time.time_ns() // 1000),
            )
            database.execute("DELETE FROM consumers WHERE name = ?", (self._next_forgotten(),))

    def note_deleted(self, name: str) -> None:
        if (oldest := self._next_forgotten()) is not None:
            del self._deleted[oldest]
        del self.by_name[name]
        self._deleted[name] = None

    def _next_forgotten(self) -> str | None:
        return next(iter(self._deleted)) if len(self._deleted) >= _MOST_REMEMBERED else None

    def copy_to(self, folder: Path) -> None:
        self._database.copy_to(folder)
