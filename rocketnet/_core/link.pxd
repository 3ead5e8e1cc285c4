from c_buffer cimport rb_conn
from rocketnet._core.calls cimport Handle


cdef class Link(Handle):
    cdef rb_conn *conn
