"""Messages that a subscriber will never get, and how its program is told of them."""

import inspect
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from rbmq._client.channel import Channel
from rbmq._client.session import Session
from rbmq._wire.protocol import Passed

_log = logging.getLogger("rbmq")
# Losses that follow each other this closely share a warning.
_WARNING_INTERVAL = 1.0


@dataclass(frozen=True)
class Gap:
    """Messages that a subscriber has missed, between the last that it received and the next."""

    reason: Literal["dropped", "away", "retention", "expired"]
    count: int | None = None
    """None if nobody can know. On a log it counts offsets, whatever their topics were."""
    first: int | None = None
    """On a log, the first offset that is missing, if that is known."""
    last: int | None = None
    """On a log, the last offset that is missing."""
    shard: int | None = None
    """On a log, the shard that those offsets are of."""

    def __post_init__(self) -> None:
        if self.shard is None and self.last is not None:
            object.__setattr__(self, "shard", 0)


OnGap: TypeAlias = Callable[[Gap], object]


def check_on_gap(on_gap: OnGap | None, *, can_await: bool) -> None:
    if on_gap is not None and not callable(on_gap):
        raise TypeError(f"on_gap is a function that takes a Gap, not {type(on_gap).__name__}")
    if inspect.iscoroutinefunction(on_gap) and not can_await:
        raise TypeError("on_gap is a coroutine function, which only rbmq.aio.Subscriber can await")


class Gaps:
    """Every gap of one subscriber goes through `tell`."""

    def __init__(self, session: Session) -> None:
        self.callback: OnGap | None = None
        self.passed = Counter[str]()
        """By reason, the messages that it had, and has passed over."""
        self._reported = Counter[str]()
        self._session = session
        self._lock = threading.RLock()
        self._unlogged: dict[str, int | None] = {}
        self._logged_at = -_WARNING_INTERVAL

    def note_passed(self, gap: Gap) -> None:
        """In place of `tell`, for messages that it had. Its program has asked for such losses."""
        is_first = self.passed == self._reported
        self.passed[gap.reason] += gap.count or 0
        if is_first:
            self._session.poke()
        if self.callback is not None:
            self.tell(gap)

    def report(self, channel: Channel) -> None:
        """On the session's thread, for the broker's statistics."""
        if "handling" in channel.capabilities and (news := self.passed.copy() - self._reported):
            self._reported += news
            channel.call([Passed(news["expired"], news["dropped"])])

    def tell(self, gap: Gap) -> None:
        """For the receiving call, once it is past the gap and before it takes the next message.

        The callback may do anything with the subscriber, and what it raises is for the program.
        """
        if self.callback is None:
            self._count(gap)
            return
        try:
            self.callback(gap)
        except StopIteration as error:
            # It would end a loop over the subscriber as if that had been closed.
            raise RuntimeError("on_gap raised StopIteration") from error

    def log_losses(self, *, now: bool = False) -> float | None:
        """Logs the gaps that no callback took, or returns how soon it is time for that."""
        with self._lock:
            if not self._unlogged:
                return None
            if not now and (early := self._logged_at + _WARNING_INTERVAL - time.monotonic()) > 0:
                return early
            losses, self._unlogged, self._logged_at = self._unlogged, {}, time.monotonic()
        for reason, count in losses.items():
            _log.warning(
                "%s has lost %s messages (%s); pass on_gap to be told where",
                self._session.label,
                "an unknown number of" if count is None else count,
                reason,
            )
        return None

    def _count(self, gap: Gap) -> None:
        with self._lock:
            before = self._unlogged.get(gap.reason, 0)
            is_first = not self._unlogged
            total = None if before is None or gap.count is None else before + gap.count
            self._unlogged[gap.reason] = total
        if self.log_losses() is not None and is_first:
            self._session.poke()
