from types import TracebackType
from typing import Self, final

from rbmq._client.stream import Stream
from rbmq._wire.arguments import Headers

@final
class Claim:
    def __new__(
        cls,
        stream: Stream,
        topic: str,
        size: int,
        headers: Headers,
        timeout: float | None,
        ttl: float | None,
        urgent: bool,
    ) -> Self: ...
    def __enter__(self) -> memoryview: ...
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...
    def _open(self, timeout: float | None) -> memoryview: ...
    def _publish(self, timeout: float | None) -> None: ...
    def _close(self) -> None: ...
