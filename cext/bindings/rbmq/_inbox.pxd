cimport cython
from libc.stdint cimport uint64_t

from c_base cimport rb_region
from c_buffer cimport rb_reader, rb_reader_consume, rb_ring_at
from c_mq cimport rb_record, rb_record_read
from rocketnet._calls cimport Handle
from rocketnet._link cimport Link


# The place in a list, oldest first, of a payload that is being read where it lies.
cdef struct Pin:
    Pin *older
    Pin *newer
    uint64_t start
    uint64_t noted  # the inbox's, at the time
    bint listed


@cython.final
cdef class Inbox(Handle):
    cdef rb_reader *reader
    cdef Link link
    cdef bint is_open
    cdef public bint skips  # the broker sends no record that there is no room for
    cdef uint64_t capacity
    cdef public uint64_t max_payload  # the broker's limit, once it has said
    cdef uint64_t position  # of the next record
    cdef uint64_t noted  # how many of the bytes before that were a log's notes
    cdef uint64_t head  # as last seen, so that the usual call reads nothing that a worker writes
    cdef bytes large  # a record that is larger than the ring
    cdef size_t filled
    cdef Pin *oldest
    cdef Pin *newest
    cdef rb_region *view  # the mapping that pinned payloads are read through

    cdef bint find(self, rb_record *record) except -1
    cdef bint assemble(self, rb_record *record) except -1
    cdef int unpin_all(self) except -1
    cdef object pin(self, const rb_record *record)


cdef inline bint is_next(Inbox inbox, rb_record *record) noexcept:
    """Whether the next record lies whole in what was seen to have arrived."""
    return rb_record_read(
        rb_ring_at(inbox.reader.ring, inbox.position), inbox.head - inbox.position, record
    )


cdef inline uint64_t most_pinned(Inbox inbox) noexcept:
    """How much one call may pin, so that keeping it while making the next call always works."""
    return inbox.capacity // (4 if inbox.skips else 2)


cdef inline void release(Inbox inbox) noexcept:
    rb_reader_consume(inbox.reader, inbox.oldest.start if inbox.oldest else inbox.position)
