"""Filters: the language of `where`, its compiler, and the matcher.

The parser is imported on first use, so that only a program with a filter pays for lark.
"""

from collections.abc import Mapping

from rbmq._filter.condition import Compiled, Value

__all__ = ["Compiled", "check_filter", "compile_filter"]


def check_filter(where: str | None) -> None:
    """Raises `InvalidFilter`."""
    if where is not None:
        from rbmq._filter.parser import parse

        parse(where)


def compile_filter(where: str, context: Mapping[str, Value | bytes] | None = None) -> Compiled:
    """Raises `InvalidFilter`. The result is made of tuples and scalars, so it travels.

    In `where`, `:name` stands for that value of `context`.
    """
    from rbmq._filter.clauses import clauses_of
    from rbmq._filter.parser import parse
    from rbmq._filter.program import program_of

    condition = parse(where, context)
    return *program_of(condition), clauses_of(condition)
