"""How many executors the service should have.

*Load* is the share of their cores' time that tasks spend computing. The band is StreamHub's, and
scaling to a service level is E-SilboPS's.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from rbmq._connector import UsageError

_LOW, _TARGET, _HIGH = 0.3, 0.5, 0.7
# A load so low that the delay is all Spark's own.
_NEGLIGIBLE = 0.1
# A prediction must be within this share of a limit, to be acted on.
_MARGIN = 0.8
# Load and delay are taken over this many seconds.
_WINDOW = 10.0
# Executors are removed once they have not been needed for this many seconds.
_PATIENCE, _LONGEST_PATIENCE = 20.0, 1280.0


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
    """The CPU time of its tasks, for each core that there was."""
    waited: float
    """For how long a core could not work, because its task or the commit waited for the broker."""
    delay: float


def load_of(work: float, waited: float, seconds: float) -> float:
    """Waiting counts as idle only beyond half of the time, when more cores would gain little."""
    return work / max(seconds - waited, seconds / 2)


class Policy:
    def __init__(self, scale: Scale) -> None:
        self._scale = scale
        self._executors = 0
        self._samples: deque[Sample] = deque()
        self._since = 0.0
        """From when on the samples cover the time, with as many executors as there are now."""
        self._needed_at: dict[int, float] = {}
        """When each number of executors was last needed."""
        self._asked_at = 0.0
        self._patience, self._shrunk_at = _PATIENCE, -math.inf
        self._has_grown = False
        """Until then, to shrink is only to give back what the application started with."""

    def note(self, sample: Sample) -> None:
        self._samples.append(sample)

    def wanted(self, now: float, executors: int) -> int:
        """Takes how many there are."""
        # No call comes during a batch, and a long one is no sign that executors are not needed.
        if (unwatched := now - self._asked_at) > _WINDOW:
            self._needed_at = {each: at + unwatched for each, at in self._needed_at.items()}
        self._asked_at = now
        if executors != self._executors:
            self._executors, self._since = executors, now
            self._samples.clear()
        wanted = self._need(now)
        self._needed_at[min(wanted, executors)] = now
        lately = (each for each, at in self._needed_at.items() if at >= now - self._patience)
        wanted = max(wanted, min(executors, max(lately)), self._scale.min_executors)
        wanted = min(wanted, self._scale.max_executors)
        self._has_grown |= wanted > executors > 0
        if wanted < executors and self._has_grown:
            if now - self._shrunk_at > 4 * _LONGEST_PATIENCE:
                self._patience = _PATIENCE
            self._shrunk_at = now
        elif wanted > executors and now - self._shrunk_at < 4 * self._patience:
            # Shrinking was a mistake, so the next lull must last longer.
            self._patience = min(4 * self._patience, _LONGEST_PATIENCE)
            self._shrunk_at = now - 4 * self._patience
        return wanted

    def _need(self, now: float) -> int:
        """It is as many as there are, unless that has been wrong for a whole window."""
        start, samples = now - _WINDOW, self._samples
        while samples and samples[0].ended <= start:
            self._since = samples.popleft().ended
        if self._since > start:
            return self._executors
        if not samples:
            return 0
        # The first batch may have begun earlier, but not before its events or the one before it.
        start = max(self._since, min(start, samples[0].ended - samples[0].delay))
        load = load_of(sum(s.work for s in samples), sum(s.waited for s in samples), now - start)
        delay = statistics.median(each.delay for each in samples)
        if (most := self._scale.max_delay) is None:
            need = self._within_band(load)
        else:
            need = self._within_delay(load, delay / most)
        is_behind = samples[-1].delay > max(_WINDOW, most or 0)
        return max(need, self._executors) if is_behind else need

    def _within_band(self, load: float) -> int:
        if _LOW <= load <= _HIGH:
            return self._executors
        return math.ceil(load * self._executors / _TARGET)

    def _within_delay(self, load: float, delay: float) -> int:
        """`delay` is a share of what is allowed."""
        executors = self._executors
        # A batch holds what came during the one before, so delay goes with 1 / (1 - load).
        least = delay * (1 - load)
        if least > 1 / _MARGIN:  # No number of executors would do.
            return self._within_band(load)
        if delay > 1 and (least < _MARGIN or load > _HIGH):
            return max(executors + 1, self._within_band(load))
        for fewer in range(1, executors):
            after = load * executors / fewer
            if after < _NEGLIGIBLE or (after < _HIGH and least < _MARGIN * (1 - after)):
                return fewer
        return executors
