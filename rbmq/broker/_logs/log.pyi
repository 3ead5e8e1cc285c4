from pathlib import Path
from typing import NamedTuple, Self, final

from rbmq.broker._router import Router
from rocketnet._core import Handle, Mailbox

class LogStats(NamedTuple):
    first_offset: int
    next_offset: int
    synced_offset: int
    size: int
    fault: str | None
    is_over_quota: bool

class Mark(NamedTuple):
    key: int
    value: int
    run: int
    attempt: int

@final
class Log(Handle):
    cut: int
    def __new__(
        cls,
        router: Router,
        path: Path,
        create: bool,
        max_age: float | None = None,
        max_size: int | None = None,
        stage: bool = False,
        id: str | None = None,
    ) -> Self: ...
    @property
    def id(self) -> str: ...
    def bind(self, mailbox: Mailbox, token: int) -> None: ...
    def begin_epoch(self, id: str) -> None: ...
    def set_limits(self, max_age: float | None, max_size: int | None) -> None: ...
    def set_done(self, offset: int) -> None: ...
    def pin(self) -> None: ...
    def unpin(self) -> None: ...
    def files(self) -> list[tuple[int, int]]: ...
    def stats(self) -> LogStats: ...
    def find_mark(self, key: int) -> Mark | None: ...
    def find_time(self, time: int) -> tuple[int | None, int]: ...
    def commit(
        self, stages: tuple[Log, ...], patterns: tuple[str, ...], count: int, mark: Mark
    ) -> None: ...
    def seal(self) -> None: ...
    def close(self) -> None: ...
