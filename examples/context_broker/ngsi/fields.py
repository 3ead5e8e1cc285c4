"""Reads the small things that requests are made of: JSON, names, numbers, dates and patterns."""

import math
import re
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar

import msgspec
import re2

from examples.context_broker.ngsi.errors import BadRequest, ParseError, shown

MAX_DEPTH = 50
MAX_ITEMS = 1000
MAX_PATTERN_LENGTH = 1000
MAX_PATTERN_INSTRUCTIONS = 2000

Names = Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_ITEMS)]

_NAME = re.compile(r"""(?:(?![&?/#<>"'=;()])[!-~]){1,256}""")
_INTEGER = re.compile(r"[-+]?[0-9]{1,300}")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?:T|\Z)")
_RE2 = re2.Options()
_RE2.log_errors, _RE2.never_capture, _RE2.max_mem = False, True, 1 << 20

_Shape = TypeVar("_Shape")


class Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, rename="camel"):
    """A part of a request. A field that is not declared is not supported, and is refused."""


def read_json(body: bytes) -> Any:
    too_deep = BadRequest(f"JSON may be nested at most {MAX_DEPTH} levels deep")
    try:
        document = msgspec.json.decode(body.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ParseError(f"the body is not JSON in UTF-8: {error}") from None
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        nested = [each for each in level if isinstance(each, dict | list)]
        if not nested:
            return document
        level = [x for each in nested for x in (each.values() if isinstance(each, dict) else each)]
    raise too_deep


def convert(given: Any, shape: type[_Shape], what: str) -> _Shape:
    try:
        return msgspec.convert(given, shape)
    except msgspec.ValidationError as error:
        cause = str(error).replace("unknown field", "unknown or unsupported field")
        raise BadRequest(f"{what}: {cause}") from None


def name(text: object, what: str) -> str:
    if not isinstance(text, str):
        raise BadRequest(f"{what} must be given, as a string")
    if not _NAME.fullmatch(text):
        raise BadRequest(
            f"{what} {shown(text)} must be 1 to 256 printable ASCII characters, "
            "without spaces or any of & ? / # < > \" ' = ; ( )"
        )
    return text


def number(text: str) -> int | float | None:
    """The number that the text spells, if any."""
    if _INTEGER.fullmatch(text):
        return int(text)
    if not _NUMBER.fullmatch(text):
        return None
    if math.isinf(value := float(text)):
        raise BadRequest(f"the number {shown(text)} is too large")
    return value


def date_text(seconds: float) -> str:
    return _written(datetime.fromtimestamp(seconds, UTC))


def starts_like_a_date(text: str) -> bool:
    return bool(_DATE.match(text))


def date(text: object, what: str) -> str:
    """The date in UTC and in a fixed width, so that dates compare as their texts do."""
    if isinstance(text, str) and starts_like_a_date(text):
        try:
            moment = datetime.fromisoformat(text)
            return _written(moment.astimezone(UTC) if moment.tzinfo else moment)
        except (ValueError, OverflowError):
            pass
    raise BadRequest(
        f"{what}: {shown(str(text))} is not a date such as 2018-12-05T14:00:00Z "
        "(in a URL, write + as %2B)"
    )


def _written(moment: datetime) -> str:
    return moment.replace(tzinfo=None).isoformat(timespec="milliseconds") + "Z"


class Pattern:
    """A user's regular expression. A search takes time linear in the text, and frees the GIL."""

    def __init__(self, text: str, what: str) -> None:
        if not 0 < len(text) <= MAX_PATTERN_LENGTH:
            raise BadRequest(f"{what} must have 1 to {MAX_PATTERN_LENGTH:,} characters")
        try:
            self._compiled = re2.compile(text.encode(), _RE2)
        except re2.error as error:
            cause = error.args[0].decode(errors="replace")
            raise BadRequest(f"{what} is not a regular expression of RE2: {cause}") from None
        # At worst, a search takes a step for each of these and each byte of the text.
        self.instructions: int = self._compiled.programsize
        if self.instructions > MAX_PATTERN_INSTRUCTIONS:
            raise BadRequest(f"{what} {shown(text)} is too complex; use smaller counts in {{}}")

    def is_in(self, text: str) -> bool:
        return self._compiled.search(text.encode()) is not None
