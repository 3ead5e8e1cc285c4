"""From a workload and unit costs to a plan. It measures nothing and prints nothing.

A resource that spends d seconds on a message carries 1 / d messages a second, so the one with the
largest demand is the limit. The caller makes sure that the costs have what the workload needs.
"""

import bisect
import math
from collections.abc import Mapping

from msgspec import Struct, structs

from rbmq._plan.costs import Costs, IndexCosts
from rbmq._plan.demand import (
    Demand,
    Resource,
    matching_time,
    on_broker,
    on_clients,
    on_shared_cores,
)
from rbmq._plan.workload import Workload
from rbmq._wire.log_settings import MOST_SHARDS
from rbmq.broker._access.limits import MOST_SUBSCRIPTIONS

MOST_BROKERS = 1000
_MOST_SLICES = 10_000
SLICE_USE = 0.5
"""The share of the time for which a slice's core is meant to be busy."""


class Capacity(Struct, frozen=True):
    """The highest rate, with no headroom, and the resource that is then used up."""

    messages_per_second: float
    limit: Resource


class Sizing(Struct, frozen=True):
    """For brokers on machines like the measured one, each with a machine to itself."""

    # Whether every use leaves the headroom, and whether those of the brokers do.
    fits: bool
    brokers_fit: bool
    # If no number of them fits, the one that comes nearest.
    brokers: int
    shards: int | None
    # The least numbers of clients that could keep up, whatever the brokers do.
    publishers: int
    subscribers: int
    # Of the busiest one of each resource, at the workload's rate. 1 is all of it.
    use: dict[Resource, float]
    limit: Resource


class Slices(Struct, frozen=True):
    """For matching on Spark. `count` is None if even the smallest slices would be too busy."""

    count: int | None
    use: float


class Plan(Struct, frozen=True):
    # A lone broker with one copy of the log, and all the clients, on the measured machine.
    this_machine: Capacity
    # A lone broker with one copy, on a machine of its own, if its clients keep up.
    one_broker: Capacity
    sizing: Sizing
    slices: Slices | None


def plan_for(workload: Workload, costs: Costs) -> Plan:
    lone = structs.replace(workload, copies=min(workload.copies, 1))
    broker = on_broker(lone, costs, brokers=1, shards=1)
    here = broker | on_clients(lone, costs)
    here["machine_cpu"] = on_shared_cores(lone, costs)
    here.pop("network", None)
    here.pop("disk_space", None)
    filters = costs.filters if workload.subscriptions else None
    slices = _slices(workload, filters.slice) if filters else None
    return Plan(_capacity(here), _capacity(broker), _size(workload, costs), slices)


def _capacity(demand: Demand) -> Capacity:
    return Capacity(1 / max(demand.values()), _busiest(demand))


def _busiest(loads: Mapping[Resource, float]) -> Resource:
    """The broker's CPU goes by the name of matching if that takes most of it."""
    busiest = max(loads, key=loads.__getitem__)
    is_matching = busiest == "broker_cpu" and loads.get("matching", 0) > loads[busiest] / 2
    return "matching" if is_matching else busiest


def _size(workload: Workload, costs: Costs) -> Sizing:
    most = 1 - workload.headroom
    brokers, shards = _cluster_for(workload, costs)
    of_brokers = _brokers_use(workload, costs, brokers, shards)
    use = _clients_use(workload, costs) | of_brokers
    per_subscriber = max(use.get("subscriber", 0), use.get("subscriptions", 0))
    return Sizing(
        fits=max(use.values()) <= most,
        brokers_fit=max(of_brokers.values()) <= most,
        brokers=brokers,
        shards=shards if workload.copies else None,
        publishers=math.ceil(use["publisher"] * workload.publishers / most),
        subscribers=math.ceil(per_subscriber * workload.subscribers / most),
        use=use,
        limit=_busiest(use),
    )


def _cluster_for(workload: Workload, costs: Costs) -> tuple[int, int]:
    """The fewest brokers that leave the headroom, and for those the fewest shards. If there are
    none, those that come nearest."""
    most, most_shards = 1 - workload.headroom, MOST_SHARDS if workload.copies else 1

    def peak(brokers: int, shards: int) -> float:
        """All that fit are as good as each other."""
        return max(most, *_brokers_use(workload, costs, brokers, shards).values())

    def best_peak(brokers: int) -> float:
        """One shard forwards the least, and one for each broker spreads the most evenly."""
        return min(peak(brokers, 1), peak(brokers, min(brokers, most_shards)))

    # Shared memory reaches no other machine.
    counts = range(max(workload.copies, 1), (1 if costs.transport == "shm" else MOST_BROKERS) + 1)
    fitting = (count for count in counts if best_peak(count) <= most)
    brokers = next(fitting, None) or min(counts, key=best_peak)
    choices = range(1, min(brokers, most_shards) + 1)
    return brokers, min(choices, key=lambda shards: peak(brokers, shards))


def _clients_use(workload: Workload, costs: Costs) -> dict[Resource, float]:
    use = _at_rate(on_clients(workload, costs), workload)
    if workload.subscriptions:
        use["subscriptions"] = workload.subscriptions / workload.subscribers / MOST_SUBSCRIPTIONS
    return use


def _brokers_use(
    workload: Workload, costs: Costs, brokers: int, shards: int
) -> dict[Resource, float]:
    demand = on_broker(workload, costs, brokers, shards)
    if costs.transport == "shm":
        demand["machine_cpu"] = on_shared_cores(workload, costs)
    clients = math.ceil((workload.publishers + workload.subscribers) / brokers)
    return _at_rate(demand, workload) | {"connections": clients / workload.max_connections}


def _at_rate(demand: Demand, workload: Workload) -> dict[Resource, float]:
    """It is rounded, so that the last bits of a float do not pass for a gain."""
    return {name: float(f"{seconds * workload.rate:.9g}") for name, seconds in demand.items()}


def _slices(workload: Workload, index: IndexCosts) -> Slices:
    """Every event meets every slice, so slices divide all of its cost but that of reading it."""

    def use(count: int) -> float:
        return workload.rate * matching_time(index, workload, count)

    counts = range(1, min(workload.subscriptions, _MOST_SLICES) + 1)
    if use(counts[-1]) > SLICE_USE:
        return Slices(None, use(counts[-1]))
    count = counts[bisect.bisect_left(counts, True, key=lambda count: use(count) <= SLICE_USE)]
    return Slices(count, use(count))
