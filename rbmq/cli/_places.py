"""Places in a log, as they are typed."""

import contextlib
import re
from collections.abc import Iterator
from datetime import datetime

import typer

from rbmq._client.reading import Ends, Starts
from rocketnet._core import UsageError, quote

_OFFSET_OF_A_SHARD = re.compile(r"\s*(\d{1,19})\s*=\s*(\d{1,19})\s*")
_ADVICE_FOR_PYTHON = re.compile(r"give (start|end) a dict of shard to offset, such as \{0: (\d+)\}")


@contextlib.contextmanager
def advice_as_typed() -> Iterator[None]:
    """Only a subscriber that has connected can tell that a log needs offsets by shard."""
    try:
        yield
    except UsageError as error:
        text = _ADVICE_FOR_PYTHON.sub(r"give offsets by shard, such as --\1 0=\2,1=0", str(error))
        if text == str(error):
            raise
        raise UsageError(text) from None


def parse_start(typed: str, option: str) -> Starts:
    if typed.strip().lower() == "earliest":
        return "earliest"
    return parse_place(typed, option, "earliest, latest")


def parse_place(typed: str, option: str, words: str) -> Ends:
    text = typed.strip().upper()
    if text == "LATEST":
        return "latest"
    if "=" in text:
        return _offsets_by_shard(typed, option)
    try:
        place = int(text) if text.isdecimal() else datetime.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(
            f"expected {words}, an offset or a time such as 2026-01-31T09:00Z, not {quote(typed)}",
            param_hint=option,
        ) from None
    if isinstance(place, datetime) and place.tzinfo is None:
        raise typer.BadParameter(
            f"{typed!r} has no time zone; write {place.isoformat()}Z for UTC, "
            f"or a zone such as +02:00 in place of the Z",
            param_hint=option,
        )
    return place


def _offsets_by_shard(typed: str, option: str) -> dict[int, int]:
    pairs = [_OFFSET_OF_A_SHARD.fullmatch(each) for each in typed.split(",")]
    offsets = {int(pair[1]): int(pair[2]) for pair in pairs if pair}
    if len(offsets) != len(pairs):
        raise typer.BadParameter(
            f"expected each shard once, with its offset, as in 0=1500,1=1320, not {quote(typed)}",
            param_hint=option,
        )
    return offsets
