from collections.abc import Mapping
from typing import TypeAlias

from rbmq._permit import Permit
from rbmq._session import Session
from rocketnet._calls import Handle
from rocketnet._link import Link
from rocketnet._payload import BytesLike

Headers: TypeAlias = Mapping[str, str | bytes | int | float | bool] | None

REQUEST: int
REPLY: int

class Stream(Handle):
    bid: int
    capacity: int
    forbidden: int
    def __init__(self, session: Session, bid: int, capacity: int) -> None: ...
    def send(
        self,
        kind: int,
        address: int,
        token: int,
        topic: str,
        data: BytesLike | str,
        headers: Headers,
        timeout: float | None,
    ) -> None: ...
    def end(self) -> int | None: ...
    def await_routed(self, position: int, timeout: float | None) -> None: ...
    def suspend(self) -> int: ...
    def resume(self, link: Link, position: int, max_payload: int, permit: Permit | None) -> int: ...
    def stop(self) -> None: ...
    def close(self) -> tuple[int, int]: ...
