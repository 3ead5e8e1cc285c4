from typing import final

from rbmq._client.merge import Merge

@final
class Desk(Merge):
    def tend(self) -> None: ...
