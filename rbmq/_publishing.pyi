from collections.abc import Iterable
from typing import TypeAlias

from rbmq._rows import Rows
from rbmq._stream import Headers, Stream
from rocketnet._calls import Handle
from rocketnet._payload import BytesLike

BatchItem: TypeAlias = tuple[str, BytesLike | str] | tuple[str, BytesLike | str, Headers]

class Publishing(Handle):
    def publish(
        self,
        topic: str,
        data: BytesLike | str,
        headers: Headers = None,
        *,
        timeout: float | None = None,
    ) -> None: ...
    def publish_many(
        self,
        topic: str,
        payloads: Iterable[BytesLike | str],
        headers: Headers = None,
        *,
        timeout: float | None = None,
    ) -> None: ...
    def publish_batch(
        self, messages: Iterable[BatchItem], *, timeout: float | None = None
    ) -> None: ...
    def _publish_now(self, topic: str, data: BytesLike | str, headers: Headers) -> None: ...
    def _put_rows(
        self, rows: Rows, topic: str | None, start: int, stop: int, timeout: float | None, dry: bool
    ) -> None: ...
    def _stream_for(self, topic: str) -> Stream: ...
    def _share(self, stream: Stream) -> None: ...
    def _forget_topic(self) -> None: ...
    def _dedicate(self, topic: str, stream: Stream, timeout: float | None) -> None: ...
