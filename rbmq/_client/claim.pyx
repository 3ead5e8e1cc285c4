"""A message that the program writes in place."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from libc.stdint cimport uint8_t, uintptr_t
from libc.stdlib cimport calloc, free

from c_base cimport RB_NEVER
from c_buffer cimport rb_loan, rb_loan_let_go
from c_mq cimport RB_MAX_HEADERS, rb_bytes, rb_handling, rb_record_write_label
from rbmq._client.label cimport Label, handling_for, plain
from rbmq._client.stream cimport Stream, check_permit
from rbmq._wire.encoding cimport copy_of, encode_headers, encode_topic, view_of
from rocketnet._core.calls cimport Handle, bounded, deadline_after, is_ours

from rocketnet._core import UsageError

cdef enum:
    ALIGNMENT = 64


@cython.final
@cython.no_gc
@cython.internal
cdef class Room(Handle):
    """Exports a payload's place. While an array still refers to it, no other message gets that."""

    cdef rb_loan *loan  # that has the whole record; without one, the payload is copied
    cdef void *scratch
    cdef uint8_t *data
    cdef size_t size

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, False, flags)

    def __dealloc__(self):
        free(self.scratch)
        if self.loan and is_ours(self):
            rb_loan_let_go(self.loan)


@cython.final
cdef class Claim:
    """The context manager that `Publisher.claim` returns."""

    cdef Stream stream
    cdef bytes topic, headers
    cdef rb_handling handling
    cdef size_t size
    cdef object timeout
    cdef Room room
    cdef object view
    cdef bint is_used

    def __cinit__(self, Stream stream not None, topic, size, headers, timeout, ttl, urgent):
        cdef uint8_t space[RB_MAX_HEADERS]
        self.topic = copy_of(encode_topic(topic, False))
        self.headers = copy_of(encode_headers(headers, space))
        self.size = bounded(size, "the size to claim", 0, RB_NEVER // 2)
        self.stream, self.timeout, self.handling = stream, timeout, handling_for(ttl, urgent)

    cdef Label label(self) noexcept:
        cdef Label label = plain(view_of(self.topic))
        label.headers, label.handling = view_of(self.headers), self.handling
        return label

    def _open(self, timeout):
        """Waits for room, so that the program does not write a message that then has to wait."""
        if self.is_used:
            raise UsageError("a claim is for one message; call claim again")
        cdef Label label = self.label()
        cdef Room room = Room()
        check_permit(self.stream, label.topic)
        room.size = self.size
        self.stream.reserve(&label, self.size, deadline_after(timeout), &room.loan)
        if room.loan:
            room.data = rb_record_write_label(
                room.loan.bytes, label.topic, label.headers, self.size
            )
        else:
            room.scratch = calloc(1, self.size + ALIGNMENT)
            if not room.scratch:
                raise MemoryError(f"no memory for a message of {self.size} bytes")
            room.data = <uint8_t *>room.scratch + -<uintptr_t>room.scratch % ALIGNMENT
        self.room, self.view, self.is_used = room, memoryview(room), True
        return self.view

    def _publish(self, timeout):
        cdef Room room = self.room
        if room is None:
            raise UsageError("the claim is not open")
        cdef Label label = self.label()
        label.written = room.loan
        check_permit(self.stream, label.topic)
        self.stream.put(&label, rb_bytes(room.data, room.size), deadline_after(timeout))

    def _close(self):
        view, self.view, self.room = self.view, None, None
        try:
            if view is not None:
                view.release()
        except BufferError:  # Something was made from it, and keeps the room.
            pass

    def __enter__(self):
        return self._open(self.timeout)

    def __exit__(self, kind, error, traceback):
        try:
            if kind is None:
                self._publish(self.timeout)
        finally:
            self._close()
