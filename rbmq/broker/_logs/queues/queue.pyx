"""The control plane's handle on one group's jobs. One thread uses it, and no call waits."""

cimport cython
from libc.stdint cimport uint8_t, uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset

from c_base cimport (
    RB_NEVER,
    RB_SECOND,
    rb_fifo,
    rb_fifo_drop,
    rb_fifo_free,
    rb_fifo_front,
    rb_fifo_size,
    rb_mailbox_bind,
)
from c_mq cimport rb_bytes
from c_queue cimport (
    RB_MOST_JOBS,
    rb_changes,
    rb_grave,
    rb_holder,
    rb_holder_attach,
    rb_holder_create,
    rb_holder_dismiss,
    rb_holder_is_empty,
    rb_holder_resume,
    rb_holder_take_stale,
    rb_queue,
    rb_queue_collect,
    rb_queue_create,
    rb_queue_destroy,
    rb_queue_expect_redriven,
    rb_queue_news,
    rb_queue_note_saved,
    rb_queue_open,
    rb_queue_read_pull_stats,
    rb_queue_read_stats,
    rb_queue_redrive,
    rb_queue_restore,
    rb_queue_room_to_redrive,
    rb_queue_set_terms,
    rb_queue_start_at,
    rb_queue_stats,
    rb_queue_tell_fault,
    rb_queue_terms,
    rb_queue_tick,
    rb_redrive_room,
    rb_saved_sheet,
)
from rbmq._wire.encoding cimport copy_of, view_of
from rbmq.broker._logs.log cimport Log
from rbmq.broker._routing cimport Outlet
from rocketnet._core.calls cimport Handle, check, failure, is_ours
from rocketnet._core.mailbox cimport Mailbox

from collections import namedtuple

from rbmq._wire.admin_requests import Grave
from rocketbufs import Closed

cdef enum:
    MOST_LACKING = 4096

MOST_JOBS = RB_MOST_JOBS
Changes = namedtuple("Changes", "floor horizon reach buried sheets graves released")
News = namedtuple("News", "urgency wakes_at condemned lost set_aside reach is_full fault")
Room = namedtuple("Room", "size jobs lacking")
QueueStats = namedtuple("QueueStats", "unfinished in_hand delayed oldest retries done")


cdef bytes take_bytes(rb_fifo *fifo, size_t size):
    cdef bytes taken = copy_of(rb_bytes(<const uint8_t *>rb_fifo_front(fifo), size))
    rb_fifo_drop(fifo, size)
    return taken


cdef bint take(rb_fifo *fifo, void *into, size_t size) noexcept:
    if not rb_fifo_size(fifo):
        return False
    memcpy(into, rb_fifo_front(fifo), size)
    rb_fifo_drop(fifo, size)
    return True


cdef object unpack(rb_changes *changes):
    cdef rb_saved_sheet sheet
    cdef rb_grave grave
    cdef uint64_t offset
    sheets, graves, released = {}, [], []
    while take(&changes.sheets, &sheet, sizeof(sheet)):
        sheets[sheet.index] = take_bytes(&changes.sheets, sheet.size)
    while take(&changes.graves, &grave, sizeof(grave)):
        reason = take_bytes(&changes.graves, grave.reason_size).decode(errors="replace")
        record = take_bytes(&changes.graves, grave.record_size)
        graves.append(Grave(grave.offset, grave.time, grave.attempts, reason, record))
    while take(&changes.released, &offset, sizeof(offset)):
        released.append(offset)
    return Changes(
        changes.floor, changes.horizon, changes.reach, changes.buried, sheets, graves, released
    )


# Outside the collector, so that its outlets are sure to outlive it.
@cython.final
@cython.no_gc
cdef class Queue(Handle):
    """`mq/queue/queue.h` explains each call. Workers are known by a key of the caller's choice."""

    cdef rb_queue *queue
    cdef Log log
    cdef Outlet wanted, former
    cdef dict holders

    def __cinit__(self, Log log not None, uint64_t horizon, uint64_t reach):
        self.log, self.holders = log, {}
        check(rb_queue_create(log.log, horizon, reach, &self.queue))

    def __dealloc__(self):
        self.destroy()

    cdef void destroy(self) noexcept:
        if self.queue and is_ours(self):
            rb_queue_destroy(self.queue)
        self.queue = NULL

    cdef rb_queue *core(self) except NULL:
        if not self.queue:
            raise Closed("the queue is closed")
        return self.queue

    cdef rb_holder *holder(self, str key) except NULL:
        self.core()
        return <rb_holder *><uintptr_t>self.holders[key]

    def start_at(self, uint64_t offset):
        rb_queue_start_at(self.core(), offset)

    def restore(self, uint64_t index, bytes sheet not None):
        check(rb_queue_restore(self.core(), index, view_of(sheet)))

    def expect_redriven(self, uint64_t offset, uint64_t serial):
        rb_queue_expect_redriven(self.core(), offset, serial)

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when `tick` has news."""
        rb_mailbox_bind(mailbox.mailbox, &self.core().notice, token)

    def set_terms(self, Outlet wanted not None, Outlet former not None, terms):
        cdef rb_queue_terms core = rb_queue_terms(
            wanted.core(),
            former.core(),
            terms.former_until,
            terms.ordered,
            <uint32_t>terms.max_attempts,
            <uint64_t>((terms.ack_timeout or 0) * RB_SECOND),
            <uint64_t>(terms.ack_wait * RB_SECOND),
            terms.pulling.max_ack_pending or 0,
        )
        rb_queue_set_terms(self.core(), core)
        self.wanted, self.former = wanted, former

    def open(self):
        rb_queue_open(self.core())

    def room_to_redrive(self):
        cdef uint64_t offsets[MOST_LACKING]
        cdef rb_redrive_room room = rb_queue_room_to_redrive(self.core(), offsets, MOST_LACKING)
        return Room(room.size, room.jobs, [offset for offset in offsets[:room.lacking]])

    def redrive(self, grave):
        cdef bytes record = grave.record
        check(
            rb_queue_redrive(self.core(), grave.offset, grave.serial, grave.time, view_of(record))
        )

    def tell_fault(self, str fault not None):
        cdef bytes text = fault.encode(errors="replace")
        rb_queue_tell_fault(self.core(), text)

    def tick(self):
        cdef rb_queue_news news = rb_queue_tick(self.core())
        fault = failure() if news.has_fault else None
        return News(
            news.urgency,
            None if news.wakes_at == RB_NEVER else <double>news.wakes_at / RB_SECOND,
            news.condemned,
            news.lost,
            news.set_aside,
            news.reach,
            news.is_full,
            fault,
        )

    def collect(self):
        cdef rb_changes changes
        memset(&changes, 0, sizeof(changes))
        rb_queue_collect(self.core(), &changes)
        try:
            return unpack(&changes)
        finally:
            rb_fifo_free(&changes.sheets)
            rb_fifo_free(&changes.graves)
            rb_fifo_free(&changes.released)

    def note_saved(self):
        rb_queue_note_saved(self.core())

    def stats(self):
        cdef rb_queue_stats stats = rb_queue_read_stats(self.core())
        return QueueStats(
            stats.unfinished, stats.in_hand, stats.delayed, stats.oldest, stats.retries, stats.done
        )

    def pull_stats(self):
        return rb_queue_read_pull_stats(self.core())

    def expect(self, str key not None):
        """Adds a worker of an earlier broker."""
        self.holders[key] = <uintptr_t>rb_holder_create(self.core(), True)

    def attach(self, str key not None, Outlet outlet not None, bint pulls):
        if key not in self.holders:
            self.holders[key] = <uintptr_t>rb_holder_create(self.core(), False)
        rb_holder_attach(self.holder(key), outlet.core(), pulls)

    def resume(self, str key not None):
        rb_holder_resume(self.holder(key))

    def has_dealt_to(self, str key not None):
        return not rb_holder_is_empty(self.holder(key))

    def take_stale(self, str key not None):
        return rb_holder_take_stale(self.holder(key))

    def dismiss(self, str key not None, *, bint has_died=False, str reason=None):
        cdef bytes text = b"" if reason is None else reason.encode()
        rb_holder_dismiss(self.holder(key), has_died, <const char *>text if text else NULL)
        del self.holders[key]

    def close(self):
        self.destroy()
        self.wanted = self.former = None
