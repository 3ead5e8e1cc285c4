"""Daemon threads that can start for as long as the program runs.

CPython 3.12.0 to 3.12.2 refuse to start one once the main thread has ended, although other threads
and `atexit` functions still run. They do let a thread that C has started call Python.
"""

from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)

import _thread
import sys
import threading


cdef extern from "pythread.h":
    const unsigned long PYTHREAD_INVALID_THREAD_ID
    unsigned long PyThread_start_new_thread(void (*run)(void *) noexcept nogil, void *argument)


cdef struct Launch:
    void *target
    PyThread_type_lock begun


cdef void run_launched(void *argument) noexcept with gil:
    cdef Launch *launch = <Launch *>argument
    target = <object>launch.target
    PyThread_release_lock(launch.begun)
    target()


cdef int start_anyway(target, refusal) except -1:
    """Raises `refusal`, unless its only reason is that the main thread has ended."""
    if "interpreter shutdown" not in str(refusal) or sys.is_finalizing():
        raise refusal
    cdef Launch launch = Launch(<void *>target, PyThread_allocate_lock())
    if not launch.begun:
        raise MemoryError
    try:
        PyThread_acquire_lock(launch.begun, WAIT_LOCK)
        if PyThread_start_new_thread(run_launched, &launch) == PYTHREAD_INVALID_THREAD_ID:
            raise RuntimeError("can't start new thread") from None
        # It must enter the interpreter before that ends, and needs `launch` until then.
        with nogil:
            PyThread_acquire_lock(launch.begun, WAIT_LOCK)
    finally:
        PyThread_free_lock(launch.begun)
    return 0


def start_from_finalizer(target):
    """Runs `target` on a thread that cannot be joined. It takes no lock that Python code holds."""
    try:
        _thread.start_new_thread(target, ())
    except RuntimeError as refusal:
        start_anyway(target, refusal)


class Daemon:
    """What the library needs of a daemon `threading.Thread`."""

    def __init__(self, target, name):
        self._thread = threading.Thread(target=target, name=name, daemon=True)
        self._ended = self._ident = None

    def start(self):
        try:
            self._thread.start()
        except RuntimeError as refusal:
            self._ended = threading.Event()
            start_anyway(self._run, refusal)

    def is_current(self):
        return threading.get_ident() in (self._thread.ident, self._ident)

    def join(self, timeout=None):
        if self._ended is None:
            self._thread.join(timeout)
        else:
            self._ended.wait(timeout)

    def _run(self):
        self._ident = threading.get_ident()
        try:
            self._thread.run()
        finally:
            self._ended.set()
