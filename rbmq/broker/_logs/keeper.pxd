cimport cython

from c_mq cimport rb_courier, rb_keeper
from rbmq.broker._router cimport Router
from rocketnet._core.calls cimport Handle


@cython.final
cdef class Courier(Handle):
    cdef rb_courier *courier
    cdef object destination


@cython.final
@cython.no_gc
cdef class Keeper(Handle):
    cdef rb_keeper keeper
    cdef readonly tuple shards
    cdef bytes name
    cdef Router router
    cdef dict interests  # by pattern
