"""The topics on which a client may send. In its place, None permits every topic."""

cimport cython

from c_mq cimport rb_permit_add, rb_permit_clear
from rbmq._wire.encoding cimport encode_topic

from rbmq._wire.patterns import summary_of


@cython.final
@cython.no_gc
cdef class Permit:
    """The router asks it with the core lock, and a client with the GIL; none serves both."""

    def __cinit__(self, patterns):
        for pattern in patterns:
            rb_permit_add(&self.permit, encode_topic(pattern, True))
        self.summary = summary_of(patterns)

    def __dealloc__(self):
        rb_permit_clear(&self.permit)
