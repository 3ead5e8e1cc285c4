cimport cython
from libc.stdint cimport uint64_t

from c_mq cimport rb_inlet, rb_outlet
from rbmq._wire.permit cimport Permit
from rbmq.broker._router cimport Router
from rocketnet._core.calls cimport Handle


@cython.final
@cython.no_gc
cdef class Inlet(Handle):
    cdef rb_inlet *inlet
    cdef Router router
    cdef tuple needed  # what its terms point to

    cdef void destroy(self) noexcept
    cdef rb_inlet *core(self) except NULL


@cython.final
@cython.no_gc
cdef class Outlet(Handle):
    cdef rb_outlet *outlet
    cdef Router router
    cdef Permit permit
    cdef readonly uint64_t id
    cdef dict interests  # by pattern, and then by group and filter
    cdef public object watcher
    cdef readonly Py_ssize_t subscriptions
    cdef readonly Py_ssize_t characters  # in their patterns and filters
    cdef uint64_t charged

    cdef int count(self, str pattern, str where, Py_ssize_t cost, Py_ssize_t change) except -1
    cdef void destroy(self) noexcept
    cdef rb_outlet *core(self) except NULL
