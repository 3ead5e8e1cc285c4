"""What the service adds to its checkpoint: the subscriptions, and how a batch was divided.

A *place* is the sum of the offsets in the shards of the subscriptions' log. Each file is a
MessagePack array of the format's version and the content, compressed with zlib.

    PLACE.all            every subscription that stood at that place
    FROM-UNTIL.changes   the changes from one place to another
    BATCH-COUNT.parts    where each `Part` of that batch stops, if it has several
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import msgspec

from rbmq import LogError
from spark_connector._serving.changes import Change

_VERSION = 1
_MOST_FILES = 500
_FEWEST_CHANGES = 10_000
_ANEW = "to start anew from the beginning of both logs, delete the whole checkpoint"


class Folder(Protocol):
    def names(self) -> list[str]: ...
    def read(self, name: str) -> bytes: ...
    def write(self, name: str, data: bytes) -> None: ...
    def delete(self, name: str) -> None: ...


class HadoopFolder:
    """Through the driver's JVM, which reaches any file system that a checkpoint may be on."""

    def __init__(self, session: Any, checkpoint: str, name: str) -> None:
        self._path_of = session._jvm.org.apache.hadoop.fs.Path
        self._path = self._path_of(checkpoint, name)
        settings = session._jsparkSession.sessionState().newHadoopConf()
        self._files = self._path.getFileSystem(settings)
        self._files.mkdirs(self._path)

    def names(self) -> list[str]:
        return [each.getPath().getName() for each in self._files.listStatus(self._path)]

    def read(self, name: str) -> bytes:
        stream = self._files.open(self._path_of(self._path, name))
        try:
            return bytes(stream.readAllBytes())
        finally:
            stream.close()

    def write(self, name: str, data: bytes) -> None:
        """A new file, which appears whole or not at all."""
        draft = self._path_of(self._path, "draft")
        stream = self._files.create(draft, True)
        try:
            stream.write(data)
        finally:
            stream.close()
        if not self._files.rename(draft, self._path_of(self._path, name)):
            raise OSError(f"cannot make the file {name} in {self._path.toString()}")

    def delete(self, name: str) -> None:
        self._files.delete(self._path_of(self._path, name), False)


class Store:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._names = set(folder.names()) - {"draft"}
        self._unmerged = 0

    def restore(self, batch: int, place: int) -> list[Change]:
        """The subscriptions that stand at the beginning of that batch."""
        if batch == 0 and f"{place}.all" not in self._names:
            self._write(f"{place}.all", [])
        steps = {each[0]: each[1] for each in self._numbered("changes")}
        at = max((each for (each,) in self._numbered("all") if each <= place), default=-1)
        standing = {each.id: each for each in self._changes(f"{at}.all") or ()}
        while at < place and at in steps:
            changes = self.changes(at, steps[at]) or ()
            standing.update((each.id, each) for each in changes)
            at, self._unmerged = steps[at], self._unmerged + len(changes)
        if at != place:
            raise LogError(f"the checkpoint has lost some of its subscriptions; {_ANEW}")
        return [each for each in standing.values() if each.where]

    def begin(self, batch: int, place: int, standing: Iterable[Change], count: int) -> None:
        """Deletes what only earlier batches needed, since Spark runs none of them again."""
        useless = {f"{of}-{parts}.parts" for of, parts in self._numbered("parts") if of != batch}
        if self._unmerged > max(count, _FEWEST_CHANGES) or len(self._names) > _MOST_FILES:
            if f"{place}.all" not in self._names:
                self._write(f"{place}.all", list(standing))
            useless |= {f"{at}.all" for (at,) in self._numbered("all") if at < place}
            useless |= {f"{at}-{to}.changes" for at, to in self._numbered("changes") if at < place}
            self._unmerged = 0
        for name in useless:
            self._folder.delete(name)
            self._names.remove(name)

    def changes(self, start: int, until: int) -> list[Change] | None:
        return self._changes(f"{start}-{until}.changes")

    def save_changes(self, start: int, until: int, changes: list[Change]) -> None:
        self._write(f"{start}-{until}.changes", changes)
        self._unmerged += len(changes)

    def parts(self, batch: int) -> list[int] | None:
        counts = [count for each, count in self._numbered("parts") if each == batch]
        return list(self._read(f"{batch}-{max(counts)}.parts")) if counts else None

    def save_parts(self, batch: int, ends: list[int]) -> None:
        self._write(f"{batch}-{len(ends)}.parts", ends)

    def _numbered(self, kind: str) -> Iterator[list[int]]:
        for stem, _, ending in (name.partition(".") for name in self._names):
            if ending == kind:
                yield list(map(int, stem.split("-")))

    def _changes(self, name: str) -> list[Change] | None:
        return [Change(*each) for each in self._read(name)] if name in self._names else None

    def _read(self, name: str) -> Any:
        try:
            version, content = msgspec.msgpack.decode(zlib.decompress(self._folder.read(name)))
        except zlib.error as error:
            raise LogError(f"the checkpoint's file {name} is damaged ({error}); {_ANEW}") from None
        if version != _VERSION:
            raise LogError(
                f"the checkpoint's file {name} is of version {version}; "
                "run the release of rocketbufs that wrote it, or a later one"
            )
        return content

    def _write(self, name: str, content: object) -> None:
        self._folder.write(name, zlib.compress(msgspec.msgpack.encode((_VERSION, content)), 1))
        self._names.add(name)
