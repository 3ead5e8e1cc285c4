"""Closing what a test opened."""

import contextlib
from unittest import mock

import rbmq


class Owner(contextlib.ExitStack):
    """Closes what it is given, newest first."""

    def __call__(self, thing):
        if isinstance(thing, rbmq.Broker):
            self.callback(_stop_at_once, thing)
        else:
            self.callback(abandon if hasattr(thing, "flush") else type(thing).close, thing)
        return thing


def _stop_at_once(broker):
    """It would wait for the clients that the test has killed."""
    with mock.patch("rbmq.broker._drain.PATIENCE", 0):
        broker.close()


def abandon(sender):
    """Closes a sender at once, even if it is held back or cut off."""
    with contextlib.suppress(TimeoutError, ConnectionError):
        sender.close(timeout=0)
