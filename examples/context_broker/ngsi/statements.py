"""The Simple Query Language of `q` and `mq`: statements joined by `;`, which must all hold."""

import contextlib
import functools
import operator
import re
from dataclasses import dataclass
from typing import Any, Literal

from examples.context_broker.ngsi import fields
from examples.context_broker.ngsi.entities import Entity, Typed, metadata_of
from examples.context_broker.ngsi.errors import BadRequest, shown

MAX_STATEMENTS = 100
# For all the patterns of a query together. It is lower than for ids, because values can be long.
MAX_INSTRUCTIONS = 500

# Only values of one kind are compared with each other.
Kind = Literal["number", "text", "date", "boolean", "null", "structured"]
# What a word in a query is as each kind that it can be: 2018-12-05 is a text and a date.
Operand = dict[Kind, Any]

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS: dict[str, Operand] = {
    "true": {"boolean": True},
    "false": {"boolean": False},
    "null": {"null": None},
}
_KINDS: dict[type, Kind] = {int: "number", float: "number", bool: "boolean", type(None): "null"}
_QUOTED = re.compile(r"'[^']*'")
_NEEDS_QUOTES = re.compile(r"""[<>="']|\|\|""")


def kind_of(value: Any, is_date: bool = False) -> Kind:
    if isinstance(value, str):
        return "date" if is_date else "text"
    return _KINDS.get(type(value), "structured")


@dataclass(frozen=True)
class Statement:
    attribute: str
    metadata: str | None
    # The way into a structured value.
    keys: tuple[str, ...]
    # "exists", "in", "between", "~=", or one of the comparisons of order.
    test: str
    negated: bool = False
    operands: tuple[Operand, ...] = ()
    pattern: fields.Pattern | None = None

    def holds_for(self, entity: Entity) -> bool:
        target = self._target(entity)
        if target is None:
            return self.test == "exists" and self.negated
        values = target.value if isinstance(target.value, list) else [target.value]
        passes = self.test == "exists" or any(
            self._passes(kind_of(value, target.is_date), value) for value in values
        )
        return passes != self.negated

    @functools.cached_property
    def _members(self) -> set[tuple[Kind, Any]]:
        return {each for operand in self.operands for each in operand.items()}

    def _target(self, entity: Entity) -> Typed | None:
        attribute = entity.attribute(self.attribute)
        target = metadata_of(attribute, self.metadata) if attribute and self.metadata else attribute
        for key in self.keys:
            if target is None or not isinstance(target.value, dict) or key not in target.value:
                return None
            target = Typed("", target.value[key])
        return target

    def _passes(self, kind: Kind, value: Any) -> bool:
        if self.pattern:
            return kind == "text" and self.pattern.is_in(value)
        if self.test == "in":
            return kind != "structured" and (kind, value) in self._members
        others = [operand[kind] for operand in self.operands if kind in operand]
        if len(others) < len(self.operands):
            return False
        if self.test == "between":
            return bool(others[0] <= value <= others[1])
        return bool(_ORDERS[self.test](value, others[0]))


def parse(query: str | None, parameter: Literal["q", "mq"]) -> list[Statement]:
    if query is None:
        return []
    if query.count("'") % 2:
        raise BadRequest(f"{parameter}: a quote in {shown(query)} is not closed")
    texts = _split(query, ";")
    if len(texts) > MAX_STATEMENTS:
        raise BadRequest(f"{parameter} may have at most {MAX_STATEMENTS} statements")
    statements = []
    for text in texts:
        try:
            statements.append(_statement(text, of_metadata=parameter == "mq"))
        except BadRequest as error:
            raise BadRequest(f"{parameter}, in {shown(text)}: {error}") from None
    if sum(each.pattern.instructions for each in statements if each.pattern) > MAX_INSTRUCTIONS:
        raise BadRequest(f"{parameter}: the patterns are too complex; use fewer or simpler ones")
    return statements


def _masked(text: str) -> str:
    """The text with what is in quotes blanked out, so that no operator is found there."""
    return _QUOTED.sub(lambda quoted: "'" * len(quoted[0]), text)


def _split(text: str, separator: str) -> list[str]:
    parts, start = [], 0
    for part in _masked(text).split(separator):
        parts.append(text[start : start + len(part)].strip())
        start += len(part) + len(separator)
    return parts


def _unquoted(text: str) -> str:
    return text[1:-1] if _QUOTED.fullmatch(text) else text


def _statement(text: str, of_metadata: bool) -> Statement:
    masked = _masked(text)
    # A colon means ==, but is also common in names and values, so it is the last resort.
    found = re.search(r"[=!~<>]=|[<>]", masked) or re.search(":", masked)
    if not found:
        path = _path(text.removeprefix("!"), of_metadata)
        return Statement(*path, "exists", negated=text.startswith("!"))
    if text.startswith("!"):
        raise BadRequest("! cannot come before a comparison")
    path, sign, right = _path(text[: found.start()], of_metadata), found[0], text[found.end() :]
    if sign == "~=":
        pattern = fields.Pattern(_unquoted(right.strip()), "the pattern")
        return Statement(*path, sign, pattern=pattern)
    items, ends = _split(right, ","), _split(right, "..")
    if len(items) > fields.MAX_ITEMS:
        raise BadRequest(f"a list may have at most {fields.MAX_ITEMS:,} values")
    if sign in _ORDERS:
        if len(items) > 1 or len(ends) > 1:
            raise BadRequest(f"{sign} takes a single value")
        return Statement(*path, sign, operands=_ordered(items))
    if len(ends) == 1:
        return Statement(*path, "in", sign == "!=", tuple(map(_operand, items)))
    if len(ends) > 2 or len(items) > 1:
        raise BadRequest("a range has two ends, and cannot be part of a list")
    return Statement(*path, "between", sign == "!=", _ordered(ends))


def _path(text: str, of_metadata: bool) -> tuple[str, str | None, tuple[str, ...]]:
    attribute, *keys = (fields.name(_unquoted(each), "the name") for each in _split(text, "."))
    if attribute in ("id", "type"):
        raise BadRequest(f"{attribute} is not an attribute; use the parameter of that name")
    if not of_metadata:
        return attribute, None, tuple(keys)
    if not keys:
        raise BadRequest("name an attribute and its metadata, as in temperature.accuracy")
    return attribute, keys[0], tuple(keys[1:])


def _ordered(texts: list[str]) -> tuple[Operand, ...]:
    operands = tuple(map(_operand, texts))
    if not any(all(kind in each for each in operands) for kind in ("number", "text")):
        raise BadRequest("only numbers, texts or dates have an order, and each only among its kind")
    return operands


def _operand(text: str) -> Operand:
    if _QUOTED.fullmatch(text):
        operand: Operand = {"text": text[1:-1]}
        with contextlib.suppress(BadRequest):
            operand["date"] = fields.date(text[1:-1], "the value")
        return operand
    if not text:
        raise BadRequest("a value is missing")
    if _NEEDS_QUOTES.search(text):
        raise BadRequest(f"put {shown(text)} in single quotes if it is one value")
    if text in _WORDS:
        return _WORDS[text]
    if (number := fields.number(text)) is not None:
        return {"number": number}
    if fields.starts_like_a_date(text):
        return {"text": text, "date": fields.date(text, "the value")}
    return {"text": text}
