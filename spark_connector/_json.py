"""Arrow columns as text, in the form that Spark's `to_json` gives under `RBMQWriter`."""

import base64
import json
import math
import re
from collections.abc import Callable, Iterable
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

import pyarrow as pa
import pyarrow.compute as pc

from rbmq._connector import UsageError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SHORT_ESCAPES = {"\b": r"\b", "\t": r"\t", "\n": r"\n", "\f": r"\f", "\r": r"\r"}
_CONTROLS = {chr(code): f"\\u{code:04X}" for code in range(32)} | _SHORT_ESCAPES


def objects(columns: Iterable[tuple[str, pa.Array]], count: int) -> pa.Array:
    """One JSON object for each row, without its null fields."""
    fields = [
        _join(f",{_quoted(pa.array([name]))[0].as_py()}:", _values(column)).fill_null("")
        for name, column in columns
    ]
    if not fields:
        return pa.repeat("{}", count)
    return _join("{", pc.utf8_ltrim(_join(*fields), ","), "}")


def iso_times(column: pa.Array) -> pa.Array:
    """Dates and timestamps. Spark marks a timestamp column with the session's time zone."""
    if pa.types.is_date(column.type):
        return _each(column, date.isoformat)
    zone = _zone(column.type.tz) if column.type.tz else None

    def show(microseconds: int) -> str:
        time = _EPOCH + timedelta(microseconds=microseconds)
        time = time.astimezone(zone) if zone else time.replace(tzinfo=None)
        return re.sub(r"\+00:00$", "Z", time.isoformat(timespec="microseconds"))

    return _each(column.cast(pa.int64()), show)


def _values(column: pa.Array) -> pa.Array:
    kind = column.type
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return _quoted(column.cast(pa.string()))
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return _join('"', _each(column, lambda data: base64.b64encode(data).decode()), '"')
    if pa.types.is_floating(kind):
        # Arrow finds the fewest digits for the column's own width.
        return _each(column.cast(pa.string()), _java_float)
    if pa.types.is_decimal(kind):
        return _each(column, str)
    if pa.types.is_date(kind) or pa.types.is_timestamp(kind):
        return _join('"', iso_times(column), '"')
    if pa.types.is_struct(kind):
        fields = zip((field.name for field in kind), column.flatten(), strict=True)
        return pc.if_else(column.is_valid(), objects(fields, len(column)), None)
    if pa.types.is_map(kind):
        keys, items = column.values.flatten()
        pairs = _join(_quoted(keys.cast(pa.string())), ":", _values(items).fill_null("null"))
        return _join("{", _gather(column, pairs), "}")
    if pa.types.is_list(kind):
        return _join("[", _gather(column, _values(column.values).fill_null("null")), "]")
    return column.cast(pa.string())


def _join(*parts: pa.Array | str) -> pa.Array:
    """Row by row, and null where any part is."""
    return pc.binary_join_element_wise(*parts, "")


def _gather(lists: pa.Array, elements: pa.Array) -> pa.Array:
    joined = pc.binary_join(pa.ListArray.from_arrays(lists.offsets, elements), ",")
    return pc.if_else(lists.is_valid(), joined, None)


def _each(column: pa.Array, show: Callable[[Any], str]) -> pa.Array:
    """Python runs once for each distinct value."""
    encoded = column.dictionary_encode()
    shown = pa.array([show(value) for value in encoded.dictionary.to_pylist()], pa.string())
    return shown.take(encoded.indices)


def _quoted(column: pa.Array) -> pa.Array:
    escapes = {"\\": "\\\\", '"': '\\"'}
    if pc.any(pc.match_substring_regex(column, r"[\x00-\x1f]")).as_py():
        escapes |= _CONTROLS
    for character, escape in escapes.items():
        column = pc.replace_substring(column, character, escape)
    return _join('"', column, '"')


def _java_float(shortest: str) -> str:
    number = float(shortest)
    if not math.isfinite(number):
        return f'"{json.dumps(number)}"'
    if number == 0 or 1e-3 <= abs(number) < 1e7:
        return repr(number)
    mantissa, exponent = f"{Decimal(shortest).normalize():E}".split("E")
    return f"{mantissa}{'' if '.' in mantissa else '.0'}E{int(exponent)}"


def _zone(name: str) -> tzinfo:
    if name == "Z":
        return UTC
    if fixed := re.fullmatch(r"(?:UTC|GMT|UT)?([+-])(\d\d?)(?::?(\d\d))?", name):
        offset = timedelta(hours=int(fixed[2]), minutes=int(fixed[3] or 0))
        return timezone(-offset if fixed[1] == "-" else offset)
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError):
        raise UsageError(
            f"Python does not know the time zone {name!r}; set spark.sql.session.timeZone to "
            "a region such as America/New_York, or make the text in Spark, with to_json"
        ) from None
