"""The peers that keep messages on disk: Redis Streams and NATS JetStream."""

import asyncio
import contextlib
import re
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import chain, repeat
from pathlib import Path
from typing import Any, TypeAlias

import uvloop
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError
from nats.js.api import StorageType, StreamInfo

from benchmarks.systems import nats, redis
from benchmarks.systems.peer import Peer, program_version, run_server
from examples.local_cluster import free_ports
from rbmq._bench.processes import RunFailed
from rbmq._bench.system import Server, System

Bursts: TypeAlias = Iterable[Sequence[bytes]]

# Rewriting the file would take time from the appends.
_REDIS_SETTINGS = """
bind 127.0.0.1
port {port}
save ""
appendonly yes
auto-aof-rewrite-percentage 0
appendfsync """
_NATS_SETTINGS = """
listen: "127.0.0.1:{port}"
jetstream: {{store_dir: "."%s}}
"""
_NATS_CLUSTER = """
server_name: "%s"
cluster: {{name: bench, listen: "127.0.0.1:%d", routes: [%s]}}
"""
_SECONDS_TO_ELECT = 60
_NATS_SYNCS_ALWAYS_FROM = (2, 10)
_MOST_UNACKNOWLEDGED = 4000


class Keeper(Peer):
    """A peer with one stream on disk. If `synced`, it acknowledges only after a sync, as we do."""

    def __init__(self, name: str, synced: bool) -> None:
        self.name, self.synced = name, synced

    @abstractmethod
    def serve_on(self, folder: Path) -> AbstractContextManager[Server]:
        """Run a fresh broker that keeps its data in the folder."""

    @abstractmethod
    def append(self, address: str, bursts: Bursts) -> None:
        """Connect; publish the payloads of each burst; await all acknowledgements."""

    @abstractmethod
    def stored(self, address: str) -> int:
        """How many messages the broker says it has."""


class RedisStreams(Keeper, redis.Redis):
    """Sends a burst before it reads the last one's replies: `pipeline()` leaves the server idle."""

    def version(self) -> str:
        sync = "always: syncs before it answers" if self.synced else "no: never syncs"
        return f"{self.name}: {redis.Redis.version(self)}; appendfsync {sync}"

    def serve_on(self, folder: Path) -> AbstractContextManager[Server]:
        settings = _REDIS_SETTINGS + ("always" if self.synced else "no")
        return run_server("redis-server", settings, parent=folder)

    def append(self, address: str, bursts: Bursts) -> None:
        client = redis.connect(address)
        connection: Any = client.connection
        owed = 0
        for burst in chain(bursts, [()]):
            commands = [("XADD", b"data", b"*", b"d", payload) for payload in burst]
            connection.send_packed_command(connection.pack_commands(commands))
            for _ in repeat(None, owed):
                connection.read_response()
            owed = len(burst)

    def stored(self, address: str) -> int:
        with redis.connect(address) as client:
            return int(client.xlen(b"data"))


class JetStream(Keeper, nats.Nats):
    """Acknowledgements go to one callback: `publish_async` makes a future and an inbox for each."""

    replicas = 1

    def version(self) -> str:
        sync = "answers without a sync, which follows on a timer"
        if self.synced:
            sync = "sync_interval always: syncs before it answers"
        elif not _nats_can_sync():
            sync += " (this release has no other setting)"
        return f"{self.name}: {nats.Nats.version(self)}; file storage, {sync}"

    def serve_on(self, folder: Path) -> AbstractContextManager[Server]:
        return self._run_server(folder)

    def append(self, address: str, bursts: Bursts) -> None:
        uvloop.run(self._append(address, bursts))

    def stored(self, address: str) -> int:
        return uvloop.run(self._stored(address))

    def _run_server(self, folder: Path, more: str = "") -> AbstractContextManager[Server]:
        sync = ", sync_interval: always" if self.synced else ""
        return run_server("nats-server", _NATS_SETTINGS % sync + more, "--config", parent=folder)

    async def _add_stream(self, client: Client, timeout: float = 5) -> StreamInfo:
        return await client.jetstream(timeout=timeout).add_stream(
            name="data", storage=StorageType.FILE, num_replicas=self.replicas
        )

    async def _append(self, address: str, bursts: Bursts) -> None:
        pending, allowed, room = 0, _MOST_UNACKNOWLEDGED, asyncio.Event()

        async def acknowledged(_: Msg) -> None:
            nonlocal pending
            pending -= 1
            if pending == allowed:
                room.set()

        async def wait_for_room() -> None:
            await asyncio.sleep(0)  # Lets the client's writer task run.
            if pending > allowed:
                room.clear()
                await room.wait()

        client = await nats.connect(address)
        await self._add_stream(client)
        await nats.listen(client, "ack", acknowledged)
        for burst in bursts:
            pending += len(burst)
            for payload in burst:
                await client.publish("data", payload, "ack")
            await wait_for_room()
        allowed = 0
        await wait_for_room()
        await client.close()

    async def _stored(self, address: str) -> int:
        client = await nats.connect(address)
        info = await client.jetstream().stream_info("data")
        await client.close()
        return info.state.messages


class ReplicatedJetStream(JetStream):
    """Three servers, each with a replica. The address is that of the stream's leader."""

    replicas = 3

    def version(self) -> str:
        return f"{super().version()}; {self.replicas} replicas"

    @contextlib.contextmanager
    def serve_on(self, folder: Path) -> Iterator[Server]:
        ports = free_ports("127.0.0.1", self.replicas)
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
        with contextlib.ExitStack() as stack:
            servers = {}
            for port in ports:
                settings = _NATS_CLUSTER % (name := f"n{port}", port, routes)
                servers[name] = stack.enter_context(self._run_server(folder, settings))
            yield servers[uvloop.run(self._leader(servers[name].address))]

    async def _leader(self, address: str) -> str:
        """The servers first elect one of them, and until then they refuse or ignore requests."""
        client, deadline = await nats.connect(address), time.monotonic() + _SECONDS_TO_ELECT
        try:
            while time.monotonic() < deadline:
                with contextlib.suppress(NatsError):
                    await self._add_stream(client, timeout=0.5)
                    cluster = (await client.jetstream().stream_info("data")).cluster
                    if cluster and cluster.leader:
                        current = [each for each in cluster.replicas or () if each.current]
                        if len(current) == self.replicas - 1:
                            return cluster.leader
                await asyncio.sleep(0.05)
        finally:
            await client.close()
        raise RunFailed(f"the stream had no three replicas within {_SECONDS_TO_ELECT} s")


def replicated_for(system: System) -> list[System]:
    """NATS in each way in which it keeps three replicas. Others stay."""
    return [
        ReplicatedJetStream(each.name, each.synced) if isinstance(each, JetStream) else each
        for each in (keepers_for(system) if isinstance(system, nats.Nats) else [system])
    ]


def keepers_for(system: System) -> list[System]:
    """Redis or NATS at its fastest that writes to disk, and syncing if it can. Others stay."""
    if isinstance(system, redis.Redis):
        return [RedisStreams("redis unsynced", False), RedisStreams("redis synced", True)]
    if isinstance(system, nats.Nats):
        synced = [JetStream("nats synced", True)] if _nats_can_sync() else []
        return [JetStream("nats unsynced", False), *synced]
    return [system]


def _nats_can_sync() -> bool:
    release = re.findall(r"\d+", program_version("nats-server"))
    return tuple(map(int, release[:2])) >= _NATS_SYNCS_ALWAYS_FROM
