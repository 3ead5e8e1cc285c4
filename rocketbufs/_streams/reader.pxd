cimport cython
from libc.stdint cimport uint8_t, uint64_t

from c_base cimport rb_region, rb_status
from c_buffer cimport rb_reader, rb_reader_consume, rb_ring_at, rb_ring_head
from rocketnet._core.calls cimport Handle
from rocketnet._core.link cimport Link


# The place in a list, oldest first, of bytes that are being read where they lie.
cdef struct Pin:
    Pin *older
    Pin *newer
    uint64_t start
    uint64_t overhead  # the reader's, at the time
    bint listed


@cython.no_gc
cdef class Reader(Handle):
    cdef rb_reader *reader
    cdef Link link
    cdef bint is_open
    cdef uint64_t capacity
    cdef uint64_t position  # of the next byte to read. Whoever reads moves it.
    cdef uint64_t overhead  # how many of the bytes before that were not meant for the program
    cdef uint64_t head  # as last seen, so that the usual call reads nothing that a worker writes
    cdef Pin *oldest
    cdef Pin *newest
    cdef rb_region *view  # the mapping that pinned bytes are read through

    cdef rb_status await_more(self, uint64_t deadline) noexcept
    cdef object pin(self, const uint8_t *data, size_t size)
    cdef int unpin_all(self) except -1


cdef inline uint64_t arrived(Reader reader) noexcept:
    """The position after the last byte that has arrived."""
    return rb_ring_head(reader.reader.ring)


cdef inline const uint8_t *unread(Reader reader) noexcept:
    """The bytes from `position` on, in one piece."""
    return rb_ring_at(reader.reader.ring, reader.position)


cdef inline void release(Reader reader) noexcept:
    """Gives the sender credit for all that has been read and is not pinned."""
    rb_reader_consume(reader.reader, reader.oldest.start if reader.oldest else reader.position)
