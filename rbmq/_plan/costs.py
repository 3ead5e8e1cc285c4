"""The unit costs of a machine, in seconds. None of them depends on a workload."""

import itertools
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from rocketnet._core import TRANSPORTS

_Size: TypeAlias = Annotated[int, Meta(ge=1, le=1 << 30)]
_Seconds: TypeAlias = Annotated[float, Meta(ge=0, le=1000)]
Curve: TypeAlias = Annotated[dict[_Size, _Seconds], Meta(min_length=1)]
"""The cost of one message, at each size of payload that was measured."""
_CurveAbove0: TypeAlias = Annotated[
    dict[_Size, Annotated[float, Meta(ge=1e-12, le=1000)]], Meta(min_length=1)
]

HEADER_BYTES = 48
"""What the headers of a sample event add to its record."""
LARGE_INDEX = 128_000
"""The filters of the largest index that is measured. It is too large for a processor's cache."""


class LiveCosts(Struct, frozen=True):
    """Processor time."""

    publisher: _CurveAbove0
    subscriber: _CurveAbove0
    # The broker's, to receive a message, and to send it over one connection.
    intake: _CurveAbove0
    delivery: Curve
    # Not a time: the share of the cores that processes keep busy while they wait for each other.
    efficiency: _CurveAbove0


class LogCosts(Struct, frozen=True):
    # Processor time, on the log's own thread.
    cpu: Curve
    # Time by the clock, to write and to sync.
    disk: Curve
    disk_bytes: Annotated[int, Meta(ge=1, le=1 << 62)]


class IndexCosts(Struct, frozen=True):
    """What an index of filters spends on an event."""

    event: _Seconds
    # For each filter that the event passes.
    match: _Seconds
    # Each subscription up to LARGE_INDEX adds this to every match, as less stays in the cache.
    subscription: _Seconds
    # For each filter that the index cannot use.
    unindexed: _Seconds


class FilterCosts(Struct, frozen=True):
    # What a message's headers add for each client.
    publisher: _Seconds
    subscriber: _Seconds
    broker: IndexCosts
    slice: IndexCosts


class Costs(Struct, frozen=True):
    """`log` and `filters` are measured only if they are wanted."""

    transport: Annotated[str, Meta(pattern=rf"\A({'|'.join(TRANSPORTS)})\Z")]
    cores: Annotated[int, Meta(ge=1, le=1 << 20)]
    live: LiveCosts
    log: LogCosts | None = None
    filters: FilterCosts | None = None


def at(curve: Curve, size: int) -> float:
    """Between two measured sizes, a cost for each message and one for each byte give a straight
    line. Beyond the largest, only the bytes count."""
    points = sorted(curve.items())
    if size <= points[0][0]:
        return points[0][1]
    for (low, low_cost), (high, high_cost) in itertools.pairwise(points):
        if size <= high:
            return low_cost + (high_cost - low_cost) * (size - low) / (high - low)
    largest, cost = points[-1]
    return cost * size / largest
