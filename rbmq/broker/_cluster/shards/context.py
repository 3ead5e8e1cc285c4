"""What all the shards on a broker share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._cluster.shards.directory import Directory, Key
from rbmq.broker._cluster.shards.messages import Term
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.keeper import Courier
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.queues.group import Surroundings
from rocketbufs import ConnectionLost

_Term = TypeVar("_Term", bound=Term)


@dataclass
class Context:
    surroundings: Surroundings
    disk: DataDir
    membership: Membership
    peers: Peers
    directory: Directory
    couriers: dict[str, Courier] = field(default_factory=dict)
    """By the id of each shard in the cluster."""
    on_lead: list[Callable[[KeptLog], None]] = field(default_factory=list)
    bytes_fed: int = 0
    """By feeds that have ended."""

    def term(self, kind: type[_Term], key: Key) -> _Term:
        if (entry := self.directory.shard(*key)) is None:
            raise ConnectionLost(f"the log {key[0]!r} has been deleted")
        return kind(*key, entry.id, entry.epoch, self.membership.registry.revision)
