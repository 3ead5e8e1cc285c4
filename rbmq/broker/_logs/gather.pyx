"""Copies a batch out of its stages into a log of its own."""

from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport UINT64_MAX, uint64_t

from c_base cimport rb_status
from c_gather cimport rb_gather, rb_gathering
from c_mq cimport rb_bytes, rb_log, rb_mark
from rbmq._wire.encoding cimport encode_topic
from rbmq.broker._logs.log cimport Log
from rocketnet._core.calls cimport check

import os


def gather(
    path,
    tuple logs not None,
    tuple patterns not None,
    uint64_t count,
    uint64_t max_payload,
    mark,
    share=None,
):
    """Waits for the disk. Makes a log in the empty folder `path`, with the `count` records of the
    `logs` and the mark, if each record matches one of the `patterns`.

    Where stages share a log, `share` has the keys of those that are wanted, the first offset at
    which to look for their records, and the offset after the last.
    """
    cdef bytes encoded_path = os.fsencode(path)
    cdef const char *name = encoded_path
    cdef rb_gathering wanted
    cdef rb_status status
    cdef size_t index
    stages, wanted.start, wanted.until = share or ((), 0, UINT64_MAX)
    wanted.log_count, wanted.pattern_count = len(logs), len(patterns)
    wanted.key_count = len(stages)
    wanted.count, wanted.max_payload = count, max_payload
    wanted.mark = rb_mark(mark.key, mark.value, mark.run, mark.attempt)
    cdef rb_bytes *encoded = <rb_bytes *>PyMem_Calloc(wanted.pattern_count + 1, sizeof(rb_bytes))
    cdef uint64_t *keys = <uint64_t *>PyMem_Calloc(wanted.key_count + 1, sizeof(uint64_t))
    wanted.logs = <rb_log **>PyMem_Calloc(wanted.log_count + 1, sizeof(rb_log *))
    try:
        if not encoded or not keys or not wanted.logs:
            raise MemoryError
        for index in range(wanted.pattern_count):
            encoded[index] = encode_topic(patterns[index], True)
        for index in range(wanted.key_count):
            keys[index] = stages[index]
        for index in range(wanted.log_count):
            wanted.logs[index] = (<Log?>logs[index]).log
        wanted.patterns = encoded
        wanted.keys = keys if share else NULL
        with nogil:
            status = rb_gather(name, &wanted)
        check(status)
    finally:
        PyMem_Free(encoded)
        PyMem_Free(keys)
        PyMem_Free(wanted.logs)
