"""What a client writes into a record besides its payload."""

from libc.math cimport ceil
from libc.stdint cimport int64_t
from libc.string cimport memset

from c_mq cimport RB_PADDING, rb_record_write, rb_record_write_as

from numbers import Real

from rocketnet._core import UsageError

cdef enum:
    PADDING_SIZE = 2048

# Seconds. A message that is to live longer never expires.
cdef double LONGEST_TTL = 1e10


cdef rb_handling handling_for(object ttl, object urgent) except *:
    if urgent is not True and urgent is not False:
        raise TypeError(f"urgent is True or False, not {urgent!r}")
    if ttl is None:
        return rb_handling(0, urgent)
    if type(ttl) not in (float, int) and (isinstance(ttl, bool) or not isinstance(ttl, Real)):
        raise TypeError(f"ttl is None or a number of seconds, not {ttl!r}")
    if not ttl > 0:
        raise UsageError(f"ttl is None or seconds above 0, not {ttl!r}")
    return rb_handling(0 if ttl > LONGEST_TTL else -<int64_t>ceil(<double>ttl * 1e6), urgent)


cdef void pad(uint8_t *place, uint64_t size) noexcept:
    """Fills the place of a record with some that the broker skips, and that fit any buffer.

    Logs know a resend by its position, so the records after it have to stay where they are.
    """
    cdef uint8_t space[2 * PADDING_SIZE]
    cdef uint8_t *zeros = <uint8_t *>memset(space, 0, sizeof(space))
    cdef rb_bytes nothing = rb_bytes(zeros, 0)
    cdef uint64_t part, least = rb_record_size(0, 0, 0) + sizeof(rb_envelope)
    if size < least:
        rb_record_write(place, nothing, nothing, rb_bytes(zeros, size - rb_record_size(0, 0, 0)))
        return
    while size:
        part = size if size < 2 * PADDING_SIZE else PADDING_SIZE
        rb_record_write_as(
            place, RB_PADDING, rb_envelope(0, 0), nothing, nothing, rb_bytes(zeros, part - least)
        )
        place += part
        size -= part
