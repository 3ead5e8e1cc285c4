from rocketnet._core import Handle, Link, Mailbox

ON_SKIPS: int
ON_REQUESTS: int
ON_ARRIVALS: int
NUDGING: int
GROWS: int
SHRINKS: int

class Reader(Handle):
    def __init__(
        self,
        link: Link,
        bid: int,
        size: int,
        alertness: int,
        sizing: int = 0,
        borrows: bool = False,
    ) -> None: ...
    def read(self, size: int, timeout: float | None) -> bytes: ...
    def bind(self, mailbox: Mailbox, token: int) -> None: ...
    @property
    def skipped(self) -> int: ...
    @property
    def evicted(self) -> bool: ...
    @property
    def has_ended(self) -> bool: ...
    def close(self) -> None: ...
