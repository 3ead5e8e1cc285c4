"""The inlets for one origin's trunks, across connections."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from rbmq.broker._cluster.live.messages import Bundle, Positions
from rbmq.broker._cluster.live.peer import TRUNKS, trunk_sizes
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._inlets import Inlets
from rbmq.broker._router import Router
from rbmq.broker._routing import Inlet
from rbmq.broker._tenants import DEFAULT, Tenants
from rocketnet._core import Link

_LOOK_AGAIN = 0.5


class _Trunk(NamedTuple):
    router: Router
    place: int
    """Its index among those of its tenant."""
    size: int
    token: int
    chain: list[Inlet]
    """The inlets of earlier connections that still deliver, and then its last."""


class Arrivals:
    """`on_holder` hears which subscriber holds up the trunk with an id."""

    def __init__(
        self,
        tenants: Tenants,
        dispatcher: LoopDispatcher,
        inlets: Inlets,
        on_holder: Callable[[int, str], None],
    ) -> None:
        self._tenants, self._dispatcher, self._inlets = tenants, dispatcher, inlets
        self._on_holder = on_holder
        self._is_abandoned = False
        self._first_bids: dict[str, int] = {}
        self._limits: dict[str, int] = {}
        self._trunks: dict[int, _Trunk] = {}
        self._timers: dict[int, asyncio.TimerHandle] = {}

    def __bool__(self) -> bool:
        return any(trunk.chain for trunk in self._trunks.values())

    def open(self, link: Link) -> Positions:
        """On a new connection: the trunks of the default tenant, and all that it has had."""
        return Positions(
            {name: self._open_all(link, name) for name in {DEFAULT, *self._first_bids}}
        )

    def open_more(self, link: Link, tenants: Iterable[str]) -> Positions | None:
        new = {name for name in tenants if name not in self._first_bids}
        return Positions({name: self._open_all(link, name) for name in new}) if new else None

    def new_limits(self) -> Positions | None:
        """Those that a reload has changed."""
        limits = {name: self._tenants[name].max_payload for name in self._limits}
        new = {name: limit for name, limit in limits.items() if limit != self._limits[name]}
        self._limits = limits
        bundles = {name: Bundle(self._first_bids[name], limit, {}) for name, limit in new.items()}
        return Positions(bundles) if new else None

    def abandon(self) -> None:
        """The origin will not carry on. What has come whole is still delivered."""
        self._is_abandoned = True
        for bid in self._trunks:
            self._watch(bid)

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        for trunk in self._trunks.values():
            self._dispatcher.remove(trunk.token)
            for inlet in list(trunk.chain):
                self._remove(trunk.chain, inlet)

    def _open_all(self, link: Link, name: str) -> Bundle:
        tenant, sizes = self._tenants[name], trunk_sizes(name)
        if name not in self._first_bids:
            self._first_bids[name] = first = len(self._first_bids) * TRUNKS
            for index, size in sizes.items():
                token = self._dispatcher.add(partial(self._watch, first + index))
                self._trunks[first + index] = _Trunk(tenant.router, index, size, token, [])
        first, self._limits[name] = self._first_bids[name], tenant.max_payload
        return Bundle(first, tenant.max_payload, {k: self._open(link, first + k) for k in sizes})

    def _open(self, link: Link, bid: int) -> int:
        router, index, size, token, chain = self._trunks[bid]
        elder = chain[-1] if chain else None
        safe, routed = elder.retire() if elder else (0, 0)
        inlet = Inlet.of_peer(router, link, bid, index, size, safe, routed - safe, elder)
        inlet.bind(self._dispatcher.mailbox, token)
        chain.append(inlet)
        self._inlets.trunks.add(inlet)
        self._watch(bid)
        return safe

    def _remove(self, chain: list[Inlet], inlet: Inlet) -> None:
        chain.remove(inlet)
        self._inlets.trunks.remove(inlet)
        inlet.close()

    def _watch(self, bid: int, _token: int = 0) -> None:
        chain = self._trunks[bid].chain
        for inlet in list(chain):
            stats = inlet.stats(watch=True)
            if stats.done and (self._is_abandoned or inlet is not chain[-1]):
                self._remove(chain, inlet)
            elif stats.held_for:
                self._note_held(bid, stats.held_for, stats.held_by)
        # The last must not give credit for what an earlier one has yet to deliver.
        if chain:
            chain[0].pause(False)
        elif self._is_abandoned:
            self._dispatcher.remove(self._trunks[bid].token)

    def _note_held(self, bid: int, seconds: float, holder: int) -> None:
        self._inlets.on_held()
        if seconds >= _LOOK_AGAIN and (name := self._inlets.name_of(holder)):
            self._on_holder(bid, name)
        if timer := self._timers.get(bid):
            timer.cancel()
        self._timers[bid] = asyncio.get_running_loop().call_later(_LOOK_AGAIN, self._watch, bid)
