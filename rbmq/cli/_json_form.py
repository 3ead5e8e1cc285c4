"""A message as the JSON object that `sub --json` writes and `pub --json` reads.

`headers` holds plain JSON values. Where such a value is not the whole truth, or where a tool that
keeps all numbers as doubles would change it, `exact_headers` has a note under the header's name.
"""

import base64
import math
import re
import struct
from collections.abc import Mapping
from decimal import Decimal
from typing import TypeAlias

import msgspec
from msgspec import UNSET, UnsetType

import rbmq
from rocketnet._core import UsageError, quote

Header: TypeAlias = str | bytes | int | float | bool
Headers: TypeAlias = dict[str, Header]
Parts: TypeAlias = tuple[str, str | bytes, Headers]
"""A topic, a payload and headers, as `publish_batch` takes them."""

_EXACT_IN_A_DOUBLE = range(-(2**53), 2**53 + 1)
_DOUBLE = struct.Struct(">d")
_OTHER_NAN = "nan:"
# Python's json module writes these.
_NOT_A_JSON_NUMBER = re.compile(rb'":\s*(NaN|-?Infinity)\s*[,}]')
_EXAMPLE = '{"topic":"t","data":"text","headers":{"n":1}}'


def object_of(message: rbmq.Message, is_sharded: bool = False) -> dict[str, object]:
    """For msgspec, which writes `bytes` in base64, and NaN and the infinities as null."""
    data: str | bytes
    try:
        key, data = "data", message.data.decode()
    except UnicodeDecodeError:
        key, data = "data_base64", message.data
    headers = message.headers
    fields: dict[str, object] = {"topic": message.topic, key: data, "headers": headers}
    if headers and (notes := _notes_on(headers)):
        fields["exact_headers"] = notes
    if message.offset is not None:
        fields |= {"offset": message.offset, "timestamp": message.timestamp}
    if is_sharded:
        fields["shard"] = message.shard
    return fields


def _notes_on(headers: Mapping[str, Header]) -> dict[str, str]:
    notes = {}
    for name, value in headers.items():
        if isinstance(value, bytes):
            notes[name] = "bytes"
        elif isinstance(value, float):
            if math.isnan(value) and (bits := _DOUBLE.pack(value)) != _DOUBLE.pack(math.nan):
                notes[name] = _OTHER_NAN + bits.hex()
            elif value.is_integer() or not math.isfinite(value):
                notes[name] = repr(value)
        elif isinstance(value, int) and value not in _EXACT_IN_A_DOUBLE:
            notes[name] = str(value)
    return notes


class _Line(msgspec.Struct, forbid_unknown_fields=True):
    topic: str | None = None
    data: str | UnsetType = UNSET
    data_base64: bytes | UnsetType = UNSET
    headers: dict[str, str | int | float | bool | None] | None = None
    exact_headers: dict[str, str] | None = None
    # These tell where a message has been, and are no part of its copy.
    offset: int | None = None
    timestamp: str | None = None
    shard: int | None = None
    attempt: int | None = None
    reason: str | None = None


_decode = msgspec.json.Decoder(_Line).decode


def parts_of(text: bytes, topic: str | None) -> Parts:
    """`topic` replaces the object's own. Raises `UsageError` for what is no such object."""
    try:
        line = _decode(text.decode())
    except msgspec.ValidationError as error:
        raise UsageError(f"{error}; a line is an object such as {_EXAMPLE}") from None
    except msgspec.DecodeError as error:
        way_out = "put one whole object on each line, as `jq -c` does"
        if _NOT_A_JSON_NUMBER.search(text):
            way_out = 'JSON has no NaN or Infinity: write null, and "nan" or "inf" in exact_headers'
        raise UsageError(f"{error}; {way_out}") from None
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8; convert it with iconv, or use data_base64") from None
    if (topic := topic or line.topic) is None:
        raise UsageError('it has no "topic"; add one, or give the command a TOPIC')
    payloads = [each for each in (line.data, line.data_base64) if each is not UNSET]
    if len(payloads) != 1:
        raise UsageError('it needs either "data" or "data_base64", and not both')
    notes, shown = line.exact_headers or {}, line.headers or {}
    headers = {name: _header(name, value, notes.get(name)) for name, value in shown.items()}
    return topic, payloads[0], headers


def _header(name: str, shown: Header | None, note: str | None) -> Header:
    try:
        value = shown if note is None else _exact(shown, note)
    except (ValueError, OverflowError, struct.error):
        raise UsageError(
            f"the header {quote(name)} is {quote(shown)}, which does not go with {quote(note)} in "
            "exact_headers; correct the one, or remove the other"
        ) from None
    if value is None:
        raise UsageError(f"the header {quote(name)} is null; give it a value, or remove it")
    return value


def _exact(shown: Header | None, note: str) -> Header | None:
    """A value that a filter has changed counts as changed, and keeps its type if it can."""
    if note == "bytes":
        return base64.b64decode(shown, validate=True) if isinstance(shown, str) else shown
    noted: int | float
    if note.startswith(_OTHER_NAN):
        (noted,) = _DOUBLE.unpack(bytes.fromhex(note.removeprefix(_OTHER_NAN)))
    else:
        noted = int(note) if note.removeprefix("-").isdecimal() else float(note)
    if shown is None:
        return None if math.isfinite(noted) else noted
    if isinstance(shown, str | bytes | bool):
        return shown
    if isinstance(noted, float):
        return noted if shown == noted else float(shown)
    return noted if float(shown) == float(noted) and _may_be_rounded(shown) else shown


def _may_be_rounded(number: int | float) -> bool:
    """Whether it is how a double is written: in all its digits, or in the fewest or 17 of them."""
    double = float(number)
    return number in [double, Decimal(repr(double)), Decimal(f"{double:.17g}")]
