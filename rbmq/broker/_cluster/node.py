"""A broker's part in a cluster. To the server, it stands where a lone broker's `Storage` does."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rbmq._wire.protocol import Hello, Members
from rbmq.broker._client import Client, Guest
from rbmq.broker._cluster.adoption import find_brought
from rbmq.broker._cluster.backups import ClusterBackups
from rbmq.broker._cluster.blocking import in_thread
from rbmq.broker._cluster.exile import Exile
from rbmq.broker._cluster.live import Crossing
from rbmq.broker._cluster.logs import COPIES, ClusterLogs
from rbmq.broker._cluster.members import remove_broker, status_of
from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._cluster.readers.readers import Readers
from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.directory import Directory
from rbmq.broker._cluster.shards.placement import Planner
from rbmq.broker._cluster.shards.replicas import Replicas
from rbmq.broker._cluster.shards.routes import Routes
from rbmq.broker._cluster.staging import Staging
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._inlets import Inlets
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.logs import check_configured
from rbmq.broker._logs.queues.group import Surroundings
from rbmq.broker._roll_call import RollCall
from rbmq.broker._sessions import Sessions
from rbmq.broker._settings import settings_of
from rbmq.broker._tenants import Tenants
from rocketbufs import Config, ConfigError, Connection

_HANDOVER_TIME = 2.0


class Host(NamedTuple):
    """What a node needs of its server. `adopt` takes a connection as that of a client."""

    tenants: Tenants
    dispatcher: LoopDispatcher
    inlets: Inlets
    sessions: Sessions
    roll_call: RollCall
    clients: Callable[[], Iterable[Client]]
    adopt: Callable[[Connection], None]
    guests: Callable[[], Iterable[Guest]]
    """The clients, and the NATS clients too."""


class Node:
    """It has its parts once `join` has returned. `close` may follow at any stage."""

    def __init__(self, config: Config, host: Host) -> None:
        if (data_dir := settings_of(config).data_dir) is None:
            raise ConfigError(
                "a broker in a cluster needs a data directory, which is its identity; "
                "set data_dir under [broker], or pass --data-dir"
            )
        self.peers: Peers | None = None
        self._config, self._host, self._data_dir = config, host, data_dir
        self._configured = check_configured(settings_of(config).logs)
        self._membership = Membership(config, Path(data_dir))
        self._exile: Exile | None = None
        self._closing = contextlib.AsyncExitStack()

    @property
    def refusal(self) -> str | None:
        """Why clients are to go to another broker."""
        return self._exile.reason if self._exile else "the broker is joining its cluster"

    def refusal_of(self, hello: Hello) -> str | None:
        return self.refusal or self.crossing.reason_to_send_back(hello)

    @property
    def addresses(self) -> tuple[str, ...]:
        members = self._membership.members.values()
        return tuple(sorted({each.address for each in members if not each.removed}))

    @property
    def usual_copies(self) -> int:
        """As many as a log has by default, or as there are brokers."""
        return min(COPIES, len(self.addresses))

    def nats_addresses(self, only_others: bool) -> list[str]:
        members, own = self._membership.members, self._membership.id
        chosen = (members[id] for id in members if not (only_others and id == own))
        return sorted({each.nats for each in chosen if each.nats and not each.removed})

    def on_members(self, listener: Callable[[], None]) -> None:
        self._membership.members.on_change(lambda _: listener())

    async def join(self, listening_on: str, nats: str | None) -> None:
        """All that can refuse this broker comes before it changes anything."""
        membership, later = self._membership, self._closing
        later.push_async_callback(membership.leave)
        await membership.check()
        disk = await in_thread(partial(DataDir, self._data_dir), "rbmq-disk", DataDir.close)
        later.callback(disk.close)
        context = self._assemble(disk)
        brought = await disk.wait_for(partial(find_brought, context, self.logs))
        for name, settings in self._configured.items():
            self.logs.check_declared(name, settings, {b.name: b.log.settings for b in brought})
        await membership.join(listening_on, nats)
        for each in brought:
            await self.logs.adopt(*each)
        for name, settings in self._configured.items():
            await self.logs.declare(name, settings)
        self._exile = Exile(membership, context.peers, self._host.guests)
        for part in (self._routes, self._replicas, Planner(self._directory), self._exile):
            part.start()
            later.push_async_callback(part.close)
        self.stages.start()
        later.push_async_callback(self.stages.close)
        later.callback(self.readers.close)
        self.crossing.start(self._host.inlets, self._host.sessions, self._host.roll_call)
        later.push_async_callback(self.crossing.close)
        membership.members.on_change(self._tell_members)

    async def hand_over(self) -> None:
        """Has the others lead, and no longer wait for this broker's copies."""
        await self._membership.begin_stopping()
        await self._replicas.hand_over(_HANDOVER_TIME)

    async def close(self) -> None:
        """Once nothing is routed any more."""
        await self._closing.aclose()

    async def status(self) -> dict[str, Any]:
        await self._directory.refresh()
        return status_of(self._directory)

    async def remove_broker(self, id: str) -> None:
        await remove_broker(self._directory, id)

    def stats(self) -> dict[str, Any]:
        return status_of(self._directory) | {
            "id": self._membership.id,
            "etcd_reachable": self._membership.registry.is_reachable,
            "bytes_fed": self._replicas.bytes_fed,
            "messages_crossed": sum(each.router.messages_crossed for each in self._host.tenants),
        }

    def faults(self) -> list[str]:
        return [*filter(None, [self.refusal]), *self._replicas.faults()]

    def _assemble(self, disk: DataDir) -> Context:
        config, membership = self._config, self._membership
        tenants, dispatcher, inlets, _, _, clients, adopt, _ = self._host
        self.peers = peers = Peers(config, membership, dispatcher)
        self._closing.push_async_callback(peers.close)
        self._directory = directory = Directory(membership, peers)
        surroundings = Surroundings(tenants, dispatcher, settings_of(config).resume_within)
        context = Context(surroundings, disk, membership, peers, directory)
        # First, so that a leader finds its shard's courier.
        self._routes = Routes(context, clients)
        self._replicas = replicas = Replicas(context)
        self.logs = logs = ClusterLogs(context, replicas, self._routes, self._configured)
        self.readers = Readers(dispatcher, peers, directory, replicas, adopt)
        self.backups = ClusterBackups(disk, peers, directory, replicas)
        self.crossing = Crossing(tenants, dispatcher, membership, peers, config)
        self.stages = Staging(
            config, tenants, dispatcher, disk, inlets, peers, directory, replicas, logs
        )
        return context

    def _tell_members(self, _: str) -> None:
        news = Members(self.addresses)
        for client in self._host.guests():
            if not (isinstance(client, Client) and client.is_relayed):
                client.tell(news)
