"""What every call into the core shares: its errors, its deadline, Ctrl-C, and the fork check.

A call that waits is a loop, which checks for signals between slices:

    while again(status, deadline, "a message"):
        with nogil:
            status = rb_something(..., next_slice(deadline))

Under gevent a slice parks instead of sleeping, and `again` lets the other greenlets run.
"""

from cpython.exc cimport PyErr_CheckSignals
from cpython.long cimport PyLong_AsLongLongAndOverflow
from posix.unistd cimport getpid

from c_base cimport (
    RB_AGAIN,
    RB_CLOSED,
    RB_EVICTED,
    RB_FULL,
    RB_LOST,
    RB_MILLISECOND,
    RB_MISUSE,
    RB_NEVER,
    RB_PARK,
    RB_SECOND,
    RB_STORAGE,
    RB_SYSTEM,
    RB_TOO_LARGE,
    RB_UNAVAILABLE,
    rb_failure,
    rb_now,
)

import os
import threading

from rocketnet import _errors
from rocketnet._core import greenlets


cdef extern from "pythread.h" nogil:
    unsigned long PyThread_get_thread_ident()


cdef dict ERRORS = {
    RB_CLOSED: _errors.Closed,
    RB_LOST: _errors.ConnectionLost,
    RB_EVICTED: _errors.ConnectionLost,
    RB_STORAGE: _errors.Error,
    RB_FULL: _errors.BufferFull,
    RB_TOO_LARGE: _errors.MessageTooLarge,
    RB_MISUSE: _errors.UsageError,
    RB_SYSTEM: _errors.SystemRefusal,
    RB_UNAVAILABLE: _errors.TransportUnavailable,
}
cdef double CENTURY = 100 * 365.25 * 86400
cdef unsigned long main_thread = threading.main_thread().ident
cdef bint parks = False


def set_storage_error(kind):
    """For the layer that stores messages: what to raise when that fails."""
    ERRORS[RB_STORAGE] = kind


def _become_main_thread():
    global main_thread
    main_thread = PyThread_get_thread_ident()


os.register_at_fork(after_in_child=_become_main_thread)


cdef class Handle:
    """An object of the core, which only the process that made it may touch."""

    def __cinit__(self):
        self._generation = rb_generation

    @property
    def _inherited(self):
        return not is_ours(self)

    def __reduce__(self):
        raise TypeError(
            f"a {type(self).__name__} cannot be pickled; make one in each process that needs it"
        )


cdef str failure():
    return rb_failure().decode("utf-8", "replace")


cdef object error_for(rb_status status):
    return ERRORS[status](failure())


cdef int refuse_child() except -1:
    raise _errors.Closed(
        f"this object belongs to the process that forked this one ({getpid()}); make a new one"
    )


cdef uint64_t deadline_after(object timeout) except? 1:
    if timeout is None:
        return RB_NEVER
    cdef double seconds = timeout
    if not seconds >= 0:
        raise _errors.UsageError(f"a timeout is None or seconds from 0 up, not {timeout!r}")
    if seconds > CENTURY:
        return RB_NEVER
    return rb_now() + <uint64_t>(seconds * RB_SECOND) if seconds else 0


cdef object time_left(uint64_t deadline):
    if deadline == RB_NEVER:
        return None
    return <double>(deadline - min(deadline, rb_now())) / RB_SECOND


cdef int look_for_greenlets() except -1:
    """For whatever is made ahead of a wait. A program may patch long after its imports."""
    global parks
    if parks != greenlets.in_use():  # Other threads read it without the GIL.
        parks = not parks
    return 0


cdef uint64_t caller() except? 0:
    """What tells this thread, or this greenlet, from all others."""
    return <uint64_t>threading.get_ident() if parks else PyThread_get_thread_ident()


cdef uint64_t first_slice(uint64_t deadline) noexcept nogil:
    """For a try that keeps the GIL."""
    return RB_PARK if parks and deadline else 0


cdef uint64_t next_slice(uint64_t deadline) noexcept nogil:
    if parks:
        return first_slice(deadline)
    # A signal interrupts a wait, unless it comes just before it or goes to another thread.
    if not deadline or PyThread_get_thread_ident() != main_thread:
        return deadline
    return min(deadline, rb_now() + 250 * RB_MILLISECOND)


cdef bint has_time(uint64_t deadline) except -1:
    """After a slice that gave RB_AGAIN: whether to go on to the next."""
    cdef bint is_early = deadline == RB_NEVER or rb_now() < deadline
    if parks and is_early:
        greenlets.wait(time_left(deadline))
    PyErr_CheckSignals()
    return is_early


cdef bint again(rb_status status, uint64_t deadline, str awaited) except -1:
    if status != RB_AGAIN:
        return check(status)
    if not has_time(deadline):
        raise _errors.Timeout(f"timed out waiting for {awaited}")
    return True


cdef uint64_t bounded(object number, str name, uint64_t least, uint64_t most) except? 1:
    cdef int overflow
    cdef long long value = PyLong_AsLongLongAndOverflow(number, &overflow)
    if value < 0 or not least <= <uint64_t>value <= most:
        span = f"{least} or more" if most == RB_NEVER else f"from {least} to {most}"
        raise _errors.UsageError(f"{name} must be {span}, not {number}")
    return value
