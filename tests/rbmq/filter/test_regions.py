"""A filter that covers others never leaves out an event that one of them matches."""

import random

import pytest

from rbmq._filter import compile_filter
from rbmq._filter.matcher import Matcher
from rbmq._filter.regions import filter_for, region_of
from tests.support.filters import random_filter, random_headers

LAST = "\U0010ffff"


def cover_of(*wheres):
    return filter_for(region_of(compile_filter(each)) for each in wheres)


def matcher_of(*wheres):
    matcher = Matcher()
    for where in wheres:
        matcher.add(compile_filter(where))
    return matcher


def test_a_cover_holds_wherever_one_of_its_filters_does():
    dice = random.Random(20)
    events, left_out = [random_headers(dice) for _ in range(150)], 0
    for _ in range(400):
        wheres = [random_filter(dice, dice.randrange(3))[0] for _ in range(dice.choice([1, 1, 3]))]
        filters, cover = matcher_of(*wheres), matcher_of(cover_of(*wheres) or "TRUE")
        for event in events:
            if not cover.match(event):
                assert not filters.match(event), (wheres, event)
                left_out += 1
    assert left_out > 10_000


@pytest.mark.parametrize(
    ("where", "value"),
    [
        (f"a >= {2**53 + 3}", 2**53 + 3),
        (f"a <= {2**53 + 1}", 2**53 + 1),
        ("a > 1.7976931348623157e308", float("inf")),
        (f"a LIKE 'x{LAST}%'", f"x{LAST}{LAST}y"),
        (f"a LIKE '{LAST}%'", f"{LAST}{LAST}"),
        ("a LIKE '\ud7ff%'", "\ud7ffz"),
        (f"a LIKE 'x{'é' * 40}%'", f"x{'é' * 50}"),
        (f"a = '{'y' * 40}'", "y" * 40),
        ("a = ''' OR ''&'", "' OR '&"),
        ("a IN (TRUE, FALSE)", False),
    ],
)
def test_at_the_edges_of_numbers_and_text(where, value):
    assert matcher_of(where, cover_of(where) or "TRUE").match({"a": value}, scan=True) == [0, 1]


def test_a_cover_stays_short_however_many_filters_it_has():
    assert cover_of(*(f"a = {number}" for number in range(2000))) == '"a">=0 AND "a"<=1999'
    assert cover_of(*(f"a{number} = 1" for number in range(2000))) is None
    assert cover_of() == cover_of("a > 2 AND a < 1") == "FALSE"
