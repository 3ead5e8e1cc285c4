"""Checks the start of a reading that another broker is to serve."""

from c_mq cimport RB_ANY_OFFSET, rb_span
from c_relay cimport rb_log_check_span
from rbmq.broker._logs.log cimport Log
from rocketnet._core.calls cimport check


def check_span(Log log not None, offset, time, until, bint reads_on):
    """Raises what `Outlet.read_log` would."""
    cdef rb_span span = rb_span(
        RB_ANY_OFFSET if offset is None else offset,
        time,
        RB_ANY_OFFSET if until is None else until,
        reads_on,
        0,
        0,
    )
    check(rb_log_check_span(log.log, span))
