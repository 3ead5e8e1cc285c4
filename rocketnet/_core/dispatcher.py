"""The thread on which an object hears its news and runs its user's callbacks."""

import logging
import weakref
from collections.abc import Callable
from typing import ParamSpec

from rocketnet._core.mailbox import Mailbox
from rocketnet._core.threads import Daemon
from rocketnet._errors import Closed

_log = logging.getLogger("rocketnet")
_P = ParamSpec("_P")
_JOIN_TIME = 1.0


class Dispatcher:
    """Calls a method with each token that is posted to `mailbox`, and once with None at the end.

    It does not keep the method's object alive, unless told to.
    """

    def __init__(self, handler: Callable[[int | None], None], name: str) -> None:
        self.mailbox = Mailbox()
        self._handler = weakref.WeakMethod(handler)
        self._kept: object = None
        self._stopped = False
        self._thread = Daemon(self._run, name)
        self._thread.start()

    def keep_owner(self, keep: bool = True) -> None:
        """An object that works by itself, through callbacks, needs no other reference."""
        self._kept = self._handler() if keep and not self._stopped else None

    def stop(self) -> None:
        self._stopped = True
        self.mailbox.close()
        if not self._thread.is_current():
            self._thread.join(_JOIN_TIME)  # A callback may block for as long as it likes.

    def _run(self) -> None:
        while (token := self.mailbox.wait()) is not None:
            self._dispatch(token)
        if not self.mailbox._inherited:  # Under gevent, a fork copies this thread too.
            self._dispatch(None)
        self._kept = None

    def _dispatch(self, token: int | None) -> None:
        if handler := self._handler():
            try:
                handler(token)
            except Closed:
                _log.debug("news came for an object that was being closed")


def run_callback(callback: Callable[_P, object], *args: _P.args, **kwargs: _P.kwargs) -> None:
    try:
        callback(*args, **kwargs)
    except BaseException:
        _log.exception("the callback %r raised", callback)


def check_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise TypeError(f"a callback is callable or None, not {type(callback).__name__}")
