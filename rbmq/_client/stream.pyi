from collections.abc import Container
from typing import Self, final

from rbmq._client.session import Session
from rbmq._wire.arguments import Headers
from rbmq._wire.permit import Permit
from rocketnet._core import BytesLike, Handle, Link

REQUEST: int

@final
class Stream(Handle):
    bid: int
    capacity: int
    sizing: int
    permit: Permit | None
    is_handled: bool
    express: Stream | None
    is_dormant: bool
    way_out: str
    forbidden: int
    too_large: int
    withdrawn: Container[int]
    def __new__(cls, session: Session, bid: int, capacity: int, records: bytes = b"") -> Self: ...
    def send(
        self,
        kind: int,
        address: int,
        token: int,
        topic: str,
        data: BytesLike | str,
        headers: Headers,
        timeout: float | None,
        ttl: float | None = None,
        urgent: bool = False,
    ) -> None: ...
    def has_been_opened(self) -> bool: ...
    def end(self) -> int | None: ...
    @property
    def is_empty(self) -> bool: ...
    def await_routed(self, position: int, timeout: float | None) -> None: ...
    def suspend(self) -> int: ...
    def resume(
        self, link: Link, position: int, max_payload: int, permit: Permit | None, polls: bool
    ) -> int: ...
    def note_held(self, why: str) -> None: ...
    def set_max_payload(self, most: int) -> None: ...
    def hurry(self) -> None: ...
    def stop(self) -> None: ...
    def close(self) -> tuple[int, int]: ...
