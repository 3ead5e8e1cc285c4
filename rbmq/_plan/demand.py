"""What one message asks of each resource, in seconds of that resource."""

import math
from typing import Literal, NamedTuple, TypeAlias

from rbmq._plan.costs import LARGE_INDEX, Costs, IndexCosts, at
from rbmq._plan.workload import Workload

Resource: TypeAlias = Literal[
    "publisher",
    "subscriber",
    "subscriptions",
    "broker_cpu",
    "matching",
    "network",
    "disk",
    "disk_space",
    "connections",
    "machine_cpu",
]
Demand: TypeAlias = dict[Resource, float]

# Retention removes whole files, each of which spans an eighth of it.
_OVERSTAY = 9 / 8


class Traffic(NamedTuple):
    """What the busiest broker does, on average, for one message that is published anywhere."""

    published: float  # It comes from one of this broker's own publishers.
    crossed: float  # It comes from another broker, for this one's subscribers.
    received: float
    sent: float
    stored: float
    fed: float  # It is read back from the log for a follower.


def traffic_of(workload: Workload, brokers: int, shards: int) -> Traffic:
    """Clients, leaders and copies are spread as evenly as whole numbers allow, and one broker has
    the most of each. A message's topic says nothing of where its subscribers are."""
    published = _most(workload.publishers, brokers) / workload.publishers
    deliveries = wanted = crossings = 0.0
    if workload.subscribers:
        local = _most(workload.subscribers, brokers)
        deliveries = workload.fan_out * local / workload.subscribers
        wanted = 1 - (1 - workload.fan_out / workload.subscribers) ** local
        others = min(brokers, workload.subscribers) - 1
        crossings = min(wanted * others, workload.fan_out - deliveries)
    crossed = (1 - published) * wanted
    received, sent = published + crossed, deliveries + published * crossings
    stored = fed = 0.0
    if workload.copies:
        led = _most(shards, brokers) / shards
        stored = _most(shards * workload.copies, brokers) / shards
        fed = led * (workload.copies - 1)
        # A leader hears from the other brokers' publishers, and a follower from its leader.
        received += led * (1 - published) + (stored - led)
        sent += published * (1 - led) + fed
    return Traffic(published, crossed, received, sent, stored, fed)


def _most(things: int, brokers: int) -> int:
    return math.ceil(things / brokers)


def matching_time(index: IndexCosts, workload: Workload, parts: int = 1) -> float:
    """For one event, in an index that has one of so many equal parts of the subscriptions."""
    match = index.match + index.subscription * min(workload.subscriptions / parts, LARGE_INDEX)
    return index.event + (workload.matches * match + workload.unindexed * index.unindexed) / parts


def on_clients(workload: Workload, costs: Costs) -> Demand:
    """On one publisher and on one subscriber, each of which has a core."""
    size = workload.size_with_headers
    publish, receive = at(costs.live.publisher, size), at(costs.live.subscriber, size)
    if workload.subscriptions and costs.filters:
        publish, receive = publish + costs.filters.publisher, receive + costs.filters.subscriber
    demand: Demand = {"publisher": publish / workload.publishers}
    if workload.subscribers:
        demand["subscriber"] = receive * workload.fan_out / workload.subscribers
    return demand


def on_broker(workload: Workload, costs: Costs, brokers: int, shards: int) -> Demand:
    """On the busiest broker's machine. "matching" is a part of "broker_cpu"."""
    traffic = traffic_of(workload, brokers, shards)
    routing, matching, storing = _processor_times(workload, costs, traffic, brokers)
    # One thread routes. A log's threads run beside it, as far as there are cores.
    demand: Demand = {"broker_cpu": max(routing, (routing + storing) / costs.cores)}
    if workload.subscriptions:
        demand["matching"] = matching
    if costs.transport != "shm":
        busier_way = max(traffic.received, traffic.sent)
        demand["network"] = busier_way * workload.record_size / workload.network
    if workload.copies and costs.log:
        demand["disk"] = traffic.stored * at(costs.log.disk, workload.size_with_headers)
        if workload.retention:
            kept = traffic.stored * workload.record_size * workload.retention * _OVERSTAY
            demand["disk_space"] = kept / costs.log.disk_bytes
    return demand


def _processor_times(
    workload: Workload, costs: Costs, traffic: Traffic, brokers: int
) -> tuple[float, float, float]:
    """That of the routing thread, the part of it that is matching, and that of the log."""
    size, matching, storing = workload.size_with_headers, 0.0, 0.0
    if workload.subscriptions and costs.filters:
        # A publisher's broker asks all the subscriptions, and a subscriber's asks its own again.
        index, holders = costs.filters.broker, min(brokers, workload.subscribers)
        matching = traffic.published * matching_time(index, workload)
        matching += traffic.crossed * matching_time(index, workload, holders)
    if workload.copies and costs.log:
        # Reading a message back is taken to cost as much as writing it.
        storing = (traffic.stored + traffic.fed) * at(costs.log.cpu, size)
    intake, delivery = at(costs.live.intake, size), at(costs.live.delivery, size)
    return traffic.received * intake + traffic.sent * delivery + matching, matching, storing


def on_shared_cores(workload: Workload, costs: Costs) -> float:
    """On the cores of a machine that runs a lone broker and all the clients."""
    routing, _, storing = _processor_times(workload, costs, traffic_of(workload, 1, 1), 1)
    clients = on_clients(workload, costs)
    total = routing + storing + clients["publisher"] * workload.publishers
    total += clients.get("subscriber", 0) * workload.subscribers
    curve = costs.live.efficiency
    return total / (costs.cores * at(curve, min(workload.size_with_headers, max(curve))))
