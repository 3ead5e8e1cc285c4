"""Messages of the subscriptions' log, and the compiled subscriptions that they ask for."""

import codecs
import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import msgspec

from rbmq import InvalidFilter
from rbmq._connector import MAX_WHERE, Region, cells_of, check_topic, compile_filter, region_of
from spark_connector._log_ranges import Range, open_range
from spark_connector._options import ReadOptions

Context: TypeAlias = dict[str, str | int | float | bool | bytes]

_MOST_CHARACTER_BYTES = 4
_MOST_COMPILED_BYTES = 2 << 20
_NUMBER = re.compile(r"[0-9+.eE-]{1,400}")


class Change(NamedTuple):
    time: int
    id: str
    where: bytes
    """Empty, it cancels the subscription."""
    context: Context

    @property
    def size(self) -> int:
        texts = (each for each in self.context.values() if isinstance(each, str | bytes))
        return len(self.where) + sum(map(len, texts))


class Rule(NamedTuple):
    """A filter, with its context filled in."""

    compiled: bytes
    region: Region
    is_plain: bool
    """Whether the region is that of a single clause, and so has no slack."""


def read_changes(options: ReadOptions, parts: Sequence[Range]) -> list[Change]:
    """In the order of their times. A shard's keep their order, even if the clock went back."""
    changes = [each for part in parts if part.start < part.until for each in _read(options, part)]
    return sorted(changes, key=lambda change: change.time)


def _read(options: ReadOptions, part: Range) -> Iterator[Change]:
    latest = 0
    with open_range(options, part, part.start, keeps_expired=True) as reader:
        for columns in reader.records():
            topics, values, _ = cells_of(columns)
            times = memoryview(columns.times or b"").cast("q")
            for row, topic in enumerate(topics.to_pylist()):
                latest, (context, is_text) = max(latest, times[row]), columns.headers_of(row)
                if is_text:
                    context = {name: _spelt(str(text)) for name, text in context.items()}
                # One that is cut short here is still too long.
                where = values[row].as_py()[: _MOST_CHARACTER_BYTES * (MAX_WHERE + 2)]
                if not where.removeprefix(codecs.BOM_UTF8).strip():
                    where, context = b"", {}
                yield Change(latest, topic.rpartition(".")[2], where, context)


def _spelt(text: str) -> str | float:
    """A NATS client can only spell a number or a boolean."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float) if _NUMBER.fullmatch(text) else ():
        with contextlib.suppress(ValueError):
            if abs(number := kind(text)) < (1 << 63 if kind is int else math.inf):
                return number
    return text


def compile_change(topic: str, change: Change) -> Rule | str | None:
    """None for a cancellation, and for a bad subscription what is wrong with it."""
    if not change.where:
        return None
    try:
        check_topic(f"{topic}.{change.id}")
    except ValueError as error:
        return f"its matches can have no topic: {error}"
    try:
        compiled = compile_filter(change.where.decode(errors="surrogateescape"), change.context)
    except InvalidFilter as error:
        return str(error)
    if len(packed := msgspec.msgpack.encode(compiled)) > _MOST_COMPILED_BYTES:
        return f"it compiles to more than {_MOST_COMPILED_BYTES >> 20} MiB; shorten its lists"
    return Rule(packed, region_of(compiled), len(compiled[2]) == 1)
