"""Waiting under gevent, whose threads are greenlets that a sleep in the core would all hold up.

Only a program that has had gevent patch `threading` comes here. See base/parking.h.
"""

cimport cython
from libc.stdint cimport uint64_t
from posix.unistd cimport close

from c_base cimport rb_lot, rb_lot_create, rb_lot_destroy, rb_lot_take, rb_parking_take

import os
import sys

# For a wait that no signal ends.
cdef double NAP = 0.001
cdef object per_thread = None


def in_use():
    """Whether gevent has turned this program's threads into greenlets."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and monkey.is_module_patched("threading")


@cython.final
cdef class _Lot:
    """The greenlets of one thread that wait for the core."""

    cdef rb_lot *lot
    cdef int bell
    cdef object watcher, make_event
    cdef dict waiting  # for each signal, an event for each greenlet

    def __cinit__(self):
        from gevent import get_hub
        from gevent.event import Event

        self.make_event = Event
        self.waiting = {}
        self.bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.lot = rb_lot_create(self.bell)
        self.watcher = get_hub().loop.io(self.bell, 1)

    def __dealloc__(self):
        self.shut()

    cdef shut(self):
        if self.watcher is not None:
            self.watcher.close()
            self.watcher = None
        if self.lot:
            rb_lot_destroy(self.lot)
            self.lot = NULL
            close(self.bell)

    cdef wait(self, signal, timeout):
        event = self.make_event()
        # A watcher that is active keeps `gevent.wait` from returning.
        if not self.waiting:
            self.watcher.start(self._wake)
        self.waiting.setdefault(signal, set()).add(event)
        try:
            event.wait(timeout)
        finally:
            self.waiting[signal].remove(event)
            if not self.waiting[signal]:
                del self.waiting[signal]
            if not self.waiting and self.lot:
                self.watcher.stop()

    def _wake(self):
        while signal := rb_lot_take(self.lot):
            for event in self.waiting.get(signal, ()):
                event.set()


def wait(timeout):
    """Let other greenlets run until the call that has just parked is worth making again."""
    global per_thread
    cdef uint64_t signal = rb_parking_take()
    if per_thread is None:
        per_thread = sys.modules["gevent.monkey"].get_original("_thread", "_local")()
    cdef _Lot lot = getattr(per_thread, "lot", None)
    if lot is None:
        per_thread.lot = _Lot()
    else:
        lot.wait(signal, timeout if signal else NAP)


def _leave_the_parent():
    """Greenlets live on in a forked child. Those that wait find their objects closed there."""
    cdef _Lot lot = getattr(per_thread, "lot", None)
    if lot is not None:
        del per_thread.lot
        lot.shut()
        for events in lot.waiting.values():
            for event in events:
                event.set()


os.register_at_fork(after_in_child=_leave_the_parent)
