from collections.abc import Callable
from typing import Literal, NamedTuple, Self, final

from rbmq.broker._router import Router
from rbmq.broker._routing import Membership, Outlet
from rocketnet._core import Handle, Mailbox

TRUNKS: int
TRUNK_SIZE: int

class PeerStats(NamedTuple):
    missed: int
    missed_blocking: int
    owes: bool

@final
class Peer(Handle):
    trunks: tuple[Outlet, ...]
    def __new__(cls, router: Router, new_id: Callable[[], int], max_payload: int) -> Self: ...
    def bind(self, mailbox: Mailbox, token: int) -> None: ...
    def set_state(self, state: Literal["cut off", "open", "parted"]) -> None: ...
    def subscribe(
        self, pattern: str, where: str | None, membership: Membership | None, blocks: bool
    ) -> None: ...
    def unsubscribe(
        self, pattern: str, where: str | None, membership: Membership | None
    ) -> None: ...
    def set_requester(self, address: int, is_there: bool) -> None: ...
    def stats(self) -> PeerStats: ...
    def recall(self) -> bool: ...
    def close(self) -> None: ...
