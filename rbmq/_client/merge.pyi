from collections.abc import Sequence

from rbmq._client.receiving import Receiving, Sources
from rocketnet._core import Mailbox

class Merge(Sources):
    def __init__(self, first: Receiving, others: Sequence[Receiving]) -> None: ...
    @property
    def news(self) -> Mailbox: ...
    @property
    def looks_again_in(self) -> float | None: ...
