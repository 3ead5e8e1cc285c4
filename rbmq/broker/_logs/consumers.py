"""A log's named consumers, in an SQLite file beside its messages."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rbmq._wire.errors import LogError

_VERSION = 1
_MOST_CONSUMERS = 100_000


class Consumer(NamedTuple):
    offset: int | None
    """Where it resumes, if it has committed."""
    holder: str
    """The client that took the name last."""
    owner: str | None
    """The first user that took it. None while the broker has had no users."""


class Consumers:
    """One thread at a time calls it. `save` waits for the disk."""

    def __init__(self, path: Path) -> None:
        self.by_name: dict[str, Consumer] = {}
        self._path = path
        self._database: sqlite3.Connection | None = None
        if path.exists():
            with self._opened() as database:
                rows = database.execute("SELECT name, next_offset, holder, owner FROM consumers")
                self.by_name = {name: Consumer(*rest) for name, *rest in rows}

    def save(self, name: str, consumer: Consumer) -> None:
        if name not in self.by_name and len(self.by_name) >= _MOST_CONSUMERS:
            raise LogError(f"a log has at most {_MOST_CONSUMERS:,} consumers; use a name again")
        with self._opened() as database:
            database.execute("REPLACE INTO consumers VALUES (?, ?, ?, ?)", (name, *consumer))
        self.by_name[name] = consumer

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
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if version > _VERSION:
            raise LogError(
                f"it has format version {version}, and this broker reads up to version "
                f"{_VERSION}; upgrade RocketBufs"
            )
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
        if not version:
            database.executescript(f"""
                BEGIN;
                CREATE TABLE consumers (
                    name TEXT PRIMARY KEY, next_offset INTEGER, holder TEXT NOT NULL, owner TEXT
                ) WITHOUT ROWID;
                PRAGMA user_version = {_VERSION};
                COMMIT;
            """)
