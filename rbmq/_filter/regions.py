"""Where among all possible events a filter can hold, and a short filter that covers many others.

A box bounds the values of some headers. A filter's region is a few boxes, outside which it never
holds. A box with no header is everywhere.
"""

import math
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

from rbmq._filter.condition import Clause, Compiled, Value, sort_of

Shape: TypeAlias = tuple[tuple[str, int], ...]
"""The name and the sort of each header that a box bounds."""
Box: TypeAlias = tuple[Shape, tuple[Any, ...]]
"""For each header of its shape, the lowest value and then the highest."""
Region: TypeAlias = tuple[Box, ...]

_MOST_SHAPES = 32
_LONGEST_TEXT = 32
_LONGEST_FILTER = 8_000
_SURROGATES = range(0xD800, 0xE000)


class Hull:
    """For each shape, the smallest box around the boxes that it has been given."""

    def __init__(self, region: Iterable[Box] = ()) -> None:
        self._boxes: dict[Shape, list[Any]] = {}
        self.widen(region)

    def widen(self, region: Iterable[Box]) -> None:
        for shape, bounds in region:
            if (known := self._boxes.get(shape)) is not None:
                for low in range(0, len(bounds), 2):
                    known[low] = min(known[low], bounds[low])
                    known[low + 1] = max(known[low + 1], bounds[low + 1])
            elif not shape or len(self._boxes) == _MOST_SHAPES:
                self._boxes = {(): []}
            elif () not in self._boxes:
                self._boxes[shape] = list(bounds)

    def region(self) -> Region:
        return tuple(sorted((shape, tuple(bounds)) for shape, bounds in self._boxes.items()))


def region_of(compiled: Compiled) -> Region:
    return Hull(map(_box_of, compiled[2])).region()


def filter_for(regions: Iterable[Region]) -> str | None:
    """A filter that holds in all these regions, or None if it would have to hold everywhere."""
    boxes = [box for region in regions for box in region]
    for attempt in (boxes, Hull(boxes).region()):
        tests = [_tests_for(box) for box in attempt]
        if all(tests) and len(where := " OR ".join(tests) or "FALSE") <= _LONGEST_FILTER:
            return where
    return None


def _box_of(clause: Clause) -> Box:
    keys, ranges, _ = clause
    sides: dict[tuple[str, int], tuple[Value, Value]] = {}
    for name, value in keys:
        if side := _around(value):
            sides.setdefault((name, sort_of(value)), side)
    for name, low, high in ranges:
        # A clause has rounded its bounds to doubles, and a filter compares integers exactly.
        side = math.nextafter(low, -math.inf), math.nextafter(high, math.inf)
        sides.setdefault((name, sort_of(low)), side)
    return tuple(sides), tuple(bound for side in sides.values() for bound in side)


def _around(value: Value | bytes) -> tuple[Value, Value] | None:
    """Bytes are the start of a text."""
    if not isinstance(value, str | bytes) or (
        isinstance(value, str) and len(value) < _LONGEST_TEXT
    ):
        return value, value
    text = value if isinstance(value, str) else value.decode(errors="ignore")
    if not (start := text[:_LONGEST_TEXT].rstrip(chr(sys.maxunicode))):
        return None
    following = ord(start[-1]) + 1
    return start, start[:-1] + chr(_SURROGATES.stop if following in _SURROGATES else following)


def _tests_for(box: Box) -> str:
    shape, bounds = box
    tests = []
    for (name, _), low, high in zip(shape, bounds[::2], bounds[1::2], strict=True):
        quoted = '"' + name.replace('"', '""') + '"'
        if low == high:
            tests.append(f"{quoted}={_literal(low)}")
        elif not isinstance(low, bool):
            ends = ((">=", low), ("<=", high))
            finite = ((sign, end) for sign, end in ends if end not in (math.inf, -math.inf))
            tests += [f"{quoted}{sign}{_literal(end)}" for sign, end in finite]
    return " AND ".join(tests)


def _literal(value: Value) -> str:
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else repr(value)
