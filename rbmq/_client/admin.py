"""`Admin`: asks a broker for its statistics, and manages its logs."""

import contextlib
import heapq
import itertools
import operator
import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any

import msgspec

from rbmq._client.backup import Download, draft_in, receive_files
from rbmq._client.base import Client
from rbmq._client.channel import Channel
from rbmq._client.job import Job, dead_job
from rbmq._client.reading import Starts, request_for
from rbmq._client.shards import check_shard
from rbmq._wire import protocol
from rbmq._wire.admin_requests import (
    CreateLog,
    DeadJobs,
    DeleteConsumer,
    DeleteGroup,
    DeleteLog,
    Document,
    Grave,
    PurgeDead,
    Query,
    Redrive,
    RemoveBroker,
    ResetConsumer,
    UpdateLog,
)
from rbmq._wire.control import Request
from rbmq._wire.encoding import check_pattern
from rbmq._wire.errors import LogError
from rbmq._wire.log_settings import LogSettings
from rbmq._wire.protocol import Ok, check_name
from rocketbufs import ConnectionLost
from rocketnet._core import (
    PATIENCE,
    ConfigLike,
    Deadline,
    Stage,
    Timeout,
    UsageError,
    resolve_config,
)

_MOST_REQUEST_BYTES = 4000
_MOST_GRAVES = 10_000
_REMOVAL_POLL = 0.05
_CONSUMER = "a consumer's name"


class Admin(Client):
    """Results are dicts and lists, ready for JSON. `timeout` bounds the connect and each call."""

    _stage = Stage.RECEIVER
    _role = "admin"

    def __init__(
        self,
        address: str,
        *,
        config: ConfigLike = None,
        token: str | None = None,
        timeout: float | None = 10,
    ) -> None:
        self._timeout = PATIENCE if timeout == 0 else timeout
        self._make_session(address, resolve_config(config), None, token, None)
        self._connect(timeout)

    def stats(self) -> dict[str, Any]:
        """What `Broker.stats` gives."""
        stats: dict[str, Any] = self._query("stats")
        return stats

    def logs(self) -> list[dict[str, Any]]:
        """Each log's settings, offsets, size and consumers, in the order of their names."""
        logs: list[dict[str, Any]] = self._query("logs")
        return logs

    def cluster(self) -> dict[str, Any]:
        """The cluster's `brokers`, and the leader and copies of all its `shards`."""
        cluster: dict[str, Any] = self._query("cluster")
        return cluster

    def remove_broker(self, id: str, *, timeout: float | None = None) -> None:
        """Take a broker out of the cluster for good, and wait until others have its copies.

        After `timeout` it raises, and the removal goes on.
        """
        check_name(id, "a broker's id", optional=False)
        deadline = Deadline(timeout)

        def is_gone(cluster: dict[str, Any]) -> bool:
            return all(each["id"] != id for each in cluster["brokers"])

        self._remove(RemoveBroker(id), "cluster", is_gone)
        while True:
            # The broker that answers may be the one that is leaving.
            with contextlib.suppress(Timeout):
                limit = min(filter(None, (deadline.left(), self._timeout)), default=None)
                if is_gone(self._fetch(Query("cluster"), limit)[1]):
                    return
            if deadline.left() == 0:
                raise Timeout(
                    f"timed out waiting for the broker {id!r} to leave; its removal goes on"
                )
            time.sleep(_REMOVAL_POLL)

    def create_log(
        self,
        name: str,
        topics: Iterable[str],
        *,
        max_age: float | str | None = None,
        max_size: int | str | None = None,
        until_done: bool = False,
        copies: int | None = None,
        shards: int = 1,
    ) -> None:
        """Keep every later message on those patterns. Doing the same again changes nothing.

        With `until_done`, a file also goes once every group and consumer is past it. A topic
        belongs to one of the `shards`. Each has `copies`: by default 3 in a cluster, and else 1.
        """
        check_name(name, "a log's name", optional=False)
        patterns = _patterns(topics)
        read = LogSettings.read(
            max_age=max_age, max_size=max_size, until_done=until_done, copies=copies, shards=shards
        )
        request = CreateLog(name, patterns, read.max_age, read.max_size, read.until_done)
        request.copies, request.shards = read.copies, read.shards
        self._ask(_short_enough(request))

    def update_log(
        self,
        name: str,
        *,
        topics: Iterable[str] | EllipsisType = ...,
        max_age: float | str | EllipsisType | None = ...,
        max_size: int | str | EllipsisType | None = ...,
        until_done: bool | EllipsisType = ...,
        copies: int | EllipsisType = ...,
    ) -> None:
        """Change the settings that are given, at once and durably. None takes a limit away."""
        check_name(name, "a log's name", optional=False)
        settings = {
            "topics": ... if topics is ... else _patterns(topics),
            "max_age": max_age,
            "max_size": max_size,
            "until_done": until_done,
            "copies": copies,
        }
        if copies is None:
            raise TypeError("copies is a number; leave it out to keep it as it is")
        given = {key: value for key, value in settings.items() if value is not ...}
        read = LogSettings.read(**given)
        self._ask(_short_enough(UpdateLog(name, **{key: getattr(read, key) for key in given})))

    def delete_log(self, name: str) -> None:
        """Remove a log, with its messages and its consumers, for good."""
        check_name(name, "a log's name", optional=False)
        self._remove(DeleteLog(name), "logs", lambda logs: not _named(logs, name))

    def reset_consumer(self, log: str, name: str, start: Starts) -> None:
        """Move a consumer to `start`, which is as for a subscriber. Its reader gets `LogError`.

        With a dict, it stays where it is in the shards that are left out.
        """
        names, requests = _names(log, name, _CONSUMER), []
        for shard, each in start.items() if isinstance(start, Mapping) else [(None, start)]:
            place = request_for(each)
            requests.append(ResetConsumer(*names, place.offset, place.time))
            if isinstance(start, Mapping):
                requests[-1].shard = check_shard(shard, "start")
        if not requests:
            raise UsageError("start names no shard, so it would move nothing")
        # From the highest down, so that one which the log lacks is refused before any has moved.
        for request in sorted(requests, key=lambda each: each.shard or 0, reverse=True):
            self._ask(request)

    def delete_consumer(self, log: str, name: str) -> None:
        """Forget a consumer's position. Its reader gets `LogError`."""
        request = DeleteConsumer(*_names(log, name, _CONSUMER))
        self._remove(request, "logs", partial(_lacks, log, "consumers", name))

    def backup(self, folder: str | os.PathLike[str]) -> None:
        """Copy the broker's data to a new or empty folder here, on which a broker can start.

        The copy has all that was flushed before the call. `timeout` bounds each wait for more.
        """
        if not os.fspath(folder):
            raise UsageError("a backup needs the name of a folder")
        self._session.check_open()
        with draft_in(Path(folder)) as draft, contextlib.closing(Download(self._timeout)) as source:
            self._run(source.request, self._timeout)
            try:
                receive_files(source.read, draft)
            except ConnectionLost:
                self._session.check_open()
                raise

    def dead_jobs(self, log: str, group: str, *, limit: int = 100) -> list[Job]:
        """The first of a group's dead jobs, in the order in which they died in each shard."""
        request = DeadJobs(*_names(log, group), operator.index(limit))
        if limit < 1:
            raise UsageError(f"limit is at least 1, not {limit}")
        first, count = self._dead_jobs_of(0, request)
        rest = [self._dead_jobs_of(shard, request)[0] for shard in range(1, count)]
        merged = heapq.merge(first, *rest, key=operator.attrgetter("timestamp"))
        return list(itertools.islice(merged, request.limit))

    def redrive(self, log: str, group: str) -> int:
        """Give a group its dead jobs again, with no attempts spent. Returns how many."""
        return self._ask(Redrive(*_names(log, group))).count

    def purge_dead(self, log: str, group: str) -> int:
        """Remove a group's dead jobs for good. Returns how many."""
        return self._ask(PurgeDead(*_names(log, group))).count

    def delete_group(self, log: str, group: str) -> None:
        """Forget a group and its dead jobs. Its workers get a `LogError`."""
        request = DeleteGroup(*_names(log, group))
        self._remove(request, "logs", partial(_lacks, log, "groups", group))

    def close(self) -> None:
        """End its connection."""
        self._close(None)

    def _ask(self, request: Request) -> Ok:
        answers: list[Ok] = []
        self._run(lambda channel: answers.extend(channel.call([request])), self._timeout)
        return answers[-1]

    def _remove(self, request: Request, what: Document, is_gone: Callable[[Any], bool]) -> None:
        """A request that is sent again may be refused only because the first took effect."""
        tries = itertools.count()

        def remove(channel: Channel) -> None:
            is_repeat = next(tries) > 0
            try:
                channel.call([request])
            except (LogError, UsageError):
                if not (is_repeat and is_gone(channel.fetch(*channel.call([Query(what)])))):
                    raise

        self._run(remove, self._timeout)

    def _dead_jobs_of(self, shard: int, wanted: DeadJobs) -> tuple[list[Job], int]:
        """Also returns how many shards there are."""
        request, count = msgspec.structs.replace(wanted, shard=shard), 1
        jobs: list[Job] = []
        while len(jobs) < wanted.limit:
            request.limit = min(wanted.limit - len(jobs), _MOST_GRAVES)
            answer, document = self._fetch(request, self._timeout)
            count = answer.shards or 1
            if not (graves := msgspec.convert(document, list[Grave])):
                break
            jobs += (dead_job(grave, shard) for grave in graves)
            request.after = graves[-1].serial
        return jobs, count

    def _fetch(self, request: Request, timeout: float | None) -> tuple[Ok, Any]:
        results: list[tuple[Ok, Any]] = []

        def fetch(channel: Channel) -> None:
            (answer,) = channel.call([request])
            results.append((answer, channel.fetch(answer)))

        self._run(fetch, timeout)
        return results[-1]

    def _query(self, what: Document) -> Any:
        return self._fetch(Query(what), self._timeout)[1]

    def _restore(self, channel: Channel) -> None:
        channel.call([self._hello])


def _names(log: str, name: str, what: str = "a group") -> tuple[str, str]:
    check_name(log, "a log's name", optional=False)
    check_name(name, what, optional=False)
    return log, name


def _named(entries: list[dict[str, Any]], name: str) -> list[dict[str, Any]]:
    return [each for each in entries if each["name"] == name]


def _lacks(log: str, kind: str, name: str, logs: list[dict[str, Any]]) -> bool:
    """Whether that log is there, and has no such consumer or group."""
    return any(not _named(entry[kind], name) for entry in _named(logs, log))


def _patterns(topics: Iterable[str]) -> list[str]:
    if not isinstance(topics, Iterable):
        raise TypeError(f"topics is a list of patterns, not {type(topics).__name__}")
    patterns = [topics] if isinstance(topics, str) else list(topics)
    for pattern in patterns:
        check_pattern(pattern)
    return patterns


def _short_enough(request: CreateLog | UpdateLog) -> Request:
    if len(protocol.encode(request)) > _MOST_REQUEST_BYTES:
        raise UsageError(
            f"these patterns take over {_MOST_REQUEST_BYTES} bytes; use wildcards, "
            "or put the log in the broker's config"
        )
    return request
