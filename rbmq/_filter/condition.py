"""A parsed filter, and the form that it is compiled to. cext/mq/filter/filter.h says more.

Only TRUE delivers, and De Morgan's laws hold with NULL. So each NOT is pushed down into the tests,
and a test that is NULL may then count as false.
"""

from typing import NamedTuple, TypeAlias

Value: TypeAlias = str | int | float | bool

# A comparison is the set of the orders for which it holds.
LESS, EQUAL, GREATER = 1, 2, 4
IS_NULL, IS_NOT_NULL, IN, NOT_IN, LIKE, NOT_LIKE = range(8, 14)
ANY_RUN, ANY_CHARACTER = b"\xff", b"\xfe"
HOLDS, FAILS = -1, -2


class Test(NamedTuple):
    operator: int
    name: str
    values: tuple[Value | bytes, ...] = ()
    """The pattern of a LIKE is bytes."""
    other: str | None = None


class Junction(NamedTuple):
    """With no parts, it is TRUE if it needs all, and otherwise never holds."""

    needs_all: bool
    parts: tuple["Condition", ...]


Condition: TypeAlias = Test | Junction
ALWAYS, NEVER = Junction(True, ()), Junction(False, ())

Step: TypeAlias = tuple[int, int, int, str, str | None, tuple[Value | bytes, ...]]
"""A test's operator, where it leads if true and if false, its name, other name and values."""
Key: TypeAlias = tuple[str, Value | bytes]
"""A header's value, or as bytes the start of its text."""
Bounds: TypeAlias = tuple[str, float, float]
Clause: TypeAlias = tuple[tuple[Key, ...], tuple[Bounds, ...], bool]
Compiled: TypeAlias = tuple[int, tuple[Step, ...], tuple[Clause, ...]]


def sort_of(value: Value | bytes) -> int:
    """Values of one sort can be compared. These are the numbers of `enum rb_sort`."""
    return 4 if isinstance(value, bool) else 2 if isinstance(value, str | bytes) else 1
