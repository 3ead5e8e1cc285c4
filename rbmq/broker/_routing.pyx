"""The control plane's handles on the streams into and out of the router. One thread uses them."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from c_base cimport RB_SECOND, rb_mailbox_bind
from c_mq cimport (
    RB_ANY_OFFSET,
    RB_BLOCK,
    RB_DISCONNECT,
    RB_DROP,
    RB_READS_LOG,
    RB_REPLIES,
    rb_bytes,
    rb_inlet,
    rb_inlet_create,
    rb_inlet_create_replay,
    rb_inlet_destroy,
    rb_inlet_read_stats,
    rb_inlet_stats,
    rb_inlet_stop,
    rb_interest,
    rb_outlet,
    rb_outlet_add_interest,
    rb_outlet_create,
    rb_outlet_destroy,
    rb_outlet_evict,
    rb_outlet_follow,
    rb_outlet_read_log,
    rb_outlet_read_stats,
    rb_outlet_remove_interest,
    rb_outlet_stats,
    rb_outlet_stop_reading,
    rb_progress,
    rb_resumption,
    rb_span,
    rb_terms,
)
from rbmq._filter.compiled cimport Filter
from rbmq._wire.encoding cimport encode_topic
from rbmq._wire.permit cimport Permit, core_of
from rbmq.broker._logs.log cimport Log
from rbmq.broker._router cimport Router
from rocketnet._core.calls cimport Handle, check, is_ours
from rocketnet._core.link cimport Link
from rocketnet._core.mailbox cimport Mailbox

from collections import namedtuple

from rocketbufs import Closed

InletStats = namedtuple(
    "InletStats", "messages bytes backlog held_for held_by starved_at busy done"
)
OutletStats = namedtuple("OutletStats", "messages bytes backlog dropped consumed full evicted")
cdef dict POLICIES = {
    "block": RB_BLOCK,
    "drop": RB_DROP,
    "disconnect": RB_DISCONNECT,
    "replies": RB_REPLIES,
    "log": RB_READS_LOG,
}


# Outside the collector, so that the router is sure to outlive it.
@cython.final
@cython.no_gc
cdef class Inlet(Handle):
    """Records on their way into the router."""

    cdef rb_inlet *inlet
    cdef Router router
    cdef Log stage
    cdef Permit permit

    @staticmethod
    def of_client(
        Router router not None,
        Link link not None,
        uint32_t bid,
        uint64_t size,
        bint replies,
        tuple resumption not None,
        Log stage,
        Permit permit,
    ):
        """Subscribes to one of a client's buffers. `resumption` is a key, a base and repeats."""
        cdef Inlet self = Inlet.__new__(Inlet)
        cdef rb_resumption start = rb_resumption(resumption[0], resumption[1], resumption[2])
        cdef rb_terms terms = rb_terms(replies, core_of(permit), NULL)
        if stage is not None:
            terms.stage = stage.log
        self.router, self.stage, self.permit = router, stage, permit
        check(rb_inlet_create(router.router, link.conn, bid, size, terms, start, &self.inlet))
        return self

    @staticmethod
    def replay(Router router not None, Log stage not None):
        """Brings live subscribers all that a stage holds."""
        cdef Inlet self = Inlet.__new__(Inlet)
        self.router, self.stage = router, stage
        check(rb_inlet_create_replay(router.router, stage.log, &self.inlet))
        return self

    def __dealloc__(self):
        self.destroy()

    cdef rb_progress destroy(self) noexcept:
        cdef rb_progress progress = rb_progress(0, 0)
        if self.inlet and is_ours(self):
            progress = rb_inlet_destroy(self.inlet)
        self.inlet = NULL
        return progress

    cdef rb_inlet *core(self) except NULL:
        if not self.inlet:
            raise Closed("the inlet is closed")
        return self.inlet

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when it is done, and when it is held unless `stats` is watching."""
        rb_mailbox_bind(mailbox.mailbox, &self.core().notice, token)

    def stats(self, bint watch=False):
        cdef rb_inlet_stats stats = rb_inlet_read_stats(self.core(), watch)
        return InletStats(
            stats.traffic.messages,
            stats.traffic.bytes,
            stats.backlog,
            <double>stats.held_for / RB_SECOND,
            stats.held_by,
            stats.starved_at,
            stats.busy,
            stats.done,
        )

    def stop(self):
        rb_inlet_stop(self.core())

    def close(self):
        """Returns the positions in its stream up to which it was settled, and routed."""
        cdef rb_progress progress = self.destroy()
        return progress.settled, progress.routed


@cython.final
@cython.no_gc
cdef class Outlet(Handle):
    """Feeds a subscriber's buffer with the messages that match its patterns."""

    cdef rb_outlet *outlet
    cdef Router router
    cdef Permit permit
    cdef dict interests  # by pattern, and then by group and filter
    cdef readonly Py_ssize_t subscriptions
    cdef readonly Py_ssize_t characters  # in their patterns and filters

    def __cinit__(
        self,
        Router router not None,
        Link link not None,
        uint32_t bid,
        uint64_t id,
        str policy,
        Permit permit=None,
    ):
        """`permit` is for a requester: the topics on which it may be sent replies."""
        self.router, self.permit = router, permit
        self.interests = {}
        check(
            rb_outlet_create(
                router.router, link.conn, bid, id, POLICIES[policy], core_of(permit), &self.outlet
            )
        )

    def __dealloc__(self):
        self.destroy()

    cdef void destroy(self) noexcept:
        if self.outlet and is_ours(self):
            rb_outlet_destroy(self.outlet)
        self.outlet = NULL

    cdef rb_outlet *core(self) except NULL:
        if not self.outlet:
            raise Closed("the outlet is closed")
        return self.outlet

    @property
    def patterns(self):
        return list(self.interests)

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when it has been evicted."""
        rb_mailbox_bind(mailbox.mailbox, &self.core().notice, token)

    def subscribe(self, str pattern not None, uint64_t group, str where, Filter compiled):
        """`group` is 0 for none, and `where` and `compiled` are None for no filter."""
        cdef rb_bytes encoded = encode_topic(pattern, True)
        cdef rb_outlet *outlet = self.core()
        cdef dict variants = self.interests.setdefault(pattern, {})
        if (group, where) not in variants:
            variants[group, where] = <uintptr_t>rb_outlet_add_interest(
                outlet, encoded, group, NULL if compiled is None else &compiled.filter
            )
            self.subscriptions += 1
            self.characters += len(pattern) + len(where or "")

    def unsubscribe(self, str pattern not None):
        self.core()
        for (_, where), interest in self.interests.pop(pattern, {}).items():
            rb_outlet_remove_interest(<rb_interest *><uintptr_t>interest)
            self.subscriptions -= 1
            self.characters -= len(pattern) + len(where or "")

    def stats(self, bint closely=False):
        cdef rb_outlet_stats stats = rb_outlet_read_stats(self.core(), closely)
        return OutletStats(
            stats.traffic.messages,
            stats.traffic.bytes,
            stats.backlog,
            stats.dropped,
            stats.consumed,
            stats.full,
            stats.evicted,
        )

    def read_log(self, Log log not None, offset, uint64_t time, until, bint reads_on, sent):
        """Without an `offset`, it starts at the oldest record. `rb_span` explains the rest."""
        cdef rb_span span = rb_span(
            RB_ANY_OFFSET if offset is None else offset,
            time,
            RB_ANY_OFFSET if until is None else until,
            reads_on,
            sent,
        )
        check(rb_outlet_read_log(self.core(), log.log, span))

    def follow(self, uint64_t offset):
        """`offset`, moved past the records after it that the reading has not wanted."""
        return rb_outlet_follow(self.core(), offset)

    def stop_reading(self, str reason not None):
        rb_outlet_stop_reading(self.core(), reason.encode())

    def evict(self):
        rb_outlet_evict(self.core())

    def close(self):
        self.destroy()
