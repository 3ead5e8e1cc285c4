"""A client that reads a log has a connection for each shard.

The object that the program holds reads shard 0. Once that has learnt how many there are, it makes
a hidden client of its own kind for each of the others.
"""

import operator
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Generic, Self, TypeVar

from rbmq._client.base import Client
from rbmq._client.channel import Channel
from rbmq._client.merge import Merge
from rbmq._wire.control import Request
from rbmq._wire.log_settings import MOST_SHARDS
from rocketnet._core import Mailbox, UsageError

_Place = TypeVar("_Place")


def check_shard(key: object, what: str) -> int:
    if isinstance(key, bool) or not hasattr(key, "__index__"):
        raise TypeError(f"the keys of {what} are numbers of shards, not {type(key).__name__}")
    if not 0 <= (shard := operator.index(key)) < MOST_SHARDS:
        raise UsageError(f"{what} names shard {shard}; shards are from 0 to {MOST_SHARDS - 1}")
    return shard


def check_has_shard(log: str | None, count: int, shard: int, what: str) -> None:
    if shard >= count:
        shards = "only shard 0" if count == 1 else f"shards 0 to {count - 1}"
        raise UsageError(f"{what} names shard {shard}, and the log {log!r} has {shards}")


def needs_shard(log: str | None, count: int, what: str, offset: object) -> UsageError:
    return UsageError(
        f"the log {log!r} has {count} shards, each with its own offsets; "
        f"give {what} a dict of shard to offset, such as {{0: {offset}}}"
    )


class Places(Generic[_Place]):
    """A `start` or an `end`: the same for every shard, or a dict, with `missing` for the rest."""

    def __init__(
        self,
        name: str,
        given: _Place | Mapping[int, _Place],
        missing: _Place,
        check: Callable[[Any], object],
    ) -> None:
        self._name = name
        self._named: dict[int, _Place] = {}
        if isinstance(given, Mapping):
            self._named = {check_shard(key, name): place for key, place in given.items()}
            self._rest = missing
        else:
            self._rest = given
        if None in self._named.values():
            raise TypeError(f"{name} has None for a shard; give it a place, or leave it out")
        for place in self._named.values():
            check(place)

    def of(self, shard: int) -> _Place:
        return self._named.get(shard, self._rest)

    def check(self, log: str | None, count: int) -> None:
        check_has_shard(log, count, max(self._named, default=0), self._name)
        if count > 1 and hasattr(self._rest, "__index__"):
            raise needs_shard(log, count, self._name, self._rest)


class ShardedClient(Client):
    _reads_one_shard = False
    """Set it, and `_hello.shard`, before connecting, to read no shard but that."""
    _shard_count = 1
    _merge: Merge | None = None

    def _reader_of(self, shard: int) -> Self:
        """A client like this one for another shard, not yet started."""
        raise TypeError(f"{type(self).__name__} does not say how it reads another shard")

    def _check_places(self) -> None:
        """Against `_shard_count`."""

    def _make_merge(self) -> Merge:
        raise TypeError(f"{type(self).__name__} does not say how it merges shards")

    def _greet_shard(self, channel: Channel, *requests: Request) -> int:
        """Says hello, makes the requests, and returns the shard."""
        shard = self._hello.shard = self._hello.shard or 0
        welcome, *_ = channel.call([self._hello, *requests])
        if not self._session.ready.done():
            self._shard_count = welcome.shards or 1
            check_has_shard(self._hello.log, self._shard_count, shard, "the reader")
            if not self._reads_one_shard:
                self._check_places()
        return shard

    def _start_others(self: Self) -> list[Future[None]]:
        timeout = self._session.time_to_connect
        for shard in range(1, 1 if self._reads_one_shard else self._shard_count):
            other = self._reader_of(shard)
            other._hello.shard, other._reads_one_shard, other._is_hidden = shard, True, True
            other._session.label += f" (shard {shard})"
            other._session.brokers = self._session.brokers.copy()
            other._start(timeout)
            self._others = (*self._others, other)
        return [other._session.ready for other in self._others]

    def _join_others(self) -> Mailbox | None:
        if not self._others:
            return None
        self._merge = self._make_merge()
        return self._merge.news

    def _looks_again_in(self) -> float | None:
        return None if self._merge is None else self._merge.looks_again_in
