from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport uint8_t

from c_mq cimport rb_bytes, rb_record, rb_record_read


cdef rb_bytes encode_topic(object topic, bint is_pattern) except *
cdef int check_encoded_topic(rb_bytes topic) except -1
cdef rb_bytes encode_text(object text) except *
cdef rb_bytes encode_header_name(object name) except *
cdef rb_bytes encode_headers(object headers, uint8_t *space) except *
cdef int refuse_headers() except -1
cdef dict decode_headers(rb_bytes encoded)
cdef str decode_text(rb_bytes encoded)


cdef inline rb_bytes view_of(bytes data) noexcept:
    return rb_bytes(<const uint8_t *>PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))


cdef inline bytes copy_of(rb_bytes data):
    return PyBytes_FromStringAndSize(<const char *>data.data, data.size)


cdef inline bint next_record(rb_bytes *rest, rb_record *record) noexcept:
    if not rb_record_read(rest.data, rest.size, record):
        return False
    rest.data += record.size
    rest.size -= record.size
    return True
