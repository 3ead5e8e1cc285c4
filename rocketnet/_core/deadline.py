"""One timeout, spread over several steps."""

import time

from rocketnet._errors import UsageError

_CENTURY = 100 * 365.25 * 86400


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        if timeout is not None and not timeout >= 0:
            raise UsageError(f"a timeout is None or seconds from 0 up, not {timeout!r}")
        self._end = None if timeout is None or timeout > _CENTURY else time.monotonic() + timeout

    def left(self) -> float | None:
        """The timeout for the next step."""
        return None if self._end is None else max(0.0, self._end - time.monotonic())
