from typing import final

from rocketbufs._streams import Reader
from rocketnet._core import Link

@final
class Inbox(Reader):
    skips: bool
    max_payload: int
    def __init__(self, link: Link, bid: int, size: int, skips: bool, eager: bool) -> None: ...
    @property
    def is_empty(self) -> bool: ...
