"""Which slice holds a subscription, and how many move when that changes."""

import random
from collections import Counter

import pytest

from rbmq._connector import Matcher, compile_filter
from spark_connector._serving.changes import Change, compile_change
from spark_connector._serving.copies import Copies
from spark_connector._serving.placement import Placement

COUNT, SYMBOLS = 4000, 200


def subscribe(placement, id, where):
    change = Change(0, str(id), where.encode(), {})
    placement.apply(change, compile_change("t", change))


@pytest.fixture(scope="module")
def quotes():
    ranges = [f"price > {n}" if n % 3 else f"price > 0 AND volume < {n + 1}" for n in range(COUNT)]
    wheres = (f"exchange = 'X' AND symbol = {n % SYMBOLS} AND {ranges[n]}" for n in range(COUNT))
    changes = [Change(0, str(id), where.encode(), {}) for id, where in enumerate(wheres)]
    return [(change, compile_change("t", change)) for change in changes]


def placed(quotes, cores, by_content=True):
    placement = Placement(by_content=by_content)
    for change, rule in quotes:
        placement.apply(change, rule)
    placement.arrange(range(cores))
    return placement


def homes(placement):
    return {id: n for n, each in placement.slices.items() for id, _ in placement.members_of(each)}


def moves(placement, cores):
    before = homes(placement)
    placement.arrange(range(cores))
    after = homes(placement)
    assert after.keys() == placement.standing.keys()
    return [(before[id], after[id]) for id in after if before[id] != after[id]]


@pytest.mark.parametrize(("by_content", "least", "most"), [(True, 1, 1.1), (False, 6, 8)])
def test_by_content_an_event_skips_the_slices_of_other_symbols(quotes, by_content, least, most):
    placement, matcher = placed(quotes, 8, by_content), Matcher()
    for each in placement.slices.values():
        matcher.add(compile_filter(placement.filter_of(each)))
    events = [
        {"exchange": "X", "symbol": symbol, "price": COUNT, "volume": 0}
        for symbol in range(SYMBOLS)
    ]
    assert least <= sum(len(matcher.match(each)) for each in events) / SYMBOLS <= most


@pytest.mark.parametrize("by_content", [True, False])
@pytest.mark.parametrize(("few", "many"), [(1, 2), (2, 3), (4, 8), (32, 33)])
def test_only_the_share_of_the_slices_that_come_or_go_is_moved(quotes, by_content, few, many):
    placement = placed(quotes, few, by_content)
    moved = moves(placement, many)
    assert all(origin < few <= target for origin, target in moved)
    assert len(moved) == pytest.approx(COUNT * (many - few) / many, rel=0.15)
    assert moves(placement, many) == []
    assert all(target < few <= origin for origin, target in moves(placement, few))
    sizes = Counter(homes(placement).values()).values()
    assert max(sizes) < 1.15 * COUNT / few


def test_subscriptions_with_many_matches_are_spread_and_then_left_alone(quotes):
    placement, dice = placed(quotes, 4), random.Random(1)
    hot = [id for id, home in homes(placement).items() if home == 0][:300]
    moved = []
    for _ in range(30):
        placement.warm(dict.fromkeys(dice.sample(hot, 256), 1000))
        moved.append(len(moves(placement, 4)))
    assert max(Counter(homes(placement)[id] for id in hot).values()) < 0.45 * len(hot)
    assert sum(moved) < 1.5 * len(hot)
    assert not any(moved[10:])


def test_one_subscription_with_all_the_matches_does_not_keep_moving(quotes):
    placement, moved = placed(quotes, 4), []
    for _ in range(30):
        placement.warm({"7": 1_000_000})
        moved.append(len(moves(placement, 4)))
    assert not any(moved[15:])


def test_nothing_piles_up_while_subscriptions_come_and_go_and_no_task_runs(quotes):
    placement = Placement(by_content=True)
    copies = Copies(placement)
    for round in range(30):
        for number, (change, rule) in enumerate(quotes[round * 100 :][:100]):
            placement.apply(change._replace(id=f"{round} {number}"), rule)
            placement.apply(change._replace(id=f"{round - 1} {number}"), None)
        placement.arrange(range(2))
        copies.trim()
    assert len(placement.standing) == 100
    assert len(placement._buckets) < 200
    assert not any(each.unsent for each in placement.slices.values())


def test_a_slice_stops_asking_for_the_events_of_those_that_have_left():
    placement = Placement(by_content=True)
    subscribe(placement, "all", "TRUE")
    subscribe(placement, "late", "delay = 60")
    placement.arrange([0])
    assert placement.filter_of(placement.slices[0]) is None
    subscribe(placement, "all", "")
    placement.arrange([0])
    assert placement.filter_of(placement.slices[0]) == '"delay"=60'
