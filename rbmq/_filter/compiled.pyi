from typing import Self, final

from rbmq._filter import Compiled

@final
class Filter:
    def __new__(cls, compiled: Compiled) -> Self: ...
