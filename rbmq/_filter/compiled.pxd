cimport cython

from c_filter cimport rb_filter, rb_value


@cython.final
cdef class Filter:
    cdef rb_filter filter
    cdef rb_value *values
    cdef tuple compiled  # owns the bytes of the names and values
