"""The logs of a broker or of a cluster: which there may be, and asking all the shards of one."""

import abc
import asyncio
import itertools
import re
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from typing import TypeVar

from msgspec.structs import asdict, replace

from rbmq._wire.admin_requests import DeadJobs, ResetConsumer
from rbmq._wire.encoding import check_pattern
from rbmq._wire.errors import InvalidTopic, LogError
from rbmq._wire.log_settings import LogSettings
from rbmq._wire.patterns import overlap
from rbmq.broker._access.users import ANYONE, User
from rbmq.broker._logs.entries import Entry, entry_of, entry_without_leader
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.replies import Missing, Reply, ShardRequest
from rbmq.broker._tenants import TENANT_NAME, split_name
from rocketbufs import ConfigError, ConnectionLost, Error, NotAuthorized
from rocketnet._core import UsageError, values

_T = TypeVar("_T")

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")
_MOST_LOGS = 1000
# Each has two threads and some open files, on every broker that has a copy of it.
_MOST_SHARDS = 4000
_MOST_OF_TENANT = 500


def refuse_name(name: str) -> UsageError:
    return UsageError(
        f"{name[:120]!r} cannot name a log; use up to 100 ASCII letters, digits, '_', '-' and "
        "'.', and start with a letter, a digit or '_'"
    )


def check_log(name: str, settings: LogSettings, others: Mapping[str, LogSettings]) -> None:
    tenant, own_name = split_name(name)
    if not _NAME.fullmatch(own_name) or (tenant and not TENANT_NAME.fullmatch(tenant)):
        raise refuse_name(name)
    if not settings.topics:
        raise UsageError(f'the log {name!r} keeps nothing; give it topics, such as ["{name}.>"]')
    for pattern in settings.topics:
        check_pattern(pattern)
    siblings = {other: its for other, its in others.items() if split_name(other)[0] == tenant}
    if len(siblings) >= _MOST_LOGS:
        raise LogError(f"a broker keeps at most {_MOST_LOGS} logs; let topics share one")
    if tenant and settings.shards + sum(its.shards for its in siblings.values()) > _MOST_OF_TENANT:
        raise LogError(f"a tenant's logs have at most {_MOST_OF_TENANT:,} shards; use fewer")
    if settings.shards + sum(each.shards for each in others.values()) > _MOST_SHARDS:
        raise LogError(f"all logs together have at most {_MOST_SHARDS:,} shards; use fewer")
    for other, kept in siblings.items():
        for mine, theirs in itertools.product(settings.topics, kept.topics):
            if overlap(mine, theirs):
                raise LogError(
                    f"{mine!r} of the log {name!r} overlaps {theirs!r} of the log {other!r}; "
                    "a topic is kept in one log at most, so change or delete one of them"
                )


def check_configured(logs: Iterable[tuple[str, LogSettings]]) -> dict[str, LogSettings]:
    checked: dict[str, LogSettings] = {}
    for name, settings in logs:
        try:
            check_log(name, settings, checked)
        except (UsageError, InvalidTopic, LogError) as error:
            raise ConfigError(f"broker.logs: {error}") from None
        checked[name] = settings
    return checked


def essence(settings: LogSettings) -> LogSettings:
    return replace(settings, topics=tuple(sorted(settings.topics)))


class Logs(abc.ABC):
    """It runs on the loop."""

    @property
    @abc.abstractmethod
    def settings(self) -> Mapping[str, LogSettings]: ...

    @abc.abstractmethod
    def led(self) -> Iterator[KeptLog]:
        """The shards that this broker keeps alone or leads, in order."""

    @abc.abstractmethod
    async def create(self, name: str, settings: LogSettings) -> None: ...

    @abc.abstractmethod
    async def update(self, name: str, changes: Mapping[str, object]) -> None: ...

    @abc.abstractmethod
    async def delete(self, name: str) -> None: ...

    @abc.abstractmethod
    async def _describe(self, name: str, shard: int, *, in_full: bool) -> Entry:
        """As `describe`, wherever the shard is."""

    @abc.abstractmethod
    async def _administer(self, shard: int, request: ShardRequest) -> Reply: ...

    def settings_of(self, name: str, reader: User = ANYONE) -> LogSettings:
        if (settings := self.settings.get(name)) is None:
            tenant = split_name(name)[0]
            names = [each for each in self.readable_by(reader) if split_name(each)[0] == tenant]
            none = "the broker has none" + (" that this user may read" if reader.name else "")
            raise LogError(
                f"there is no log {name!r}; {values.suggest(name, names) if names else none}"
            )
        if not reader.subscribe.touches(settings.topics):
            raise NotAuthorized(
                f"the user {reader.name!r} may not read the log {name!r}: "
                "its subscribe permission covers none of the log's topics"
            )
        return settings

    def check_reader(self, name: str, shard: int | None, reader: User = ANYONE) -> int:
        """Returns how many shards the log has."""
        shards = self.settings_of(name, reader).shards
        if shard is None and shards > 1:
            raise LogError(
                f"the log {name!r} has {shards} shards, and this client knows of none; upgrade it"
            )
        if (shard or 0) >= shards:
            raise LogError(f"the log {name!r} has no shard {shard}: its last is {shards - 1}")
        return shards

    def keeper_of(self, tenant: str, topic: str) -> str | None:
        logs = ((n, its) for n, its in self.settings.items() if split_name(n)[0] == tenant)
        return next((n for n, its in logs if any(overlap(topic, t) for t in its.topics)), None)

    def own_entries(self, most_consumers: int | None = None) -> list[Entry]:
        return [
            entry_of(shards[0].settings, [k.entry(most_consumers) | {"name": name} for k in shards])
            for name, group in itertools.groupby(self.led(), self._name_of)
            if name in self.settings and (shards := list(group))
        ]

    async def entries(self) -> list[Entry]:
        logs = sorted(self.settings.items())
        found = iter(await _all(self._entry(n, k) for n, its in logs for k in range(its.shards)))
        return [entry_of(its, list(itertools.islice(found, its.shards))) for _, its in logs]

    async def entry(self, name: str) -> Entry:
        settings = self.settings_of(name)
        shards = (self._describe(name, k, in_full=True) for k in range(settings.shards))
        return entry_of(settings, await _all(shards))

    async def extents(self, user: User, only: str | None) -> list[Entry]:
        names = [each for each in self.readable_by(user) if only in (None, each)]
        shards = [(name, k) for name in names for k in range(self.settings[name].shards)]
        topics = {name: list(self.settings[name].topics) for name in names}
        extents = await _all(self._describe(name, k, in_full=False) for name, k in shards)
        return [each | {"topics": topics[each["name"]]} for each in extents]

    async def administer(self, request: ShardRequest) -> Reply:
        replies = await _all(self._administer(k, request) for k in self._shards_for(request))
        if all(each.missing for each in replies):
            raise Missing(replies[0].missing)
        return Reply(sum(each.count for each in replies), replies[0].graves, replies[0].groups)

    def _shards_for(self, request: ShardRequest) -> Iterable[int]:
        shards = self.settings_of(request.log).shards
        if isinstance(request, DeadJobs) or (
            isinstance(request, ResetConsumer) and request.shard is not None
        ):
            self.check_reader(request.log, request.shard)
            return [request.shard or 0]
        if isinstance(request, ResetConsumer) and isinstance(request.offset, int) and shards > 1:
            raise UsageError(
                f"the log {request.log!r} has {shards} shards, each with its own offsets; "
                "give an offset for each shard"
            )
        return range(shards)

    async def _entry(self, name: str, shard: int) -> Entry:
        try:
            return await self._describe(name, shard, in_full=True)
        except (ConnectionLost, LogError) as error:
            return entry_without_leader(name, shard, str(error))

    def readable_by(self, user: User) -> list[str]:
        return sorted(n for n, its in self.settings.items() if user.subscribe.touches(its.topics))

    def _name_of(self, kept: KeptLog) -> str:
        return kept.name


class AllLogs(Logs):
    """Those of every tenant. `configured` are those that the broker's config declares."""

    def __init__(self, configured: Mapping[str, LogSettings]) -> None:
        self._configured = configured

    @abc.abstractmethod
    async def declare(self, name: str, settings: LogSettings) -> None:
        """Creates or updates one that the config has."""

    def check_declared(
        self, name: str, settings: LogSettings, brought: Mapping[str, LogSettings]
    ) -> None:
        others = {**self.settings, **brought}
        if before := others.pop(name, None):
            check_shards(name, before, settings)
        check_log(name, settings, others)

    def check_config(self, configured: Mapping[str, LogSettings]) -> None:
        """Each is checked against the others as they are now, so no topic is ever in two."""
        new = {name: its for name, its in configured.items() if name not in self.settings}
        for name, settings in configured.items():
            try:
                self.check_declared(name, settings, new)
            except LogError as error:
                raise ConfigError(f"broker.logs: {error}") from None

    async def reconfigure(self, configured: Mapping[str, LogSettings]) -> None:
        self._configured = configured
        for name, settings in configured.items():
            try:
                await self.declare(name, settings)
            except Error as error:
                raise LogError(
                    f"all is reloaded but the logs from {name!r} on; reload again: {error}"
                ) from None

    def _check_beside_others(self, name: str, settings: LogSettings) -> None:
        """One that the config declares comes back at the next start, even if it is deleted."""
        others = {**self._configured, **self.settings}
        if (same := others.pop(name, settings)).shards != settings.shards:
            raise LogError(
                f"the broker's config declares the log {name!r}, with {same.shards} shards"
            )
        check_log(name, settings, others)

    def _is_new(self, name: str, settings: LogSettings) -> bool:
        """For a log that is to be created."""
        if (before := self.settings.get(name)) is None:
            self._check_beside_others(name, settings)
        elif essence(before) != essence(replace(settings, copies=settings.copies or before.copies)):
            raise LogError(f"there is a log {name!r} already, with other settings; update it")
        return before is None

    def _changed(self, name: str, changes: Mapping[str, object]) -> LogSettings | None:
        """For a log that is to be updated: its new settings, unless they are the old."""
        before = self.settings_of(name)
        settings = LogSettings.read(**{**asdict(before), **changes})
        if essence(settings) == essence(before):
            return None
        if name in self._configured:
            raise LogError(
                f"the broker's config declares the log {name!r}, and would undo this at the "
                "next start; change it there and reload, or take it out of the config"
            )
        self._check_beside_others(name, settings)
        return settings


def describe(kept: KeptLog, *, in_full: bool) -> Entry:
    return kept.entry() if in_full else kept.extent() | _history_of(kept)


def _history_of(kept: KeptLog) -> Entry:
    return {"epochs": kept.history.epochs, "shards": kept.settings.shards}


def check_shards(name: str, before: LogSettings, after: LogSettings) -> None:
    """For a stored log that the config declares."""
    if before.shards != after.shards:
        raise ConfigError(
            f"broker.logs.{name}: the log has {before.shards} shards, not {after.shards}, and that "
            "cannot change, as each topic keeps its shard; give a new log another name"
        )


async def _all(calls: Iterable[Awaitable[_T]]) -> list[_T]:
    """It raises the first error, once none is running."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    if errors := [each for each in results if isinstance(each, BaseException)]:
        raise errors[0]
    return [each for each in results if not isinstance(each, BaseException)]
