from libc.stdint cimport uint32_t, uint64_t

from c_buffer cimport rb_out
from rocketbufs._segment cimport Segment
from rocketnet._core.calls cimport Handle


cdef class Producer(Handle):
    cdef rb_out *out
    cdef object in_transit  # by bid, the segments and contexts that a callback waits for

    cdef Segment claim(self, uint32_t bid, object size, object timeout)
    cdef int queue(self, Segment segment, uint64_t size, object context) except -1
