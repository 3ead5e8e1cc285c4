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
    def headers_as_json(
        self, encode: Callable[[str | bytes | float], bytes]
    ) -> tuple[bytearray, Cells] | None: ...
