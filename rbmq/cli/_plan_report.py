"""A plan, for people to read."""

import textwrap
from collections.abc import Iterator

from rbmq._plan.costs import Costs
from rbmq._plan.demand import Resource
from rbmq._plan.model import MOST_BROKERS, SLICE_USE, Capacity, Plan, Sizing, Slices
from rbmq._plan.workload import Workload
from rbmq._wire.log_settings import MOST_SHARDS
from rbmq.cli._listing import print_lines, print_table

_WIDTH = 80
_NAMES: dict[Resource, str] = {
    "publisher": "a publisher's process",
    "subscriber": "a subscriber's process",
    "subscriptions": "a subscriber's number of filters",
    "broker_cpu": "a broker's CPU",
    "matching": "matching, on a broker's CPU",
    "network": "a broker's network",
    "disk": "a broker's disk",
    "disk_space": "the space on a broker's disk",
    "connections": "a broker's connections",
    "machine_cpu": "the cores that all processes share",
}


def print_plan(plan: Plan, workload: Workload, costs: Costs) -> None:
    sizing = plan.sizing
    where = (
        "One broker and its clients, on a machine like this one"
        if costs.transport == "shm"
        else "Brokers on machines like this one, with clients on other machines"
    )
    _print_paragraphs(
        f"{where}, for {_rate(workload.rate)} of {workload.size:,} B over {costs.transport}, "
        f"with {workload.headroom:.0%} headroom:",
        " ".join(_verdict(sizing, workload, costs)),
    )
    rows = [[_NAMES[resource], _percent(use)] for resource, use in sizing.use.items()]
    print_table([[f"with {_count(sizing.brokers, 'broker')}", "use"], *rows], figures=range(1, 2))
    print_lines([""])
    if plan.slices:
        _print_paragraphs(_slices(plan.slices))
    if costs.transport != "shm":
        _print_paragraphs(
            f"One broker alone on such a machine, with {workload.network * 8 / 1e9:g} Gbit/s and "
            f"no headroom, carries {_capacity(plan.one_broker)}"
        )
    text = (
        f"Everything on this machine, where one broker and all the clients share "
        f"{_count(costs.cores, 'core')}, reaches {_capacity(plan.this_machine)}"
    )
    print_lines(textwrap.wrap(text, _WIDTH))


def _print_paragraphs(*paragraphs: str) -> None:
    for text in paragraphs:
        print_lines([*textwrap.wrap(text, _WIDTH, break_on_hyphens=False), ""])


def _verdict(sizing: Sizing, workload: Workload, costs: Costs) -> Iterator[str]:
    cluster = _count(sizing.brokers, "broker")
    if sizing.shards:
        cluster += f", and a log with --shards {sizing.shards} --copies {workload.copies}"
    limit = f"The limit is {_NAMES[sizing.limit]}."
    if sizing.fits:
        yield f"It needs {cluster}. {limit}"
        return
    is_alone = costs.transport == "shm"
    could_spread = max(workload.publishers, workload.subscribers) > MOST_BROKERS and not is_alone
    if could_spread and not sizing.brokers_fit:
        yield f"It does not fit on {MOST_BROKERS:,} brokers, which is the most to plan for. {limit}"
    else:
        yield f"It does not fit, and more brokers cannot help. {limit}"
    if sizing.publishers > workload.publishers:
        yield f"Spread the messages over at least {sizing.publishers:,} publishers."
    if sizing.subscribers > workload.subscribers:
        yield (
            f"Share what is received among at least {sizing.subscribers:,} subscribers, by topics, "
            f"filters or groups, with --fan-out {workload.fan_out:g}."
        )
    if sizing.brokers_fit:
        yield f"Apart from that, it needs {cluster}."
    elif is_alone:
        yield "Shared memory reaches no other machine, so plan a cluster with --transport tcp."
    elif sizing.limit in ("disk", "disk_space"):
        yield f"A log has at most {MOST_SHARDS} shards, so use several logs, or better disks."
    else:
        yield "All of a client's messages pass through one broker, so more clients spread the load."


def _slices(slices: Slices) -> str:
    if slices.count is None:
        return (
            f"To match on Spark instead, no number of slices is enough. Every event meets every "
            f"slice, which keeps its core at least {_percent(slices.use)} busy, and the aim is "
            f"{SLICE_USE:.0%}. Split the events."
        )
    return (
        f"To match on Spark instead, it needs {_count(slices.count, 'slice')}. Matching keeps "
        f"the core of each {_percent(slices.use)} busy, and Spark's own work comes on top."
    )


def _capacity(capacity: Capacity) -> str:
    rate = float(f"{capacity.messages_per_second:.3g}")
    return f"{_rate(rate)}. The limit is {_NAMES[capacity.limit]}."


def _rate(rate: float) -> str:
    return f"{rate:,.0f} messages/s" if rate >= 100 else f"{rate:.3g} messages/s"


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:,.0%}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
