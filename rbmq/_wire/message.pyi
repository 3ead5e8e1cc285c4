from datetime import datetime
from typing import final

from rbmq._wire.arguments import Headers
from rocketnet._core import BytesLike

@final
class Message:
    @property
    def topic(self) -> str: ...
    @property
    def data(self) -> bytes:
        """With `copy=False` it is a read-only memoryview instead."""
    @property
    def headers(self) -> dict[str, str | bytes | int | float | bool]: ...
    @property
    def offset(self) -> int | None: ...
    @property
    def timestamp(self) -> datetime | None: ...
    @property
    def expects_reply(self) -> bool: ...
    def reply(self, data: BytesLike | str, headers: Headers = None) -> None: ...
