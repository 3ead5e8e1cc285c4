cimport cython

from c_mq cimport rb_log
from rbmq.broker._router cimport Router
from rocketnet._core.calls cimport Handle


@cython.final
cdef class Log(Handle):
    cdef rb_log *log
    cdef Router router
    cdef readonly object cut
