"""The broker's inlets: telling publishers who holds them, and what outlasts a connection."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rbmq._wire.errors import LogError
from rbmq._wire.protocol import Held, Open
from rbmq.broker._access.limits import check_buffers
from rbmq.broker._client import Client, Guest
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._logs.log import Log
from rbmq.broker._router import Router
from rbmq.broker._routing import Inlet, InletStats
from rbmq.broker._tenants import Tenant
from rocketbufs._streams import GROWS, SHRINKS

_log = logging.getLogger("rbmq.broker")
_WARN_AFTER = 5.0
_WARN_AGAIN_AFTER = 60.0
# The inlets of a tenant's clients that have gone keep at most one such part of its memory.
_ORPHANS_PART = 8
_MOST_ORPHANS = 4096
_MOST_REMEMBERED = 65536


@dataclass
class _Entry:
    client: Guest
    inlet: Inlet
    bid: int
    size: int
    may_be_held: bool
    timer: asyncio.TimerHandle | None = None
    elder: int | None = None
    """The token of the stream's last inlet, while subscribers have yet to get some of that."""


class _Orphans:
    """The memory that each of some inlets had when its client went, by token, oldest first."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self.total = 0

    def add(self, token: int, size: int) -> None:
        self.sizes[token] = size
        self.total += size

    def discard(self, token: int) -> None:
        self.total -= self.sizes.pop(token, 0)


class Inlets:
    """`name_of` names the subscriber with an id, and `on_held` hears that some inlet is held."""

    def __init__(
        self,
        dispatcher: LoopDispatcher,
        name_of: Callable[[int], str | None],
        on_held: Callable[[], None],
        peer_timeout: float,
    ) -> None:
        self._dispatcher = dispatcher
        self._name_of_client = name_of
        self.on_held = on_held
        self.on_flow: Callable[[], None] = lambda: None
        """Hears that routing is no longer held."""
        self.trunks: set[Inlet] = set()
        """Those from other brokers, which belong to whoever adds them."""
        self.names_abroad: dict[int, str] = {}
        """Whom each trunk to another broker stands for, by its id."""
        self._peer_timeout = peer_timeout
        # For each inlet that lacks the rest of a large record: how far it has got, and when.
        self._starved: dict[int, tuple[int, float]] = {}
        self._next_look = 0.0
        self._entries: dict[int, _Entry] = {}
        self._tokens: dict[tuple[str, int], int] = {}
        self._orphans: defaultdict[Tenant, _Orphans] = defaultdict(_Orphans)
        # How far each stream that has no inlet now was safe, and routed, oldest first.
        self._progress: dict[tuple[str, int], tuple[int, int]] = {}
        self._replays: set[Inlet] = set()
        self._stopped = False
        self._holds: set[str] = set()
        self._flowing = asyncio.Event()
        self._flowing.set()

    def open(self, client: Client, request: Open) -> int:
        """Returns the position to send from, so that nothing is routed twice or left unsynced."""
        check_buffers(client, request)
        key = client.identity, request.bid
        elder = self._tokens.get(key)
        if elder is not None and not self._entries[elder].client.user.is_same(client.user):
            self._remove(elder)  # A reload has changed whose the client is.
            elder = None
        if elder is not None and self._entries[elder].client is not client:
            safe, routed, elder = self._succeed(elder, client)
        else:
            (safe, routed), elder = self._progress.get(key, (0, 0)), None
        base = max(request.position, safe)
        inlet = Inlet.of_client(
            client.tenant.router,
            client.link,
            request.bid,
            request.size,
            GROWS * request.grows + SHRINKS * request.shrinks,
            client.sender,
            (client.key_of_stream(request.bid), base, max(0, routed - base)),
            client.stage and client.stage.keeper,
            client.may_send.permit,
            client.user.publish.permit,
            request.urgent,
        )
        self._progress.pop(key, None)
        # Returned messages wait for a member by themselves, and a stage has no audience.
        may_be_held = not (client.stage or request.returns)
        entry = _Entry(client, inlet, request.bid, request.size, may_be_held, elder=elder)
        self._tokens[key] = self._enter(entry)
        return base

    def add(self, client: Guest, inlet: Inlet, size: int) -> None:
        """For a new one whose client never resumes."""
        self._enter(_Entry(client, inlet, 0, size, may_be_held=True))

    def _enter(self, entry: _Entry) -> int:
        token = self._dispatcher.add(self._watch)
        self._entries[token] = entry
        entry.client.inlets[token], entry.client.buffer_sizes[token] = entry.inlet, entry.size
        entry.inlet.bind(self._dispatcher.mailbox, token)
        if self._stopped:
            entry.inlet.stop()
        self._pace(entry)
        return token

    def _succeed(self, token: int, client: Client) -> tuple[int, int, int | None]:
        """Ends a stream's last inlet. Returns how far that came, and the inlet to wait for.

        The new one must not acknowledge what the old has yet to deliver, or the client would forget
        messages that a crash could still lose.
        """
        entry = self._entries[token]
        safe, routed = entry.inlet.retire()
        if entry.elder in self._entries:
            elder = entry.elder
            self._remove(token)
        else:
            elder = token
        entry = self._entries[elder]
        self._orphans[entry.client.tenant].discard(elder)
        client.inlets[elder] = entry.client.inlets.pop(elder)
        entry.client = client
        return safe, routed, elder

    @property
    def is_flowing(self) -> bool:
        return self._flowing.is_set()

    def name_of(self, outlet: int) -> str | None:
        return self.names_abroad.get(outlet) or self._name_of_client(outlet)

    def hold(self, held: bool, awaited: str = "clients") -> None:
        """While they are held for anybody, nothing from a client is routed."""
        (self._holds.add if held else self._holds.discard)(awaited)
        (self._flowing.clear if self._holds else self._flowing.set)()
        for entry in self._entries.values():
            self._pace(entry)
        if not self._holds:
            self.on_flow()

    def _pace(self, entry: _Entry) -> None:
        entry.inlet.pause(self._is_held(entry) or entry.elder in self._entries)

    def _is_held(self, entry: _Entry) -> bool:
        return entry.may_be_held and not self._flowing.is_set()

    async def replay(self, router: Router, stage: Log, key: int = 0) -> None:
        """Route all that a stage holds to live subscribers, at their pace.

        With a `key`, its logs get it too, as that stream, and this returns once they have it.
        """
        await self._flowing.wait()
        inlet, done = Inlet.replay(router, stage, key), asyncio.Event()

        def watch(token: int) -> None:
            if inlet.stats().done:
                done.set()
            else:
                self.on_held()

        token = self._dispatcher.add(watch)
        inlet.bind(self._dispatcher.mailbox, token)
        self._replays.add(inlet)
        try:
            await done.wait()
            missed = stage.stats().next_offset - inlet.stats().messages
            if missed and key:
                raise LogError("a stage cannot be read, or has a message above max_message_size")
            if missed:
                _log.error(
                    "live subscribers miss %d committed messages, which only the log has: their "
                    "stage cannot be read, or one is above max_message_size",
                    missed,
                )
        finally:
            self._dispatcher.remove(token)
            self._replays.remove(inlet)
            inlet.close()

    def orphan(self, client: Guest) -> None:
        """Publishers that die one after another behind a stalled subscriber must not pile up."""
        if client.stage:
            for token in list(client.inlets):
                self._remove(token)
        if not client.inlets:
            return
        orphans, most = self._orphans[client.tenant], client.tenant.max_memory // _ORPHANS_PART
        for token, inlet in client.inlets.items():
            stats = inlet.stats()
            orphans.add(token, max(stats.memory, most // _MOST_ORPHANS) if stats.busy else 0)
        while orphans.total > most and len(orphans.sizes) > 1:
            entry = self._entries[token := next(iter(orphans.sizes))]
            stats = entry.inlet.stats()
            if stats.backlog:
                _log.warning(
                    "dropping %d unacknowledged bytes from %r, which has gone: %r holds them back",
                    stats.backlog,
                    entry.client.label,
                    self.name_of(stats.held_by),
                )
            self._remove(token)

    def recall(self, reason: str) -> None:
        """Has those that are marked sent again from where they are safe, as after a crash."""
        entries = self._entries.items()
        marked = {token: each for token, each in entries if each.inlet.stats().is_recalled}
        for token, entry in marked.items():
            self._remove(token)
            if entry.elder in self._entries:
                self._remove(entry.elder)
            safe, _ = self._progress[key := (entry.client.identity, entry.bid)]
            self._progress[key] = safe, safe
        for entry in marked.values():
            entry.client.hang_up(reason)

    def busy(self) -> Iterator[tuple[Guest, InletStats]]:
        for entry in self._entries.values():
            if (stats := entry.inlet.stats()).busy:
                yield entry.client, stats

    def is_routing(self) -> bool:
        """Whether any that is not held has something to deliver."""
        entries = self._entries.values()
        return any(not self._is_held(entry) and entry.inlet.stats().busy for entry in entries)

    def holders(self) -> set[int]:
        """The ids of the subscribers that hold something back."""
        others = (inlet.stats() for inlet in (*self._replays, *self.trunks))
        return {stats.held_by for stats in (*others, *(stats for _, stats in self.busy()))}

    def stop(self) -> None:
        """Accept nothing more than has arrived."""
        self._stopped = True
        for entry in self._entries.values():
            entry.inlet.stop()

    def close(self) -> None:
        for entry in self._entries.values():
            entry.inlet.retire()
        for token in list(self._entries):
            self._remove(token)

    def _remove(self, token: int) -> None:
        entry = self._entries.pop(token)
        key = entry.client.identity, entry.bid
        progress = entry.inlet.retire()
        entry.inlet.close()
        if (last := self._tokens.get(key)) == token:
            del self._tokens[key]
            # A stage may be sealed before it has all, and knows a resend.
            if not entry.client.stage:
                self._progress[key] = progress
        elif last is not None:
            self._pace(self._entries[last])
        if len(self._progress) > _MOST_REMEMBERED:
            del self._progress[next(iter(self._progress))]
        del entry.client.inlets[token]
        entry.client.buffer_sizes.pop(token, None)
        self._orphans[entry.client.tenant].discard(token)
        self._dispatcher.remove(token)
        if entry.timer:
            entry.timer.cancel()

    def _watch(self, token: int) -> None:
        """Drop an inlet that is done, and keep an eye on one for as long as it is held."""
        entry = self._entries[token]
        stats = entry.inlet.stats(watch=True)
        if stats.done:
            self._remove(token)
        elif stats.held_for:
            self.on_held()
            pause = _WARN_AFTER - stats.held_for
            if pause <= 0 and (holder := self.name_of(stats.held_by)) is not None:
                entry.client.tell(Held(holder, round(stats.held_for, 1)))
                pause = _WARN_AGAIN_AFTER
            elif not stats.held_by:
                self._cut_off_starvers()
                pause = 0
            if entry.timer:
                entry.timer.cancel()
            entry.timer = asyncio.get_running_loop().call_later(max(pause, 0.1), self._watch, token)

    def _cut_off_starvers(self) -> None:
        """A client that starts a large record and stops has memory that others are waiting for."""
        if (now := asyncio.get_running_loop().time()) < self._next_look:
            return
        self._next_look = now + self._peer_timeout / 10
        before, self._starved = self._starved, {}
        for token, entry in self._entries.items():
            if have := entry.inlet.stats().starved_at:
                last, since = before.get(token, (0, now))
                self._starved[token] = have, since if have == last else now
                if now - self._starved[token][1] > self._peer_timeout:
                    entry.client.hang_up("it sent no more of a large record for peer_timeout")

    def any_watched(self) -> bool:
        """Whether some inlet is held, or could become so without a word."""
        now = asyncio.get_running_loop().time()
        timers = (entry.timer for entry in self._entries.values())
        if any(trunk.stats().held_for for trunk in self.trunks):
            return True
        return bool(self._replays) or any(timer and timer.when() > now for timer in timers)
