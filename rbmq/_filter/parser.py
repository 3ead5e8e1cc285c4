"""From the text of a filter to its condition."""

import functools
import math
import re
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import lark

from rbmq._filter import condition as c
from rbmq._filter.condition import ALWAYS, NEVER, Condition, Junction, Test, Value, sort_of
from rbmq._filter.errors import invalid, unexpected
from rbmq._wire.protocol import MAX_WHERE

MOST_DEPTH = 64
MOST_LISTED = 10_000
MOST_NAME_BYTES = 255
MOST_PATTERN = 255

_INTEGER = re.compile(r"[+-]?[0-9]+")
_ORDERS = {"=": c.EQUAL, "<": c.LESS, ">": c.GREATER, "<>": c.LESS | c.GREATER}
_ORDERS |= {"<=": c.LESS | c.EQUAL, ">=": c.GREATER | c.EQUAL, "!=": c.LESS | c.GREATER}


class _Operand(NamedTuple):
    place: int
    name: str | None = None
    value: Value = False


class _Both(NamedTuple):
    """When some part of a filter is TRUE, when it is FALSE, and how deeply it nests."""

    true: Condition
    false: Condition
    depth: int = 0


class _Mistake(Exception):
    def __init__(self, place: int, problem: str) -> None:
        self.place, self.problem = place, problem


@dataclass
class _Context:
    """What the parameters of the filter that is being parsed stand for."""

    values: Mapping[str, Value | bytes] | None
    room: int
    """How many more characters their text may add to the filter."""

    def value_of(self, token: lark.Token) -> Value:
        name, place = _unquoted(token[1:]), _place(token)
        if self.values is None:
            raise _Mistake(place, "only a subscription of serve_matches has a context to name")
        if (value := self.values.get(name)) is None:
            raise _Mistake(place, "the context has no header of this name")
        if isinstance(value, bytes) or (isinstance(value, float) and not math.isfinite(value)):
            raise _Mistake(place, "this header is not text, a finite number or a boolean")
        self.room -= len(value) if isinstance(value, str) else 0
        if self.room < 0:
            raise _Mistake(
                place, f"with its context, a filter has at most {MAX_WHERE:,} characters"
            )
        return value


_context = ContextVar[_Context]("context")


def _unquoted(name: str) -> str:
    return name[1:-1].replace('""', '"') if name.startswith('"') else name


def _place(token: lark.Token) -> int:
    return token.start_pos or 0


def _unless(negated: lark.Token | None, both: _Both) -> _Both:
    return _Both(both.false, both.true, both.depth) if negated else both


def _join(needs_all: bool, parts: Sequence[_Both]) -> _Both:
    return _Both(
        Junction(needs_all, tuple(part.true for part in parts)),
        Junction(not needs_all, tuple(part.false for part in parts)),
        max(part.depth for part in parts),
    )


def _deeper(token: lark.Token, both: _Both) -> _Both:
    if both.depth >= MOST_DEPTH:
        raise _Mistake(_place(token), f"parentheses and NOT nest at most {MOST_DEPTH} deep")
    return _Both(both.true, both.false, both.depth + 1)


def _compare(left: _Operand, orders: int, right: _Operand) -> _Both:
    if left.name is None and right.name is not None:
        left, right = right, left
        orders = orders & c.EQUAL | (orders & c.LESS) << 2 | (orders & c.GREATER) >> 2
    if left.name is not None:
        values = () if right.name is not None else (right.value,)
        true, false = (Test(each, left.name, values, right.name) for each in (orders, ~orders & 7))
        return _Both(true, false)
    if sort_of(left.value) != sort_of(right.value):
        return _Both(NEVER, NEVER)
    less = left.value < right.value  # type: ignore[operator]
    holds = orders & (c.EQUAL if left.value == right.value else c.LESS if less else c.GREATER)
    return _Both(ALWAYS, NEVER) if holds else _Both(NEVER, ALWAYS)


def _header(operand: _Operand, test: str) -> str:
    if operand.name is None:
        raise _Mistake(
            operand.place,
            f'{test} follows the name of a header, which is bare or in "double quotes"',
        )
    return operand.name


def _pattern(text: _Operand, escape: _Operand | None) -> bytes:
    if not isinstance(text.value, str):
        raise _Mistake(text.place, "a LIKE pattern is text, and this header of the context is not")
    if len(text.value) > MOST_PATTERN:
        raise _Mistake(text.place, f"a LIKE pattern has at most {MOST_PATTERN} characters")
    if escape and len(str(escape.value)) != 1:
        raise _Mistake(escape.place, "ESCAPE takes one character")
    parts, characters = [], iter(text.value)
    for each in characters:
        if escape and each == escape.value:
            if (escaped := next(characters, None)) is None:
                raise _Mistake(text.place, "this pattern ends with its ESCAPE character")
            parts.append(escaped.encode())
        else:
            parts.append({"%": c.ANY_RUN, "_": c.ANY_CHARACTER}.get(each, each.encode()))
    return b"".join(parts)


@lark.v_args(inline=True)
class _Builder(lark.Transformer[lark.Token, _Both]):
    """One method for each rule of the grammar. The parser calls them as it goes."""

    def any(self, *parts: _Both) -> _Both:
        return _join(False, parts)

    def all(self, *parts: _Both) -> _Both:
        return _join(True, parts)

    def negated(self, token: lark.Token, both: _Both) -> _Both:
        return _unless(token, _deeper(token, both))

    def group(self, token: lark.Token, both: _Both) -> _Both:
        return _deeper(token, both)

    def comparison(self, left: _Operand, sign: lark.Token, right: _Operand) -> _Both:
        return _compare(left, _ORDERS[sign], right)

    def membership(
        self, header: _Operand, negated: lark.Token | None, _: lark.Token, *items: _Operand
    ) -> _Both:
        if len(items) > MOST_LISTED:
            raise _Mistake(items[MOST_LISTED].place, f"a list has at most {MOST_LISTED:,} items")
        name = _header(header, "IN")
        ordered = sorted({(sort_of(item.value), item.value) for item in items})
        values = tuple(value for _, value in ordered)
        # Beside an item of another type, a value is never known to differ from them all.
        false = Test(c.NOT_IN, name, values) if ordered[0][0] == ordered[-1][0] else NEVER
        return _unless(negated, _Both(Test(c.IN, name, values), false))

    def between(
        self, subject: _Operand, negated: lark.Token | None, low: _Operand, high: _Operand
    ) -> _Both:
        ends = _compare(subject, _ORDERS[">="], low), _compare(subject, _ORDERS["<="], high)
        return _unless(negated, _join(True, ends))

    def like(
        self, header: _Operand, negated: lark.Token | None, text: _Operand, escape: _Operand | None
    ) -> _Both:
        name, values = _header(header, "LIKE"), (_pattern(text, escape),)
        return _unless(negated, _Both(Test(c.LIKE, name, values), Test(c.NOT_LIKE, name, values)))

    def is_null(self, header: _Operand, negated: lark.Token | None, _: lark.Token) -> _Both:
        name = _header(header, "IS NULL")
        return _unless(negated, _Both(Test(c.IS_NULL, name), Test(c.IS_NOT_NULL, name)))

    def truth(self, operand: _Operand) -> _Both:
        if operand.name is None and not isinstance(operand.value, bool):
            raise _Mistake(operand.place, "a value alone is no condition; compare a header with it")
        true, false = (_compare(operand, c.EQUAL, _Operand(0, None, v)) for v in (True, False))
        return _Both(true.true, false.true)

    def name(self, token: lark.Token) -> _Operand:
        if len((name := _unquoted(str(token))).encode()) > MOST_NAME_BYTES:
            raise _Mistake(_place(token), f"a header's name has at most {MOST_NAME_BYTES} bytes")
        return _Operand(_place(token), name)

    def parameter(self, token: lark.Token) -> _Operand:
        return _Operand(_place(token), None, _context.get().value_of(token))

    def text(self, token: lark.Token) -> _Operand:
        return _Operand(_place(token), None, token[1:-1].replace("''", "'"))

    def number(self, token: lark.Token) -> _Operand:
        if not _INTEGER.fullmatch(token):
            if math.isinf(real := float(token)):
                raise _Mistake(_place(token), "this number is too large for a float")
            return _Operand(_place(token), None, real)
        if len(token) > 100 or not -(1 << 63) <= int(token) < 1 << 63:
            raise _Mistake(_place(token), "this integer does not fit 64 bits; write it as a float")
        return _Operand(_place(token), None, int(token))

    def true(self, token: lark.Token) -> _Operand:
        return _Operand(_place(token), None, True)

    def false(self, token: lark.Token) -> _Operand:
        return _Operand(_place(token), None, False)

    def null(self, token: lark.Token) -> NoReturn:
        raise _Mistake(_place(token), "no comparison with NULL holds; write IS NULL or IS NOT NULL")


@functools.cache
def _parser() -> lark.Lark:
    # The basic lexer makes a keyword one wherever it stands, so a header of that name is quoted.
    return lark.Lark.open(
        "grammar.lark", rel_to=__file__, parser="lalr", lexer="basic", transformer=_Builder()
    )


def parse(where: str, context: Mapping[str, Value | bytes] | None = None) -> Condition:
    if not isinstance(where, str):
        raise TypeError(f'where is a str, such as "delay > 60", not {type(where).__name__}')
    _context.set(_Context(context, MAX_WHERE - len(where)))
    try:
        if len(where) > MAX_WHERE:
            raise _Mistake(MAX_WHERE, f"a filter has at most {MAX_WHERE:,} characters")
        where.encode()
        both: _Both = _parser().parse(where)  # type: ignore[assignment]
    except UnicodeEncodeError as error:
        raise invalid(where, error.start, "this is a lone surrogate, so it is not UTF-8") from None
    except _Mistake as mistake:
        raise invalid(where, mistake.place, mistake.problem) from None
    except lark.UnexpectedInput as error:
        raise unexpected(where, error) from None
    return both.true
