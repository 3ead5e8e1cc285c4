from typing import NamedTuple, Self, final

from rbmq._filter.compiled import Filter
from rbmq._wire.permit import Permit
from rbmq.broker._logs.log import Log
from rbmq.broker._router import Router
from rocketnet._core import Handle, Link, Mailbox

class InletStats(NamedTuple):
    messages: int
    bytes: int
    backlog: int
    held_for: float
    held_by: int
    starved_at: int
    busy: bool
    done: bool

class OutletStats(NamedTuple):
    messages: int
    bytes: int
    backlog: int
    dropped: int
    consumed: int
    full: bool
    evicted: bool

@final
class Inlet(Handle):
    @staticmethod
    def of_client(
        router: Router,
        link: Link,
        bid: int,
        size: int,
        replies: bool,
        resumption: tuple[int, int, int],
        stage: Log | None,
        permit: Permit | None,
    ) -> Inlet: ...
    @staticmethod
    def replay(router: Router, stage: Log) -> Inlet: ...
    def bind(self, mailbox: Mailbox, token: int) -> None: ...
    def stats(self, watch: bool = False) -> InletStats: ...
    def stop(self) -> None: ...
    def close(self) -> tuple[int, int]: ...

@final
class Outlet(Handle):
    subscriptions: int
    characters: int
    def __new__(
        cls,
        router: Router,
        link: Link,
        bid: int,
        id: int,
        policy: str,
        permit: Permit | None = None,
    ) -> Self: ...
    @property
    def patterns(self) -> list[str]: ...
    def bind(self, mailbox: Mailbox, token: int) -> None: ...
    def read_log(
        self, log: Log, offset: int | None, time: int, until: int | None, reads_on: bool, sent: int
    ) -> None: ...
    def follow(self, offset: int) -> int: ...
    def stop_reading(self, reason: str) -> None: ...
    def evict(self) -> None: ...
    def subscribe(
        self, pattern: str, group: int, where: str | None, compiled: Filter | None
    ) -> None: ...
    def unsubscribe(self, pattern: str) -> None: ...
    def stats(self, closely: bool = False) -> OutletStats: ...
    def close(self) -> None: ...
