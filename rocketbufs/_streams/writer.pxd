cimport cython
from libc.stdint cimport uint8_t, uint64_t

from c_base cimport rb_status
from c_buffer cimport (
    rb_leftover,
    rb_loan,
    rb_ring_at,
    rb_slot_request,
    rb_writer,
    rb_writer_claim,
    rb_writer_commit,
    rb_writer_offer,
    rb_writer_progress,
)
from rocketnet._core.calls cimport Handle


# cext/buffer/writer.h says what each call promises.
@cython.final
cdef class Writer(Handle):
    cdef rb_writer *writer

    cdef rb_writer_progress progress(self) noexcept
    cdef rb_loan *take_slot(self, rb_slot_request request) noexcept
    cdef void commit_loan(self, rb_loan *loan, bint keeps) noexcept
    cdef bint put_one_off(self, uint8_t *data, uint64_t size) noexcept
    cdef rb_status await_room(self, uint64_t size, uint64_t deadline) noexcept
    cdef rb_status await_taken(self, uint64_t position, uint64_t deadline) noexcept
    cdef void ask(self) noexcept
    cdef void stop(self) noexcept
    cdef rb_leftover close(self) noexcept


cdef inline uint64_t capacity_of(Writer writer) noexcept:
    return writer.writer.ring.capacity


cdef inline bint lends(Writer writer) noexcept:
    """Whether the receiver reads a loan where it lies."""
    return writer.writer.lends


cdef inline uint8_t *claim(Writer writer, uint64_t size) noexcept:
    """Where to write `size` bytes, or NULL if there is no room."""
    return rb_writer_claim(writer.writer, size)


cdef inline bint commit(Writer writer, uint64_t size) noexcept:
    """Adds what was written to the stream. Returns whether `offer` has to follow."""
    return rb_writer_commit(writer.writer, size)


cdef inline void offer(Writer writer) noexcept:
    """Has what is committed sent."""
    rb_writer_offer(writer.writer)


cdef inline const uint8_t *written_at(Writer writer, uint64_t position) noexcept:
    return rb_ring_at(writer.writer.ring, position)
