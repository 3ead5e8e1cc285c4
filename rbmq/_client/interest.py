"""One thing that a subscriber has asked for."""

from collections.abc import Iterator
from typing import NamedTuple

from rbmq._wire.protocol import Request, Subscribe, Where

# JSON may take six bytes for a character, and a request has room for the pattern and the group too.
_LAST_PIECE, _PIECE = 128, 640


class Interest(NamedTuple):
    pattern: str
    group: str | None
    where: str | None

    def requests(self) -> Iterator[Request]:
        where = self.where
        while where is not None and len(where) > _LAST_PIECE:
            yield Where(where[:_PIECE])
            where = where[_PIECE:]
        yield Subscribe(self.pattern, self.group, where)
