"""The type of what can be sent."""

from typing import Protocol


class BytesLike(Protocol):
    """Any object with the buffer protocol: `collections.abc.Buffer`, which Python 3.11 lacks."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
