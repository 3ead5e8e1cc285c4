from typing import Self, final

from rocketnet._core import Handle

@final
class Router(Handle):
    def __new__(cls, max_payload: int, max_staged: int) -> Self: ...
    def stats(self) -> dict[str, float]: ...
