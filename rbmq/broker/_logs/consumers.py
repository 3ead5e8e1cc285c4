"""A log's named consumers, in an SQLite file beside its messages."""

import contextlib
import sqlite3
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rbmq._wire.errors import LogError

_MOST_CONSUMERS = 100_000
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
    """The client that took the name last."""
    owner: str | None
    """The first user that took it. None while the broker has had no users."""
    time: int = 0
    """Until it commits, the time at which it starts, if `offset` does not settle that."""
    epoch: str | None = None
    """That of the message before `offset`."""


class Consumers:
    """The constructor, `write` and `close` wait for the disk, on one thread at a time."""

    def __init__(self, path: Path) -> None:
        self.by_name: dict[str, Consumer] = {}
        self._path = path
        self._database: sqlite3.Connection | None = None
        self._version = 0
        if path.exists():
            with self._opened() as database:
                rows = database.execute("SELECT * FROM consumers") if self._version else ()
                self.by_name = {name: Consumer(*rest) for name, *rest in rows}

    def check_room(self, name: str) -> None:
        if name not in self.by_name and len(self.by_name) >= _MOST_CONSUMERS:
            raise LogError(f"a log has at most {_MOST_CONSUMERS:,} consumers; use a name again")

    def write(self, consumers: Mapping[str, Consumer]) -> None:
        """It leaves `by_name` to its caller. Only a write upgrades, so a full disk can be read."""
        with self._opened() as database:
            if steps := ";".join(_STEPS[self._version :]):
                database.executescript(
                    f"BEGIN; {steps}; PRAGMA user_version = {len(_STEPS)}; COMMIT"
                )
                self._version = len(_STEPS)
            rows = [(name, *each) for name, each in consumers.items()]
            database.execute("BEGIN")
            database.executemany("REPLACE INTO consumers VALUES (?, ?, ?, ?, ?, ?)", rows)
            database.execute("COMMIT")

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._database is None:
                self._database = sqlite3.connect(
                    self._path, isolation_level=None, check_same_thread=False
                )
                self._prepare(self._database)
            yield self._database
        except (sqlite3.Error, LogError) as error:
            self.close()
            raise LogError(f"cannot use {self._path}: {error}") from None

    def _prepare(self, database: sqlite3.Connection) -> None:
        # The directory's lock keeps others out, so the write-ahead log needs no shared memory.
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        (self._version,) = database.execute("PRAGMA user_version").fetchone()
        if self._version > len(_STEPS):
            raise LogError(
                f"it has format version {self._version}, and this broker reads up to version "
                f"{len(_STEPS)}; upgrade RocketBufs"
            )
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
