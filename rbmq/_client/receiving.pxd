from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from c_base cimport rb_generation
from c_mq cimport RB_DEALT, RB_PLACE, rb_bytes, rb_has_expired, rb_record
from rbmq._client.hand cimport Hand, Run, run_of
from rbmq._client.inbox cimport Inbox, is_next
from rbmq._client.payloads cimport Payloads
from rbmq._wire.message cimport Message
from rbmq._wire.place cimport Place
from rbmq._wire.rows cimport Columns
from rocketnet._core.calls cimport Handle


cdef class Receiving


# The readers of all a log's shards, or a subscriber's two lanes, as the first of them sees them.
# Each call returns the one that has the next record, or None.
cdef class Sources:
    cdef Receiving find(self, Receiving first, rb_record *record, uint64_t deadline)
    cdef Receiving find_now(self, Receiving first, rb_record *record)
    cdef void end_turn(self) noexcept


cdef class Receiving(Handle):
    cdef Sources sources  # None, unless it receives for others too
    cdef object news  # a mailbox that hears of arrivals, if it is one of such readers
    cdef uint8_t shard
    cdef object session
    cdef object responder
    cdef public object _gaps
    cdef public int64_t _skew  # its channel's
    cdef public bint _keeps_newest
    cdef uint64_t spared  # the count of a message that is not outrun, so that a flood lets one by
    cdef bint reads_log
    cdef bint copies
    cdef Payloads payloads
    cdef Place place
    cdef size_t rewinds  # those whose note has yet to come
    cdef readonly uint64_t _received  # the offset after the last message or gap from a log
    cdef bint closed
    cdef readonly bint _is_at_end  # of a reading that has one
    cdef uint32_t readable_in  # the generation in which it gives messages, or 0
    cdef Inbox inbox
    cdef list later  # the inboxes of newer connections
    cdef Run run  # of dealt messages, which the next record is in if it has any left
    cdef readonly Hand _hand
    # Topics seen lately, by hash, and the last one.
    cdef list topics
    cdef str topic
    cdef rb_bytes encoded_topic

    cdef bint heed(self, const rb_record *note) except -1
    cdef int discard(self, const rb_record *record) except -1
    cdef int pass_gap(self, const rb_record *note) except -1
    cdef int turn_to_next_inbox(self) except -1
    cdef bint poll(self, rb_record *record, bint passes_gaps=*) except -1
    cdef int pass_message(self, const rb_record *record) except -1
    cdef int sleep(self, uint64_t deadline, str awaited) except -1
    cdef Receiving source_of_next(self, rb_record *record, object timeout)
    cdef int turn_to(self, rb_bytes encoded) except -1
    cdef Message take(self, const rb_record *record, bint in_batch=*, Message message=*)
    cdef list take_many(self, list messages, rb_record *record, uint64_t most)
    cdef object take_columns(self, Columns columns, const rb_record *first, uint64_t most)


cdef inline void note_place(Receiving self, const rb_record *note) noexcept:
    if note.kind == RB_PLACE:
        self.place = Place(note.envelope.address, note.envelope.token, True)
    else:
        self.run = run_of(note)


cdef inline bint is_given_back(Receiving self) noexcept:
    return self.run.left and self.run.round != self._hand.round


cdef inline bint is_next_message(Receiving self, rb_record *record) noexcept:
    while self.readable_in == rb_generation and is_next(self.inbox, record):
        if record.kind != RB_PLACE and record.kind != RB_DEALT:
            return record.kind < RB_PLACE and not is_given_back(self)
        note_place(self, record)
        self.inbox.position += record.size
        self.inbox.overhead += record.size
    return False


cdef inline bint is_outrun(Receiving self) noexcept:
    """Whether the broker has dropped newer messages than the next, so this one goes too."""
    if not self._keeps_newest or self.inbox.large is not None or self.place.offset == self.spared:
        return False
    return self.inbox.position < self.inbox.reader.skipped_at


cdef inline bint is_spent(Receiving self, const rb_record *record) noexcept:
    return rb_has_expired(record, self._skew) or is_outrun(self)


cdef inline bint is_ready(Receiving self, rb_record *record) noexcept:
    return is_next_message(self, record) and not is_spent(self, record)
