"""The records that one connection has brought.

The GIL is the consumer's lock: from finding a record to consuming it nothing runs that could
release it.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy

from c_buffer cimport rb_reader_copy, rb_reader_find_loan, rb_reader_need
from c_mq cimport rb_bytes, rb_largest_record, rb_record_size
from c_net cimport RB_MAX_BUFFER_SIZE
from rocketbufs._streams.reader cimport arrived, catch_up, release

from rocketbufs import BufferFull, ConnectionLost


cdef int check_size(Inbox inbox, const rb_record *record) except -1:
    if record.size > rb_largest_record(inbox.max_payload):
        raise ConnectionLost("the broker sent a record that is larger than its own limit")
    return 0


cdef int start_large(Inbox inbox, const uint8_t *part, size_t filled, uint64_t size) except -1:
    cdef bytes large = PyBytes_FromStringAndSize(NULL, size)
    memcpy(PyBytes_AS_STRING(large), part, filled)
    inbox.large, inbox.filled = large, filled
    return 0


cdef uint8_t *extend(bytearray array, size_t size) except NULL:
    cdef size_t used = len(array)
    PyByteArray_Resize(array, used + size)
    return <uint8_t *>PyByteArray_AS_STRING(array) + used


cdef inline size_t label_size(const rb_record *record) noexcept:
    return rb_record_size(record.topic.size, record.headers.size, 0)


cdef const uint8_t *payload_in(void *inbox, const rb_record *record) noexcept:
    """Where the payload of an unread record lies. No earlier one is looked for after this."""
    cdef rb_loan *loan = NULL
    if may_be_lent(<Inbox>inbox, record):
        loan = (<Inbox>inbox).loan_of(record, False)
    if not loan:
        return record.payload.data
    (<Inbox>inbox).overhead += record.size
    return loan.bytes + label_size(record)


cdef bint find_oversize_loan(Inbox inbox, rb_record *record) noexcept:
    """Whether the next record, which the ring could not hold, is lent."""
    cdef rb_record whole
    if not rb_record_read(unread(inbox), record.size, &whole):
        return False
    if label_size(&whole) > inbox.capacity or not inbox.loan_of(&whole, False):
        return False
    record[0] = whole
    return True


@cython.final
@cython.no_gc
cdef class Inbox(Reader):
    """Reads the broker's stream `bid` as records. Notes and loans count as its `overhead`."""

    def __init__(self, link, bid, size, bint skips, alertness, sizing=0, borrows=False):
        Reader.__init__(self, link, bid, size, alertness, sizing, borrows)
        self.max_payload = RB_MAX_BUFFER_SIZE
        self.skips = skips

    cdef bint find(self, rb_record *record) except -1:
        """Whether the next record has arrived. It may lie in `large`."""
        catch_up(self)
        if self.large is not None:
            return self.assemble(record)
        if is_next(self, record):
            return True
        check_size(self, record)
        if record.size > self.capacity and self.borrows and find_oversize_loan(self, record):
            return True
        cdef uint64_t pinned = self.position - self.oldest.start if self.oldest else 0
        cdef uint64_t wanted = self.capacity // 4 if self.skips else record.size
        # Keeping the last message while asking for the next must work, whatever their sizes.
        if pinned and pinned + record.size > self.capacity and record.size > self.capacity // 2:
            self.unpin_all()
        elif pinned and pinned + wanted > self.capacity:
            # Notes are not the program's doing.
            if pinned - (self.overhead - self.oldest.overhead) > most_pinned(self):
                raise BufferFull(
                    "the buffer is full up to a message that was received with copy=False and is "
                    "still in use; drop it and all that was made from its data, or copy what is to "
                    "be kept"
                )
            self.unpin_all()
        if self.reader.shrinks:
            rb_reader_need(self.reader, self.capacity if self.skips else pinned + record.size)
        if record.size <= self.capacity:
            return False
        start_large(self, unread(self), 0, record.size)
        return self.assemble(record)

    cdef rb_loan *loan_of(self, const rb_record *record, bint keeps) noexcept:
        """The one that has a record whose label lies in what is `unread`, or NULL."""
        if record.kind:
            return NULL
        cdef uint64_t start = self.position + (record.payload.data - unread(self))
        return rb_reader_find_loan(self.reader, start - label_size(record), record.size, keeps)

    cdef object take_lent(self, const rb_record *record, Payloads *payloads):
        """The next record's payload if it is lent, or None. With `payloads` it is a copy."""
        cdef rb_loan *loan = self.loan_of(record, payloads == NULL)
        cdef size_t offset = label_size(record)
        if not loan:
            return None
        self.overhead += record.size
        if not payloads:
            return self.pin_loan(loan, offset, record.payload.size)
        return copy_payload(payloads, rb_bytes(loan.bytes + offset, record.payload.size))

    cdef bint assemble(self, rb_record *record) except -1:
        cdef char *whole = PyBytes_AS_STRING(self.large)
        cdef size_t size = min(self.head - self.position, len(self.large) - self.filled)
        memcpy(whole + self.filled, unread(self), size)
        self.filled += size
        self.position += size
        self.head = self.position  # so that `is_next` finds nothing meanwhile
        release(self)
        if rb_record_read(<uint8_t *>whole, self.filled, record):
            return True
        if record.size <= <size_t>len(self.large):
            return False
        # The inbox before had ended within the prefix.
        check_size(self, record)
        start_large(self, <uint8_t *>whole, self.filled, record.size)
        return self.assemble(record)

    cdef int carry_on_from(self, Inbox last) except -1:
        """Takes over the start of a record, which is all that `last` has left."""
        cdef rb_record record
        if last.large is not None:
            self.large, self.filled = last.large, last.filled
        elif last.head > last.position:
            is_next(last, &record)
            start_large(self, unread(last), last.head - last.position, record.size)
        return 0

    cdef int copy_unread(self, bytearray into) except -1:
        if self.large is not None:
            memcpy(extend(into, self.filled), PyBytes_AS_STRING(self.large), self.filled)
        cdef uint64_t end = arrived(self)
        rb_reader_copy(self.reader, extend(into, end - self.position), self.position, end)
        return 0

    @property
    def unread_size(self):
        return arrived(self) - self.position if self.is_open else 0

    @property
    def end(self):
        """How many bytes of its stream have arrived."""
        return self.start + (arrived(self) if self.is_open else self.position)

    def close(self):
        self.large = None
        Reader.close(self)
