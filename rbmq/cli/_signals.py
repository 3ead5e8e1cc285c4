"""What Ctrl-C, SIGTERM and SIGHUP do to a subcommand."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

GLANCE = 0.1
"""The longest wait of a subcommand's main thread, before it looks whether it is to stop.

Python runs a handler only between waits. A signal that comes just before a wait begins, or that
another thread takes, does not end that wait.
"""


def unwind_on_sigterm() -> None:
    """Have it raise as Ctrl-C does, so that publishers flush and child processes end."""

    def handle(_number: int, _frame: FrameType | None) -> None:
        _ignore_sigterm()
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, handle)


def on_stop(stop: Callable[[], object]) -> None:
    """Call `stop` at the first Ctrl-C or SIGTERM. A further Ctrl-C ends the process at once."""
    # The interrupted code may hold a lock that `stop` needs.
    _at_first_signal(threading.Thread(target=stop, daemon=True).start)


def on_hangup(note: Callable[[], object]) -> None:
    """`note` must take no lock."""
    signal.signal(signal.SIGHUP, lambda _number, _frame: note())


@contextlib.contextmanager
def noting_signals(note: Callable[[], object]) -> Iterator[None]:
    """Within the block, the first Ctrl-C or SIGTERM calls `note` and raises nothing."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    _at_first_signal(note)
    if before[signal.SIGINT] == signal.SIG_IGN:  # A script's background job.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) != signal.SIG_DFL:
            for number, handler in before.items():
                signal.signal(number, handler)


def _at_first_signal(act: Callable[[], object]) -> None:
    def handle(_number: int, _frame: FrameType | None) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        _ignore_sigterm()
        act()

    signal.signal(signal.SIGINT, handle)
    signal.signal(signal.SIGTERM, handle)


def _ignore_sigterm() -> None:
    """Supervisors such as timeout(1) send it twice, and mean it once."""
    signal.signal(signal.SIGTERM, lambda _number, _frame: None)
