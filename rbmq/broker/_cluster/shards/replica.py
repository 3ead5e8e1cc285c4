"""This broker's part in one shard. It plays one role at a time, and etcd says which."""

import asyncio
import logging
from typing import Literal, NamedTuple

from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.copy import Copy
from rbmq.broker._cluster.shards.directory import Key, LogEntry
from rbmq.broker._cluster.shards.election import elect
from rbmq.broker._cluster.shards.follower import Following
from rbmq.broker._cluster.shards.leader import Leader, resign
from rbmq.broker._cluster.shards.messages import Poll, Standing, Term
from rbmq.broker._logs.kept_log import KeptLog
from rbmq.broker._logs.shown_log import ShownLog
from rbmq.broker._waiting import Bell, end_all
from rocketbufs import ConnectionLost, Error

_log = logging.getLogger("rbmq.broker")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
# How long a question waits for this broker to take up the role that it is about.
_PATIENCE = 1.0


class _Role(NamedTuple):
    name: Literal["lead", "follow", "elect", "wait", "leave", "stop"]
    epoch: int = 0


class Replica:
    """Its task ends once it has removed its copy, or has been stopped.

    `before` is that of the replica which last had its folder.
    """

    def __init__(
        self, context: Context, key: Key, id: str, log: LogEntry, before: asyncio.Task[None] | None
    ) -> None:
        self.copy = Copy(context, key, id, log)
        self.leader: Leader | None = None
        self.is_leaving = self._is_stopped = False
        self._context, self._key = context, key
        self._following: Following | None = None
        self._role: _Role | None = None
        self._changed = Bell()
        self.task = asyncio.create_task(self._run(before))

    @property
    def led(self) -> KeptLog | None:
        leader = self.leader
        return leader.kept if leader and leader.is_ready and self._is_in_role() else None

    def note_change(self) -> None:
        directory = self._context.directory
        entry = directory.shard(*self._key)
        if not entry or entry.id != self.copy.id or self._context.membership.id not in entry.copies:
            self.is_leaving = True
        else:
            if self.leader:
                self.leader.note_entry(entry)
            self._apply(directory.logs[self._key[0]])
        self._changed.ring()
        self.copy.changed.ring()

    def stop(self) -> None:
        self._is_stopped = True
        self._changed.ring()

    async def current(self) -> ShownLog | None:
        if self._wanted().name == "lead":
            return await self.serving()
        return await self._following.current() if self._following else None

    async def serving(self) -> KeptLog | None:
        await self._changed.until(lambda: self.led or self._wanted().name != "lead", _PATIENCE)
        leader = self.leader
        is_confirmed = leader and self.led and await leader.confirm()
        return self.led if is_confirmed and leader is self.leader else None

    async def leader_in(self, term: Term) -> Leader:
        def find() -> Leader | None:
            leader = self.leader
            return leader if leader and leader.kept and leader.epoch == term.epoch else None

        if self._wanted() == ("lead", term.epoch):
            await self._changed.until(find, _PATIENCE)
        if (leader := find()) is None or not self._is_in_role():
            raise ConnectionLost("the broker does not lead this shard in that epoch")
        return leader

    async def standing(self, poll: Poll) -> Standing:
        """It answers only once it has stopped following, for good, the epoch that is over."""
        role, copy = _Role("elect", poll.epoch), self.copy
        if self._wanted() == role:
            await self._changed.until(lambda: self._role == role, _PATIENCE)
        if self._role != role or (session := self._context.membership.session) is None:
            raise ConnectionLost("the broker takes no part in that election")
        return Standing(copy.end, copy.is_trusted, copy.health, session)

    def _apply(self, log: LogEntry) -> None:
        if log != self.copy.log_entry:
            self.copy.log_entry = log
            if shown := self.led or (self._following and self._following.shown):
                shown.apply(log.settings)
                shown.once_kept = log.former

    def _is_in_role(self) -> bool:
        return self._role == self._wanted()

    def _wanted(self) -> _Role:
        directory, me = self._context.directory, self._context.membership.id
        if self.is_leaving or (entry := directory.shard(*self._key)) is None:
            return _Role("leave")
        if self._is_stopped:
            return _Role("stop")
        if (leader := directory.leader_of(*self._key)) is None:
            return _Role("elect" if me in entry.in_sync else "wait", entry.epoch)
        if leader != me:
            return _Role("follow", entry.epoch)
        return _Role(
            "lead" if entry.session == self._context.membership.session else "wait", entry.epoch
        )

    async def _run(self, before: asyncio.Task[None] | None) -> None:
        if before:
            await asyncio.wait([before])
        while (role := self._wanted()).name not in ("leave", "stop"):
            if role.name in ("lead", "elect"):
                await self.copy.open()
            self._role = role
            self._changed.ring()
            playing = asyncio.create_task(self._keep_playing(role))
            await self._changed.until(lambda: not self._is_in_role())
            self._role = None
            await end_all([playing])
        try:
            await (self.copy.remove() if role.name == "leave" else self.copy.close())
        except Error as error:
            _log.error("%s", error)

    async def _keep_playing(self, role: _Role) -> None:
        clock, pause, told = asyncio.get_running_loop().time, _FIRST_PAUSE, False
        while self._is_in_role():
            began = clock()
            try:
                await self._play(role)
            except Error as error:
                if pause == _LONGEST_PAUSE and not told:
                    told = True
                    _log.warning("cannot %s %r: %s", role.name, self.copy.place.folder.name, error)
            except Exception:
                _log.exception("failed to %s %r", role.name, self.copy.place.folder.name)
            if clock() - began > self._context.membership.lease:
                pause = _FIRST_PAUSE
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _play(self, role: _Role) -> None:
        context, copy = self._context, self.copy
        if role.name == "elect":
            await elect(context, copy)
        elif role.name == "follow" and (leader := context.directory.leader_of(*self._key)):
            self._following = Following(context, copy, leader)
            try:
                await self._following.run()
            finally:
                self._following = None
        elif role.name == "lead":
            await self._lead(role)
        else:
            await asyncio.Event().wait()

    async def _lead(self, role: _Role) -> None:
        """A copy leads only as it was when it was elected, and once in each epoch."""
        context, copy = self._context, self.copy
        entry = context.directory.shard(*self._key)
        if entry is None or copy.shared is None or copy.health == "broken":
            await resign(context, copy, role.epoch, copy.fault or "its copy is not whole")
            return
        self.leader = Leader(context, copy, copy.shared, entry, self._changed)
        try:
            await self.leader.run()
        finally:
            self.leader = None
