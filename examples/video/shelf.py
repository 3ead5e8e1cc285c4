"""The streams that a delivery server has, and the last chunks of each."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from examples.video import wire


class Storage(Protocol):
    """A `rocketbufs.Segment`, or whatever else holds a chunk."""

    @property
    def intact(self) -> bool: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: slice, /) -> memoryview: ...


class Overwritten(Exception):
    """Newer video has taken a chunk's place."""


def _read(storage: Storage, start: int, size: int) -> bytes | memoryview:
    """Copied first, if it could change, and checked after, so that what is returned is right."""
    view = memoryview(storage[start : start + size])
    piece = view if isinstance(view.obj, bytes) else bytes(view)
    if not storage.intact:
        raise Overwritten
    return piece


class Chunk(NamedTuple):
    number: int
    seconds: float
    storage: Storage

    @property
    def size(self) -> int:
        return len(self.storage) - wire.CHUNK.size

    def read(self, start: int, size: int) -> bytes | memoryview:
        return _read(self.storage, wire.CHUNK.size + start, size)


@dataclass
class Stream:
    """One thread adds. `chunks` is replaced and never changed, so readers need no lock."""

    name: str
    id: int
    chunks: tuple[Chunk, ...] = ()
    ended: bool = False

    def add(self, storage: Storage) -> None:
        try:
            number, ms = wire.CHUNK.unpack(_read(storage, 0, wire.CHUNK.size))
        except Overwritten:
            return
        # A playlist cannot have a hole, so after one it starts afresh.
        follows = self.chunks and self.chunks[-1].number == number - 1
        kept = self.chunks[1 - wire.KEPT_CHUNKS :] if follows else ()
        self.chunks = (*kept, Chunk(number, ms / 1000, storage))


@dataclass
class Shelf:
    streams: dict[str, Stream] = field(default_factory=dict)
    chunks_received: int = 0
    chunks_sent: int = 0
    overwritten: int = 0

    def add(self, stream: Stream, storage: Storage) -> None:
        stream.add(storage)
        self.chunks_received += 1
