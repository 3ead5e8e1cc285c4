"""The origin's side: another broker, as a subscriber of this one.

It outlasts a connection as a client's session does. While the other broker is cut off or stopping,
what its blocking subscribers want waits in the publishers' buffers. That ends when it is back, when
its clients have all turned up elsewhere, or after `resume_within`.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections import defaultdict
from functools import partial
from typing import Any

from rbmq.broker._cluster.live.home import Home
from rbmq.broker._cluster.live.messages import (
    Attendee,
    Bundle,
    Changes,
    Emptied,
    Fact,
    Farewell,
    Missed,
    Move,
    Noted,
    Pattern,
    Positions,
    Requester,
    Status,
    Strength,
    Welcome,
)
from rbmq.broker._cluster.live.peer import Peer, PeerStats, trunk_sizes
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._routing import Membership, Outlet
from rocketbufs import ConnectionLost

_log = logging.getLogger("rbmq.broker")
_POLL = 0.005
# Losses that follow each other this closely are told as one.
_LOSS_INTERVAL = 0.5
_TIME_TO_TELL = 1.0


class Downstream:
    def __init__(self, home: Home, broker: str) -> None:
        self.broker, self.pairing = broker, os.urandom(8).hex()
        self.status: Status | None = None
        """None until the other broker has said all that it wants."""
        self.is_closed = False
        self._home, self._name = home, home.name_of(broker)
        self._peers: dict[str, Peer] = {}
        """By tenant, as the next two are."""
        self._told: defaultdict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
        self._tokens: dict[str, int] = {}
        self._has_missed: set[str] = set()
        self._trunks: dict[int, Outlet] = {}
        self._wire: Wire | None = None
        self._attendees: set[int] = set()
        self._catches_up_by = 0.0
        self.has_died = self._has_lost_clients = False
        self._news = asyncio.Event()
        self._expiry: asyncio.TimerHandle | None = None
        """Runs while the trunks have no connection."""

    @property
    def awaits(self) -> bool:
        """Whether it holds messages for clients that may turn up at any broker."""
        return bool(self._attendees) and (self._wire is None or self._is_stopping)

    @property
    def is_cut_off(self) -> bool:
        """Until a new connection has its trunks: only then would a farewell be read."""
        return self._expiry is not None and not self.has_died and not self._is_stopping

    @property
    def owes(self) -> bool:
        return any(peer.stats().owes for peer in self._peers.values())

    @property
    def _is_stopping(self) -> bool:
        return self.status is not None and self.status.stage != "serving"

    @property
    def _has_parted(self) -> bool:
        return self.status is not None and self.status.stage == "parted"

    def waits_for(self, number: int) -> bool:
        """Whether the other broker may keep that client's session.

        It may have taken clients during a cut, and needs a moment after that to tell of them.
        """
        is_gone = self.has_died or self._has_parted
        runs = self.broker in self._home.membership.present and not is_gone
        is_behind = self._wire is None or time.monotonic() < self._catches_up_by
        return runs and (number in self._attendees or is_behind)

    async def serve(self, wire: Wire) -> None:
        self._cut_off("the broker has connected again")
        self._wire, self.has_died = wire, False
        self._catches_up_by = time.monotonic() + _TIME_TO_TELL
        reporting = None
        try:
            await wire.send(
                Welcome(self._home.incarnation, self.pairing, self._home.status.is_open)
            )
            self._attach(wire, await self._hear(wire, Positions))
            reporting = asyncio.create_task(self._report(wire))
            while True:
                while isinstance(message := await self._hear(wire, Changes | Positions), Positions):
                    self._attach(wire, message)
                await wire.send(self._apply(message))
                self._close_if_done()
                self._home.review()
        finally:
            if reporting:
                reporting.cancel()
            if self._wire is wire:
                self._cut_off(None)
                self._close_if_done()
                self._home.review()

    async def say_farewell(self) -> None:
        with contextlib.suppress(ConnectionLost):
            if self._wire and not self.owes:
                await self._wire.send(Farewell())

    def is_late(self, move: Move) -> bool:
        """What the other broker has not confirmed may not have reached the client.

        One that is still in touch may have given the client up, and confirmed all the same.
        """
        if move.follows_death and self._wire and not self._is_stopping:
            self._cut_off("the broker has died")
        peer, told = self._peers.get(move.tenant), self._told[move.tenant]
        stats = peer.stats() if peer else PeerStats(0, 0, False)
        has_missed = stats.missed_blocking > told[1] or (not move.blocks and stats.missed > told[0])
        is_lost = self._wire is None or self._wire.link.is_over
        is_over = self._has_parted or (is_lost and move.blocks)
        is_known = move.number in self._attendees and is_over
        is_safe = is_known and (not stats.owes or (move.blocks and self._recall(move.tenant)))
        self._attendees.discard(move.number)
        self._has_lost_clients |= self._wire is None
        self._close_if_done()
        return has_missed or not is_safe

    def note_death(self, *, is_certain: bool) -> None:
        """A broker that refuses new connections may still be using this one, to stop."""
        if is_certain and self._wire:
            self._cut_off("the broker has been restarted")
        self.has_died = True
        self._close_if_done()

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        wire, self._wire = self._wire, None
        if wire:
            wire.close()
        if self._expiry:
            self._expiry.cancel()
        for trunk in self._trunks.values():
            del self._home.inlets.names_abroad[trunk.id]
        for tenant, peer in self._peers.items():
            self._home.dispatcher.remove(self._tokens[tenant])
            peer.close()

    def _recall(self, tenant: str) -> bool:
        is_whole = self._peers[tenant].recall()
        self._home.inlets.recall(f"it is to send again what was on its way to {self._name}")
        return is_whole

    # A connection

    async def _hear(self, wire: Wire, kind: Any) -> Any:
        message = await wire.receive(kind)
        if self._wire is not wire:
            raise ConnectionLost("the broker has connected again")
        return message

    def _attach(self, wire: Wire, message: Positions) -> None:
        for tenant, bundle in message.bundles.items():
            is_whole = bundle.positions.keys() == trunk_sizes(tenant).keys()
            if not is_whole and (bundle.positions or tenant not in self._peers):
                raise ConnectionLost("protocol error: a broker has other trunks")
            peer = self._peers.get(tenant) or self._add_peer(tenant, bundle)
            peer.set_max_payload(bundle.max_payload)
            for index, position in bundle.positions.items():
                peer.trunks[index].attach(wire.link, bundle.first_bid + index, position)
        if self._expiry:
            self._expiry.cancel()
        self._expiry, self._has_lost_clients = None, False
        for tenant, bundle in message.bundles.items():
            if bundle.positions:
                self._peers[tenant].set_state("parted" if self._is_stopping else "open")

    def _add_peer(self, tenant: str, bundle: Bundle) -> Peer:
        home, size = self._home, trunk_sizes(tenant)[0]
        peer = Peer(
            home.tenants[tenant].router, home.dispatcher.new_token, bundle.max_payload, size
        )
        self._peers[tenant] = peer
        self._tokens[tenant] = home.dispatcher.add(partial(self._note_miss, tenant))
        peer.bind(home.dispatcher.mailbox, self._tokens[tenant])
        for index in bundle.positions:
            self._trunks[bundle.first_bid + index] = trunk = peer.trunks[index]
            home.inlets.names_abroad[trunk.id] = self._name
        return peer

    def _note_miss(self, tenant: str, _token: int) -> None:
        self._has_missed.add(tenant)
        self._news.set()

    def _cut_off(self, reason: str | None) -> None:
        if self._wire and reason:
            self._wire.close(reason)
        self._wire = None
        for peer in self._peers.values():
            peer.set_state("parted" if self._is_stopping else "cut off")
        for trunk in self._trunks.values():
            trunk.detach()
        if self._expiry is None:
            # A new connection has until then to get as far as its trunks.
            patience = max(self._home.resume_within, self._home.membership.lease * bool(reason))
            self._expiry = asyncio.get_running_loop().call_later(patience, self._give_up)

    def _close_if_done(self) -> None:
        is_gone = self._wire is None and (self.has_died or self._has_lost_clients)
        if not self._attendees and (self._has_parted or is_gone):
            self.close()

    def _give_up(self) -> None:
        if self.has_died or self._is_stopping:
            _log.info("going on without some clients of %s, which are not back", self._name)
        else:
            _log.warning("gave up on the subscribers of %s: it is not back in time", self._name)
        self.close()
        self._home.review()

    # What the other broker says, and is told

    def _apply(self, changes: Changes) -> Noted:
        late = []
        for fact, strength in changes.facts:
            if not isinstance(fact, Move):
                self._note(fact, strength)
            elif strength and self._home.is_late(fact):
                late.append(fact.number)
        for bid in changes.holders.keys() & self._trunks.keys():
            self._home.inlets.names_abroad[self._trunks[bid].id] = changes.holders[bid]
        was_stopping, self.status = self._is_stopping, changes.status or self.status
        if self._is_stopping and not was_stopping:
            for peer in self._peers.values():
                peer.set_state("parted")
            self._news.set()
        return Noted(late)

    def _note(self, fact: Fact, strength: Strength) -> None:
        match fact:
            case Pattern(pattern, where, fields, tenant):
                membership = Membership(*fields) if fields else None
                if strength:
                    self._peers[tenant].subscribe(pattern, where, membership, strength == 2)
                else:
                    self._peers[tenant].unsubscribe(pattern, where, membership)
            case Requester(address, tenant):
                self._peers[tenant].set_requester(address, bool(strength))
            case Attendee(number):
                (self._attendees.add if strength else self._attendees.discard)(number)

    async def _report(self, wire: Wire) -> None:
        with contextlib.suppress(ConnectionLost):
            self._has_missed.update(self._peers)
            while self._wire is wire and not self._is_stopping:
                self._news.clear()
                if await self._tell_misses(wire):
                    await asyncio.sleep(_LOSS_INTERVAL)
                else:
                    await self._news.wait()
            while self._wire is wire and self.owes:
                await asyncio.sleep(_POLL)
            await wire.send(Emptied())

    async def _tell_misses(self, wire: Wire) -> bool:
        """Returns whether there were any."""
        tenants, self._has_missed, has_told = self._has_missed, set(), False
        for tenant in tenants:
            if (missed := self._peers[tenant].stats()[:2]) != self._told[tenant]:
                await wire.send(Missed(missed[1] > self._told[tenant][1], tenant))
                self._told[tenant], has_told = missed, True
        return has_told
