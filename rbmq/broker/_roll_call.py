"""After a restart, holds all routing until the clients of the last broker are back.

A broker keeps nothing on disk for this. It tells its clients a `Roster`, the sum of a hash of each
one's identity, and they bring that to the next broker, which can then tell when it has them all.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from rbmq._wire.protocol import Roster, number_for
from rbmq.broker._tenants import Tenant, Tenants

_log = logging.getLogger("rbmq.broker")
# A client that has lost its broker tries again at least twice in this time.
_FIRST_RETURN = 0.5
# And at least once in this. So one that joined after the last roster was told is back too.
_LEAST_HOLD = 0.3
_DIGESTS = 1 << 64
_ABSURD_VERSION = 1 << 52


class RollCall:
    """`hold` stops routing, or lets it go on."""

    def __init__(
        self, tenants: Tenants, hold: Callable[[bool], None], resume_within: float
    ) -> None:
        self._tenants = tenants
        self._hold = hold
        self._resume_within = resume_within
        self.on_change: Callable[[], None] = lambda: None
        """Hears that the roster has changed, other than by `enter` or `leave`."""
        self._started = self._deadline = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None
        """It is set for as long as routing is held."""
        self._has_called = self._is_stopped = False
        self._version = self._present = 0
        # While it calls the roll: the newest roster, and the last broker's clients who are back.
        self._expected: Roster | None = None
        self._greeted: set[str] = set()
        self._ready: set[str] = set()
        self._greeted_sum = self._ready_sum = 0

    @property
    def roster(self) -> Roster:
        """It includes those who are still awaited, in case this broker too is restarted."""
        awaited = int(self._expected.digest, 16) - self._greeted_sum if self._expected else 0
        return Roster(self._version, f"{(self._present + awaited) % _DIGESTS:016x}")

    @property
    def is_calling(self) -> bool:
        return self._expected is not None

    def call_off(self) -> None:
        """Other brokers of the cluster are at work, and know whom to wait for."""
        self._has_called = True
        if self._timer and not self._is_stopped:
            self._release()

    def start(self, *, expects_clients: bool) -> None:
        self._started = time.monotonic()
        if expects_clients and self._resume_within:
            self._hold_for(min(_FIRST_RETURN, self._resume_within))

    def stop(self) -> bool:
        """Returns whether routing goes on. If not, it stays held for good."""
        if self._timer and not self._expected:
            self._release()
        elif self._timer:
            self._timer.cancel()
        self._has_called = self._is_stopped = True
        return self._timer is None

    def enter(self, identity: str, brought: Roster | None) -> None:
        """`brought` is from another broker."""
        self._count(number_for(identity))
        if brought is None or not (self._expected or self._begin()):
            return
        if brought.version >= _ABSURD_VERSION:
            brought = Roster(0, brought.digest)
        self._version = max(self._version, brought.version + 1)
        if self._expected is None or brought.version > self._expected.version:
            self._expected = brought
        if identity not in self._greeted:
            self._greeted.add(identity)
            self._greeted_sum += number_for(identity)

    def leave(self, identity: str) -> None:
        self._count(-number_for(identity))

    def note_ready(self, identity: str, tenant: Tenant) -> bool:
        """One from another broker has all that it had there. Returns whether it was in time."""
        in_time = not tenant.router.stats()["messages_in"]
        if self._expected and identity in self._greeted and identity not in self._ready:
            self._ready.add(identity)
            self._ready_sum += number_for(identity)
            if self._is_complete() and not self._is_stopped:
                self._hold_until_least()
        return in_time

    def _count(self, change: int) -> None:
        self._present += change
        self._version += 1

    def _begin(self) -> bool:
        """A straggler must not stop a broker that has long been at work."""
        is_young = time.monotonic() - self._started < self._resume_within
        if self._has_called or not (is_young or not self._tenants.has_routed()):
            return False
        self._has_called = True
        self._deadline = time.monotonic() + self._resume_within
        self._hold_for(self._resume_within)
        return True

    def _is_complete(self) -> bool:
        expected = self._expected
        return expected is None or self._ready_sum % _DIGESTS == int(expected.digest, 16)

    def _hold_until_least(self) -> None:
        until = min(self._started + _LEAST_HOLD, self._deadline)
        self._hold_for(max(0, until - time.monotonic()))

    def _hold_for(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        else:
            self._hold(True)
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        if self._is_complete():
            self._release()
        elif (left := self._deadline - time.monotonic()) > 0.001:
            self._hold_for(left)
        else:
            _log.info("going on without some clients of the last broker, which are not back")
            self._release()

    def _release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._version += 1
        self._timer = self._expected = None
        self._greeted, self._ready = set(), set()
        self._hold(False)
        self.on_change()
