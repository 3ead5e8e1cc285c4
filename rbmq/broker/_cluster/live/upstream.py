"""The receiver's side: this broker, as a subscriber of another."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable

from rbmq.broker._cluster.live.arrivals import Arrivals
from rbmq.broker._cluster.live.home import Home
from rbmq.broker._cluster.live.messages import (
    Attendee,
    Changes,
    Emptied,
    Fact,
    Farewell,
    LiveOpening,
    Missed,
    Noted,
    Pattern,
    Status,
    Strength,
    Welcome,
)
from rbmq.broker._cluster.wire import Wire
from rocketbufs import Error
from rocketnet._core import is_vacant

_log = logging.getLogger("rbmq.broker")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
# Of one `Changes`, which the origin applies without a break.
_MOST_FACTS, _MOST_CHARACTERS = 2000, 256 << 10


class Upstream:
    """Tells the origin each change of the wants, with one message under way at a time.

    `on_late` hears of a client that has moved here too late, and `on_death` that the origin's
    process has ended.
    """

    def __init__(
        self, home: Home, broker: str, on_late: Callable[[int], None], on_death: Callable[[], None]
    ) -> None:
        self.is_vacant = False
        """Nothing listens at the origin's address."""
        self.is_emptied = False
        self.is_slow = False
        """It has kept somebody waiting for a lease, and has not answered since."""
        self._home, self._broker, self._name = home, broker, home.name_of(broker)
        self._on_late, self._on_death = on_late, on_death
        self._welcome: Welcome | None = None
        self._wire: Wire | None = None
        self._has_said_farewell = self._was_refused = self._is_reloaded = False
        self._absence: asyncio.TimerHandle | None = None
        self._arrivals: list[Arrivals] = []
        # Each fact waits once, in the place of its oldest change, and is sent as it is by then.
        self._waiting: deque[Fact] = deque()
        self._is_waiting: set[Fact] = set()
        self._unnoted: Changes | None = None
        self._told: Status | None = None
        self._holders: dict[int, str] = {}
        self._queued = self._noted = 0
        self._waiters: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._unwaited: set[int] = set()
        """The outlets of those who were answered before the origin had their patterns."""
        self._news = asyncio.Event()
        self._task = asyncio.create_task(self._stay_connected())

    @property
    def is_connected(self) -> bool:
        return self._wire is not None

    @property
    def is_informed(self) -> bool:
        """Whether the origin knows all that has changed."""
        return self._noted == self._queued and self._told == self._home.status

    @property
    def is_over(self) -> bool:
        return self._task.done() and not any(self._arrivals)

    def revive(self) -> None:
        """There is a sign of life from the origin."""
        self.is_vacant = False
        self._news.set()
        if self._task.done():
            self._task = asyncio.create_task(self._stay_connected())

    def note(self, fact: Fact) -> None:
        if self._welcome and fact not in self._is_waiting:
            self._is_waiting.add(fact)
            self._waiting.append(fact)
            self._queued += 1
            self._news.set()

    def note_status(self) -> None:
        self._news.set()

    def note_reload(self) -> None:
        self._is_reloaded = True
        self._news.set()

    def noted(self) -> asyncio.Future[None] | None:
        """Unless the origin has all the facts already, or no longer runs."""
        if self.is_vacant or self._task.done() or (self._told and self._noted == self._queued):
            return None
        future = asyncio.get_running_loop().create_future()
        while self._waiters and self._waiters[0][1].done():
            self._waiters.popleft()
        self._waiters.append((self._queued, future))
        return future

    def pass_over(self, outlet: int) -> None:
        """A subscriber does not wait. If the origin is running after all, that makes a gap."""
        if self._welcome and self._noted < self._queued:
            self._unwaited.add(outlet)

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.gather(self._task, return_exceptions=True)
        self._forget()
        for arrivals in self._arrivals:
            arrivals.close()

    # Connections

    async def _stay_connected(self) -> None:
        home, pause = self._home, _FIRST_PAUSE
        while home.status.stage != "parted" and (
            self._broker in home.membership.present or self._welcome
        ):
            try:
                await self._connect()
            except Error as error:
                self._note_failure(error)
            home.review()
            self._news.clear()
            await asyncio.sleep(_FIRST_PAUSE)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), pause - _FIRST_PAUSE)
            pause = min(2 * pause, _LONGEST_PAUSE) if self._was_refused else _FIRST_PAUSE
        self._release(self._queued)

    async def _connect(self) -> None:
        home, self._was_refused = self._home, True
        pairing = self._welcome.pairing if self._welcome else None
        opening = LiveOpening(home.incarnation, pairing)
        wire = await home.peers.dial(self._broker, opening)
        telling = None
        try:
            self._meet(await wire.receive(Welcome))
            await wire.send(self._arrivals[-1].open(wire.link))
            self._wire = wire
            telling = asyncio.create_task(self._tell(wire))
            while True:
                self._hear(await wire.receive(Noted | Missed | Emptied | Farewell))
        finally:
            self._wire = None
            if telling:
                telling.cancel()
            wire.close()

    def _meet(self, welcome: Welcome) -> None:
        last, self.is_vacant = self._welcome, False
        if self._absence:
            self._absence.cancel()
        self._absence = None
        if last and last.pairing == welcome.pairing:
            return
        if last and last.incarnation != welcome.incarnation:
            self._note_end()
        self._forget()
        home, self._welcome = self._home, welcome
        self._arrivals = [each for each in self._arrivals if each]
        self._arrivals.append(
            Arrivals(home.tenants, home.dispatcher, home.inlets, self._note_holder)
        )
        for fact in home.wants:
            self.note(fact)
        self._waiters = deque((self._queued, future) for _, future in self._waiters)
        if welcome.is_open:
            home.wants.tell_gap(f"{self._name} has gone on without this one", blocking=True)

    def _note_failure(self, error: Error) -> None:
        if is_vacant(error):
            self.is_vacant = True
            self._note_end()
            self._forget()
            self._release(self._queued)
            self._on_death()
        # A publisher on shared memory can spoil a record, which the origin would send for ever.
        elif self._has_said_farewell or "protocol error" in str(error):
            self._forget()
        elif self._welcome and not self._absence and self._home.status.stage != "parted":
            _log.warning("live messages from %s have stopped: %s", self._name, error)
            patience = max(self._home.resume_within, self._home.membership.lease)
            self._absence = asyncio.get_running_loop().call_later(patience, self._give_up)

    def _note_end(self) -> None:
        """Publishers send again what blocking subscribers lack, and keep nothing for others."""
        if self._welcome and not self._has_said_farewell:
            self._home.wants.tell_gap(f"{self._name} has died", blocking=False)

    def _give_up(self) -> None:
        """Nobody can tell whether the origin is dead, or is going on without this broker."""
        self._home.wants.tell_gap(f"{self._name} cannot be reached", blocking=True)
        if self._broker not in self._home.membership.present:
            self._forget()

    def _forget(self) -> None:
        if self._absence:
            self._absence.cancel()
        if self._welcome:
            self._arrivals[-1].abandon()
        self._welcome = self._unnoted = self._told = self._absence = None
        self._has_said_farewell = self.is_emptied = False
        self._noted = self._queued
        for each in (self._waiting, self._is_waiting, self._unwaited, self._holders):
            each.clear()

    # On one connection

    def _note_holder(self, trunk: int, name: str) -> None:
        self._holders[trunk] = name
        self._news.set()

    def _next_changes(self) -> Changes | None:
        facts: list[tuple[Fact, Strength]] = []
        characters = 0
        while self._waiting and len(facts) < _MOST_FACTS and characters < _MOST_CHARACTERS:
            self._is_waiting.remove(fact := self._waiting.popleft())
            facts.append((fact, self._home.wants.strength(fact)))
            characters += len(fact.where or "") if isinstance(fact, Pattern) else 0
        if not (facts or self._holders or self._told != self._home.status):
            return None
        holders, self._holders = self._holders, {}
        return Changes(facts, None if self._waiting else self._home.status, holders)

    async def _tell(self, wire: Wire) -> None:
        try:
            while True:
                while self._is_reloaded:
                    self._is_reloaded = False
                    if limits := self._arrivals[-1].new_limits():
                        await wire.send(limits)
                self._unnoted = sent = self._unnoted or self._next_changes()
                if sent:
                    await self._send(wire, sent)
                while self._unnoted is sent:
                    await self._news.wait()
                    self._news.clear()
                    if sent is None:
                        break
        except (Error, OSError) as error:
            wire.close(str(error))

    async def _send(self, wire: Wire, changes: Changes) -> None:
        tenants = (fact.tenant for fact, _ in changes.facts if not isinstance(fact, Attendee))
        if more := self._arrivals[-1].open_more(wire.link, tenants):
            await wire.send(more)
        await wire.send(changes)

    def _hear(self, message: Noted | Missed | Emptied | Farewell) -> None:
        match message:
            case Noted(late) if self._unnoted:
                for number in late:
                    self._on_late(number)
                self._take_note(self._unnoted)
            case Missed(blocking, tenant):
                why = f"{self._name} had no room for them, or they exceed max_message_size here"
                self._home.wants.tell_gap(why, blocking=blocking, tenant=tenant)
            case Emptied():
                self.is_emptied = True
            case Farewell():
                self._has_said_farewell = True

    def _take_note(self, changes: Changes) -> None:
        self._unnoted, self._told = None, changes.status or self._told
        self._noted += len(changes.facts)
        self._was_refused = self.is_slow = False
        self._news.set()
        if self._told:
            self._release(self._noted)
        if changes.status and self._unwaited:
            why = f"{self._name} was late to learn their patterns"
            self._home.wants.tell_gap(why, blocking=True, among=self._unwaited)
            if self._noted == self._queued:
                self._unwaited.clear()

    def _release(self, count: int) -> None:
        while self._waiters and self._waiters[0][0] <= count:
            if not (future := self._waiters.popleft()[1]).done():
                future.set_result(None)
