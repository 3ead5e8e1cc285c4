from collections.abc import Callable
from typing import Any

LAYOUTS: dict[str, tuple[int, bool]]

class Rows:
    count: int
    def __init__(self, values: Any, topics: Any, headers: dict[str, Any]) -> None: ...

class Cells:
    offsets: bytes
    values: bytes

class Columns:
    count: int
    topics: Cells
    values: Cells
    offsets: bytes | None
    times: bytes | None
    def encode_headers(
        self, encode: Callable[[dict[str, object]], bytes]
    ) -> list[bytes | None] | None: ...
