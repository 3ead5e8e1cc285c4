"""The inlets for one origin's trunks, across connections."""

import asyncio
from collections.abc import Callable
from functools import partial

from rbmq.broker._cluster.live.peer import TRUNK_SIZE, TRUNKS
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._inlets import Inlets
from rbmq.broker._router import Router
from rbmq.broker._routing import Inlet
from rocketnet._core import Link

_LOOK_AGAIN = 0.5


class Arrivals:
    """`on_holder` hears which subscriber holds up a trunk."""

    def __init__(
        self,
        router: Router,
        dispatcher: LoopDispatcher,
        inlets: Inlets,
        on_holder: Callable[[int, str], None],
    ) -> None:
        self._router, self._dispatcher, self._inlets = router, dispatcher, inlets
        self._on_holder = on_holder
        self._is_abandoned = False
        # For each trunk: the inlets of earlier connections that still deliver, and then its last.
        self._chains: list[list[Inlet]] = [[] for _ in range(TRUNKS)]
        self._tokens = [dispatcher.add(partial(self._watch, trunk)) for trunk in range(TRUNKS)]
        self._timers: dict[int, asyncio.TimerHandle] = {}

    def __bool__(self) -> bool:
        return any(self._chains)

    def open(self, link: Link) -> list[int]:
        """Returns the position from which each trunk is to be sent."""
        return [self._open(link, trunk) for trunk in range(TRUNKS)]

    def abandon(self) -> None:
        """The origin will not carry on. What has come whole is still delivered."""
        self._is_abandoned = True
        for trunk in range(TRUNKS):
            self._watch(trunk)

    def close(self) -> None:
        for timer in self._timers.values():
            timer.cancel()
        for token, chain in zip(self._tokens, self._chains, strict=True):
            self._dispatcher.remove(token)
            for inlet in list(chain):
                self._remove(chain, inlet)

    def _open(self, link: Link, trunk: int) -> int:
        chain = self._chains[trunk]
        elder = chain[-1] if chain else None
        safe, routed = elder.retire() if elder else (0, 0)
        inlet = Inlet.of_peer(self._router, link, trunk, TRUNK_SIZE, safe, routed - safe, elder)
        inlet.bind(self._dispatcher.mailbox, self._tokens[trunk])
        chain.append(inlet)
        self._inlets.trunks.add(inlet)
        self._watch(trunk)
        return safe

    def _remove(self, chain: list[Inlet], inlet: Inlet) -> None:
        chain.remove(inlet)
        self._inlets.trunks.remove(inlet)
        inlet.close()

    def _watch(self, trunk: int, _token: int = 0) -> None:
        chain = self._chains[trunk]
        for inlet in list(chain):
            stats = inlet.stats(watch=True)
            if stats.done and (self._is_abandoned or inlet is not chain[-1]):
                self._remove(chain, inlet)
            elif stats.held_for:
                self._note_held(trunk, stats.held_for, stats.held_by)
        # The last must not give credit for what an earlier one has yet to deliver.
        if chain:
            chain[0].pause(False)
        elif self._is_abandoned:
            self._dispatcher.remove(self._tokens[trunk])

    def _note_held(self, trunk: int, seconds: float, holder: int) -> None:
        self._inlets.on_held()
        if seconds >= _LOOK_AGAIN and (name := self._inlets.name_of(holder)):
            self._on_holder(trunk, name)
        if timer := self._timers.get(trunk):
            timer.cancel()
        self._timers[trunk] = asyncio.get_running_loop().call_later(_LOOK_AGAIN, self._watch, trunk)
