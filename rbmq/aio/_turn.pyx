cimport cython
from libc.stdint cimport uint64_t

from c_base cimport RB_MILLISECOND, rb_now


@cython.final
cdef class Turn:
    """How long a task has used a client without letting its event loop run anything else."""

    cdef object call_soon
    cdef uint64_t ends

    def __cinit__(self, call_soon):
        self.call_soon = call_soon

    def is_spent(self):
        if self.ends:
            return rb_now() >= self.ends
        self.ends = rb_now() + RB_MILLISECOND
        self.call_soon(self._end)
        return False

    def _end(self):
        self.ends = 0
