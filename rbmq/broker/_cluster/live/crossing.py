"""This broker's ties to the others for live topics, and the clients that move between them."""

import asyncio
import time
from collections.abc import Callable, Collection, Coroutine
from functools import partial

from msgspec.structs import replace

from rbmq._wire.protocol import Hello, Ok, number_for
from rbmq.broker._client import Client
from rbmq.broker._cluster.live.downstream import Downstream
from rbmq.broker._cluster.live.home import Home
from rbmq.broker._cluster.live.messages import Attendee, Fact, LiveOpening, Move, Status
from rbmq.broker._cluster.live.upstream import Upstream
from rbmq.broker._cluster.live.wants import Wants
from rbmq.broker._cluster.membership import Membership
from rbmq.broker._cluster.peers import Peers
from rbmq.broker._cluster.wire import Wire
from rbmq.broker._dispatcher import LoopDispatcher
from rbmq.broker._groups import settle_backlogs
from rbmq.broker._inlets import Inlets
from rbmq.broker._roll_call import RollCall
from rbmq.broker._routing import Outlet
from rbmq.broker._sessions import Sessions
from rbmq.broker._settings import settings_of
from rbmq.broker._tenants import Tenants
from rocketbufs import Config, ConnectionLost
from rocketnet._core import PATIENCE

_POLL = 0.002


class Crossing:
    def __init__(
        self,
        tenants: Tenants,
        dispatcher: LoopDispatcher,
        membership: Membership,
        peers: Peers,
        config: Config,
    ) -> None:
        self._tenants, self._membership, self._peers = tenants, membership, peers
        self._wants = Wants(self._note_fact)
        self._make_home = partial(
            Home,
            tenants,
            dispatcher,
            membership,
            peers,
            wants=self._wants,
            resume_within=settings_of(config).resume_within,
        )
        self._upstreams: dict[str, Upstream] = {}
        self._downstreams: dict[str, Downstream] = {}
        """By incarnation, since the last one of a broker is kept until its clients have moved."""
        # For each client that has come from another broker: whether it may have missed messages.
        self._is_late: dict[int, bool] = {}
        self._moves: dict[int, asyncio.Task[None]] = {}
        self._first_wait: asyncio.TimerHandle | None = None
        self._is_running = self._is_holding = False

    def start(self, inlets: Inlets, sessions: Sessions, roll_call: RollCall) -> None:
        """Nothing that clients publish is routed until the others have said what they want."""
        self._sessions, self._roll_call = sessions, roll_call
        self._home = self._make_home(
            inlets=inlets,
            incarnation=sessions.id,
            status=Status("serving", is_open=False, awaits=False),
            review=self._review,
            is_late=self._take_move,
        )
        self._is_running = self._is_holding = True
        inlets.hold(True, "brokers")
        inlets.on_flow = self._review
        sessions.on_ready, sessions.on_leave = self._enrol, self._strike_off
        self._first_wait = asyncio.get_running_loop().call_later(
            self._membership.lease, self._end_first_wait
        )
        self._peers.serve(LiveOpening, self._serve)
        self._membership.present.on_change(self._note_presence)
        for broker in self._membership.present:
            self._subscribe_at(broker)
        self._review()

    def reason_to_send_back(self, hello: Hello) -> str | None:
        """Only the broker that has a client's session knows what that has yet to receive."""
        downstream = self._downstreams.get(hello.broker or "")
        if downstream and downstream.waits_for(number_for(hello.identity or "")):
            return f"{self._home.name_of(downstream.broker)} is still waiting for this client"
        is_moving = hello.broker not in (None, self._home.incarnation)
        if is_moving and self._is_holding and not self._is_informed(self._statuses()):
            return "the broker has yet to hear which clients the other brokers wait for"
        return None

    def note(self, client: Client) -> None:
        """It has been admitted."""
        self._wants.watch(client)
        if self._roll_call.is_calling:
            self._review()

    def note_reload(self) -> None:
        for upstream in self._upstreams.values():
            upstream.note_reload()

    def settled(self, client: Client, answer: Ok) -> Ok | Coroutine[None, None, Ok]:
        """The answer to a change of patterns, or to `Ready`, once every broker has the patterns."""
        if not (client.on_slow and client.outlet) or self._sessions.is_preparing(client):
            return answer
        return self._settle(client.outlet.id, number_for(client.identity), answer)

    def note_outlet(self, outlet: Outlet, tenant: str) -> None:
        """For a NATS subscription, before it has its pattern."""
        self._wants.watch_silent(outlet, tenant)

    async def settle_outlets(self, outlets: Collection[int]) -> None:
        """Waits until every broker has their patterns."""
        slow = await self._inform()
        for outlet in outlets:
            for upstream in slow:
                upstream.pass_over(outlet)
            self._wants.promise(outlet)

    async def drain(self) -> None:
        """Has the other brokers hold messages for this one's clients, and delivers all the rest."""
        if not self._is_running:
            return
        home, deadline = self._home, time.monotonic() + PATIENCE
        self._set_status(replace(home.status, stage="parting"))
        waits_until = time.monotonic() + min(home.resume_within, PATIENCE / 2)
        is_done = await _until(partial(self._has_handed_over, waits_until), deadline)
        for downstream in list(self._downstreams.values()):
            await downstream.say_farewell()
        if is_done:
            self._set_status(replace(home.status, stage="parted"))
            upstreams = self._upstreams.values()
            await _until(
                lambda: all(each.is_informed or not each.is_connected for each in upstreams),
                time.monotonic() + self._membership.lease,
            )

    async def close(self) -> None:
        if not self._is_running:
            return
        self._is_running = False
        # First, so that no publisher is told of records as delivered that are then given up.
        self._home.inlets.close()
        if self._first_wait:
            self._first_wait.cancel()
        for task in self._moves.values():
            task.cancel()
        for downstream in self._downstreams.values():
            downstream.close()
        upstreams, self._upstreams = self._upstreams, {}
        for upstream in upstreams.values():
            await upstream.close()

    # Other brokers

    def _note_presence(self, broker: str) -> None:
        if self._is_running and broker in self._membership.present:
            self._subscribe_at(broker)
        self._review()

    def _subscribe_at(self, broker: str) -> None:
        if upstream := self._upstreams.get(broker):
            upstream.revive()
        elif broker != self._membership.id:
            on_death = partial(self._note_death, broker, None)
            self._upstreams[broker] = Upstream(self._home, broker, self._note_late, on_death)

    def _note_death(self, broker: str, successor: str | None) -> None:
        for incarnation, downstream in self._downstreams.items():
            if downstream.broker == broker and incarnation != successor:
                downstream.note_death(is_certain=successor is not None)

    async def _serve(self, wire: Wire, opening: LiveOpening) -> None:
        if not self._is_running:
            raise ConnectionLost("the broker is closing")
        self._note_death(wire.peer, opening.incarnation)
        downstream = self._downstreams.get(opening.incarnation)
        if downstream and downstream.pairing != opening.pairing:
            downstream.close()
        if downstream is None or downstream.is_closed:
            downstream = Downstream(self._home, wire.peer)
            self._downstreams[opening.incarnation] = downstream
        self._subscribe_at(wire.peer)
        await downstream.serve(wire)

    def _note_fact(self, fact: Fact) -> None:
        for upstream in self._upstreams.values():
            upstream.note(fact)

    def _set_status(self, status: Status) -> None:
        if status != self._home.status:
            self._home.status = status
            for upstream in self._upstreams.values():
                upstream.note_status()

    def _end_first_wait(self) -> None:
        self._first_wait = None
        self._review()

    def _review(self) -> None:
        if not self._is_running:
            return
        home = self._home
        self._upstreams = {id: each for id, each in self._upstreams.items() if not each.is_over}
        self._downstreams = {
            id: each for id, each in self._downstreams.items() if not each.is_closed
        }
        statuses = self._statuses()
        if any(status.is_open for status in statuses.values()):
            self._roll_call.call_off()
        if self._is_holding and home.status.stage == "serving" and self._may_open(statuses):
            self._is_holding = False
            home.inlets.hold(False, "brokers")
        awaits = self._roll_call.is_calling or any(
            each.awaits for each in self._downstreams.values()
        )
        is_open = home.status.is_open or home.inlets.is_flowing
        self._set_status(Status(home.status.stage, is_open, awaits))

    def _statuses(self) -> dict[str, Status]:
        return {each.broker: each.status for each in self._open_downstreams() if each.status}

    def _is_informed(self, statuses: dict[str, Status]) -> bool:
        """Whether it has heard from every running broker since it started, or has given up."""
        running = (id for id, each in self._upstreams.items() if not each.is_vacant)
        return self._first_wait is None or all(id in statuses for id in running)

    def _may_open(self, statuses: dict[str, Status]) -> bool:
        """A new broker does not know the patterns of those that others still wait for."""
        is_awaited = any(status.awaits for status in statuses.values())
        return self._is_informed(statuses) and not is_awaited

    def _open_downstreams(self) -> list[Downstream]:
        return [each for each in self._downstreams.values() if not each.is_closed]

    def _is_in_touch(self) -> bool:
        """A broker that is cut off would take this one's stop for a death."""
        away = [id for id, each in self._upstreams.items() if not each.is_connected]
        away += [each.broker for each in self._open_downstreams() if each.is_cut_off]
        return not any(map(self._is_working, away))

    def _is_working(self, broker: str) -> bool:
        upstream = self._upstreams.get(broker)
        return bool(upstream and not upstream.is_vacant and self._membership.is_working(broker))

    def _has_handed_over(self, waits_until: float) -> bool:
        if time.monotonic() < waits_until and not self._is_in_touch():
            return False
        # In the order in which messages move, so that none is missed between two looks.
        has_all = all(each.is_emptied or not each.is_connected for each in self._upstreams.values())
        is_routed = not self._home.inlets.is_routing()
        settle_backlogs(self._tenants)
        is_dealt = self._tenants.have_dealt()
        is_sent = not any(each.owes for each in self._open_downstreams())
        return self._sessions.deliver() and has_all and is_routed and is_dealt and is_sent

    # Clients

    async def _inform(self) -> list[Upstream]:
        """Waits until the others know all that has changed. Returns those that do not."""
        waits = {each: future for each in self._upstreams.values() if (future := each.noted())}
        if prompt := [future for each, future in waits.items() if not each.is_slow]:
            await asyncio.wait(prompt, timeout=self._membership.lease)
        slow = [each for each, future in waits.items() if future.cancel()]
        for upstream in slow:
            upstream.is_slow = True
        return slow

    async def _settle(self, outlet: int, number: int, answer: Ok) -> Ok:
        if move := self._moves.get(number):
            await asyncio.wait([move])
        await self.settle_outlets([outlet])
        answer.missed = self._is_late.get(number, False)
        return answer

    def _enrol(self, number: int, last_broker: str | None, client: Client) -> None:
        self._wants.set(Attendee(number), True)
        if last_broker and self._is_running and number not in self._moves:
            last = self._downstreams.get(last_broker)
            blocks, has_died = client.on_slow in (None, "block"), bool(last and last.has_died)
            move = Move(number, last_broker, blocks, has_died, client.user.tenant)
            self._wants.set(move, True)
            self._is_late[number] = self._take_move(move)
            self._moves[number] = asyncio.create_task(self._announce(move))

    async def _announce(self, move: Move) -> None:
        try:
            if await self._inform():
                self._note_late(move.number)
        finally:
            self._wants.set(move, False)
            del self._moves[move.number]

    def _note_late(self, number: int) -> None:
        if number in self._is_late:
            self._is_late[number] = True

    def _strike_off(self, number: int) -> None:
        self._wants.set(Attendee(number), False)
        self._is_late.pop(number, None)

    def _take_move(self, move: Move) -> bool:
        if move.incarnation == self._home.incarnation:
            self._sessions.dismiss(move.number, "it has moved to another broker")
            return True
        downstream = self._downstreams.get(move.incarnation)
        if downstream is None or downstream.is_closed:
            return bool(self._tenants[move.tenant].router.stats()["messages_in"])
        is_late = downstream.is_late(move)
        asyncio.get_running_loop().call_soon(self._review)
        return is_late


async def _until(done: Callable[[], bool], deadline: float) -> bool:
    while not (is_done := done()) and time.monotonic() < deadline:
        await asyncio.sleep(_POLL)
    return is_done
