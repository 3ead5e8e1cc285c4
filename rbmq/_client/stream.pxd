cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t

from c_base cimport rb_generation
from c_buffer cimport rb_loan
from c_mq cimport rb_bytes, rb_permit_allows, rb_record_size, rb_record_write
from rbmq._client.label cimport Label
from rbmq._wire.permit cimport Permit, core_of
from rocketbufs._streams.writer cimport Writer, claim, commit, offer
from rocketnet._core.calls cimport Handle
from rocketnet._core.link cimport Link


@cython.final
cdef class Stream(Handle):
    cdef readonly uint32_t bid
    cdef readonly uint64_t capacity
    cdef public unsigned sizing  # of its window in the broker
    cdef uint64_t max_payload
    cdef public str way_out  # for a payload above that
    cdef uint64_t max_in_ring  # a larger payload is lent, or refused
    cdef public Permit permit
    cdef public bint is_handled  # its broker knows of times to live, and of urgency
    cdef public Stream express  # that takes its urgent records
    cdef public bint is_dormant  # it is not to be opened until it has a record
    cdef public size_t forbidden  # records that a resume gave up, for want of permission
    cdef public size_t too_large  # and for a lower limit
    cdef public object withdrawn  # the tokens of requests that are not to be sent again
    cdef object session
    cdef uint32_t writable_in  # the generation in which it takes records now, or 0
    cdef bint stopped
    cdef bint has_replies  # to reply subjects, which its permit says nothing of
    cdef bint cut_short  # it was closed with records that were not routed
    cdef Link link  # the last one that it had
    cdef Writer writer  # None between connections
    cdef uint64_t base  # its own position at the start of the writer, or of `unsent`
    cdef bytes unsent
    cdef dict moved  # by encoded topic, the streams that have taken some over; or None
    cdef uint64_t held  # bytes that are committed, and still have to be offered
    cdef str why_held  # what the broker has said about the records before `held_until`
    cdef uint64_t held_until

    cdef str awaited(self, str what, str usual_cause)
    cdef void offer_held(self) noexcept
    cdef int check_open(self) except -1
    cdef int forbid(self, rb_bytes topic) except -1
    cdef int check_size(self, rb_bytes topic, size_t size) except -1
    cdef bint try_lend(self, const Label *label, rb_bytes payload, uint8_t *place) noexcept
    cdef uint64_t try_put(self, const Label *label, rb_bytes payload) except? 1
    cdef int await_writer(self, Link link, uint64_t deadline, bint to_flush) except -1
    cdef int wait_for_room(self, uint64_t size, uint64_t deadline) except -1
    cdef int reserve(self, const Label *label, size_t size, uint64_t deadline, rb_loan **) except -1
    cdef int put_moved(self, Label label, rb_bytes payload, uint64_t deadline) except -1
    cdef int put_as_is(self, const Label *label, rb_bytes payload, uint64_t deadline) except -1
    cdef bint keep_for_opening(self, const Label *label, rb_bytes payload) except -1
    cdef int put_handled(self, Label label, rb_bytes payload, uint64_t deadline) except -1
    cdef int put(self, const Label *label, rb_bytes payload, uint64_t deadline) except -1
    cdef int put_object(self, const Label *label, object data, uint64_t deadline) except -1
    cdef int put_with_headers(
        self, Label label, object headers, object data, uint64_t deadline
    ) except -1
    cdef uint64_t end_of_topic(self, rb_bytes topic) noexcept
    cdef int wait_until_routed(self, uint64_t position, uint64_t deadline) except -1


cdef inline int check_permit(Stream stream, rb_bytes topic) except -1:
    return 0 if rb_permit_allows(core_of(stream.permit), topic) else stream.forbid(topic)


cdef inline bint put_at_once(Stream stream, rb_bytes topic, rb_bytes payload) noexcept:
    """The usual case: a plain message without headers, for which there is room."""
    cdef uint64_t size = rb_record_size(topic.size, 0, payload.size)
    if stream.writable_in != rb_generation or payload.size > stream.max_in_ring:
        return False
    cdef Writer writer = stream.writer
    cdef uint8_t *place = claim(writer, size)
    if not place:
        return False
    rb_record_write(place, topic, rb_bytes(NULL, 0), payload)
    if commit(writer, size):
        offer(writer)
    return True
