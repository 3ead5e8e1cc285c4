cimport cython

from c_mq cimport rb_permit


@cython.final
@cython.no_gc
cdef class Permit:
    cdef rb_permit permit
    cdef readonly str summary


cdef inline rb_permit *core_of(Permit permit) noexcept:
    return NULL if permit is None else &permit.permit
