from c_net cimport rb_endpoint, rb_link_options
from rocketnet._core.calls cimport Handle


cdef class Endpoint(Handle):
    cdef rb_endpoint endpoint
    cdef str transport

    cdef rb_link_options options(self, object config) except *
    cdef rb_endpoint take(self) except *
