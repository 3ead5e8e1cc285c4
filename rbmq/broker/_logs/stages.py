"""Stages: small logs of their own, in which messages wait until a commit names them."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rbmq._wire.admin_requests import Apply
from rbmq._wire.errors import LogError
from rbmq._wire.files import explained, make_folder
from rbmq._wire.protocol import Ok
from rbmq.broker._client import OpenStage
from rbmq.broker._logs.batches import (
    BEING_COMMITTED,
    MOST_STAGES,
    STAGE_FOLDERS,
    TOO_MANY_STAGES,
    Gatherer,
    Replay,
    answer_to_repeat,
    mark_of,
    no_log_keeps,
    no_longer_staged,
    tenant_of_stage,
)
from rbmq.broker._logs.catalogue import Catalogue
from rbmq.broker._logs.decisions import Decisions
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.keeper import Keeper
from rbmq.broker._logs.log import Log, Mark
from rbmq.broker._tenants import Tenants
from rocketnet._core import Link

_log = logging.getLogger("rbmq.broker")


@dataclass
class _Stage:
    folder: Path
    log: Log | None = None
    users: int = 0
    """Publishers and commits. It expires once it has had none for long enough."""
    writable: bool = False
    committing: bool = False
    idle_since: float = field(default_factory=time.monotonic)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)


class Stages:
    """The constructor and `close` wait for the disk. The rest runs on the loop.

    `replay` brings live subscribers what a stage holds.
    """

    def __init__(
        self,
        tenants: Tenants,
        disk: DataDir,
        catalogue: Catalogue,
        timeout: float,
        replay: Replay,
    ) -> None:
        self._tenants, self._disk, self._catalogue = tenants, disk, catalogue
        self._timeout, self._replay = timeout, replay
        self._stages: dict[str, _Stage] = {}
        self._writers = weakref.WeakValueDictionary[str, asyncio.Lock]()
        self._timer: asyncio.TimerHandle | None = None
        self._gatherer = Gatherer(tenants, disk, replay)
        self._decisions = Decisions(disk, catalogue, self._gatherer)
        with explained("list the stages"):
            for folder in disk.stages.glob(STAGE_FOLDERS):
                self._recover(folder)

    async def open(self, name: str, link: Link) -> OpenStage:
        """The stage, to write to until `leave`. Only a cluster needs the publisher's `link`."""
        if name not in self._stages and len(self._stages) >= MOST_STAGES:
            raise LogError(TOO_MANY_STAGES)
        stage = self._stages.setdefault(name, _Stage(self._disk.stages / name))
        stage.users += 1
        try:
            async with stage.turn:
                if stage.log is None or not stage.writable:
                    if stage.committing:
                        raise LogError(BEING_COMMITTED)
                    stage.log = await self._disk.wait_for(partial(self._reopen, stage))
                    stage.writable = True
                return OpenStage(name, Keeper([stage.log]))
        except BaseException:
            self._let_go(stage)
            raise

    async def leave(self, name: str, link: Link) -> None:
        """A stage that nobody writes to has no thread and no open file."""
        stage = self._stages[name]
        try:
            await self._seal(stage, unless_users=1)
        finally:
            self._let_go(stage)

    async def apply(self, request: Apply, names: list[str]) -> Ok:
        async with self._turn_of(request.writer):
            try:
                answer = await self._settle(request, mark_of(request), names)
            except Exception:
                self._discard_all_of(request.writer)
                raise
            # Not if the broker is stopping under it: live subscribers may still need the stages.
            self._discard_all_of(request.writer)
            return answer

    async def finish_decided(self) -> None:
        """Applies the batches that an earlier broker has left unfinished."""

        async def finish(writer: str) -> None:
            try:
                async with self._turn_of(writer):
                    await self._decisions.finish(writer)
            except LogError as error:
                _log.error("%s", error)

        async with asyncio.TaskGroup() as group:
            for writer in self._decisions.writers():
                group.create_task(finish(writer))

    def logs(self) -> dict[Path, Log]:
        stages = {each.folder: each.log for each in self._stages.values() if each.log}
        return stages | self._decisions.logs()

    def watch(self) -> None:
        """Expire what is due, and look again when the next stage is."""
        if self._timer:
            self._timer.cancel()
        limit = time.monotonic() - self._timeout
        if old := [
            n for n, each in self._stages.items() if not each.users and each.idle_since < limit
        ]:
            _log.warning("discarded %d stages that nobody committed (stage_timeout)", len(old))
            self._discard(old)
        self._timer = None
        if self._stages:
            self._timer = asyncio.get_running_loop().call_later(self._timeout / 10, self.watch)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._decisions.close()
        for stage in self._stages.values():
            if stage.log:
                stage.log.close()

    def _turn_of(self, writer: str) -> asyncio.Lock:
        return self._writers.setdefault(writer, asyncio.Lock())

    def _last_mark(self, key: int) -> Mark | None:
        """In any log, since a batch that is run again may have other topics."""
        marks = filter(None, (each.log.find_mark(key) for each in self._catalogue.led()))
        return max(marks, key=lambda mark: mark.value, default=None)

    async def _settle(self, request: Apply, mark: Mark, names: list[str]) -> Ok:
        await self._decisions.finish(request.writer)
        if (answer := answer_to_repeat(mark, self._last_mark(mark.key))) is None:
            await self._append(request, mark, names)
        elif not answer.replayed:
            # They are left only if a broker ended before live subscribers had all of them.
            with self._committing(name for name in names if name in self._stages) as stages:
                await self._replay_all(request.tenant, stages)
        return answer or Ok()

    async def _append(self, request: Apply, mark: Mark, names: list[str]) -> None:
        if (name := self._catalogue.keeper_of(request.tenant, request.topic)) is None:
            raise no_log_keeps(request.topic)
        if not all(each in self._stages for each in names):
            raise no_longer_staged(request.batch)
        with self._committing(names) as stages:
            for stage in stages:
                await self._seal(stage)
            logs = tuple(stage.log for stage in stages if stage.log)
            kept, *others = self._catalogue.shards_of(name)
            batch = logs, kept.settings.topics, request.messages, mark
            if not others:
                await self._disk.wait_for(partial(kept.log.commit, *batch))
                await self._replay_all(request.tenant, stages)
                return
            await self._decisions.decide(request.writer, name, await self._gatherer.gather(*batch))
        self._discard_all_of(request.writer)
        await self._decisions.finish(request.writer)

    @contextlib.contextmanager
    def _committing(self, names: Iterable[str]) -> Iterator[list[_Stage]]:
        stages = [self._stages[name] for name in dict.fromkeys(names)]
        with contextlib.ExitStack() as using:
            for stage in stages:
                stage.users += 1
                stage.committing = True
                using.callback(self._let_go, stage)
            yield stages

    async def _replay_all(self, tenant: str, stages: list[_Stage]) -> None:
        for log in filter(None, (stage.log for stage in stages)):
            await self._replay(self._tenants[tenant].router, log, 0)
            log.close()

    async def _seal(self, stage: _Stage, unless_users: int | None = None) -> None:
        async with stage.turn:
            if stage.log and stage.writable and unless_users in (None, stage.users):
                stage.writable = False
                await self._disk.wait_for(stage.log.seal)

    def _let_go(self, stage: _Stage) -> None:
        stage.users -= 1
        stage.idle_since = time.monotonic()
        if self._timer is None:
            self.watch()

    def _discard_all_of(self, writer: str) -> None:
        """Those of attempts that failed go too."""
        self._discard(each for each in self._stages if each.startswith(writer))

    def _discard(self, names: Iterable[str]) -> None:
        for name in list(names):
            if not (stage := self._stages[name]).users:
                del self._stages[name]
                if stage.log:
                    stage.log.close()
                with contextlib.suppress(OSError, LogError):  # The next start finds it again.
                    self._disk.discard(stage.folder)

    def _reopen(self, stage: _Stage) -> Log:
        router = self._tenants[tenant_of_stage(stage.folder.name)].router
        if stage.log:
            stage.log.close()
        with explained("stage messages"):
            return Log(router, make_folder(stage.folder), True, stage=True)

    def _recover(self, folder: Path) -> None:
        stage = self._stages[folder.name] = _Stage(folder)
        try:
            stage.log = self._reopen(stage)
            stage.log.seal()
        except LogError as error:
            _log.warning("a commit of this stage will fail: %s", error)
