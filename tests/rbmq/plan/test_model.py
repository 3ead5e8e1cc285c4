import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from rbmq._plan.costs import LARGE_INDEX, IndexCosts, at
from rbmq._plan.demand import matching_time, on_broker, traffic_of
from rbmq._plan.model import plan_for
from rbmq._plan.workload import Workload
from tests.rbmq.plan.given import COSTS, US

BASE = Workload(rate=1e5, size=104, network=1e11, max_connections=50_000, headroom=0.25)
# With their headers, these messages are as large as the others.
FILTERED = {"size": 56, "subscriptions": 10_000, "matches": 100}
SPREAD = {"publishers": 120, "subscribers": 120}


def plan(costs=COSTS, **fields):
    return plan_for(replace(BASE, **fields), costs)


@pytest.mark.parametrize(
    ("size", "cost"), [(1, 3), (10, 3), (15, 4), (20, 5), (30, 10), (40, 15), (80, 30)]
)
def test_a_cost_follows_straight_lines_between_sizes_and_the_bytes_beyond_them(size, cost):
    assert at({40: 15, 10: 3, 20: 5}, size) == pytest.approx(cost)


@pytest.mark.parametrize(
    ("fields", "cores", "seconds", "limit"),
    [
        ({}, 64, 1 * US, "publisher"),
        ({"publishers": 4}, 64, 0.5 * US, "subscriber"),
        ({"subscribers": 10, "fan_out": 10}, 64, (0.1 + 10 * 0.2) * US, "broker_cpu"),
        ({}, 2, (1 + 0.3 + 0.5) / (2 * 0.8) * US, "machine_cpu"),
        ({"subscribers": 3, "fan_out": 3}, 2, (1 + 0.7 + 1.5) / (2 * 0.8) * US, "machine_cpu"),
        ({"size": 11_040}, 2, 10 * (2 + 1.8 + 1) / (2 * 0.5) * US, "machine_cpu"),
        ({"copies": 1}, 2, 2 * US, "disk"),
        ({"copies": 1}, 1, (1 + 0.3 + 0.1 + 0.5) / 0.8 * US, "machine_cpu"),
        (FILTERED, 2, (0.3 + 0.2 + 100 * 0.05) * US, "matching"),
        (FILTERED | {"unindexed": 1000}, 2, (5.5 + 1000 * 0.02) * US, "matching"),
        (FILTERED | {"matches": 1}, 64, 1.25 * US, "publisher"),
    ],
)
def test_this_machine_reaches_the_rate_of_its_busiest_resource(fields, cores, seconds, limit):
    here = plan(replace(COSTS, cores=cores), **fields).this_machine
    assert (here.messages_per_second, here.limit) == (pytest.approx(1 / seconds), limit)


def test_this_machine_has_one_copy_and_no_network_and_keeps_nothing_for_long():
    planned = plan(copies=3, network=1e6, retention=1e9)
    assert planned.this_machine == plan(copies=1).this_machine


@pytest.mark.parametrize(
    ("fields", "rate", "limit"),
    [
        ({}, 1 / (0.3 * US), "broker_cpu"),
        ({"network": 12e6}, 12e6 / 120, "network"),
        ({"network": 12e6, "size": 97}, 12e6 / 120, "network"),
        ({"network": 12e6, "subscribers": 4, "fan_out": 4}, 12e6 / 480, "network"),
        ({"network": 12e6, "subscribers": 0, "fan_out": 0}, 12e6 / 120, "network"),
        ({"copies": 3}, 1 / (2 * US), "disk"),
        ({"copies": 1, "retention": 86400}, 1e12 / (120 * 86400 * 9 / 8), "disk_space"),
    ],
)
def test_one_broker_carries_what_its_own_resources_allow(fields, rate, limit):
    alone = plan(**fields).one_broker
    assert (alone.messages_per_second, alone.limit) == (pytest.approx(rate), limit)


def test_a_light_workload_needs_one_broker_and_reports_each_use():
    planned = plan()
    sizing = planned.sizing
    assert (sizing.fits, sizing.brokers, sizing.shards, planned.slices) == (True, 1, None, None)
    assert sizing.limit == "publisher"
    assert sizing.use == pytest.approx(
        {
            "publisher": 0.1,
            "subscriber": 0.05,
            "broker_cpu": 0.03,
            "network": 1e5 * 120 / 1e11,
            "connections": 2 / 50_000,
        }
    )


@pytest.mark.parametrize(
    ("rate", "headroom", "brokers"), [(2.5e6, 0.25, 1), (2.6e6, 0.25, 2), (2.6e6, 0, 1)]
)
def test_a_broker_is_added_when_the_headroom_is_touched(rate, headroom, brokers):
    sizing = plan(rate=rate, headroom=headroom, **SPREAD).sizing
    assert (sizing.fits, sizing.brokers) == (True, brokers)


@pytest.mark.parametrize(
    ("rate", "copies", "brokers", "shards"),
    [(1e5, 1, 1, 1), (1e5, 3, 3, 1), (1e6, 1, 3, 3), (1e6, 3, 8, 8)],
)
def test_a_log_is_spread_until_each_disk_keeps_up(rate, copies, brokers, shards):
    sizing = plan(rate=rate, copies=copies, **SPREAD).sizing
    assert (sizing.brokers, sizing.shards, sizing.limit) == (brokers, shards, "disk")


def test_a_leader_with_one_core_shares_it_between_routing_writing_and_feeding():
    demand = on_broker(replace(BASE, copies=3), replace(COSTS, cores=1), brokers=3, shards=1)
    assert demand["broker_cpu"] == pytest.approx((0.1 + 3 * 0.2 + 3 * 0.1) * US)


def test_idle_clients_need_brokers_for_their_connections():
    sizing = plan(rate=1, subscribers=100_000).sizing
    assert (sizing.fits, sizing.brokers, sizing.limit) == (True, 3, "connections")


@pytest.mark.parametrize(
    ("fields", "limit", "publishers", "subscribers"),
    [
        ({"rate": 1e6}, "publisher", 2, 1),
        ({"rate": 2e6, "publishers": 10}, "subscriber", 3, 2),
        (FILTERED | {"rate": 1, "subscriptions": 10**6}, "subscriptions", 1, 6),
    ],
)
def test_brokers_cannot_help_a_client_but_more_clients_can(fields, limit, publishers, subscribers):
    sizing = plan(**fields).sizing
    assert (sizing.fits, sizing.brokers_fit, sizing.brokers) == (False, True, 1)
    assert (sizing.limit, sizing.publishers, sizing.subscribers) == (limit, publishers, subscribers)
    assert plan(**fields | {"publishers": publishers, "subscribers": subscribers}).sizing.fits


def test_all_of_one_publishers_messages_are_matched_by_one_broker():
    fields = FILTERED | {"rate": 2e5, "subscribers": 100}
    sizing = plan(**fields).sizing
    assert (sizing.brokers_fit, sizing.limit) == (False, "matching")
    assert plan(**fields, publishers=100).sizing.fits


def test_a_log_has_no_more_shards_than_a_broker_allows():
    sizing = plan(rate=3e7, copies=1, **SPREAD).sizing
    assert (sizing.brokers_fit, sizing.shards, sizing.limit) == (False, 64, "disk")


def test_shared_memory_has_one_broker_and_no_network():
    sizing = plan(replace(COSTS, transport="shm"), rate=3e6, **SPREAD).sizing
    assert (sizing.fits, sizing.brokers, sizing.limit) == (False, 1, "machine_cpu")
    assert "network" not in sizing.use


@pytest.mark.parametrize(
    ("rate", "count", "use"),
    [(1e4, 1, 0.11), (1e5, 3, 0.1 + 1 / 3), (3.1e5, 17, 0.31 + 3.1 / 17), (6e5, None, 0.6006)],
)
def test_slices_divide_all_the_matching_but_the_reading_of_each_event(rate, count, use):
    slices = plan(rate=rate, **FILTERED).slices
    assert (slices.count, slices.use) == (count, pytest.approx(use))


@pytest.mark.parametrize(
    ("subscriptions", "parts", "seconds"),
    [(1000, 1, 10_000), (1000, 2, 2500), (10 * LARGE_INDEX, 1, 10 * LARGE_INDEX)],
)
def test_a_match_costs_more_in_a_larger_index_up_to_the_size_measured(
    subscriptions, parts, seconds
):
    index = IndexCosts(event=0, match=0, subscription=1, unindexed=0)
    workload = replace(BASE, subscriptions=subscriptions, matches=10)
    assert matching_time(index, workload, parts) == seconds


@pytest.mark.parametrize(
    ("brokers", "fan_out", "copies"), [(1, 2, 1), (2, 12, 0), (3, 1, 3), (4, 2.5, 2), (6, 0.5, 3)]
)
def test_a_brokers_traffic_agrees_with_a_count_of_each_messages_hops(brokers, fan_out, copies):
    chance, hops, messages = random.Random(1), Counter(), 10_000
    for _ in range(messages):
        home, leader = chance.randrange(brokers), chance.randrange(brokers)
        homes = [each % brokers for each in range(12) if chance.random() < fan_out / 12]
        crossings = len(set(homes) - {home})
        between_brokers = crossings + (copies - (leader == home) if copies else 0)
        hops.update(published=1, crossed=crossings, stored=copies, fed=max(copies - 1, 0))
        hops.update(received=1 + between_brokers, sent=len(homes) + between_brokers)
    workload = replace(BASE, publishers=12, subscribers=12, fan_out=fan_out, copies=copies)
    each_broker = {name: count / messages / brokers for name, count in hops.items()}
    assert traffic_of(workload, brokers, brokers)._asdict() == pytest.approx(each_broker, rel=0.04)


@st.composite
def workloads(draw):
    subscribers = draw(st.integers(0, 300))
    subscriptions = draw(st.integers(0, 10**6)) if subscribers else 0
    return replace(
        BASE,
        rate=10 ** draw(st.floats(0, 7)),
        size=draw(st.integers(1, 10_000)),
        publishers=draw(st.integers(1, 300)),
        subscribers=subscribers,
        fan_out=draw(st.floats(0, min(subscribers, 5))),
        subscriptions=subscriptions,
        matches=min(subscriptions, draw(st.integers(0, 500))),
        copies=draw(st.integers(0, 3)),
        network=10 ** draw(st.floats(8, 11)),
    )


@given(workloads())
@settings(max_examples=60)
def test_a_plan_is_the_least_that_fits_and_less_load_needs_no_more(workload):
    sizing = plan_for(workload, COSTS).sizing
    assert sizing.fits == (max(sizing.use.values()) <= 0.75)
    assert sizing.brokers >= workload.copies
    if not sizing.brokers_fit:
        return
    for fewer in range(max(workload.copies, 1), sizing.brokers):
        demand = on_broker(workload, COSTS, fewer, min(fewer, 64))
        assert max(demand.values()) * workload.rate > 0.75
    lighter = plan_for(replace(workload, rate=workload.rate / 2), COSTS).sizing
    assert lighter.brokers_fit
    assert lighter.brokers <= sizing.brokers
