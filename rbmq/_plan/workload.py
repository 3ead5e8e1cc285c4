"""What a user wants to run, and the limits that it has to keep within."""

from msgspec import Struct

from rbmq._plan.costs import HEADER_BYTES

# A record's prefix, and a topic of up to 8 bytes.
_RECORD_HEAD = 16


class Workload(Struct, frozen=True, kw_only=True):
    """Rates are for a second, sizes in bytes and times in seconds."""

    rate: float
    size: int
    publishers: int = 1
    subscribers: int = 1
    # How many of the subscribers receive a message, on average.
    fan_out: float = 1
    # Those that have a filter, of all subscribers together.
    subscriptions: int = 0
    unindexed: int = 0
    matches: float = 0
    # 0 if no log stores the messages.
    copies: int = 0
    retention: float = 0
    # In each direction of a machine's link.
    network: float
    # Of one broker.
    max_connections: int
    # The share of each resource that is to stay free.
    headroom: float

    @property
    def size_with_headers(self) -> int:
        return self.size + HEADER_BYTES * bool(self.subscriptions)

    @property
    def record_size(self) -> int:
        """What a message takes on the network and on disk."""
        return _RECORD_HEAD + -(-self.size_with_headers // 8) * 8
