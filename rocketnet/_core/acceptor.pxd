from c_net cimport rb_link, rb_link_factory, rb_link_options, rb_listener
from rocketnet._core.calls cimport Handle
from rocketnet._core.endpoint cimport Endpoint


cdef class Acceptor(Handle):
    cdef rb_listener *listener

    cdef int listen(self, Endpoint listening, rb_link_options options, rb_link_factory) except -1
    cdef rb_link *take(self, timeout) except NULL
