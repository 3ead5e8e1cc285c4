"""What a subscriber has asked for."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rbmq._wire.control import Request
from rbmq._wire.encoding import check_pattern
from rbmq._wire.protocol import Subscribe, Where

# JSON may take six bytes for a character, and a request has room for the pattern and the group too.
_LAST_PIECE, _PIECE = 128, 640


class Interest(NamedTuple):
    pattern: str
    group: str | None
    where: str | None

    @classmethod
    def checked(cls, pattern: str, group: str | None, where: str | None) -> "Interest":
        check_pattern(pattern)
        return cls(pattern, group, where)

    def requests(self) -> Iterator[Request]:
        where = self.where
        while where is not None and len(where) > _LAST_PIECE:
            yield Where(where[:_PIECE])
            where = where[_PIECE:]
        yield Subscribe(self.pattern, self.group, where)


class Interests:
    """No change costs more for the others that there are."""

    def __init__(self, interests: Iterable[Interest]) -> None:
        self._by_pattern: dict[str, dict[Interest, None]] = {}
        self._plain = self._in_groups = 0
        self._left_groups: set[str] = set()
        for interest in interests:
            self.add(interest)

    @property
    def has_plain(self) -> bool:
        return self._plain > 0

    @property
    def has_groups(self) -> bool:
        return self._in_groups > 0

    def add(self, interest: Interest) -> bool:
        """Returns whether it is new."""
        variants = self._by_pattern.setdefault(interest.pattern, {})
        if is_new := interest not in variants:
            variants[interest] = None
            self._count(interest, 1)
        return is_new

    def remove(self, pattern: str) -> None:
        for interest in self._by_pattern.pop(pattern, ()):
            self._count(interest, -1)
            if interest.group is not None:
                self._left_groups.add(pattern)

    def forget_groups_of(self, pattern: str) -> bool:
        """Whether a pattern that has been removed was in a group. It says so once."""
        was_in_group = pattern in self._left_groups
        self._left_groups.discard(pattern)
        return was_in_group

    def requests(self, only_groups: bool = False) -> Iterator[Request]:
        for variants in self._by_pattern.values():
            for interest in variants:
                if interest.group is not None or not only_groups:
                    yield from interest.requests()

    def _count(self, interest: Interest, change: int) -> None:
        if interest.group is None:
            self._plain += change
        else:
            self._in_groups += change
