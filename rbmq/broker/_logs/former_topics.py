"""The patterns that a log no longer keeps, for as long as it may have messages on them."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from rbmq._wire.errors import LogError
from rbmq.broker._logs.disk import explained, replace

_FILE = "former-topics.json"


class FormerTopics:
    """The constructor and `add` wait for the disk."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._ends: dict[str, int] = {}
        try:
            with explained(f"open the log {folder.name!r}"):
                if self._path.exists():
                    self._ends = msgspec.json.decode(self._path.read_bytes(), type=dict[str, int])
        except (ValueError, msgspec.DecodeError) as error:
            raise LogError(f"{self._path} is damaged: {error}; restore it, or remove it") from None

    def add(self, patterns: Iterable[str], end: int) -> None:
        """No message from the offset `end` on has a topic that only these match."""
        if ends := dict.fromkeys(patterns, end):
            replace(self._path, msgspec.json.encode(self._ends | ends))
            self._ends |= ends

    def since(self, offset: int) -> list[str]:
        return [pattern for pattern, end in self._ends.items() if end > offset]
