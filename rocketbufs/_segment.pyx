cimport cython
from cpython.buffer cimport PyBuffer_FillInfo

from c_base cimport rb_generation
from c_buffer cimport rb_out_deliver, rb_ring_at, rb_ring_is_intact, rb_ring_unref
from rocketnet._core.calls cimport refuse_child
from rocketnet._core.pointers cimport refuse_pointers


@cython.final
@cython.no_gc
@cython.freelist(16)
cdef class Segment:
    """Contiguous bytes in a buffer, with the buffer protocol. A slice is a `memoryview`.

    One from `get_output_segment` is writable until it is delivered; any other is read-only.
    """

    def __init__(self):
        raise TypeError("segments come from ROut.get_output_segment and from RIn")

    def __dealloc__(self):
        if self.generation != rb_generation:
            return
        if self.out:
            rb_out_deliver(self.out, self.bid, self.ring, 0)
        rb_ring_unref(self.ring)

    def __getbuffer__(self, Py_buffer *view, int flags):
        if self.generation != rb_generation:
            refuse_child()
        cdef void *data = rb_ring_at(self.ring, self.start)
        PyBuffer_FillInfo(view, self, data, self.size, self.out == NULL, flags)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return memoryview(self)[index]

    def __setitem__(self, index, data):
        refuse_pointers(data)
        memoryview(self)[index] = data

    def __repr__(self):
        return f"<Segment of {self.size} bytes in buffer {self.bid}>"

    @property
    def intact(self):
        """Whether the bytes are still this segment's. Read it after reading them."""
        if self.generation != rb_generation:
            refuse_child()
        return rb_ring_is_intact(self.ring, self.start)


cdef Segment new_segment():
    """The caller gives it a ring, and with it a reference."""
    cdef Segment segment = Segment.__new__(Segment)
    segment.generation = rb_generation
    return segment
