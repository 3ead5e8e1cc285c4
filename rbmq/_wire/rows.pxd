cimport cython
from libc.stdint cimport uint8_t, uint64_t

from c_mq cimport rb_bytes, rb_column
from rbmq._wire.place cimport Place


@cython.final
cdef class Rows:
    cdef readonly size_t count
    cdef rb_column value
    cdef rb_column topic
    cdef bint has_topics
    cdef rb_column *headers
    cdef size_t header_count
    cdef tuple owners

    cdef rb_bytes encode_headers(self, size_t row, uint8_t *space) except *
    cdef bint surely_fit(self, uint64_t max_payload) noexcept


@cython.final
cdef class Cells:
    cdef readonly bytes offsets
    cdef readonly bytes values


@cython.final
cdef class Columns:
    cdef readonly size_t count
    cdef readonly Cells topics
    cdef readonly Cells values
    cdef Cells headers
    cdef readonly bytes offsets  # None for live messages, as are the times
    cdef readonly bytes times

    cdef size_t fill(self, rb_bytes records, uint64_t most, Place *place) except? 0
