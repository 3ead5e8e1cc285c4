"""Lays a condition out as tests, each of which leads forward to another or to the verdict."""

from rbmq._filter.condition import FAILS, HOLDS, Condition, Step, Test


def program_of(condition: Condition) -> tuple[int, tuple[Step, ...]]:
    """Where it starts, and its steps."""
    backwards: list[tuple[Test, int, int]] = []

    def lay_out(part: Condition, if_true: int, if_false: int) -> int:
        if isinstance(part, Test):
            backwards.append((part, if_true, if_false))
            return len(backwards) - 1
        start = if_true if part.needs_all else if_false
        for each in reversed(part.parts):
            start = lay_out(each, *((start, if_false) if part.needs_all else (if_true, start)))
        return start

    def place(index: int) -> int:
        return index if index < 0 else len(backwards) - 1 - index

    start = lay_out(condition, HOLDS, FAILS)
    steps = (
        (test.operator, place(if_true), place(if_false), test.name, test.other, test.values)
        for test, if_true, if_false in reversed(backwards)
    )
    return place(start), tuple(steps)
