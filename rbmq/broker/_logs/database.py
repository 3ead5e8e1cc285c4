"""The SQLite files beside a log's messages."""

import contextlib
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from rbmq._wire.errors import LogError
from rbmq._wire.files import explained, sync


class Change(msgspec.Struct):
    """A transaction, as another copy of the file can repeat it."""

    file: str
    steps: tuple[str, ...]
    statements: list[tuple[str, list[tuple[Any, ...]]]]


class Transaction:
    def __init__(self, connection: sqlite3.Connection, change: Change | None) -> None:
        self._connection, self._change = connection, change

    def execute(self, statement: str, values: Sequence[object] = ()) -> None:
        self.executemany(statement, [values])

    def executemany(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        if self._change:
            if not (listed := [tuple(row) for row in rows]):
                return
            self._change.statements.append((statement, rows := listed))
        self._connection.executemany(statement, rows)


class Databases:
    """Those in one folder. Their calls take turns, so that their changes have one order."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.turn = threading.RLock()
        self.on_change: Callable[[Change], None] | None = None
        """It is called within the turn, once a change is on this disk."""
        self._open: dict[str, Database] = {}

    def open(self, file: str, steps: Sequence[str]) -> "Database":
        """It does not wait for the disk."""
        return self._open.setdefault(file, Database(self, self.folder / file, steps))

    def repeat(self, change: Change) -> None:
        if (database := self.open(change.file, change.steps)).steps != change.steps:
            database.close()
            database.steps = change.steps
        with database.changing() as transaction:
            for statement, rows in change.statements:
                transaction.executemany(statement, rows)

    def copy_to(self, folder: Path) -> None:
        with self.turn:
            for path in self.folder.glob("*.db"):
                with contextlib.ExitStack() as later:
                    if (database := self._open.get(path.name)) is None:
                        later.callback((database := Database(self, path, None)).close)
                    database.copy_to(folder)

    def close(self) -> None:
        for database in self._open.values():
            database.close()


class Database:
    """Every call waits for the disk.

    Each of the `steps` makes the next version from the one before. The file is made, or upgraded,
    only by the first change, so that a full disk can be read.
    """

    def __init__(self, owner: Databases, path: Path, steps: Sequence[str] | None) -> None:
        """One without `steps` can only be copied."""
        self.path = path
        self.steps = tuple(steps or ())
        self._owner = owner
        self._connection: sqlite3.Connection | None = None
        self._version = 0

    def select(self, query: str, *values: object) -> list[Any]:
        """There are no rows before the first change."""
        if not self.path.exists():
            return []
        with self._opened() as connection:
            return connection.execute(query, values).fetchall() if self._version else []

    @contextlib.contextmanager
    def changing(self) -> Iterator[Transaction]:
        """It is durable at its end."""
        with self._owner.turn:
            if not self.path.exists():
                self._create()
            on_change, change = self._owner.on_change, Change(self.path.name, self.steps, [])
            with self._opened() as connection:
                if self._version < len(self.steps):
                    self._upgrade(connection, self._version)
                    self._version = len(self.steps)
                connection.execute("BEGIN")
                with connection:
                    yield Transaction(connection, change if on_change else None)
            if on_change:
                on_change(change)

    def copy_to(self, folder: Path) -> None:
        """As one file of the same name, which is not synced."""
        if not self.path.exists():
            return
        with (
            self._opened() as connection,
            contextlib.closing(sqlite3.connect(folder / self.path.name)) as copy,
        ):
            copy.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF")
            connection.backup(copy)

    def close(self) -> None:
        with self._owner.turn:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _create(self) -> None:
        """Under another name, so that a file without tables can only be a damaged one."""
        draft = self.path.with_name(f"{self.path.name}.new")
        with explained(f"make {self.path}"), self._explained():
            draft.unlink(missing_ok=True)
            with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as connection:
                connection.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = OFF")
                self._upgrade(connection, 0)
            sync(draft)
            draft.rename(self.path)
            sync(self.path.parent)

    def _upgrade(self, connection: sqlite3.Connection, version: int) -> None:
        steps = ";".join(self.steps[version:])
        connection.executescript(f"BEGIN; {steps}; PRAGMA user_version = {len(self.steps)}; COMMIT")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        with self._owner.turn, self._explained():
            if self._connection is None:
                connection = sqlite3.connect(
                    self.path, isolation_level=None, check_same_thread=False
                )
                with contextlib.ExitStack() as undo:
                    undo.callback(connection.close)
                    self._prepare(connection)
                    undo.pop_all()
                self._connection = connection
            yield self._connection

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError, LogError) as error:
            self._recover(error)
            raise LogError(f"cannot use {self.path}: {error}") from None

    def _recover(self, error: Exception) -> None:
        """The connection stays. A new one would find a change whose sync has failed in the
        write-ahead log, and take it as made, whereas this one writes the next over it."""
        if self._connection and getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_FULL:
            with contextlib.suppress(sqlite3.Error):
                # The next change can still go where the write-ahead log has been.
                self._connection.rollback()
                self._connection.execute("PRAGMA wal_checkpoint(RESTART)")

    def _prepare(self, connection: sqlite3.Connection) -> None:
        # The directory's lock keeps others out, so the write-ahead log needs no shared memory.
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        (self._version,) = connection.execute("PRAGMA user_version").fetchone()
        if self.steps and self._version > len(self.steps):
            raise LogError(
                f"it has format version {self._version}, and this broker reads up to version "
                f"{len(self.steps)}; upgrade RocketBufs"
            )
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL")
