from collections.abc import Callable
from typing import Any, Self, final

LAYOUTS: dict[str, tuple[int, bool]]

@final
class Rows:
    count: int
    def __new__(
        cls,
        values: Any,
        topics: Any,
        headers: dict[str, Any],
        copied: Any = None,
        key_must_agree: bool = False,
    ) -> Self: ...

@final
class Cells:
    offsets: bytes
    values: bytes

@final
class Columns:
    count: int
    topics: Cells
    values: Cells
    headers: Cells
    offsets: bytes | None
    times: bytes | None
    shard: int
    def headers_of(self, row: int) -> tuple[dict[str, str | int | float | bool | bytes], bool]: ...
    def headers_as_json(
        self, encode: Callable[[str | bytes | float], bytes]
    ) -> tuple[bytearray, Cells] | None: ...
