"""What this broker's ties to each of the others have in common."""

from collections.abc import Callable
from dataclasses import dataclass

from rbmq.broker._cluster.live.messages import Move, Status
from rbmq.broker._cluster.live.wants import Wants
from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._inlets import Inlets
from rbmq.broker._tenants import Tenants


@dataclass
class Home:
    tenants: Tenants
    dispatcher: LoopDispatcher
    membership: Membership
    peers: Peers
    inlets: Inlets
    wants: Wants
    incarnation: str
    resume_within: float
    status: Status
    review: Callable[[], None]
    """To be called when a tie has changed."""
    is_late: Callable[[Move], bool]
    """Takes a move in. Returns whether the client may have missed what was published here."""

    def name_of(self, broker: str) -> str:
        member = self.membership.members.get(broker)
        return f"the broker at {member.address}" if member else f"the broker {broker}"
