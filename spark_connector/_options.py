"""The options of `format("rbmq")`, from Spark's strings to checked values."""

import difflib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from rbmq import Config
from rbmq._connector import (
    Token,
    UsageError,
    check_filter,
    check_name,
    check_pattern,
    check_topic,
    parse_address,
    portable,
    resolve_config,
    token_of,
)

_TO_READ = (
    "log",
    "subscribe",
    "where",
    "startingOffsets",
    "maxOffsetsPerTrigger",
    "failOnDataLoss",
)
_TO_WRITE = ("topic", "headerColumns", "exactlyOnce")
# Spark hands a sink the options of the query too.
_OF_THE_QUERY = ("checkpointLocation", "queryName")


class ReadOptions(NamedTuple):
    address: str
    config: Config
    token: Token | None
    log: str
    patterns: list[str]
    where: str | None
    start: Literal["earliest", "latest"] | int | datetime | None
    max_offsets: int | None
    fail_on_data_loss: bool


class WriteOptions(NamedTuple):
    address: str
    config: Config
    token: Token | None
    topic: str | None
    header_columns: list[str]
    exactly_once: bool
    checkpoint: str | None


def to_read(options: Mapping[str, str]) -> ReadOptions:
    given = _Given(options, "reading", _TO_READ)
    address, log = given.address(), given.required("log", "the name of the log to read")
    check_name(log, "a log's name")
    patterns = given.names("subscribe", [">"])
    if not patterns:
        raise UsageError("the option 'subscribe' has no pattern; leave it out to read every topic")
    for pattern in patterns:
        check_pattern(pattern)
    check_filter(where := given.get("where"))
    return ReadOptions(
        address,
        given.config(),
        token_of(given.get("token")),
        log,
        patterns,
        where,
        given.start("startingOffsets"),
        given.count("maxOffsetsPerTrigger"),
        given.flag("failOnDataLoss", default=True),
    )


def to_write(options: Mapping[str, str]) -> WriteOptions:
    given = _Given(options, "writing", (*_TO_WRITE, *_OF_THE_QUERY))
    if (topic := given.get("topic")) is not None:
        check_topic(topic)
    return WriteOptions(
        given.address(),
        given.config(),
        token_of(given.get("token")),
        topic,
        given.names("headerColumns", []),
        given.flag("exactlyOnce", default=False),
        given.get("checkpointLocation"),
    )


class _Given:
    """Spark puts the keys in lower case, so errors spell them as the manual does."""

    def __init__(self, options: Mapping[str, str], purpose: str, names: Sequence[str]) -> None:
        self._options = {key.lower(): value for key, value in options.items()}
        known = {name.lower(): name for name in ("address", "config", "token", *names)}
        for key in sorted(self._options.keys() - known.keys()):
            if nearest := difflib.get_close_matches(key, known, n=1):
                hint = f"did you mean {known[nearest[0]]!r}?"
            else:
                hint = f"there are {', '.join(known.values())}"
            raise UsageError(f"rbmq has no option {key!r} for {purpose}; {hint}")

    def get(self, name: str) -> str | None:
        return self._options.get(name.lower())

    def required(self, name: str, meaning: str) -> str:
        if not (text := self.get(name)):
            raise UsageError(f"rbmq needs the option {name!r}: {meaning}")
        return text

    def address(self) -> str:
        address = self.required("address", "the broker's host:port, as the executors reach it")
        parse_address(address)
        return address

    def config(self) -> Config:
        return portable(resolve_config(self.get("config")))

    def flag(self, name: str, *, default: bool) -> bool:
        if (word := self._word(name)) not in (None, "true", "false"):
            raise self._malformed(name, "true or false")
        return default if word is None else word == "true"

    def count(self, name: str) -> int | None:
        if (word := self._word(name)) is None:
            return None
        if not word.isdecimal() or not 0 < int(word) < 1 << 31:
            raise self._malformed(name, f"a whole number from 1 to {(1 << 31) - 1}")
        return int(word)

    def names(self, name: str, default: list[str]) -> list[str]:
        """Separated by commas. A JSON array can hold any name, also one with a comma."""
        if (text := self.get(name)) is None:
            return default
        if not text.lstrip().startswith("["):
            return [each.strip() for each in text.split(",") if each.strip()]
        try:
            return msgspec.json.decode(text, type=list[str])
        except msgspec.DecodeError:
            raise self._malformed(name, 'a list such as a,b or ["a", "b"]') from None

    def start(self, name: str) -> Literal["earliest", "latest"] | int | datetime | None:
        if (word := self._word(name)) is None:
            return None
        if word in ("earliest", "latest"):
            return "earliest" if word == "earliest" else "latest"
        if word.isdecimal():
            return int(word)
        expected = "earliest, latest, an offset or a time with a zone, such as 2013-07-01T08:00:00Z"
        try:
            time = datetime.fromisoformat(word.upper())
        except ValueError:
            raise self._malformed(name, expected) from None
        if time.utcoffset() is None:
            raise self._malformed(name, expected)
        if time > datetime.now(UTC):
            raise self._malformed(name, "a time that has passed (or latest)")
        return time

    def _word(self, name: str) -> str | None:
        return None if (text := self.get(name)) is None else text.strip().lower()

    def _malformed(self, name: str, expected: str) -> UsageError:
        return UsageError(f"the option {name!r} takes {expected}, not {self.get(name)!r}")
