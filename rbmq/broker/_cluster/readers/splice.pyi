from typing import Self, final

from rocketnet._core import Handle, Link

@final
class Splice(Handle):
    def __new__(cls, client: Link, upstream: Link, bid: int) -> Self: ...
    def close(self) -> None: ...
