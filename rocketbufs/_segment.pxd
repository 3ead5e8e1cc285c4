cimport cython
from libc.stdint cimport uint32_t, uint64_t

from c_buffer cimport rb_out, rb_ring


@cython.final
cdef class Segment:
    cdef rb_ring *ring
    cdef uint64_t start
    cdef Py_ssize_t size
    cdef uint32_t bid
    cdef uint32_t generation
    # While it is claimed: whose buffer it lies in, and what keeps that alive.
    cdef rb_out *out
    cdef object owner


cdef Segment new_segment()
