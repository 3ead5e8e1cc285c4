from libc.stdint cimport uint64_t


# Where the next record lies in the log that is being read. For live messages `time` is 0.
cdef struct Place:
    uint64_t offset
    uint64_t time
    bint is_known
