cimport cython
from libc.stdint cimport uint64_t

from c_mq cimport rb_record, rb_record_read
from rocketbufs._streams.reader cimport Reader, release, unread


@cython.final
cdef class Inbox(Reader):
    cdef public bint skips  # the broker sends no record that there is no room for
    cdef public uint64_t max_payload  # the broker's limit, once it has said
    cdef public uint64_t origin  # it continues the inbox before it if they have the same
    cdef public uint64_t start  # how many bytes of its stream came before it
    cdef public uint64_t skipped_before  # in the streams before its own
    cdef public bint is_attached  # to a session's stream
    cdef public bint follows_gap
    cdef bytes large  # a record that is larger than the ring, or began in the inbox before
    cdef size_t filled

    cdef bint find(self, rb_record *record) except -1
    cdef bint assemble(self, rb_record *record) except -1
    cdef int carry_on_from(self, Inbox last) except -1
    cdef int copy_unread(self, bytearray into) except -1


cdef inline bint is_next(Inbox inbox, rb_record *record) noexcept:
    """Whether the next record lies whole in what was seen to have arrived."""
    return rb_record_read(unread(inbox), inbox.head - inbox.position, record)


cdef inline void pass_over(Inbox inbox, const rb_record *record) noexcept:
    """Consumes the record that was found, which was not for the program."""
    if inbox.large is None:
        inbox.position += record.size
        inbox.overhead += record.size
        release(inbox)
    else:
        inbox.large = None


cdef inline uint64_t most_pinned(Inbox inbox) noexcept:
    """How much one call may pin, so that keeping it while making the next call always works."""
    return inbox.capacity // (4 if inbox.skips else 2)
