from collections.abc import Sequence
from typing import Self, final

@final
class Permit:
    summary: str
    def __new__(cls, patterns: Sequence[str]) -> Self: ...
