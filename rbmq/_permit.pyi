from collections.abc import Sequence

class Permit:
    summary: str
    def __init__(self, patterns: Sequence[str]) -> None: ...
