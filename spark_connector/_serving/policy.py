"""How many executors the service should have.

*Load* is the share of their cores' time that tasks spend on events. The band is StreamHub's, and
scaling to a service level is E-SilboPS's.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from rbmq._connector import UsageError

_LOW, _TARGET, _HIGH = 0.3, 0.5, 0.7
# At a lower load the delay is Spark's own, and more executors would not shorten it.
_LEAST_WORTH_SHARING = 0.2
_SAFE_SHARE_OF_DELAY = 0.8
# For how many seconds a need must last before executors are added, and before they are removed.
_GROW_AFTER, _SHRINK_AFTER, _LONGEST_PATIENCE = 10.0, 30.0, 960.0


@dataclass(frozen=True)
class Scale:
    """Lets `serve_matches` add and remove executors, within these bounds.

    It keeps their load between 30% and 70%. With `max_delay`, it instead keeps the seconds from an
    event's append to the commit of its matches under that.
    """

    min_executors: int = 1
    max_executors: int = 8
    max_delay: float | None = None

    def __post_init__(self) -> None:
        for name in ("min_executors", "max_executors"):
            if isinstance(count := getattr(self, name), bool) or not isinstance(count, int):
                raise TypeError(f"{name} is an int, not {type(count).__name__}")
        if not 1 <= self.min_executors <= self.max_executors:
            raise UsageError(
                f"min_executors is from 1 to max_executors, which is {self.max_executors}, "
                f"not {self.min_executors}"
            )
        if isinstance(delay := self.max_delay, bool) or not isinstance(delay, int | float | None):
            raise TypeError(f"max_delay is a number of seconds, not {type(delay).__name__}")
        if delay is not None and not delay > 0:
            raise UsageError(f"max_delay is None, or more than 0 seconds, not {delay}")


class Sample(NamedTuple):
    """Of one batch. All are in seconds."""

    ended: float
    work: float
    """What its tasks spent on events, for each core that there was."""
    serial: float
    """What the driver and the broker spent on it, while no core could have worked."""
    delay: float


def load_of(work: float, serial: float, seconds: float) -> float:
    """Serial time counts as idle beyond half of all, when more cores would gain little."""
    return work / max(seconds - serial, seconds / 2)


class Policy:
    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._executors = 0
        self._samples: deque[Sample] = deque()
        self._since = 0.0
        """From when on the samples cover the time, with as many executors as there are now."""
        self._patience, self._shrunk_at = _SHRINK_AFTER, -math.inf

    def note(self, sample: Sample) -> None:
        self._samples.append(sample)

    def wanted(self, now: float, executors: int) -> int:
        """Takes how many there are."""
        if executors != self._executors:
            self._executors, self._since = executors, now
            self._samples.clear()
        while self._samples and self._samples[0].ended < now - self._patience:
            self._since = self._samples.popleft().ended
        wanted = max(self._need(now, _GROW_AFTER), executors)
        if wanted == executors:
            wanted = min(
                max(self._need(now, each) for each in (_GROW_AFTER, self._patience)), wanted
            )
        wanted = min(max(wanted, self._scale.min_executors), self._scale.max_executors)
        if wanted < executors:
            if now - self._shrunk_at > 4 * _LONGEST_PATIENCE:
                self._patience = _SHRINK_AFTER
            self._shrunk_at = now
        elif wanted > executors and now - self._shrunk_at < 4 * self._patience:
            # Shrinking was a mistake, so the next lull must last longer.
            self._patience = min(4 * self._patience, _LONGEST_PATIENCE)
            self._shrunk_at = now - 4 * self._patience
        return wanted

    def _need(self, now: float, seconds: float) -> int:
        """By the last `seconds`. It is as many as there are, unless that has been wrong."""
        executors, start = self._executors, now - seconds
        if self._since > start:
            return executors
        recent = [each for each in self._samples if each.ended > start]
        # The first of them may have begun before `start`, but not before the one before it ended.
        before = max((s.ended for s in self._samples if s.ended <= start), default=self._since)
        if recent:
            start = max(before, min(start, recent[0].ended - recent[0].delay))
        load = load_of(sum(s.work for s in recent), sum(s.serial for s in recent), now - start)
        at_target = math.ceil(load * executors / _TARGET)
        if (most := self._scale.max_delay) is None:
            return executors if _LOW <= load <= _HIGH else at_target
        delay = statistics.median(each.delay for each in recent) if recent else 0
        if delay > most and load > _LEAST_WORTH_SHARING:
            return max(executors + 1, at_target)
        for fewer in range(1, executors):
            # A batch holds what came during the one before, so delay goes with 1 / (1 - load).
            after = load * executors / fewer
            is_in_time = delay * (1 - load) <= _SAFE_SHARE_OF_DELAY * most * (1 - after)
            if after < _LEAST_WORTH_SHARING / 2 or (after < _HIGH and is_in_time):
                return fewer
        return executors
