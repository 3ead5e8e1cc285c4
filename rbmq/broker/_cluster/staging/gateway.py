"""What every broker does for the stage publishers and the writers that connect to it."""

import asyncio
import contextlib
import logging
import os
import time
from typing import TypeVar

from msgspec import Struct

from rbmq._wire.admin_requests import Apply
from rbmq._wire.errors import LogError
from rbmq._wire.protocol import Ok
from rbmq.broker._client import OpenStage
from rbmq.broker._cluster.logs import ClusterLogs
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._cluster.shards.directory import Directory
from rbmq.broker._cluster.shards.replicas import Replicas
from rbmq.broker._cluster.staging.coordinator import DEPOSED, Coordinator
from rbmq.broker._cluster.staging.questions import (
    REPORT_EVERY,
    STAGES_LOG,
    CommitOutcome,
    CommitStages,
    EnterStage,
    ReportStages,
    StageEntered,
    StagesRefused,
)
from rbmq.broker._cluster.staging.targets import Targets
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._inlets import Inlets
from rbmq.broker._logs.batches import STAGE_FOLDERS, Gatherer
from rbmq.broker._logs.decisions import decided_folders
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._settings import settings_of
from rbmq.broker._tenants import Tenants
from rocketbufs import Config, ConnectionLost, Error
from rocketnet._core import Link, Timeout

_T = TypeVar("_T")
_log = logging.getLogger("rbmq.broker")
# A refusal fails a query, so a request outwaits any failover.
_PATIENCE = 60.0


class Staging:
    """It has the interface of a lone broker's `Stages`, and runs on the loop."""

    def __init__(
        self,
        config: Config,
        tenants: Tenants,
        dispatcher: LoopDispatcher,
        disk: DataDir,
        inlets: Inlets,
        peers: Peers,
        directory: Directory,
        replicas: Replicas,
        logs: ClusterLogs,
    ) -> None:
        if decided_folders(disk):
            raise LogError(
                f"{disk.stages} has an exactly-once batch that is not yet whole in its log; "
                "start the broker once without [cluster], which finishes that, and then with it"
            )
        self._settings, self._disk = settings_of(config), disk
        self._tenants, self._directory, self._logs = tenants, directory, logs
        self._gatherer = Gatherer(tenants, disk, inlets.replay)
        self._targets = Targets(peers, directory, replicas, logs)
        self._id = os.urandom(8).hex()
        self._used: dict[Link, str] = {}
        self._left: list[str] = []
        self._has_news = asyncio.Event()
        self._reporter: asyncio.Task[None] | None = None
        self._coordinator: Coordinator | None = None
        self._is_closed = False
        peers.answer(EnterStage, self._on_enter)
        peers.answer(ReportStages, self._on_report)
        peers.answer(CommitStages, self._on_commit)
        replicas.on_lead(self._on_lead)

    def start(self) -> None:
        self._reporter = asyncio.create_task(self._keep_reporting())
        with contextlib.suppress(OSError, LogError):  # The next start finds them again.
            if folders := list(self._disk.stages.glob(STAGE_FOLDERS)):
                _log.warning("discarded %d stages from before the cluster", len(folders))
            for folder in folders:
                self._disk.discard(folder)

    async def open(self, name: str, link: Link) -> OpenStage:
        """The stage, to write to until `leave`."""
        entered = await self._ask(EnterStage(name, self._id), StageEntered)
        stage = OpenStage(name, self._logs.keeper(STAGES_LOG), entered.key)
        self._used[link] = name
        self._has_news.set()
        return stage

    async def leave(self, name: str, link: Link) -> None:
        del self._used[link]
        self._left.append(name)
        self._has_news.set()

    async def apply(self, request: Apply, names: list[str]) -> Ok:
        question = CommitStages(request, names)
        try:
            while (answer := (await self._ask(question, CommitOutcome)).answer) is None:
                pass
        except ConnectionLost as error:
            raise ConnectionLost(
                f"cannot tell whether batch {request.batch} is committed: {error}; restart the "
                "query once the cluster is back, which neither loses nor repeats the batch"
            ) from None
        return answer

    async def close(self) -> None:
        self._is_closed = True
        tasks = [self._reporter] if self._reporter else []
        if self._coordinator:
            self._coordinator.close()
            tasks += self._coordinator.tasks
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, question: Struct, answer_kind: type[_T]) -> _T:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                if STAGES_LOG not in self._directory.logs:
                    await self._logs.ensure_hidden(STAGES_LOG, 1)
                answer: _T = await self._directory.ask_leader(STAGES_LOG, 0, question, answer_kind)
                return answer
            except (ConnectionLost, Timeout) as error:
                if time.monotonic() > deadline:
                    raise ConnectionLost(str(error)) from None
            await asyncio.sleep(REPORT_EVERY)

    async def _keep_reporting(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REPORT_EVERY if self._used else None):
                    await self._has_news.wait()
            self._has_news.clear()
            with contextlib.suppress(Error):  # The leader takes silence for a stage that is left.
                await self._report()

    async def _report(self) -> None:
        left, self._left = self._left, []
        report = ReportStages(self._id, list(self._used.values()), left)
        refused = await self._directory.ask_leader(STAGES_LOG, 0, report, StagesRefused)
        for link, name in self._used.items():
            if reason := refused.reasons.get(name):
                link.close(reason)  # The answer to its next hello is the error.

    # As the leader

    def _on_lead(self, kept: KeptLog) -> None:
        if kept.name == STAGES_LOG and not self._is_closed:
            self._coordinator = Coordinator(
                kept, self._disk, self._gatherer, self._targets, self._settings, self._tenants
            )
            kept.on_close(self._coordinator.close)

    def _leading(self) -> Coordinator:
        if self._coordinator is None:
            raise ConnectionLost(DEPOSED)
        return self._coordinator

    async def _on_enter(self, question: EnterStage) -> StageEntered:
        return StageEntered(await self._leading().enter(question.name, question.gateway))

    async def _on_report(self, report: ReportStages) -> StagesRefused:
        return StagesRefused(await self._leading().hear(report))

    async def _on_commit(self, question: CommitStages) -> CommitOutcome:
        return CommitOutcome(await self._leading().commit(question.request, question.names))
