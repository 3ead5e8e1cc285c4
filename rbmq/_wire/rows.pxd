cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t

from c_mq cimport rb_bytes, rb_bytes_equal, rb_column, rb_header, rb_header_next, rb_record
from rbmq._wire.place cimport Place


cdef int describe(rb_column *column, array) except -1


cdef inline bint find_header(rb_bytes headers, rb_bytes name, rb_header *found) noexcept:
    while rb_header_next(&headers, found):
        if rb_bytes_equal(found.name, name):
            return True
    return False


cdef inline bint is_same_value(const rb_header *one, const rb_header *other) noexcept:
    return one.type == other.type and rb_bytes_equal(one.value, other.value)


@cython.final
cdef class Rows:
    cdef readonly size_t count
    cdef rb_column value
    cdef rb_column topic
    cdef bint has_topics
    cdef rb_column *headers
    cdef size_t header_count
    cdef rb_column copied
    cdef bint has_copied
    cdef bint key_must_agree
    cdef bint has_headers
    cdef tuple owners

    cdef rb_bytes encode_headers(self, size_t row, uint8_t *space) except *
    cdef bint surely_fit(self, uint64_t max_payload) noexcept


@cython.final
cdef class Cells:
    cdef readonly bytes offsets
    cdef readonly bytes values


# Where a record's payload lies, which need not be behind its headers.
ctypedef const uint8_t *(*PayloadFinder)(void *owner, const rb_record *record) noexcept


@cython.final
cdef class Columns:
    cdef readonly size_t count
    cdef readonly Cells topics
    cdef readonly Cells values
    cdef readonly Cells headers  # encoded, with their marks; None in both parts if there are none
    cdef readonly bytes offsets  # None for live messages, as are the times
    cdef readonly bytes times
    cdef readonly uint8_t shard

    cdef bint find_headers(self, size_t row, rb_bytes *headers) noexcept
    cdef size_t fill(
        self, rb_bytes records, uint64_t most, int64_t now, Place *, PayloadFinder, void *owner
    ) except? 0
