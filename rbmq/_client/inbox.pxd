cimport cython
from libc.stdint cimport uint8_t, uint64_t

from c_buffer cimport RB_LEAST_LOAN, rb_loan, rb_reader_pass_loans
from c_mq cimport rb_fetch_ahead, rb_record, rb_record_read
from rbmq._client.payloads cimport Payloads, copy_payload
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
    cdef rb_loan *loan_of(self, const rb_record *record, bint keeps) noexcept
    cdef object take_lent(self, const rb_record *record, Payloads *payloads)
    cdef bint assemble(self, rb_record *record) except -1
    cdef int carry_on_from(self, Inbox last) except -1
    cdef int copy_unread(self, bytearray into) except -1


cdef inline bint is_next(Inbox inbox, rb_record *record) noexcept:
    """Whether the next record lies whole in what was seen to have arrived."""
    return rb_record_read(unread(inbox), inbox.head - inbox.position, record)


cdef const uint8_t *payload_in(void *inbox, const rb_record *record) noexcept


cdef inline bint may_be_lent(Inbox inbox, const rb_record *record) noexcept:
    return record.size >= RB_LEAST_LOAN and inbox.borrows and inbox.large is None


cdef inline void advance(Inbox inbox, uint64_t size) noexcept:
    """Consumes so many bytes. A loan may reach past `head`."""
    inbox.position += size
    inbox.head = max(inbox.head, inbox.position)
    if size >= RB_LEAST_LOAN and inbox.borrows:
        rb_reader_pass_loans(inbox.reader, inbox.position)
    release(inbox)


cdef inline void pass_over(Inbox inbox, const rb_record *record) noexcept:
    """Consumes the record that was found, which was not for the program."""
    if inbox.large is None:
        inbox.overhead += record.size
        advance(inbox, record.size)
    else:
        inbox.large = None


cdef inline uint64_t most_pinned(Inbox inbox) noexcept:
    """How much one call may pin, so that keeping it while making the next call always works."""
    return inbox.capacity // (4 if inbox.skips else 2)


cdef inline object take_payload(
    Inbox inbox, const rb_record *record, Payloads *payloads, bint copies
):
    if may_be_lent(inbox, record):
        data = inbox.take_lent(record, payloads if copies else NULL)
        if data is not None:
            return data
    if copies or inbox.large is not None or record.size > most_pinned(inbox):
        rb_fetch_ahead(record.payload.data, record.size, False)
        return copy_payload(payloads, record.payload)
    return inbox.pin(record.payload.data, record.payload.size)
