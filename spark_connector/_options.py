"""The options of `format("rbmq")`, from Spark's strings to checked values."""

import contextlib
import difflib
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Literal, NamedTuple, TypeAlias

import msgspec

from rbmq import Config
from rbmq._connector import (
    Token,
    UsageError,
    check_filter,
    check_name,
    check_pattern,
    check_topic,
    parse_addresses,
    portable,
    resolve_config,
    token_of,
)

_TO_READ = (
    "log",
    "subscribe",
    "where",
    "startingOffsets",
    "endingOffsets",
    "maxOffsetsPerTrigger",
    "minPartitions",
    "failOnDataLoss",
    "consumer",
)
_TO_WRITE = ("topic", "headerColumns", "exactlyOnce")
# Spark hands a sink the options of the query too.
_OF_THE_QUERY = ("checkpointLocation", "queryName")
_KAFKA_WORDS = {-2: "earliest", -1: "latest"}

Place: TypeAlias = Literal["earliest", "latest"] | int | datetime
Places: TypeAlias = Place | dict[int, Place]
"""One for the whole log, or one for each shard."""


class ReadOptions(NamedTuple):
    address: str
    config: Config
    token: Token | None
    log: str
    patterns: list[str]
    where: str | None = None
    start: Places | None = None
    end: Places | None = None
    max_offsets: int | None = None
    min_partitions: int = 1
    fail_on_data_loss: bool = True
    consumer: str | None = None
    after_loss: str = "to go on with what there is, set failOnDataLoss to false"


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
    check_name(consumer := given.get("consumer"), "a consumer's name")
    if consumer == "":
        raise UsageError("the option 'consumer' is empty; give a name, or leave it out")
    return ReadOptions(
        address,
        given.config(),
        token_of(given.get("token")),
        log,
        patterns,
        where,
        *given.bounds(log),
        given.count("maxOffsetsPerTrigger"),
        given.count("minPartitions") or 1,
        given.flag("failOnDataLoss", default=True),
        consumer,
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


def place_in(places: Places | None, option: str, log: str, shard: int, shards: int) -> Place | None:
    """What an option says of one shard, if it suits a log with so many."""
    if isinstance(places, dict):
        if sorted(places) != list(range(shards)):
            given = f"the partitions {', '.join(map(str, places))}"
            raise UsageError(f"the option {option!r} takes {_json_for(log, shards)}, not {given}")
        return places[shard]
    if isinstance(places, int) and shards > 1:
        raise UsageError(
            f"{option} is {places}, but each of the {shards} shards of {log!r} has its own "
            f"offsets; give a time, or {_json_for(log, shards)}"
        )
    return places


def _json_for(log: str, shards: int) -> str:
    example = msgspec.json.encode({log: dict.fromkeys(range(shards), 23)}).decode()
    if shards == 1:
        return f"JSON only for its log and the partition 0, as in {example}"
    return f"JSON with each shard from 0 to {shards - 1} as a partition, as in {example}"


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
        parse_addresses(address)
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

    def bounds(self, log: str) -> tuple[Places | None, Places | None]:
        start = self._places("startingOffsets", log, ("earliest", "latest"))
        end = self._places("endingOffsets", log, ("latest",))
        if isinstance(start, datetime) and start > datetime.now(UTC):
            raise self._malformed("startingOffsets", "a time that has passed (or latest)")
        starts, ends = (each if isinstance(each, dict) else {0: each} for each in (start, end))
        for shard, first in starts.items():
            last = ends.get(shard)
            if (isinstance(first, int) and isinstance(last, int) and last < first) or (
                isinstance(first, datetime) and isinstance(last, datetime) and last < first
            ):
                where = f" in shard {shard}" if len(starts) > 1 else ""
                raise UsageError(
                    f"endingOffsets is {last}{where}, which is before startingOffsets, {first}"
                )
        return start, end

    def _places(self, name: str, log: str, words: Sequence[str]) -> Places | None:
        if (word := self._word(name)) is None:
            return None
        if not word.startswith("{"):
            return self._place(name, word, words)
        return {
            shard: self._place(name, _KAFKA_WORDS.get(offset, str(offset)), words)
            for shard, offset in self._kafka_offsets(name, log).items()
        }

    def _place(self, name: str, word: str, words: Sequence[str]) -> Place:
        if word in words:
            return "earliest" if word == "earliest" else "latest"
        if word.isdecimal():
            return int(word)
        expected = (
            f"{', '.join(words)}, an offset or a time with a zone, such as 2013-07-01T08:00:00Z"
        )
        try:
            time = datetime.fromisoformat(word.upper())
        except ValueError:
            raise self._malformed(name, expected) from None
        if time.utcoffset() is None:
            raise self._malformed(name, expected)
        return time

    def _kafka_offsets(self, name: str, log: str) -> dict[int, int]:
        """Kafka's source has one for each partition of each topic. A shard is such a partition."""
        with contextlib.suppress(msgspec.DecodeError):
            offsets = msgspec.json.decode(self.get(name) or "", type=dict[str, dict[int, int]])
            if list(offsets) == [log] and offsets[log]:
                return offsets[log]
        raise self._malformed(name, f"{_json_for(log, 1)} (and one more for each further shard)")

    def _word(self, name: str) -> str | None:
        return None if (text := self.get(name)) is None else text.strip().lower()

    def _malformed(self, name: str, expected: str) -> UsageError:
        return UsageError(f"the option {name!r} takes {expected}, not {self.get(name)!r}")
