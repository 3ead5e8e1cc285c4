"""How many executors are asked for, on a model of the service and a clock of the test's."""

import random
from itertools import groupby

import pytest

from spark_connector import Scale
from spark_connector._serving.policy import Policy, Sample

OVERHEAD, STARTING = 0.4, 8


def simulate(scale, demand, seconds, *, executors=1, serial=0.0, shared=0.0, seed=0):
    """`demand(now)` is in cores. Each executor also repeats `shared` of it, and the commit takes
    `serial` of it. Returns the time, the executors and the delay of each batch."""
    policy, dice, history = Policy(scale), random.Random(seed), []
    now, cut, coming = 0.0, 0.0, None
    while now < seconds:
        amount = sum(demand(cut + (now - cut) * part / 10) for part in range(10)) * (now - cut) / 10
        share = min(1, 5 * executors / amount) if amount else 1  # A batch has a bounded size.
        amount *= share * dice.uniform(0.85, 1.15)
        work = amount * (1 / executors + shared)
        oldest, cut = cut, cut + (now - cut) * share
        now += OVERHEAD + work + amount * serial
        if amount:
            policy.note(Sample(now, work, amount * serial, now - oldest))
        history.append((now, executors, now - oldest))
        if coming and now >= coming[0]:
            executors, coming = coming[1], None
        if (wanted := policy.wanted(now, executors)) < executors:
            executors, coming = wanted, None
        elif wanted > executors and not coming:
            coming = now + STARTING, wanted
    return history


def counts(history):
    return [count for count, _ in groupby(each[1] for each in history)]


def step(low):
    return lambda now: 10 * low if 100 <= now < 400 else low


@pytest.mark.parametrize("max_delay", [None, 3])
@pytest.mark.parametrize("low", [0.1, 0.15, 0.3])
def test_it_grows_after_a_tenfold_step_and_shrinks_after_the_step_back(low, max_delay):
    history = simulate(Scale(max_delay=max_delay), step(low), 600)
    assert {count for now, count, _ in history if now < 100 or now > 520} == {1}
    settled = [(count, delay) for now, count, delay in history if 300 < now < 400]
    ((executors,),) = [{count for count, _ in settled}]
    assert 10 * low / executors < 0.7
    assert max(delay for _, delay in settled) < 3
    peak = counts(history).index(max(counts(history)))
    assert counts(history)[: peak + 1] == sorted(counts(history)[: peak + 1])
    assert counts(history)[peak:] == sorted(counts(history)[peak:], reverse=True)


@pytest.mark.parametrize("max_delay", [None, 0.1, 1.2, 3])
@pytest.mark.parametrize("seed", range(8))
def test_under_a_steady_load_it_settles(seed, max_delay):
    dice = random.Random(seed)
    demand, options = dice.uniform(0, 3), {"shared": dice.choice([0, 0.05]), "seed": seed}
    scale, first = Scale(1, 32, max_delay), dice.choice([1, 32])
    history = simulate(scale, lambda _: demand, 1200, executors=first, **options)
    assert len(counts(each for each in history if each[0] > 300)) <= 2
    assert history[-1][1] <= max(2, 10 * demand + 1)


def test_it_stops_following_a_load_that_comes_and_goes():
    history = simulate(Scale(), lambda now: 1.0 if now % 120 < 50 else 0.05, 1500)
    assert len(counts(each for each in history if each[0] > 400)) == 1


def test_giving_back_what_the_application_started_with_is_no_mistake():
    history = simulate(Scale(1, 2), lambda now: 1.0 if 50 < now < 100 else 0.1, 140, executors=2)
    assert counts(history) == [2, 1, 2, 1]


@pytest.mark.parametrize("max_delay", [None, 3])
@pytest.mark.parametrize("stall", [12, 24, 300])
def test_a_stalled_batch_removes_no_executor(max_delay, stall):
    policy = Policy(Scale(max_delay=max_delay))
    for now in range(1000, 1060):
        policy.note(Sample(now, 0.6, 0.1, 2))
        assert policy.wanted(now, 8) == 8
    policy.note(Sample(now := now + stall, 0.5, stall, stall))
    assert [policy.wanted(now + later, 8) for later in range(5)] == [8] * 5


def test_a_short_burst_adds_nothing():
    assert counts(simulate(Scale(), lambda now: 2.0 if 50 < now < 52 else 0.1, 100)) == [1]


def test_it_stays_within_its_bounds_and_shrinks_while_nothing_comes():
    history = simulate(Scale(2, 3), lambda now: 4.0 if now < 60 else 0, 300, executors=5)
    assert counts(history) == [5, 3, 2]


def test_it_grows_when_it_falls_behind_though_commits_leave_the_executors_idle():
    assert simulate(Scale(), lambda _: 0.7, 200, serial=0.6)[-1][2] < 5


def test_it_does_not_grow_when_the_broker_is_the_limit():
    assert counts(simulate(Scale(), lambda _: 0.3, 300, serial=4)) == [1]


def test_with_a_generous_delay_it_keeps_fewer_executors():
    band, late = (simulate(Scale(max_delay=most), lambda _: 0.8, 300) for most in (None, 30))
    assert (band[-1][1], late[-1][1]) == (2, 1)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"min_executors": 0}, ValueError, "min_executors is from 1 to max_executors"),
        ({"min_executors": 9}, ValueError, "which is 8, not 9"),
        ({"max_executors": 2.5}, TypeError, "max_executors is an int, not float"),
        ({"max_delay": "5s"}, TypeError, "max_delay is a number of seconds"),
        ({"max_delay": float("nan")}, ValueError, "more than 0 seconds"),
    ],
)
def test_a_bad_scale_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        Scale(**options)
