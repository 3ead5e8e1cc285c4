"""A leader's followers: whom it waits for, and who is to leave or join the in-sync set.

It waits for a follower from before that is in the set in etcd until after it has left. So every
member of the set has all that is committed.
"""

import asyncio
import contextlib
import logging
from dataclasses import dataclass

from msgspec.structs import replace

from rbmq.broker._cluster.shards.context import Context
from rbmq.broker._cluster.shards.copy import Copy
from rbmq.broker._cluster.shards.copying import Feed, Shared
from rbmq.broker._cluster.shards.directory import ShardEntry
from rbmq.broker._cluster.shards.journal import SharedJournal
from rbmq.broker._cluster.shards.messages import STREAM, Applied, GoesOn, Start
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._waiting import end_all
from rocketbufs import Error

_log = logging.getLogger("rbmq.broker")


@dataclass
class Follower:
    feed: Feed
    since: float
    """When it came, or was first expected."""
    stirred_at: float
    """When it last had everything, or was seen to get more."""
    wire: Wire | None = None
    has_left: bool = False
    is_sound: bool = False
    applied: int = -1
    """How many of the journal's changes it has."""
    progress: tuple[int, int] = (0, -1)
    near: int = 0
    """The leader's end at the last look. One that has got there is keeping up."""
    goal: tuple[int, int] | None = None
    """For a joiner that is waited for: the offset and the change with which it has everything."""


class Followers:
    def __init__(self, context: Context, copy: Copy, shared: Shared, entry: ShardEntry) -> None:
        self.journal = SharedJournal(context.disk, copy, self._have_applied)
        self.entry = entry
        self._context, self._copy, self._shared = context, copy, shared
        self._me, self._lease = context.membership.id, context.membership.lease
        self._clock = asyncio.get_running_loop().time
        self._start = copy.end
        """Earlier leaders may have committed up to here."""
        self._by_id: dict[str, Follower] = {}
        self._proposed: set[str] = set()
        """Joiners that a swap of unknown outcome may yet put in the set."""
        self.note_entry(entry)

    @property
    def bytes_fed(self) -> int:
        return sum(each.feed.stats().bytes for each in self._by_id.values())

    @property
    def has_joiner(self) -> bool:
        return any(each.wire and id not in self.entry.in_sync for id, each in self._by_id.items())

    @property
    def has_company(self) -> bool:
        return any(each.wire and not self._is_silent(each) for each in self._by_id.values())

    def healthy(self) -> dict[str, Follower]:
        """The members of the set that are there, and keep up."""
        return {
            id: each
            for id, each in self._by_id.items()
            if id in self.entry.in_sync and each.wire and not self._is_failing(id)
        }

    def note_entry(self, entry: ShardEntry) -> None:
        self.entry = entry
        self._shared.set_quorate(False)
        for id in self._members() - self._by_id.keys():
            feed = Feed(self._shared.log, None, STREAM, 0, True)
            self._by_id[id] = Follower(feed, self._clock(), self._clock())
        for id, each in list(self._by_id.items()):
            if id in entry.in_sync or id not in entry.copies or not each.wire:
                each.goal = None
            each.feed.set_counts(self._counts(id))
            if not self._counts(id) and (id not in entry.copies or not each.wire):
                self._let_go(self._by_id.pop(id))
        self._shared.set_quorate(len(entry.in_sync) >= entry.needed)
        self.journal.changed.ring()

    async def serve(self, wire: Wire, start: Start) -> None:
        """Until the wire ends. What the follower said on an earlier one no longer counts."""
        id, now = wire.peer, self._clock()
        feed = Feed(self._shared.log, wire.link, STREAM, start.end, id in self._members())
        follower = Follower(feed, now, now, wire, is_sound=start.is_sound, near=self._end())
        before, self._by_id[id] = self._by_id.get(id), follower
        if before:
            self._let_go(before)
        self._copy.changed.ring()
        sending = asyncio.create_task(self.journal.send_to(wire))
        sending.add_done_callback(lambda _: wire.close("the leader cannot send its databases"))
        try:
            while True:
                follower.applied = (await wire.receive(Applied)).count
                self.journal.changed.ring()
        finally:
            follower.wire, follower.has_left = None, True
            self._copy.changed.ring()
            await end_all([sending])

    async def review(self) -> None:
        """Changes the set in etcd, if that is due."""
        self._look()
        self.note_entry(entry := self.entry)
        joined = [id for id, each in self._by_id.items() if self._has_joined(each)]
        in_sync = [*entry.in_sync, *joined]
        # A leader that has lost everybody may be the one that is cut off.
        if len(rest := [id for id in in_sync if not self._is_failing(id)]) >= entry.needed:
            in_sync = rest
        if set(in_sync) == set(entry.in_sync) and not self._proposed:
            return
        wanted = self._copy.log_entry.settings.copies or 1
        needed = max(entry.needed, min(2, wanted, len(in_sync)))
        self._proposed.update(joined)
        after = replace(entry, in_sync=tuple(in_sync), needed=needed)
        if await self._context.directory.swap(self._copy.key, entry, after):
            for id in set(entry.in_sync) - set(in_sync):
                _log.warning(
                    "the broker %s is out of sync with %r", id, self._copy.place.folder.name
                )
        # Won or lost, the entry has changed, and no earlier swap can take effect any more.
        self._proposed.clear()

    async def agree(self) -> bool:
        """Whether no other broker had been elected before the call. Only a member can have been."""
        question = self._context.term(GoesOn, self._copy.key)

        async def ask(id: str) -> bool:
            with contextlib.suppress(Error):
                return await self._context.peers.ask(id, question, bool, self._lease)
            return False

        return all(await asyncio.gather(*map(ask, self._members())))

    def close(self) -> None:
        self._shared.set_quorate(False)
        self.journal.end()
        while self._by_id:
            self._let_go(self._by_id.popitem()[1])

    def _end(self) -> int:
        return self._shared.log.stats().synced_offset

    def _committed(self) -> int:
        return self._shared.stats().committed or 0

    def _members(self) -> set[str]:
        return {*self.entry.in_sync, *self._proposed} - {self._me}

    def _counts(self, id: str) -> bool:
        return id in self._members() or self._by_id[id].goal is not None

    def _have_applied(self, count: int) -> bool:
        is_quorate = len(self.entry.in_sync) >= self.entry.needed
        return is_quorate and all(
            each.applied >= count for id, each in self._by_id.items() if self._counts(id)
        )

    def _look(self) -> None:
        end, now = self._end(), self._clock()
        for id, each in self._by_id.items():
            progress = each.feed.stats().synced, each.applied
            if progress != each.progress or progress == (end, self.journal.count):
                each.progress, each.stirred_at = progress, now
            is_near = each.wire and each.applied >= 0 and progress[0] >= each.near
            if self._is_failing(id):
                each.goal = None
            elif is_near and not self._counts(id) and id in self.entry.copies:
                each.feed.set_counts(True)
                each.goal = max(self._start, self._committed()), self.journal.count
            each.near = end

    def _has_joined(self, follower: Follower) -> bool:
        offset, count = follower.goal or (None, 0)
        return (
            offset is not None
            and follower.feed.stats().synced >= offset
            and follower.applied >= count
        )

    def _is_failing(self, id: str) -> bool:
        if id == self._me:
            return False
        follower = self._by_id[id]
        if follower.has_left or not self._context.directory.membership.is_working(id):
            return True
        # One that has come back short would hold everything up until it had caught up.
        committed = self._committed()
        if follower.wire and id in self.entry.in_sync and follower.feed.stats().synced < committed:
            return True
        return self._is_silent(follower)

    def _is_silent(self, follower: Follower) -> bool:
        return self._clock() - follower.stirred_at > self._lease

    def _let_go(self, follower: Follower) -> None:
        self._context.bytes_fed += follower.feed.stats().bytes
        follower.feed.close()
        if follower.wire:
            follower.wire.close("the leader has let this follower go")
