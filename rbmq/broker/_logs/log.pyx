"""The control plane's handle on a log. Opening, `find_time`, `commit`, `seal` and `close` wait."""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport uint64_t
from libc.stdlib cimport free
from libc.string cimport memset

from c_base cimport rb_mailbox_bind, rb_status
from c_mq cimport (
    RB_ANY_OFFSET,
    rb_bytes,
    rb_commit,
    rb_file,
    rb_log_begin_epoch,
    rb_log_close,
    rb_log_commit,
    rb_log_copy_files,
    rb_log_destroy,
    rb_log_find_mark,
    rb_log_find_time,
    rb_log_open,
    rb_log_pin,
    rb_log_read_stats,
    rb_log_seal,
    rb_log_set_done,
    rb_log_set_retention,
    rb_log_stats,
    rb_mark,
    rb_quota,
    rb_retention,
)
from rbmq._wire.encoding cimport encode_topic
from rocketnet._core.calls cimport check, failure, is_ours
from rocketnet._core.mailbox cimport Mailbox

import os
from collections import namedtuple

LogStats = namedtuple("LogStats", "first_offset next_offset synced_offset size fault is_over_quota")
Mark = namedtuple("Mark", "key value run attempt")


# Outside the collector, so that the router is sure to outlive it.
@cython.final
@cython.no_gc
cdef class Log(Handle):
    """Opens the log in the folder `path`. It counts against the router's quota of its kind."""

    def __cinit__(
        self,
        Router router not None,
        path,
        bint create,
        max_age=None,
        max_size=None,
        stage=False,
        str id=None,
    ):
        cdef bytes encoded = os.fsencode(path)
        cdef const char *name = encoded
        cdef rb_retention retention = retention_of(max_age, max_size)
        cdef rb_quota *quota = &router.router.staged if stage else &router.router.disk
        cdef rb_status status
        cdef uint64_t cut = 0, number = int(id or "0", 16)
        self.router = router
        with nogil:
            status = rb_log_open(name, create, number, retention, quota, &self.log, &cut)
        check(status)
        self.cut = cut

    def __dealloc__(self):
        if self.log and is_ours(self):
            with nogil:
                rb_log_close(self.log)
            rb_log_destroy(self.log)

    @property
    def id(self):
        return f"{self.log.folder.log_id:016x}"

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when it has become unable to write, or able again."""
        rb_mailbox_bind(mailbox.mailbox, &self.log.notice, token)

    def begin_epoch(self, str id not None):
        """Once, before anything is appended."""
        rb_log_begin_epoch(self.log, int(id, 16))

    def set_limits(self, max_age, max_size):
        rb_log_set_retention(self.log, retention_of(max_age, max_size))

    def set_done(self, uint64_t offset):
        """The files before it may go. It can be lowered, which saves those that are left."""
        rb_log_set_done(self.log, offset)

    def pin(self):
        """No file goes until as many calls of `unpin`."""
        rb_log_pin(self.log, True)

    def unpin(self):
        rb_log_pin(self.log, False)

    def files(self):
        """The first offset of each, and how many of its bytes are committed."""
        cdef size_t index, count = 0
        cdef rb_file *files = rb_log_copy_files(self.log, &count)
        try:
            return [(files[index].first_offset, files[index].end) for index in range(count)]
        finally:
            free(files)

    def stats(self):
        cdef rb_log_stats stats = rb_log_read_stats(self.log)
        fault = failure() if stats.has_fault else None
        return LogStats(
            stats.first_offset,
            stats.next_offset,
            stats.synced_offset,
            stats.size,
            fault,
            stats.is_over_quota,
        )

    def find_mark(self, uint64_t key):
        cdef rb_mark mark
        if rb_log_find_mark(self.log, key, &mark):
            return Mark(mark.key, mark.value, mark.run, mark.attempt)

    def find_time(self, uint64_t time):
        """The offset and the time with which to read from `time` on."""
        cdef uint64_t offset = 0
        cdef rb_status status
        with nogil:
            status = rb_log_find_time(self.log, &time, &offset)
        check(status)
        return None if offset == RB_ANY_OFFSET else offset, time

    def commit(self, tuple stages not None, tuple patterns not None, uint64_t count, mark):
        """Appends the `count` records of the stages, which are sealed, and the mark.

        Each record must match one of the patterns.
        """
        cdef size_t index, pattern_count = len(patterns)
        cdef rb_bytes *encoded = <rb_bytes *>PyMem_Calloc(pattern_count + 1, sizeof(rb_bytes))
        cdef rb_commit commit
        cdef rb_status status
        memset(&commit, 0, sizeof(commit))
        commit.stages = <rb_log **>PyMem_Calloc(len(stages) + 1, sizeof(rb_log *))
        try:
            if not encoded or not commit.stages:
                raise MemoryError
            for index in range(pattern_count):
                encoded[index] = encode_topic(patterns[index], True)
            for stage in stages:
                commit.stages[commit.stage_count] = (<Log?>stage).log
                commit.stage_count += 1
            commit.count = count
            commit.mark = rb_mark(mark.key, mark.value, mark.run, mark.attempt)
            with nogil:
                status = rb_log_commit(self.log, &commit, encoded, pattern_count)
            check(status)
        finally:
            PyMem_Free(encoded)
            PyMem_Free(commit.stages)

    def seal(self):
        """Writes the records that it has taken, if it can, and takes no more."""
        with nogil:
            rb_log_seal(self.log)

    def close(self):
        with nogil:
            rb_log_close(self.log)


cdef rb_retention retention_of(max_age, max_size) except *:
    return rb_retention(round((max_age or 0) * 1e6), max_size or 0)
