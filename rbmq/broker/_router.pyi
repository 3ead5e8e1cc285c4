from typing import NamedTuple, Self, final

from rocketnet._core import Handle, Mailbox

class GroupStats(NamedTuple):
    name: str
    members: int
    backlog: int
    deserted: int

@final
class Router(Handle):
    def __new__(cls, max_payload: int, max_staged: int, patience: float) -> Self: ...
    def bind(self, mailbox: Mailbox, token: int) -> None: ...
    def expire(
        self, at_once: bool = False
    ) -> tuple[list[tuple[str | None, int]], float | None]: ...
    def groups(self) -> list[GroupStats]: ...
    def begin_closing(self) -> None: ...
    def stats(self) -> dict[str, float]: ...
