"""The cluster's keys that share a prefix, as values of one type."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

import msgspec

_T = TypeVar("_T")
_log = logging.getLogger("rbmq.broker")


class Stored(NamedTuple):
    value: bytes
    revision: int
    """That of its last change."""
    lease: int


class Condition(NamedTuple):
    key: str
    revision: int
    """0 for a key that does not exist."""


class Change(NamedTuple):
    key: str
    value: bytes | None
    lease: int = 0


class Table(Mapping[str, _T]):
    """A view of the mirror. Its keys are without the prefix, and its values are JSON in etcd."""

    def __init__(self, prefix: str, kind: type[_T], mirror: Mapping[str, Stored]) -> None:
        self._prefix, self._mirror = prefix, mirror
        self._decode = msgspec.json.Decoder(kind).decode
        self._values: dict[str, _T] = {}
        self._callbacks: list[Callable[[str], None]] = []
        for key in mirror:
            self._update(key)

    def __getitem__(self, key: str) -> _T:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        """Over the keys as they are now, so that the loop's body may wait."""
        return iter(list(self._values))

    def __len__(self) -> int:
        return len(self._values)

    def on_change(self, callback: Callable[[str], None]) -> None:
        """It gets each key that is put or deleted, once all tables show that revision.

        After a break in the watch, it hears only of the difference.
        """
        self._callbacks.append(callback)

    def unchanged(self, key: str) -> Condition:
        """That the key is as the mirror has it now, or is still absent."""
        stored = self._mirror.get(self._prefix + key)
        return Condition(self._prefix + key, stored.revision if stored else 0)

    def absent(self, key: str) -> Condition:
        return Condition(self._prefix + key, 0)

    def put(self, key: str, value: _T, lease: int = 0) -> Change:
        return Change(self._prefix + key, msgspec.json.encode(value), lease)

    def delete(self, key: str) -> Change:
        return Change(self._prefix + key, None)

    def lease_of(self, key: str) -> int:
        return self._mirror[self._prefix + key].lease

    def _update(self, whole_key: str) -> None:
        if not whole_key.startswith(self._prefix):
            return
        key = whole_key.removeprefix(self._prefix)
        if stored := self._mirror.get(whole_key):
            try:
                self._values[key] = self._decode(stored.value)
                return
            except (ValueError, RecursionError, msgspec.DecodeError) as error:
                _log.error("ignoring the key %r in etcd, which is malformed: %s", whole_key, error)
        self._values.pop(key, None)

    def _announce(self, whole_key: str) -> None:
        for callback in self._callbacks.copy() if whole_key.startswith(self._prefix) else ():
            try:
                callback(whole_key.removeprefix(self._prefix))
            except Exception:
                _log.exception("failed to act on a change of %r in etcd", whole_key)
