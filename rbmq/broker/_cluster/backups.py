"""Sends an admin one copy of all the cluster's logs, in the form of a lone broker's.

Each leader takes a snapshot of the shards that it leads, and streams it to the broker that the
admin is connected to, which passes the streams on one after another.
"""

import contextlib
from functools import partial

import msgspec

from rbmq._wire.errors import LogError
from rbmq._wire.pieces import STREAM_SIZE, Heading
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._cluster.readers.leaders import Leaders
from rbmq.broker._cluster.shards.directory import HIDDEN, Directory
from rbmq.broker._cluster.shards.messages import Term
from rbmq.broker._cluster.shards.replicas import Replicas
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._logs.backups import Senders, Snapshot, Source
from rbmq.broker._logs.disk import DataDir
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.settings_file import write_settings
from rocketbufs import Closed, ConnectionLost
from rocketbufs._streams import ON_SKIPS, Reader, Writer
from rocketnet._core import Link, Timeout

_BID = 0
# How soon a thread that waits for a leader notices that the admin has gone.
_LOOK_EVERY = 0.25


class TakeSnapshot(msgspec.Struct):
    """Opens a connection to the leader of these shards."""

    terms: list[Term]


class Step(msgspec.Struct):
    """Has a leader take the places, and then the messages. It answers each with the same."""


class _Part:
    """What one leader sends."""

    def __init__(self, wire: Wire, admin: Link) -> None:
        self.wire, self._admin = wire, admin
        self._reader = Reader(wire.link, _BID, STREAM_SIZE, ON_SKIPS)

    def pass_on(self, writer: Writer) -> None:
        while (heading := Heading.read(self._read)).path is not None:
            writer.write(heading.encode() + self._read(heading.size))
        if heading.error is not None:
            raise LogError(f"the broker {self.wire.peer}: {heading.error}")

    def _read(self, size: int) -> bytes:
        while not self._admin.is_over:
            try:
                return self._reader.read(size, _LOOK_EVERY)
            except Timeout:
                continue
            except (Closed, ConnectionLost) as error:
                raise ConnectionLost(f"the broker {self.wire.peer} has gone: {error}") from None
        raise Closed("the admin has gone")


class _Parts(Source):
    def __init__(self) -> None:
        self.all: list[_Part] = []

    def send(self, writer: Writer) -> None:
        for part in self.all:
            part.pass_on(writer)

    def remove(self) -> None:
        for part in self.all:
            part.wire.link.close()


class ClusterBackups:
    """It runs on the loop."""

    def __init__(
        self, disk: DataDir, peers: Peers, directory: Directory, replicas: Replicas
    ) -> None:
        self._disk, self._peers, self._directory = disk, peers, directory
        self._leaders = Leaders(directory, replicas)
        self._to_admins, self._to_brokers = Senders(disk), Senders(disk)
        peers.serve(TakeSnapshot, self._send_own)

    async def start(self, link: Link, bid: int) -> None:
        """Returns once every leader has its snapshot."""
        parts = _Parts()
        await self._to_admins.start(link, bid, parts, partial(self._take_all, parts, link))

    async def _take_all(self, parts: _Parts, admin: Link) -> None:
        """All the places in the cluster come before all the messages, as on a lone broker."""
        try:
            for leader, terms in (await self._terms_by_leader()).items():
                wire = await self._peers.dial(leader, TakeSnapshot(terms))
                with contextlib.ExitStack() as undo:
                    undo.callback(wire.close)
                    parts.all.append(_Part(wire, admin))
                    undo.pop_all()
            for _ in ("places", "messages"):
                for part in parts.all:
                    await part.wire.send(Step())
                for part in parts.all:
                    await part.wire.receive(Step)
        except (Closed, ConnectionLost) as error:
            raise ConnectionLost(f"cannot take a backup now: {error}") from None
        finally:
            for part in parts.all:
                part.wire.detach()

    async def _terms_by_leader(self) -> dict[str, list[Term]]:
        await self._directory.refresh()
        terms: dict[str, list[Term]] = {}
        for key in [key for key in self._directory.all_shards() if not key[0].startswith(HIDDEN)]:
            leadership = await self._leaders.await_leader(key)
            terms.setdefault(leadership.leader, []).append(self._leaders.term(Term, leadership))
        return terms

    # On each leader

    async def _send_own(self, wire: Wire, opening: TakeSnapshot) -> None:
        await wire.receive(Step)  # The peer has subscribed to the stream by then.
        snapshot = Snapshot(self._disk)
        take = partial(self._take_own, wire, opening.terms, snapshot)
        await self._to_brokers.start(wire.link, _BID, snapshot, take)
        await wire.send(Step())
        await wire.closed()

    async def _take_own(self, wire: Wire, terms: list[Term], snapshot: Snapshot) -> None:
        with contextlib.ExitStack() as pins:
            logs = []
            for term in terms:
                logs.append(kept := await self._leaders.led_in(term))
                kept.log.pin()
                pins.callback(kept.log.unpin)
            await snapshot.take_places(logs)
            await wire.send(Step())
            await wire.receive(Step)
            self._check_led(logs)
            await snapshot.take_messages(logs)
            self._check_led(logs)
        await self._disk.wait_for(partial(_make_lone, snapshot, logs))

    def _check_led(self, logs: list[KeptLog]) -> None:
        for kept in logs:
            if not self._leaders.leads(kept):
                raise ConnectionLost(f"the log {kept.name!r} has just changed its leader")


def _make_lone(snapshot: Snapshot, logs: list[KeptLog]) -> None:
    """Without its id in this cluster, which would mark it as a copy."""
    for kept in logs:
        write_settings(snapshot.place_of(kept.folder), kept.settings)
