"""The control plane's handles on a log that has other copies. `mq/log/copies.h` explains them."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t

from c_base cimport RB_AGAIN, rb_mailbox_bind, rb_status
from c_buffer cimport rb_conn
from c_cluster cimport (
    rb_bookmark,
    rb_copies_stats,
    rb_intake,
    rb_intake_create,
    rb_intake_destroy,
    rb_log_await_commit,
    rb_log_bear_damage,
    rb_log_feed,
    rb_log_feed_create,
    rb_log_feed_destroy,
    rb_log_feed_read_stats,
    rb_log_feed_set_counts,
    rb_log_feed_stats,
    rb_log_follow,
    rb_log_locate,
    rb_log_oldest_file,
    rb_log_read_copies,
    rb_log_scrub,
    rb_log_set_quorate,
    rb_log_share,
)
from c_mq cimport RB_ANY_OFFSET
from rbmq.broker._logs.log cimport Log
from rocketnet._core.calls cimport Handle, check, failure, is_ours
from rocketnet._core.link cimport Link
from rocketnet._core.mailbox cimport Mailbox

from collections import namedtuple

CopyStats = namedtuple("CopyStats", "committed damaged failure")
FeedStats = namedtuple("FeedStats", "synced bytes")


@cython.final
cdef class Shared(Handle):
    """Makes a log one of several copies. `locate` and `scrub` wait for the disk."""

    cdef readonly Log log
    cdef rb_bookmark scrubbed

    def __cinit__(self, Log log not None):
        self.log = log
        rb_log_share(log.log)

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` for an awaited commit, for damage, and when it can follow no further."""
        rb_mailbox_bind(mailbox.mailbox, &self.log.log.copies.notice, token)

    def set_quorate(self, bint is_quorate):
        rb_log_set_quorate(self.log.log, is_quorate)

    def await_commit(self, uint64_t offset):
        rb_log_await_commit(self.log.log, offset)

    def bear_damage(self):
        rb_log_bear_damage(self.log.log)

    def follow(self, Link link not None, uint32_t bid):
        check(rb_log_follow(self.log.log, link.conn, bid))

    def stats(self):
        cdef rb_copies_stats stats = rb_log_read_copies(self.log.log)
        fault = failure() if stats.has_failed else None
        return CopyStats(
            None if stats.committed == RB_ANY_OFFSET else stats.committed,
            None if stats.damaged == RB_ANY_OFFSET else stats.damaged,
            fault,
        )

    def oldest_file(self):
        """Its first offset, and the size of what comes before its batches."""
        cdef rb_bookmark place = rb_log_oldest_file(self.log.log)
        return place.file, place.position

    def locate(self, uint64_t offset):
        """The first offset of the file, and the position in that."""
        cdef rb_bookmark place
        cdef rb_status status
        with nogil:
            status = rb_log_locate(self.log.log, offset, &place)
        check(status)
        return place.file, place.position

    def scrub(self, uint64_t start, uint64_t most):
        """Checks about `most` bytes. Returns the offset to go on from, or None at the end."""
        cdef uint64_t size = 0, total = 0
        cdef rb_status status
        if start != self.scrubbed.offset:
            self.scrubbed = rb_bookmark(0, 0, start)
        while total < most:
            with nogil:
                status = rb_log_scrub(self.log.log, &self.scrubbed, &size)
            if status == RB_AGAIN:
                return None
            check(status)
            total += size
        return self.scrubbed.offset


# Both are outside the collector, so that the log is sure to outlive them.
@cython.final
@cython.no_gc
cdef class Feed(Handle):
    """Without a `link`, it stands for a follower that has yet to come."""

    cdef rb_log_feed *feed
    cdef Log log

    def __cinit__(self, Log log not None, Link link, uint32_t bid, uint64_t offset, bint counts):
        cdef rb_conn *conn = NULL if link is None else link.conn
        self.log = log
        check(rb_log_feed_create(log.log, conn, bid, offset, counts, &self.feed))

    def __dealloc__(self):
        if self.feed and is_ours(self):
            rb_log_feed_destroy(self.feed)

    def set_counts(self, bint counts):
        if self.feed:
            rb_log_feed_set_counts(self.feed, counts)

    def stats(self):
        if not self.feed:
            return FeedStats(0, 0)
        cdef rb_log_feed_stats stats = rb_log_feed_read_stats(self.feed)
        return FeedStats(stats.synced, stats.bytes)

    def close(self):
        if self.feed:
            rb_log_feed_destroy(self.feed)
        self.feed = NULL


@cython.final
@cython.no_gc
cdef class Intake(Handle):
    """Appends what another broker's courier sends."""

    cdef rb_intake *intake
    cdef Log log

    def __cinit__(self, Log log not None, Link link not None, uint32_t bid):
        self.log = log
        check(rb_intake_create(log.log, link.conn, bid, &self.intake))

    def __dealloc__(self):
        if self.intake and is_ours(self):
            rb_intake_destroy(self.intake)

    def close(self):
        if self.intake:
            rb_intake_destroy(self.intake)
        self.intake = NULL
