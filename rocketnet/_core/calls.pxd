from libc.stdint cimport uint32_t, uint64_t

from c_base cimport RB_OK, rb_generation, rb_status


cdef class Handle:
    cdef uint32_t _generation


cdef str failure()
cdef object error_for(rb_status status)
cdef int refuse_child() except -1
cdef uint64_t deadline_after(object timeout) except? 1
cdef object time_left(uint64_t deadline)
cdef int look_for_greenlets() except -1
cdef uint64_t caller() except? 0
cdef uint64_t first_slice(uint64_t deadline) noexcept nogil
cdef uint64_t next_slice(uint64_t deadline) noexcept nogil
cdef bint has_time(uint64_t deadline) except -1
cdef bint again(rb_status status, uint64_t deadline, str awaited) except -1
cdef uint64_t bounded(object number, str name, uint64_t least, uint64_t most) except? 1


cdef inline int check(rb_status status) except -1:
    if status != RB_OK:
        raise error_for(status)
    return 0


cdef inline bint is_ours(Handle handle) noexcept:
    return handle._generation == rb_generation


cdef inline int check_ours(Handle handle) except -1:
    return 0 if is_ours(handle) else refuse_child()


cdef inline uint32_t as_bid(object bid) except? 1:
    return <uint32_t>bounded(bid, "a buffer id", 0, 0xffffffffU)
