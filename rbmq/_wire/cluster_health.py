"""What the document of `Admin.cluster()` means for each shard, for the command and the metrics."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ShardHealth(NamedTuple):
    """Only brokers that are alive count: etcd goes on naming a dead one until it is replaced."""

    log: str
    shard: int
    epoch: int
    leader: str | None
    in_sync: list[str]
    behind: list[str]
    """The other copies, which are dead or are catching up."""

    @property
    def copies(self) -> int:
        return len(self.in_sync) + len(self.behind)

    @property
    def is_below_two(self) -> bool:
        """It then commits nothing. A shard that is to have one copy needs only that."""
        return len(self.in_sync) < min(2, self.copies)

    @property
    def takes_messages(self) -> bool:
        return self.leader is not None and not self.is_below_two

    @property
    def is_whole(self) -> bool:
        return self.takes_messages and not self.behind

    @property
    def state(self) -> str:
        if self.leader is None:
            return "no leader"
        if self.is_below_two:
            return "below two in sync"
        return "under-replicated" if self.behind else "ok"


def health_of(cluster: Mapping[str, Any]) -> list[ShardHealth]:
    alive = {broker["id"] for broker in cluster["brokers"] if broker["alive"]}

    def health(entry: Mapping[str, Any]) -> ShardHealth:
        leader = entry["leader"] if entry["leader"] in alive else None
        in_sync = [each for each in entry["in_sync"] if each in alive]
        behind = [each for each in entry["copies"] if each not in in_sync]
        return ShardHealth(entry["log"], entry["shard"], entry["epoch"], leader, in_sync, behind)

    return list(map(health, cluster["shards"]))
