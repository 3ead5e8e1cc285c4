"""Where an index keeps a filter: clauses, one of which holds whenever the filter does.

Multiplying ANDs out over ORs could take exponential space. So what would make too many clauses is
left out of them, and those clauses then no longer suffice.
"""

import math
from typing import NamedTuple

from rbmq._filter import condition as c
from rbmq._filter.condition import Bounds, Clause, Condition, Key, Test, sort_of

_MOST_PRODUCT = 64
_MOST_KEYS, _MOST_RANGES, _MOST_PREFIX = 4, 2, 63
# Every clause has its own copy of its keys, so longer text is not multiplied out whole.
_LONGEST_TEXT = 255
# Below this, integers and doubles agree, so a range of doubles says all about an integer too.
_EXACT = 1 << 53


class _Draft(NamedTuple):
    keys: tuple[Key, ...] = ()
    ranges: tuple[Bounds, ...] = ()
    suffices: bool = True


_ANYWHERE = _Draft(suffices=False)


def clauses_of(condition: Condition) -> tuple[Clause, ...]:
    return tuple(map(tuple, _drafts(condition)))  # type: ignore[arg-type]


def _drafts(condition: Condition) -> list[_Draft]:
    if isinstance(condition, Test):
        return _drafts_of_test(condition)
    parts = [_drafts(part) for part in condition.parts]
    if not condition.needs_all:
        drafts = [draft for part in parts for draft in part]
        return [_ANYWHERE] if _ANYWHERE in drafts else drafts
    drafts = [_Draft()]
    for part in sorted(parts, key=len):
        if len(drafts) > 1 and len(drafts) * len(part) > _MOST_PRODUCT:
            return [draft._replace(suffices=False) for draft in drafts]
        if len(part) > 1:
            drafts = list(map(_shortened, drafts))
        drafts = [both for mine in drafts for theirs in part if (both := _both(mine, theirs))]
    return drafts


def _drafts_of_test(test: Test) -> list[_Draft]:
    if test.operator in (c.EQUAL, c.IN) and test.values:
        return [_Draft(((test.name, value),)) for value in test.values]
    value = test.values[0] if test.values else ""
    if test.operator == c.LIKE and isinstance(value, bytes):
        return [_draft_of_like(test.name, value)]
    if test.operator >= c.IS_NULL or test.operator == c.LESS | c.GREATER or sort_of(value) != 1:
        return [_ANYWHERE]
    bound, is_exact = float(value), abs(float(value)) < _EXACT
    outwards = math.inf if test.operator & c.GREATER else -math.inf
    if is_exact and not test.operator & c.EQUAL:
        bound = math.nextafter(bound, outwards)
    return [_Draft((), ((test.name, min(bound, outwards), max(bound, outwards)),), is_exact)]


def _shortened(draft: _Draft) -> _Draft:
    keys = tuple(
        (name, value[:_MOST_PREFIX].encode()[:_MOST_PREFIX])
        if isinstance(value, str) and len(value) > _LONGEST_TEXT
        else (name, value)
        for name, value in draft.keys
    )
    return _Draft(keys, draft.ranges, draft.suffices and keys == draft.keys)


def _draft_of_like(name: str, pattern: bytes) -> _Draft:
    start = pattern.replace(c.ANY_CHARACTER, c.ANY_RUN).partition(c.ANY_RUN)[0]
    if start == pattern:
        return _Draft(((name, start.decode()),))
    start = start[:_MOST_PREFIX]
    return _Draft(((name, start),), (), pattern == start + c.ANY_RUN) if start else _ANYWHERE


def _both(first: _Draft, second: _Draft) -> _Draft | None:
    """None if nothing lies within the ranges of both."""
    # In one order, so that filters which ask the same share a path however they are written.
    keys = sorted(first.keys + second.keys, key=lambda key: key[0])
    spans = {name: (low, high) for name, low, high in first.ranges}
    for name, low, high in second.ranges:
        before = spans.get(name, (low, high))
        low, high = spans[name] = max(low, before[0]), min(high, before[1])
        if low > high:
            return None
    # Those with two ends come first: they tend to rule out the most.
    ranges = sorted(((name, *span) for name, span in spans.items()), key=_is_open)
    is_whole = len(keys) <= _MOST_KEYS and len(ranges) <= _MOST_RANGES
    return _Draft(
        tuple(keys[:_MOST_KEYS]),
        tuple(ranges[:_MOST_RANGES]),
        first.suffices and second.suffices and is_whole,
    )


def _is_open(bounds: Bounds) -> bool:
    return math.isinf(bounds[1]) or math.isinf(bounds[2])
