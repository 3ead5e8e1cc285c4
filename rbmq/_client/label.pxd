from libc.stdint cimport uint8_t, uint64_t

from c_buffer cimport rb_loan
from c_mq cimport (
    RB_PLAIN,
    rb_bytes,
    rb_envelope,
    rb_handling,
    rb_has_handling,
    rb_kind,
    rb_record_size,
)


# All of a record but its payload.
cdef struct Label:
    rb_kind kind
    rb_envelope envelope
    rb_bytes topic
    rb_bytes headers
    rb_handling handling
    bint in_batch  # more follow at once, and then comes `offer_held`
    rb_loan *written  # that has the whole record already; or NULL


cdef inline Label plain(rb_bytes topic) noexcept:
    cdef Label label
    label.kind = RB_PLAIN
    label.envelope.address = label.envelope.token = 0
    label.topic = topic
    label.headers = rb_bytes(NULL, 0)
    label.handling.expiry, label.handling.is_urgent = 0, False
    label.in_batch = False
    label.written = NULL
    return label


cdef rb_handling handling_for(object ttl, object urgent) except *
cdef void pad(uint8_t *place, uint64_t size) noexcept


cdef inline bint needs_handling(const Label *label) noexcept:
    """A program's own header that looks like a handling stays its own behind a real one."""
    return label.handling.expiry or label.handling.is_urgent or rb_has_handling(label.headers)


cdef inline uint64_t size_of(const Label *label, size_t payload_size) noexcept:
    cdef uint64_t size = rb_record_size(label.topic.size, label.headers.size, payload_size)
    return size + (sizeof(rb_envelope) if label.kind else 0)


cdef inline bint may_be_lent(const Label *label) noexcept:
    """The broker writes into the others."""
    return not (label.kind or needs_handling(label))
