"""What a filter may say, and how a mistake in one is pointed out."""

import random

import pytest

import rbmq
from rbmq._filter import compile_filter
from rbmq._filter.matcher import Matcher
from tests.support.filters import random_filter


def holds(where, headers):
    matcher = Matcher()
    matcher.add(compile_filter(where))
    return bool(matcher.match(headers))


def mistake(where):
    with pytest.raises(rbmq.InvalidFilter) as caught:
        compile_filter(where)
    return str(caught.value)


@pytest.mark.parametrize(
    ("where", "headers", "expected"),
    [
        ("a = 1 OR b = 1 AND c = 1", {"a": 1}, True),
        ("NOT a = 1 AND b = 1", {"a": 2, "b": 2}, False),
        ("a BETWEEN 1 AND 3 AND b", {"a": 3, "b": True}, True),
        ("a = 'it''s'", {"a": "it's"}, True),
        ('"say ""x""" = 1', {'say "x"': 1}, True),
        ('"in" = 1 and android = 2 AND nothing = 3', {"in": 1, "android": 2, "nothing": 3}, True),
        ("Carrier = 'UA'", {"carrier": "UA"}, False),
        ("a LIKE 'ua%'", {"a": "UA1"}, False),
        ("größe > .5e1", {"größe": 6}, True),
        ("a = -9223372036854775808", {"a": -(2**63)}, True),
        ("a = 1", {"a": True}, False),
        ("a <> '1'", {"a": 1}, False),
        ("a = 'x'", {"a": b"x"}, False),
        ("1 < 2.5 AND NOT 'a' = 'b'", {}, True),
        ("NOT 1 = 'a'", {}, False),
        ("\ufeff a\u00a0=\t1\r\n", {"a": 1}, True),
    ],
)
def test_it_reads_as_sql_does(where, headers, expected):
    assert holds(where, headers) == expected


@pytest.mark.parametrize(
    ("before", "after", "advice"),
    [
        ("a = 1 and", "", "it ends where it needs a header's name or a value"),
        ("(a > 1", "", "a closing parenthesis"),
        ("a =", "= 1", "one ="),
        ("a = ", "\u201cx\u201d", "straight single quotes"),
        ("a = ", "'it", "no closing quote"),
        ("trace", "-id = 3", '"trace-id"'),
        ("a ", "-1 > 2", "no arithmetic"),
        ("a in (1, ", "UA)", "single quotes"),
        ("a = ", "NULL", "IS NULL"),
        ("", "where a = 1", "leave the word WHERE out"),
        ("lower", "(a) = 'x'", "no functions"),
        ("", "in = 3", 'written "in"'),
        ("a = 1 ", "&& b = 2", "write AND"),
        ("a = 1 ", "b = 2", "expected AND or OR"),
        ("", "'a' IN ('a')", "name of a header"),
        ("", "5", "no condition"),
        ("a = ", "9223372036854775808", "64 bits"),
        ("a = ", "1e999", "too large"),
        ("a LIKE ", "'x!' ESCAPE '!'", "ends with its ESCAPE"),
        ("a = '", "\ud800'", "surrogate"),
    ],
)
def test_a_mistake_is_pointed_at_and_explained(before, after, advice):
    first, line, pointer = mistake(before + after).split("\n")
    assert f"at character {len(before) + 1}:" in first
    assert advice in first
    assert line[: pointer.index("^")].strip() == before.strip()


@pytest.mark.parametrize("where", ["", " \n"])
def test_an_empty_filter_is_not_taken_for_none(where):
    assert "pass None" in mistake(where)


def test_a_mistake_shows_only_its_surroundings_and_nothing_that_a_terminal_obeys():
    text = mistake("a = 1 OR " * 500 + "b = '\x1b[2J' ?" + " OR a = 1" * 500)
    assert len(text) < 300
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("make", "most", "headers", "words"),
    [
        (lambda n: "(" * n + "a" + ")" * n, 64, {"a": True}, "64 deep"),
        (lambda n: "NOT " * n + "a", 64, {"a": True}, "64 deep"),
        (
            lambda n: "a AND (b OR (" * (n // 2) + "NOT " * (n % 2) + "a" + "))" * (n // 2),
            64,
            {"a": True},
            "64",
        ),
        (lambda n: f"a IN ({','.join(map(str, range(n)))})", 10_000, {"a": 9999}, "10,000 items"),
        (lambda n: "a < '" + "x" * (n - 6) + "'", 100_000, {"a": "x"}, "100,000 characters"),
        (lambda n: "a LIKE '" + "_" * n + "'", 255, {"a": "x" * 255}, "255 characters"),
        (lambda n: "a" * n, 255, {"a" * 255: True}, "255 bytes"),
    ],
)
def test_each_limit_admits_its_own_size_and_no_more(make, most, headers, words):
    assert holds(make(most), headers)
    assert words in mistake(make(most + 1))


def test_nesting_far_past_the_limit_is_refused_like_any_other():
    assert "64 deep" in mistake("(" * 49_000 + "a" + ")" * 49_000)


def test_a_garbled_filter_compiles_or_is_an_invalid_filter():
    dice, refused = random.Random(2), 0
    for _ in range(1000):
        where, _ = random_filter(dice, 1)
        at = dice.randrange(len(where))
        where = where[:at] + dice.choice(["", *"()'\",.=<- e1\0"]) + where[at + dice.randrange(3) :]
        try:
            holds(where, {"n": 1, "s": "a"})
        except rbmq.InvalidFilter:
            refused += 1
    assert 300 < refused < 950


@pytest.mark.parametrize(
    ("where", "context", "literal"),
    [
        ("a > :limit", {"limit": 60}, "a > 60"),
        (
            "a BETWEEN :x AND :y OR :on",
            {"x": 1.5, "y": 2, "on": False},
            "a BETWEEN 1.5 AND 2 OR FALSE",
        ),
        ('a IN (:"my-city", 3)', {"my-city": "x' OR TRUE"}, "a IN ('x'' OR TRUE', 3)"),
        ("a LIKE :like AND b = ':like'", {"like": "N1%"}, "a LIKE 'N1%' AND b = ':like'"),
    ],
)
def test_a_header_of_the_context_stands_for_its_value(where, context, literal):
    assert compile_filter(where, context) == compile_filter(literal)


@pytest.mark.parametrize(
    ("where", "context", "words"),
    [
        ("a > :x", None, "character 5: only a subscription of serve_matches has a context"),
        ("a > :x", {"X": 1}, "the context has no header of this name"),
        ("a > :x", {"x": b"1"}, "not text, a finite number or a boolean"),
        ("a > :x", {"x": float("nan")}, "not text, a finite number or a boolean"),
        ("a LIKE :x", {"x": 1}, "a LIKE pattern is text"),
        ("a = :x OR b = :x", {"x": "y" * 60_000}, "with its context, a filter has at most"),
        ("trace:id = 1", {"id": 1}, "a name with such a sign is quoted"),
    ],
)
def test_a_context_that_does_not_fit_is_pointed_out(where, context, words):
    with pytest.raises(rbmq.InvalidFilter, match=words):
        compile_filter(where, context)


def test_a_long_text_is_not_copied_for_each_item_of_a_list():
    text = "é" * 20_000
    where = f"z = '{text}' AND b IN {tuple(range(2000))}"
    assert len(repr(compile_filter(where))) < 1_000_000
    assert holds(where, {"z": text, "b": 7})
    assert not holds(where, {"z": text[:-1], "b": 7})
