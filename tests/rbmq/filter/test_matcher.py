"""The index, a plain scan and SQLite agree."""

import random
import re

import pyarrow as pa
import pytest

from rbmq._filter import compile_filter
from rbmq._filter.matcher import Matcher
from rbmq._wire.arrow import events_of
from tests.support.filters import NAMES, VALUES, Judge, random_filter, random_headers


def assert_agreement(matcher, events, expected):
    """`expected` has the events of each filter, by its number."""
    wanted = [[] for _ in events]
    for number, matches in sorted(expected.items()):
        for event in matches:
            wanted[event].append(number)
    for event, numbers in zip(events, wanted, strict=True):
        assert matcher.match(event, scan=True) == numbers, event
        assert sorted(matcher.match(event)) == numbers, event


@pytest.mark.parametrize("seed", range(6))
def test_the_index_a_scan_and_sqlite_agree_while_filters_come_and_go(seed, own):
    dice = random.Random(seed)
    events = [{}, *(random_headers(dice) for _ in range(150))]
    judge, matcher, expected = own(Judge(events)), Matcher(), {}
    for _ in range(3):
        for _ in range(150):
            where, sql = random_filter(dice, dice.randrange(4))
            expected[matcher.add(compile_filter(where))] = judge.matches(sql)
        assert 0.05 < sum(map(len, expected.values())) / len(expected) / len(events) < 0.6
        assert_agreement(matcher, events, expected)
        for number in dice.sample(sorted(expected), len(expected) * 2 // 3):
            matcher.remove(number)
            del expected[number]
        assert len(matcher) == len(expected)
        assert_agreement(matcher, events, expected)


def test_thousands_of_ranges_on_one_header_are_found_while_they_come_and_go():
    dice, matcher, spans = random.Random(1), Matcher(), {}
    for share_to_remove in (0.5, 0.98, 1):
        for _ in range(1500):
            low = dice.randrange(200)
            high = low + dice.choice([0, 1, 5, 100, 10**6])
            where = f"x >= {low}" if high > 10**5 else f"x BETWEEN {low} AND {high}"
            spans[matcher.add(compile_filter(where))] = low, high
        for number in dice.sample(sorted(spans), int(len(spans) * share_to_remove)):
            matcher.remove(number)
            del spans[number]
        for x in range(-2, 303, 7):
            inside = [number for number, (low, high) in spans.items() if low <= x <= high]
            assert sorted(matcher.match({"x": x})) == inside


def test_a_few_headers_find_their_filters_among_thousands_of_names():
    matcher = Matcher()
    for number in range(2000):
        matcher.add(compile_filter(f"h{number} = 1"))
    assert sorted(matcher.match({"h7": 1, "h1999": 1.0, "h8": 2, "other": 1})) == [7, 1999]


@pytest.mark.parametrize("scan", [False, True])
def test_arrow_columns_match_as_headers_do(scan, own):
    dice = random.Random(3)
    pools = {name: VALUES[sort] for name, sort in NAMES.items()}
    pools["n"] = [each for each in pools["n"] if isinstance(each, int)]
    pools["m"] = pools["k"] = [each for each in pools["m"] if isinstance(each, float)]
    events = [{n: dice.choice(pools[n]) for n in NAMES if dice.random() < 0.8} for _ in range(300)]
    columns = {name: pa.array([None, *(e.get(name) for e in events)])[1:] for name in NAMES}
    judge, matcher, expected = own(Judge(events)), Matcher(), [[] for _ in events]
    for _ in range(200):
        where, sql = random_filter(dice, 2)
        number = matcher.add(compile_filter(where))
        for event in judge.matches(sql):
            expected[event].append(number)
    found, calls = [], 0
    while len(found) < len(events):
        parts = matcher.match_rows(events_of(len(events), columns), len(found), 1000, scan=scan)
        offsets, numbers = (memoryview(part).cast("q") for part in parts)
        found += [sorted(numbers[offsets[i] : offsets[i + 1]]) for i in range(len(offsets) - 1)]
        calls += 1
    assert found == expected
    assert calls > 1


@pytest.mark.parametrize(
    ("where", "holds"),
    [
        ("x = x", False),
        ("x <> 1", False),
        ("NOT x > 1", False),
        ("x NOT IN (1)", False),
        ("x IS NULL", False),
        ("x IS NOT NULL", True),
    ],
)
def test_nan_is_there_but_compares_with_nothing(where, holds):
    matcher = Matcher()
    matcher.add(compile_filter(where))
    for scan in (False, True):
        assert bool(matcher.match({"x": float("nan")}, scan=scan)) == holds


def test_no_filter_multiplies_out_or_backtracks_without_bound():
    product = " AND ".join(f"(a{n} = 1 OR b{n} = 1)" for n in range(300))
    _, steps, clauses = compiled = compile_filter(product)
    assert (len(steps), len(clauses)) == (600, 64)
    matcher = Matcher()
    matcher.add(compiled)
    matcher.add(compile_filter(f"text LIKE '{'%a' * 120}%b'"))
    event = {f"b{n}": 1 for n in range(300)}
    assert matcher.match(event | {"text": "a" * 50_000}) == [0]
    assert matcher.match(event | {"b299": 0, "text": "a" * 50_000 + "b"}) == [1]


@pytest.mark.parametrize("seed", range(4))
def test_like_agrees_with_a_regular_expression_however_long_the_pattern(seed):
    dice, hits = random.Random(seed), 0
    for _ in range(300):
        text = "".join(dice.choices("aab€𝄞", k=dice.choice([3, 30, 250])))
        start = dice.randrange(len(text))
        pattern = list(text[start : dice.randint(start, len(text))])
        for _ in range(dice.randrange(6) if pattern else 0):
            pattern[dice.randrange(len(pattern))] = dice.choice("%____a")
        pattern = "".join(
            [*dice.choice(["", "%", "%", "%"]), *pattern, *dice.choice(["", "%", "%"])]
        )
        matcher = Matcher()
        matcher.add(compile_filter(f"h LIKE '{pattern}'"))
        expected = bool(re.fullmatch(pattern.replace("%", ".*").replace("_", "."), text))
        assert bool(matcher.match({"h": text})) == expected, (pattern, text)
        hits += expected
    assert 75 < hits < 225
