"""The sending end of a stream. It keeps each byte until the receiver has consumed it.

The GIL is the producer's lock: from `claim` to `commit` nothing may run that could release it.
"""

cimport cython
from libc.stdint cimport uint32_t
from libc.string cimport memcpy

from c_base cimport RB_NEVER, RB_OK
from c_buffer cimport (
    rb_writer_ask,
    rb_writer_await,
    rb_writer_await_room,
    rb_writer_close,
    rb_writer_commit_loan,
    rb_writer_create,
    rb_writer_destroy,
    rb_writer_follow_window,
    rb_writer_put_one_off,
    rb_writer_read_progress,
    rb_writer_stop,
    rb_writer_take_slot,
)
from rocketnet._core.calls cimport again, check, check_ours, is_ours, next_slice
from rocketnet._core.link cimport Link


@cython.final
cdef class Writer(Handle):
    """Feeds the peer's subscription to the stream `bid`.

    A thread that waits on it keeps a reference of its own, because another may close and drop it.
    """

    def __cinit__(self, Link link not None, uint32_t bid, uint64_t size, bint polls):
        check(rb_writer_create(link.conn, bid, size, polls, &self.writer))

    def __dealloc__(self):
        if self.writer and is_ours(self):
            rb_writer_destroy(self.writer)

    def write(self, bytes data not None):
        """Up to its size. It waits for room, until the subscription or the connection ends."""
        cdef uint64_t size = len(data)
        check_ours(self)
        cdef uint8_t *place = claim(self, size)
        while not place:
            again(self.await_room(size, RB_NEVER), RB_NEVER, "room in a stream")
            check_ours(self)
            place = claim(self, size)
        memcpy(place, <const char *>data, size)
        if commit(self, size):
            offer(self)

    cdef rb_writer_progress progress(self) noexcept:
        return rb_writer_read_progress(self.writer)

    cdef rb_loan *take_slot(self, rb_slot_request request) noexcept:
        return rb_writer_take_slot(self.writer, request)

    cdef void commit_loan(self, rb_loan *loan, bint keeps) noexcept:
        rb_writer_commit_loan(self.writer, loan, keeps)

    cdef bint put_one_off(self, uint8_t *data, uint64_t size) noexcept:
        return rb_writer_put_one_off(self.writer, data, size)

    cdef rb_status await_room(self, uint64_t size, uint64_t deadline) noexcept:
        if rb_writer_follow_window(self.writer):
            return RB_OK
        with nogil:
            return rb_writer_await_room(self.writer, size, next_slice(deadline))

    cdef rb_status await_taken(self, uint64_t position, uint64_t deadline) noexcept:
        with nogil:
            return rb_writer_await(self.writer, position, next_slice(deadline))

    cdef void ask(self) noexcept:
        rb_writer_ask(self.writer)

    cdef void stop(self) noexcept:
        rb_writer_stop(self.writer)

    cdef rb_leftover close(self) noexcept:
        return rb_writer_close(self.writer)
