cimport cython
from libc.stdint cimport uint8_t, uint64_t

from c_mq cimport rb_envelope


@cython.no_gc
cdef class Message:
    cdef readonly str topic
    cdef readonly object data
    # None, the encoded bytes, or the dict once it has been asked for.
    cdef object stored_headers
    cdef uint8_t kind
    cdef uint8_t shard_number
    cdef bint is_made  # by the program or as a copy, and not received
    cdef rb_envelope envelope
    cdef uint64_t place  # its offset, if it comes from a log
    cdef uint64_t time  # 0 unless it does
    cdef bytes reply_subject  # of a request from a NATS client
    cdef object responder  # of the subscriber that got it, if it is a request


cdef Message new_message(str topic, object data, bytes headers)
cdef int set_reply_subject_aside(Message message) except -1
