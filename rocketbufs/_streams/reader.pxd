cimport cython
from libc.stdint cimport uint8_t, uint64_t

from c_base cimport rb_region, rb_region_at, rb_status
from c_buffer cimport rb_loan, rb_reader, rb_reader_consume, rb_ring_head
from rocketnet._core.calls cimport Handle
from rocketnet._core.link cimport Link


# The place in a list, oldest first, of bytes that are being read where they lie.
cdef struct Pin:
    Pin *older
    Pin *newer
    uint64_t start
    uint64_t end
    uint64_t overhead  # the reader's, at the time
    bint listed


@cython.no_gc
cdef class Reader(Handle):
    cdef rb_reader *reader
    cdef Link link
    cdef bint is_open
    cdef bint borrows  # some of its bytes may lie in loans
    cdef rb_region *region  # the ring's, when it last caught up
    cdef uint64_t capacity
    cdef uint64_t position  # of the next byte to read. Whoever reads moves it.
    cdef uint64_t overhead  # how many of the bytes before that were not meant for the program
    cdef uint64_t head  # as last seen, so that the usual call reads nothing that a worker writes
    cdef uint64_t nudges  # its connection's, as last seen
    cdef Pin *oldest
    cdef Pin *newest
    cdef rb_region *view  # the mapping that pinned bytes are read through
    cdef rb_region *viewed  # the region that it maps

    cdef rb_status await_more(self, uint64_t deadline) noexcept
    cdef object pin(self, const uint8_t *data, size_t size)
    cdef object pin_loan(self, rb_loan *loan, size_t offset, size_t size)
    cdef int unpin_all(self) except -1


cdef inline uint64_t arrived(Reader reader) noexcept:
    """The position after the last byte that has arrived."""
    return rb_ring_head(reader.reader.ring)


cdef inline void catch_up(Reader reader) noexcept:
    """Moves `head` to what has arrived, short of a loan's part that the ring could not hold.

    If the ring has grown, `unread` lies at another address from now on.
    """
    cdef uint64_t head = arrived(reader)
    cdef rb_region *region = reader.reader.ring.region
    if region != reader.region:
        reader.region, reader.capacity = region, region.size
    reader.head = min(head, reader.position + reader.capacity)


cdef inline void see_more(Reader reader) noexcept:
    """The same as far as it can go while `unread` stays where it is."""
    cdef uint64_t head = arrived(reader)
    if reader.reader.ring.region == reader.region:
        reader.head = min(head, reader.position + reader.capacity)


cdef inline const uint8_t *unread(Reader reader) noexcept:
    """The bytes from `position` to `head`, in one piece. Of a loan, only the front is there."""
    return rb_region_at(reader.region, reader.position)


cdef inline void release(Reader reader) noexcept:
    """Gives the sender credit for all that has been read and is not pinned."""
    rb_reader_consume(reader.reader, reader.oldest.start if reader.oldest else reader.position)
