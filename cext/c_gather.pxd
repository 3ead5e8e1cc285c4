from libc.stdint cimport uint64_t

from c_base cimport rb_status
from c_mq cimport rb_bytes, rb_log, rb_mark


cdef extern from "mq/log/gather.h" nogil:
    cdef struct rb_gathering:
        rb_log **logs
        size_t log_count
        uint64_t start "from"
        uint64_t until
        const uint64_t *keys
        size_t key_count
        const rb_bytes *patterns
        size_t pattern_count
        uint64_t count
        uint64_t max_payload
        rb_mark mark

    rb_status rb_gather(const char *path, const rb_gathering *gathering)
