"""Compiles a `where` for the matcher. Importing this imports lark."""

from rbmq._filter.clauses import clauses_of
from rbmq._filter.condition import Compiled
from rbmq._filter.parser import parse
from rbmq._filter.program import program_of

__all__ = ["Compiled", "compile_filter"]


def compile_filter(where: str) -> Compiled:
    """Raises `InvalidFilter`. The result is made of tuples and scalars, so it travels."""
    condition = parse(where)
    return *program_of(condition), clauses_of(condition)
