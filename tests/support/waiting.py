"""Time limits, and ways to wait for an event."""

import os
import queue
import threading
import time
from concurrent.futures import Future, wait

# The limit on anything that must happen. A passing test never waits it out.
WAIT = float(os.environ.get("ROCKETBUFS_TEST_WAIT", "30"))
# How long a test watches for something that must not happen.
BRIEF = WAIT / 300
# The peer_timeout of tests that wait for it to run out.
SILENCE = WAIT / 30
# Under emulation, tests that repeat a thing to provoke a race repeat it less often.
EFFORT = float(os.environ.get("ROCKETBUFS_TEST_EFFORT", "1"))


def many(count):
    return max(1, round(count * EFFORT))


def until(condition, limit=WAIT):
    """Polls for a state that no event announces, and returns the condition's true value."""
    deadline = time.monotonic() + limit
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {limit} s"
        time.sleep(0.005)
    return value


def background(function, *args, **kwargs):
    """Calls the function on a daemon thread, so that a call that hangs fails one test only."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def still_waits(future):
    return not wait([future], BRIEF).done


def blocked(function, *args, **kwargs):
    """Like `background`, and asserts that the call does not return by itself."""
    future = background(function, *args, **kwargs)
    assert still_waits(future), f"the call did not wait: {future.exception() or future.result()!r}"
    return future


class Calls:
    """A callback that hands its arguments to the test's thread."""

    def __init__(self):
        self._calls = queue.SimpleQueue()

    def __call__(self, *args):
        self._calls.put(args[0] if len(args) == 1 else args)

    def next(self, limit=WAIT):
        return self._calls.get(timeout=limit)

    def take(self, count):
        return [self.next() for _ in range(count)]

    def stays_silent(self):
        time.sleep(BRIEF)
        return self._calls.empty()
