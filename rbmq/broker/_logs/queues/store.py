"""A log's groups and their dead jobs, in an SQLite file beside its messages.

SQLite notices little damage by itself, and a bit that is lost here is a job that is lost. So every
value has a checksum, and every table a count or a sum that is kept elsewhere.
"""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import msgpack
from msgspec.structs import replace

from rbmq._wire.admin_requests import Grave
from rbmq._wire.errors import LogError
from rbmq.broker._logs.database import Databases, Transaction
from rbmq.broker._logs.queues.queue import Changes
from rbmq.broker._logs.queues.terms import Terms

LARGEST_JOB = 950 << 20
"""SQLite takes no value of over 10^9 bytes."""
_T = TypeVar("_T")
_STEPS = (
    """CREATE TABLE summary (groups INTEGER);
    INSERT INTO summary VALUES (0);
    CREATE TABLE terms (id TEXT PRIMARY KEY, value BLOB);
    CREATE TABLE progress (id TEXT PRIMARY KEY, value BLOB);
    CREATE TABLE sheets (
        id TEXT, number INTEGER, value BLOB, PRIMARY KEY (id, number)
    ) WITHOUT ROWID;
    CREATE TABLE graves (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT, job INTEGER, value BLOB, UNIQUE (id, job)
    );
    CREATE INDEX graves_in_order ON graves (id, serial)""",
)
_CHECKSUM = 4
_LAST_SERIAL = 1 << 62


class Progress(msgspec.Struct, frozen=True):
    floor: int = 0
    horizon: int = 0
    reach: int = 0
    epoch: str | None = None
    """That of the message before `reach`."""
    lost: int = 0
    digest: int = 0
    """The sum of the checksums of its sheets."""
    dead: int = 0
    redriven: int = 0
    """How many graves are jobs again: those whose serial is at most `redriven_to`."""
    redriven_to: int = 0


@dataclass
class Record:
    """What the file has of one group. Only the store changes it."""

    id: str
    terms: Terms | None = None
    progress: Progress = field(default_factory=Progress)
    checksums: dict[int, int] = field(default_factory=dict)


class Save(NamedTuple):
    record: Record
    terms: Terms
    changes: Changes
    epoch: str | None
    lost: int


class Store:
    """Every call waits for the disk, on one thread at a time."""

    def __init__(self, databases: Databases) -> None:
        self.unwritten: list[Save] = []
        """For `write`, at most one for each group."""
        self._database = databases.open("groups.db", _STEPS)

    def load(self) -> list[tuple[Record, dict[int, bytes]]]:
        """Each group with its sheets."""
        if not self._database.path.exists():
            return []
        rows = self._database.select("SELECT * FROM terms JOIN progress USING (id)")
        if self._database.select("SELECT groups FROM summary") != [(len(rows),)]:
            raise self.damaged("a group is missing")
        return [self._load(*row) for row in rows]

    def write(self) -> None:
        with self._database.changing() as database:
            written = [_write(database, save, self._whole(save)) for save in self.unwritten]
        for save, (progress, checksums) in zip(self.unwritten, written, strict=True):
            record = save.record
            record.terms, record.progress = save.terms, progress
            for number in save.changes.sheets:
                record.checksums.pop(number, None)
            record.checksums |= checksums
        self.unwritten = []

    def dead(self, record: Record, after: int, most: int, size: int) -> list[Grave]:
        return self._graves(
            record, max(after, record.progress.redriven_to), _LAST_SERIAL, most, size
        )

    def redriven(self, record: Record, after: int, most: int, size: int) -> list[Grave]:
        return self._graves(record, after, record.progress.redriven_to, most, size)

    def redriven_jobs(self, record: Record, most: int) -> list[tuple[int, int]]:
        """The offset and the serial of each."""
        query = "SELECT job, serial FROM graves WHERE id = ? AND serial <= ? ORDER BY 2 LIMIT ?"
        rows = self._database.select(query, record.id, record.progress.redriven_to, most)
        if not all(type(at) is int and 0 <= at < record.progress.reach and n > 0 for at, n in rows):
            raise self.damaged("a dead job has a number that cannot be")
        return rows

    def of_jobs(self, record: Record, offsets: Iterable[int], size: int) -> list[Grave]:
        """It ends with the one that takes them past `size`."""
        graves = []
        for offset in offsets:
            graves.append(grave := self._of_job(record, offset))
            if (size := size - len(grave.record)) <= 0:
                break
        return graves

    def redrive(self, record: Record) -> int:
        before = record.progress
        if before.dead:
            ((last,),) = self._database.select("SELECT max(serial) FROM graves")
            after = replace(
                before, dead=0, redriven=before.redriven + before.dead, redriven_to=last
            )
            with self._database.changing() as database:
                _put(database, "progress", record.id, after)
            record.progress = after
        return before.dead

    def purge(self, record: Record) -> int:
        before, after = record.progress, replace(record.progress, dead=0)
        with self._database.changing() as database:
            where = record.id, before.redriven_to
            database.execute("DELETE FROM graves WHERE id = ? AND serial > ?", where)
            _put(database, "progress", record.id, after)
        record.progress = after
        return before.dead

    def delete(self, record: Record) -> None:
        if record.terms is None:
            return
        with self._database.changing() as database:
            for table in ("terms", "progress", "sheets", "graves"):
                database.execute(f"DELETE FROM {table} WHERE id = ?", (record.id,))
            database.execute("UPDATE summary SET groups = groups - 1")

    def damaged(self, how: str) -> LogError:
        return LogError(
            f"{self._database.path} is damaged: {how}; restore it from a backup, or move it away, "
            "and the log's groups will start afresh"
        )

    def copy_to(self, folder: Path) -> None:
        self._database.copy_to(folder)

    def _load(self, id: str, terms: bytes, progress: bytes) -> tuple[Record, dict[int, bytes]]:
        record = Record(id, self._decode(id, terms, Terms), self._decode(id, progress, Progress))
        sheets = {}
        query = "SELECT number, value FROM sheets WHERE id = ? ORDER BY number"
        for number, value in self._database.select(query, id):
            sheets[number] = self._unseal(f"{id} {number}", value)
            record.checksums[number] = _checksum_of(value)
        if sum(record.checksums.values()) != record.progress.digest:
            raise self.damaged("a sheet is missing")
        query = "SELECT count(*), count(*) FILTER (WHERE serial <= ?) FROM graves WHERE id = ?"
        ((graves, redriven),) = self._database.select(query, record.progress.redriven_to, id)
        if (graves - redriven, redriven) != (record.progress.dead, record.progress.redriven):
            raise self.damaged("a dead job is missing")
        return record, sheets

    def _graves(self, record: Record, after: int, last: int, most: int, size: int) -> list[Grave]:
        """It ends with the one that takes them past `size`."""
        among = "FROM graves WHERE id = ? AND serial > ? AND serial <= ? ORDER BY serial"
        query = f"SELECT serial, length(value) {among} LIMIT ?"
        end = after
        for end, length in self._database.select(query, record.id, after, last, most):  # noqa: B007
            if (size := size - (length or 0)) <= 0:
                break
        rows = self._database.select(f"SELECT serial, value {among}", record.id, after, end)
        return [replace(self._decode(record.id, value, Grave), serial=at) for at, value in rows]

    def _of_job(self, record: Record, offset: int) -> Grave:
        query = "SELECT serial, value FROM graves WHERE id = ? AND job = ?"
        for serial, value in self._database.select(query, record.id, offset):
            if (grave := self._decode(record.id, value, Grave)).offset == offset:
                return replace(grave, serial=serial)
        raise self.damaged("a dead job is missing")

    def _whole(self, save: Save) -> Iterator[Grave]:
        """Its graves. A job that was redriven has left its record in its last one."""
        for grave in save.changes.graves:
            last = grave if grave.record else self._of_job(save.record, grave.offset)
            yield replace(grave, time=last.time, record=last.record)

    def _decode(self, place: str, value: object, kind: type[_T]) -> _T:
        try:
            return msgpack.decode(self._unseal(place, value), type=kind)
        except msgspec.DecodeError as error:
            raise self.damaged(str(error)) from None

    def _unseal(self, place: str, value: object) -> bytes:
        if not isinstance(value, bytes) or _seal(place, content := value[_CHECKSUM:]) != value:
            raise self.damaged("a value does not match its checksum")
        return content


def _seal(place: str, content: bytes) -> bytes:
    checksum = zlib.crc32(content, zlib.crc32(str(place).encode()))
    return checksum.to_bytes(_CHECKSUM, "little") + content


def _checksum_of(value: bytes) -> int:
    return int.from_bytes(value[:_CHECKSUM], "little")


def _put(database: Transaction, table: str, id: str, value: Terms | Progress) -> None:
    database.execute(f"REPLACE INTO {table} VALUES (?, ?)", (id, _seal(id, msgpack.encode(value))))


def _write(
    database: Transaction, save: Save, graves: Iterable[Grave]
) -> tuple[Progress, dict[int, int]]:
    """Returns the group's progress, and the checksums of the sheets that it has written."""
    record, changes, id = save.record, save.changes, save.record.id
    if record.terms is None:
        database.execute("UPDATE summary SET groups = groups + 1")
    if save.terms != record.terms:
        _put(database, "terms", id, save.terms)
    sheets = {at: _seal(f"{id} {at}", each) for at, each in changes.sheets.items() if each}
    checksums = {at: _checksum_of(value) for at, value in sheets.items()}
    gone = [(id, at) for at in changes.sheets if at not in sheets and at in record.checksums]
    database.executemany("DELETE FROM sheets WHERE id = ? AND number = ?", gone)
    database.executemany("REPLACE INTO sheets VALUES (?, ?, ?)", [(id, *x) for x in sheets.items()])
    database.executemany(
        "DELETE FROM graves WHERE id = ? AND job = ?", ((id, job) for job in changes.released)
    )
    database.executemany(
        "REPLACE INTO graves VALUES (NULL, ?, ?, ?)",
        ((id, each.offset, _seal(id, msgpack.encode(each))) for each in graves),
    )
    before = record.progress
    replaced = sum(record.checksums.get(at, 0) for at in changes.sheets)
    progress = Progress(
        changes.floor,
        changes.horizon,
        changes.reach,
        save.epoch,
        save.lost,
        before.digest - replaced + sum(checksums.values()),
        before.dead + len(changes.graves),
        before.redriven - len(changes.released) - sum(not each.record for each in changes.graves),
        before.redriven_to,
    )
    _put(database, "progress", id, progress)
    return progress, checksums
