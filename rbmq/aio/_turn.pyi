from collections.abc import Callable
from typing import Self, final

@final
class Turn:
    def __new__(cls, call_soon: Callable[[Callable[[], None]], object]) -> Self: ...
    def is_spent(self) -> bool: ...
