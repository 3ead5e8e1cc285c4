from collections.abc import Iterable

from rbmq._client.stream import Stream
from rbmq._wire.arguments import BatchItem, Headers
from rbmq._wire.rows import Rows
from rocketnet._core import BytesLike, Handle

class Publishing(Handle):
    def publish(
        self,
        topic: str,
        data: BytesLike | str,
        headers: Headers = None,
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None: ...
    def publish_many(
        self,
        topic: str,
        payloads: Iterable[BytesLike | str],
        headers: Headers = None,
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None: ...
    def publish_batch(
        self,
        messages: Iterable[BatchItem],
        *,
        timeout: float | None = None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None: ...
    def _publish_now(
        self, topic: str, data: BytesLike | str, headers: Headers, ttl: float | None, urgent: bool
    ) -> None: ...
    def _check_payload(self, data: object) -> None: ...
    def _put_rows(
        self,
        rows: Rows,
        topic: str | None,
        start: int,
        stop: int,
        timeout: float | None,
        dry: bool,
        ttl: float | None,
        urgent: bool,
    ) -> None: ...
    def _stream_for(self, topic: str) -> Stream: ...
    def _share(self, stream: Stream) -> None: ...
    def _forget_topic(self) -> None: ...
    def _dedicate(self, topic: str, stream: Stream, timeout: float | None) -> None: ...
