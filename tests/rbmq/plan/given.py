"""Unit costs in round numbers, so that each expected figure can be worked out by hand."""

from rbmq._plan.costs import Costs, FilterCosts, IndexCosts, LiveCosts, LogCosts

US = 1e-6

COSTS = Costs(
    transport="tcp",
    cores=2,
    live=LiveCosts(
        publisher={104: 1 * US, 1104: 2 * US},
        subscriber={104: 0.5 * US, 1104: 1 * US},
        intake={104: 0.1 * US, 1104: 0.6 * US},
        delivery={104: 0.2 * US, 1104: 1.2 * US},
        efficiency={104: 0.8, 1104: 0.5},
    ),
    log=LogCosts(
        cpu={104: 0.1 * US, 1104: 1 * US}, disk={104: 2 * US, 1104: 10 * US}, disk_bytes=10**12
    ),
    filters=FilterCosts(
        publisher=0.25 * US,
        subscriber=0.1 * US,
        broker=IndexCosts(event=0.2 * US, match=0.05 * US, subscription=0, unindexed=0.02 * US),
        slice=IndexCosts(event=1 * US, match=0.1 * US, subscription=0, unindexed=0.02 * US),
    ),
)
