"""The logs that batches are for."""

import asyncio
from typing import NamedTuple

from rbmq.broker._cluster.logs import ClusterLogs
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._cluster.shards.directory import Directory
from rbmq.broker._cluster.shards.replicas import Replicas
from rbmq.broker._cluster.staging.questions import FindWriter, WriterFound
from rbmq.broker._logs.batches import no_log_keeps
from rbmq.broker._logs.log import Mark
from rbmq.broker._tenants import split_name
from rocketbufs import Error


class Target(NamedTuple):
    name: str
    id: str
    topics: tuple[str, ...]


class Targets:
    def __init__(
        self, peers: Peers, directory: Directory, replicas: Replicas, logs: ClusterLogs
    ) -> None:
        self._directory, self._replicas, self._logs = directory, replicas, logs
        peers.answer(FindWriter, self._on_find)

    def keeper_of(self, tenant: str, topic: str) -> Target:
        if (name := self._logs.keeper_of(tenant, topic)) is None:
            raise no_log_keeps(topic)
        log = self._directory.logs[name]
        return Target(name, log.id, log.settings.topics)

    def exists(self, name: str, id: str) -> bool:
        return (log := self._directory.logs.get(name)) is not None and log.id == id

    async def find_mark(self, key: int, tenant: str, topic: str) -> Mark | None:
        """A writer's last batch on a lone broker, whose logs the cluster has taken over.

        Only the log that keeps `topic` has to answer: a batch can be repeated in no other.
        """
        needed = self._logs.keeper_of(tenant, topic)

        async def ask(name: str) -> Mark | None:
            question = FindWriter(name, key)
            try:
                found: WriterFound = await self._directory.ask_leader(
                    name, 0, question, WriterFound
                )
            except Error:
                if name == needed:
                    raise
                return None
            return found.mark

        names = [name for name in self._logs.settings if split_name(name)[0] == tenant]
        marks = await asyncio.gather(*map(ask, names))
        return max(filter(None, marks), key=lambda mark: mark.value, default=None)

    async def _on_find(self, question: FindWriter) -> WriterFound:
        kept = await self._replicas.serving(question.log, 0)
        return WriterFound(kept.log.find_mark(question.key))
