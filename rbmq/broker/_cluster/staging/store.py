"""The stages in their shared log, as its leader sees them: which are kept, and for how long."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rbmq._wire.errors import LogError
from rbmq.broker._cluster.staging.ledger import Ledger, Share
from rbmq.broker._cluster.staging.questions import ReportStages
from rbmq.broker._logs.batches import (
    BEING_COMMITTED,
    MOST_STAGES,
    TOO_MANY_STAGES,
    no_longer_staged,
    tenant_of_stage,
)
from rbmq.broker._logs.log import Log
from rbmq.broker._settings import BrokerSettings
from rbmq.broker._tenants import Tenants

_log = logging.getLogger("rbmq.broker")
# A broker that has not reported a stage for this long no longer has its publisher.
_SILENCE = 5.0


@dataclass
class _Stage:
    key: int
    start: int
    """None of its records is before this offset."""
    size: int = 0
    gateways: dict[str, float] = field(default_factory=dict)
    """When each last said that it has a publisher for it."""
    used_at: float = field(default_factory=time.monotonic)
    committing: bool = False
    is_recorded: bool = True

    @property
    def is_idle(self) -> bool:
        since = time.monotonic() - _SILENCE
        return not self.committing and all(at < since for at in self.gateways.values())


class Store:
    """A log loses only its oldest files, so a stage keeps all that was staged after it began."""

    def __init__(
        self, log: Log, ledger: Ledger, settings: BrokerSettings, tenants: Tenants
    ) -> None:
        self._log, self._ledger, self._tenants = log, ledger, tenants
        self._timeout, self._max_staged = settings.stage_timeout, settings.max_staged
        self._stages: dict[str, _Stage] = {}
        """Oldest first."""
        self._sizes: Counter[str] = Counter()
        """By tenant."""
        self._refused: dict[str, str] = {}
        self._is_blocked = False
        self._entering = asyncio.Lock()

    async def load(self) -> None:
        for name, key, start in await self._ledger.load():
            self._stages[name] = stage = _Stage(key, start)
            self._measure(name, stage)

    async def enter(self, name: str, gateway: str) -> int:
        """Returns the stage's key."""
        async with self._entering:
            if reason := self._refused.get(name):
                raise LogError(reason)
            if (stage := self._stages.get(name)) is None:
                if len(self._stages) >= MOST_STAGES:
                    raise LogError(TOO_MANY_STAGES)
                key, start = self._ledger.next_key(), self._log.stats().next_offset
                stage = self._stages[name] = _Stage(key, start, is_recorded=False)
            if stage.committing:
                raise LogError(BEING_COMMITTED)
            stage.gateways[gateway] = stage.used_at = time.monotonic()
            if not stage.is_recorded:
                await self._ledger.add_stage(name, stage.key, stage.start)
                stage.is_recorded = True
            return stage.key

    def hear(self, report: ReportStages) -> dict[str, str]:
        """Returns why some of the stages can take no more."""
        used = set(report.used)
        for name in (*report.left, *report.used):
            if stage := self._stages.get(name):
                stage.gateways[report.gateway] = stage.used_at = time.monotonic()
                if name not in used:
                    del stage.gateways[report.gateway]
                self._check_room(name, stage)
        return {name: self._refused[name] for name in report.used if name in self._refused}

    def has_any(self, names: Iterable[str]) -> bool:
        return any(name in self._stages or name in self._refused for name in names)

    @contextlib.contextmanager
    def committing(self, names: list[str], batch: int, messages: int) -> Iterator[Share]:
        """Meanwhile the stages stay, and take no new publisher."""
        stages = []
        for name in dict.fromkeys(names):
            if stage := self._stages.get(name):
                self._check_room(name, stage)
            if reason := self._refused.get(name):
                raise LogError(reason)
            if stage is None or stage.committing:
                raise no_longer_staged(batch)
            stages.append(stage)
        until = self._log.stats().next_offset
        start = min((each.start for each in stages), default=until)
        size = sum(each.size for each in stages)
        for stage in stages:
            stage.committing = True
        try:
            yield Share([each.key for each in stages], start, until, messages, size)
        finally:
            for stage in stages:
                stage.committing = False

    def discard(self, names: Iterable[str]) -> None:
        for name in list(names):
            if stage := self._stages.pop(name, None):
                self._sizes[tenant_of_stage(name)] -= stage.size
                self._ledger.drop_stage(name)

    def discard_all_of(self, writer: str) -> None:
        """Those of attempts that failed go too."""
        stages = self._stages.items()
        self.discard(name for name, each in stages if name.startswith(writer) and each.is_idle)

    def tidy(self) -> None:
        """Discards the stages that are due, and lets go of the files that nothing needs."""
        limit = time.monotonic() - self._timeout
        if old := [n for n, each in self._stages.items() if each.used_at < limit and each.is_idle]:
            _log.warning("discarded %d stages that nobody committed (stage_timeout)", len(old))
            self.discard(old)
        horizon = self._horizon()
        for name, stage in list(self._stages.items()) if horizon else ():
            if stage.start < horizon and not stage.committing:
                self._refuse(
                    name,
                    "some rows are no longer staged: while they waited for a commit, other batches "
                    f"staged more than {2 * self._max_staged} bytes; restart the query, and make "
                    "its batches quicker or raise max_staged under [broker]",
                )
        starts = [each.start for each in self._ledger.unapplied.values()]
        oldest = next(iter(self._stages.values()), None)
        needed = min([oldest.start if oldest else self._log.stats().next_offset, *starts])
        self._is_blocked = needed < horizon
        self._log.set_done(needed)

    def _horizon(self) -> int:
        """What needs an offset before this one keeps more than twice max_staged on the disks."""
        files, after = self._log.files(), 0
        for first, size in reversed(files[1:]):
            if (after := after + size) > 2 * self._max_staged:
                return first
        return 0

    def _measure(self, name: str, stage: _Stage) -> bool:
        """Returns whether it has grown. A stream's mark is how many bytes the log has of it."""
        growth = mark.value - stage.size if (mark := self._log.find_mark(stage.key)) else 0
        stage.size += growth
        self._sizes[tenant_of_stage(name)] += growth
        return growth > 0

    def _check_room(self, name: str, stage: _Stage) -> None:
        if not self._measure(name, stage) or stage.committing:
            return
        size = self._sizes.total() + sum(each.size for each in self._ledger.unapplied.values())
        own = self._tenants[tenant := tenant_of_stage(name)].settings.max_disk
        if own and self._sizes[tenant] > own:
            self._refuse(
                name,
                f"rows that wait for a commit would take more than {own} bytes; "
                f"make the batches smaller, or raise max_disk under [broker.tenants.{tenant}]",
            )
        elif size > self._max_staged:
            self._refuse(
                name,
                f"rows that wait for a commit would take more than {self._max_staged} bytes; "
                "make the batches smaller, or raise max_staged under [broker]",
            )
        elif self._is_blocked:
            self._refuse(
                name,
                "a committed batch waits for its log, and keeps more than twice max_staged on the "
                "brokers' disks; see `rbmq cluster` for a shard that cannot be written",
            )

    def _refuse(self, name: str, reason: str) -> None:
        _log.warning("discarded the stage %s: %s", name, reason)
        self.discard([name])
        self._refused[name] = reason
        if len(self._refused) > MOST_STAGES:
            del self._refused[next(iter(self._refused))]
