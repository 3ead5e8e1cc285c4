from typing import final

from rocketbufs._streams import Reader
from rocketnet._core import Link

@final
class Inbox(Reader):
    skips: bool
    max_payload: int
    origin: int
    start: int
    skipped_before: int
    is_attached: bool
    follows_gap: bool
    def __init__(
        self,
        link: Link,
        bid: int,
        size: int,
        skips: bool,
        alertness: int,
        sizing: int = 0,
        borrows: bool = False,
    ) -> None: ...
    @property
    def unread_size(self) -> int: ...
    @property
    def end(self) -> int: ...
