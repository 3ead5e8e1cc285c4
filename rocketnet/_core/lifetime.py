"""How an object that nobody closed gets closed: when it is dropped, or when the process ends."""

import atexit
import enum
import logging
import os
import sys
import threading
import weakref
from functools import partial
from types import TracebackType
from typing import ClassVar, Self

from rocketnet._core.threads import start_from_finalizer
from rocketnet._errors import Error

PATIENCE = 10.0
"""Seconds that a close waits for its data to leave when there is reason to hurry."""
ABORTED = "an exception ended its program's use of the connection"
"""What a peer is told, so that it does not take such an end for a clean one."""

_log = logging.getLogger("rocketnet")
_open: "weakref.WeakSet[Resource]" = weakref.WeakSet()
_dropped: "set[Resource]" = set()
_exit_hooked_in: int | None = None


class Stage(enum.IntEnum):
    """The order of closing at exit. Receivers go first: nobody will read them any more, so they
    could hold up a sender in the same process for ever."""

    RECEIVER = enum.auto()
    SENDER = enum.auto()
    RELAY = enum.auto()
    CONNECTION = enum.auto()


class Resource:
    """A context manager that is closed for its user if need be."""

    _stage: ClassVar[Stage]
    _open_in: int | None = None
    _is_exiting = False

    def _close(self, timeout: float | None) -> None:
        """Close, from any thread and any number of times. Only a sender waits for `timeout`."""
        raise TypeError(f"{type(self).__name__} does not say how it closes")

    def _mark_open(self) -> None:
        self._open_in = os.getpid()
        _open.add(self)
        _hook_multiprocessing_exit()

    def _mark_closed(self) -> None:
        self._open_in = None
        _dropped.discard(self)

    def _is_open(self) -> bool:
        return self._open_in == os.getpid()

    def _begin_exit(self) -> None:
        """All objects are about to be closed, so what one then does to another is no news."""
        self._is_exiting = True

    def _close_or_log(self, timeout: float | None) -> None:
        try:
            self._close(timeout)
        except Error as error:
            _log.warning("%s", error)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self._close(None)
        else:
            self._close_or_log(PATIENCE if is_failure(error) else None)

    def __del__(self) -> None:
        # A finalizer runs wherever the collector strikes, so it can neither wait nor take a lock.
        if self._open_in is not None and not sys.is_finalizing() and self._is_open():
            _dropped.add(self)
            start_from_finalizer(partial(self._close_or_log, None))


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (0, None)
    return not isinstance(error, GeneratorExit | None)


def _close_all(failing: bool) -> None:
    report = threading.excepthook

    def report_others(fate: threading.ExceptHookArgs) -> None:
        # A daemon thread that this wakes from its wait has done nothing wrong.
        if not (isinstance(fate.exc_value, Error) and fate.thread and fate.thread.daemon):
            report(fate)

    threading.excepthook = report_others
    # The set's own iterator fails if another thread adds to it.
    alive = [reference() for reference in _open.data.copy()]  # type: ignore[attr-defined]
    resources = {each for each in (*alive, *_dropped.copy()) if each is not None}
    for resource in resources:
        if resource._is_open():
            resource._begin_exit()
    for resource in sorted(resources, key=lambda each: each._stage):
        if resource._is_open():
            resource._close_or_log(PATIENCE if failing else None)


@atexit.register
def _at_exit() -> None:
    _close_all(failing=getattr(sys, "last_value", None) is not None)


def _hook_multiprocessing_exit() -> None:
    """A forked `multiprocessing` child ends without running `atexit`."""
    global _exit_hooked_in
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing and multiprocessing.parent_process() and _exit_hooked_in != os.getpid():
        from multiprocessing.util import Finalize

        _exit_hooked_in = os.getpid()
        Finalize(None, _close_after_other_threads, exitpriority=-100)


def _close_after_other_threads() -> None:
    failing = is_failure(sys.exception())

    def close() -> None:
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread():
                thread.join()
        _close_all(failing)

    # Before Python 3.13 this runs ahead of the wait for other threads; since then, after it.
    if threading.main_thread().is_alive():
        threading.Thread(target=close, name="rocketbufs-exit", daemon=False).start()
    else:
        close()
