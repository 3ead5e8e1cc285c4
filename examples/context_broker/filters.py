"""Translates a change into headers, and a subscription into an RBMQ filter on those headers.

A filter passes every change on which its subscription fires. It passes others only where a
header cannot carry the value or the language cannot say the test, and the matcher removes those.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from examples.context_broker.ngsi.entities import Change
from examples.context_broker.ngsi.geo import Near
from examples.context_broker.ngsi.selection import Choice
from examples.context_broker.ngsi.statements import Kind, Statement, kind_of
from examples.context_broker.ngsi.subscriptions import Trigger

Headers = dict[str, bool | int | float | str | bytes]

_SCALARS: tuple[Kind, ...] = ("number", "text", "date", "boolean")
_BUILTINS = ("dateCreated", "dateModified", "servicePath")
_MAX_TEXT = 256
# These keep within RBMQ's limits: on a header's name, on all of them, and on the filters
# of one reader together.
_MAX_NAME = 240
_MAX_HEADER_BYTES = 60_000
_MAX_FILTER = 5000


def _fits(value: Any) -> bool:
    """Whether a header can carry the value, and a filter spell it."""
    if isinstance(value, str):
        return len(value) <= _MAX_TEXT
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1 << 63)


def _attribute_headers(change: Change) -> Headers | None:
    """None if they are too large for a message."""
    entity, size = change.entity, 0
    headers: Headers = {f"touched:{name}": True for name in change.touched}
    for name in (*entity.attrs, *_BUILTINS):
        if attribute := entity.attribute(name):
            if _fits(attribute.value):
                headers[f"kind:{name}"] = kind_of(attribute.value, attribute.is_date)
                headers[f"value:{name}"] = attribute.value
            else:
                headers[f"kind:{name}"] = "other"
    for name, value in headers.items():
        size += 16 + len(name) + (len(value.encode()) if isinstance(value, str) else 0)
        if size > _MAX_HEADER_BYTES or len(name) > _MAX_NAME + len("touched:"):
            return None
    return headers


def headers_of(change: Change) -> Headers:
    entity = change.entity
    headers: Headers = {"id": entity.id, "type": entity.type, "path": entity.path}
    headers |= {"alteration": change.alteration, "at": change.at}
    if entity.location:
        headers["latitude"], headers["longitude"] = entity.location
    return headers | (_attribute_headers(change) or {"overflow": True})


def filter_of(trigger: Trigger) -> str:
    room, kept = _MAX_FILTER, []
    for clause in _clauses(trigger):
        if len(clause) < room:
            kept.append(clause)
            room -= len(clause) + len("() AND ")
    return _all(kept)


def _clauses(trigger: Trigger) -> Iterator[str]:
    selection = trigger.selection
    yield _among("alteration", sorted(trigger.alterations))
    if math.isfinite(trigger.end):
        yield f"at < {_literal(trigger.end)}"
    yield _any(map(_path, selection.paths))
    yield _any(_all([_choice("id", ids), _choice("type", types)]) for ids, types in selection.pairs)
    if selection.near:
        yield _box(selection.near)
    if trigger.attrs and max(map(len, trigger.attrs)) <= _MAX_NAME:
        yield _any(["overflow", *(_header("touched", name) for name in sorted(trigger.attrs))])
    for statement in selection.statements:
        if len(statement.attribute) <= _MAX_NAME:
            yield _any(["overflow", _statement(statement)])


def _literal(value: bool | int | float | str) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return repr(value)


def _header(prefix: str, attribute: str) -> str:
    return '"' + f"{prefix}:{attribute}".replace('"', '""') + '"'


def _all(clauses: Iterable[str]) -> str:
    return " AND ".join(f"({each})" for each in clauses if each != "TRUE") or "TRUE"


def _any(clauses: Iterable[str]) -> str:
    """None needs parentheses, because OR binds least."""
    return " OR ".join(clauses) or "FALSE"


def _among(header: str, values: list[Any]) -> str:
    return f"{header} IN ({', '.join(map(_literal, values))})" if values else "FALSE"


def _choice(header: str, choice: Choice) -> str:
    return _among(header, sorted(choice.names)) if choice.names else "TRUE"


def _path(path: str) -> str:
    if path == "/#":
        return "TRUE"
    if not path.endswith("#"):
        return f"path = {_literal(path)}"
    # In the order of text, "0" comes directly after "/".
    top = path.removesuffix("/#")
    same, first, last = (_literal(top + end) for end in ("", "/", "0"))
    return f"path = {same} OR path >= {first} AND path < {last}"


def _box(near: Near) -> str:
    (south, west), (north, east) = near.box()
    joint = "AND" if west <= east else "OR"
    longitudes = f"longitude >= {west!r} {joint} longitude <= {east!r}"
    return _all([f"latitude BETWEEN {south!r} AND {north!r}", longitudes])


def _statement(statement: Statement) -> str:
    kind, value = (_header(prefix, statement.attribute) for prefix in ("kind", "value"))
    exists, is_plain = f"{kind} IS NOT NULL", not statement.metadata and not statement.keys
    if statement.test == "exists" and statement.negated:
        return f"{kind} IS NULL" if is_plain else "TRUE"
    operands = [each for operand in statement.operands for each in operand.values()]
    if not is_plain or not operands or not all(map(_fits, operands)):
        return exists
    # The test of the kind comes first, so that a value of another kind gives FALSE and not NULL.
    tests = {each: _comparison(statement, value, each) for each in _SCALARS}
    passes = _any(f"{kind} = '{each}' AND {x}" for each, x in tests.items() if x != "FALSE")
    if statement.negated:
        return f"{exists} AND NOT ({passes})"
    return f"{kind} = 'other' OR {passes}"


def _comparison(statement: Statement, header: str, kind: Kind) -> str:
    values = [operand[kind] for operand in statement.operands if kind in operand]
    if statement.test == "in":
        return _among(header, values)
    if len(values) < len(statement.operands):
        return "FALSE"
    if statement.test == "between":
        return f"{header} BETWEEN {_literal(values[0])} AND {_literal(values[1])}"
    return f"{header} {statement.test} {_literal(values[0])}"
