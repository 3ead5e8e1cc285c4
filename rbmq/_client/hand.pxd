from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from c_base cimport rb_coarse_now
from c_buffer cimport rb_want_body
from c_mq cimport rb_bytes, rb_record
from rbmq._client.inbox cimport Inbox


# Messages that follow one note of their dealing.
cdef struct Run:
    uint64_t group
    uint32_t round
    uint32_t left
    uint64_t passed


cdef class Hand:
    cdef public bint is_member  # it is, or has been, in a group
    cdef public bint is_mixed  # it also has patterns outside groups
    cdef readonly bint keeps  # what it has been dealt is its own to answer for
    cdef Inbox inbox  # on which it reports, if that is attached
    cdef uint32_t round
    cdef uint64_t received, reported
    cdef uint64_t unreported_bytes
    cdef uint64_t reported_at
    cdef uint64_t due, due_at  # a count, and a time, from which the next message is reported
    cdef uint64_t taken_at, pause  # of the last message, and the time since the one before
    cdef uint64_t allowed  # the most that it can have been dealt so far
    cdef double recent  # about how many it has received in the last 50 ms
    cdef uint64_t batch  # how many its next batch may have, if it takes batches
    cdef bint is_idle

    cdef uint64_t appetite(self) noexcept
    cdef void reckon(self) noexcept
    cdef void report(self) noexcept
    cdef void send(self, uint8_t flags, rb_want_body body) noexcept
    cdef void note_received(self, Inbox inbox, uint64_t size) noexcept
    cdef void note_batch(self, uint64_t most) noexcept
    cdef void note_idle(self) noexcept


cdef inline Run run_of(const rb_record *note) noexcept:
    return Run(note.envelope.address, note.envelope.token >> 32, <uint32_t>note.envelope.token, 0)


cdef inline bint is_report_due(Hand hand) noexcept:
    if hand.received >= hand.due or hand.unreported_bytes >= 256 << 10:
        return True
    return hand.taken_at >= hand.due_at


cdef inline bint count_dealt(Hand hand, uint64_t size) noexcept:
    """Returns whether a report is due. Until one, the publisher has to keep these bytes."""
    cdef uint64_t now = rb_coarse_now()
    hand.pause, hand.taken_at = now - hand.taken_at, now
    hand.received += 1
    hand.unreported_bytes += size
    return is_report_due(hand)


cdef size_t count_runs(rb_bytes, uint64_t most, uint32_t round, int64_t now, Run *run) noexcept
cdef int append_returned(bytearray into, uint64_t group, const rb_record *record) except -1
cdef bytes dealt_among(bytearray records, Run run, uint32_t round)
