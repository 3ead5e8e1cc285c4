cimport cython
from libc.stdint cimport uint64_t

from c_mq cimport rb_record, rb_record_read
from rocketbufs._streams.reader cimport Reader, unread


@cython.final
cdef class Inbox(Reader):
    cdef public bint skips  # the broker sends no record that there is no room for
    cdef public uint64_t max_payload  # the broker's limit, once it has said
    cdef bytes large  # a record that is larger than the ring
    cdef size_t filled

    cdef bint find(self, rb_record *record) except -1
    cdef bint assemble(self, rb_record *record) except -1


cdef inline bint is_next(Inbox inbox, rb_record *record) noexcept:
    """Whether the next record lies whole in what was seen to have arrived."""
    return rb_record_read(unread(inbox), inbox.head - inbox.position, record)


cdef inline uint64_t most_pinned(Inbox inbox) noexcept:
    """How much one call may pin, so that keeping it while making the next call always works."""
    return inbox.capacity // (4 if inbox.skips else 2)
