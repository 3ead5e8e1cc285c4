"""The control plane's handles on the streams into and out of the router. One thread uses them."""

cimport cython
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from c_base cimport RB_SECOND, rb_mailbox_bind
from c_mq cimport (
    RB_ANY_OFFSET,
    RB_BLOCK,
    RB_DISCONNECT,
    RB_DROP,
    RB_DROP_OLDEST,
    RB_READS_LOG,
    RB_REPLIES,
    RB_REPLY_TRUNK,
    RB_VAULT,
    rb_bytes,
    rb_inlet,
    rb_inlet_create,
    rb_inlet_create_replay,
    rb_inlet_destroy,
    rb_inlet_make_trunk,
    rb_inlet_pause,
    rb_inlet_read_stats,
    rb_inlet_retire,
    rb_inlet_set_permits,
    rb_inlet_stats,
    rb_inlet_stop,
    rb_interest,
    rb_membership,
    rb_outlet,
    rb_outlet_add_interest,
    rb_outlet_attach,
    rb_outlet_create,
    rb_outlet_destroy,
    rb_outlet_detach,
    rb_outlet_evict,
    rb_outlet_follow,
    rb_outlet_join,
    rb_outlet_read_log,
    rb_outlet_read_stats,
    rb_outlet_remove_interest,
    rb_outlet_retire_vault,
    rb_outlet_set_permit,
    rb_outlet_set_ration,
    rb_outlet_stats,
    rb_outlet_stop_reading,
    rb_outlet_tell_absence,
    rb_outlet_terms,
    rb_progress,
    rb_resumption,
    rb_router_charge,
    RB_LEAST_COPIES,
    rb_span,
    rb_terms,
)
from rbmq._filter.compiled cimport Filter
from rbmq._wire.encoding cimport encode_topic
from rbmq._wire.permit cimport Permit, core_of
from rbmq.broker._logs.keeper cimport Keeper
from rbmq.broker._logs.log cimport Log
from rbmq.broker._router cimport Router
from rocketnet._core.calls cimport Handle, check, is_ours
from rocketnet._core.link cimport Link
from rocketnet._core.mailbox cimport Mailbox

from collections import namedtuple

from rocketbufs import Closed

InletStats = namedtuple(
    "InletStats", "messages bytes backlog memory held_for held_by starved_at busy done is_recalled"
)
OutletStats = namedtuple(
    "OutletStats",
    "messages bytes backlog unconfirmed dropped progress full evicted over attached starved",
)
Sender = namedtuple("Sender", "replies resumes user vault is_guarded address")
Membership = namedtuple("Membership", "name group user key")
cdef dict POLICIES = {
    "block": RB_BLOCK,
    "drop": RB_DROP,
    "drop_oldest": RB_DROP_OLDEST,
    "disconnect": RB_DISCONNECT,
    "replies": RB_REPLIES,
    "log": RB_READS_LOG,
    "vault": RB_VAULT,
}


# Bytes, as measured and rounded up.
cdef enum:
    OUTLET_COST = 2048
    PATTERN_COST = 512
    TOKEN_COST = 256
    MEMBERSHIP_COST = 1280
    FILTER_CHARACTER_COST = 16
    FILTER_PART_COST = 448  # for each test, and each clause


cpdef Py_ssize_t cost_of(str pattern, Py_ssize_t characters) except -1:
    """The least memory that a subscription is charged, whose filter has so many characters."""
    tokens = pattern.count(".") + 1
    return PATTERN_COST + TOKEN_COST * tokens + FILTER_CHARACTER_COST * characters


# Outside the collector, so that the router is sure to outlive it.
@cython.final
@cython.no_gc
cdef class Inlet(Handle):
    """Records on their way into the router."""

    @staticmethod
    def of_client(
        Router router not None,
        Link link not None,
        uint32_t bid,
        uint64_t size,
        unsigned sizing,
        sender,
        tuple resumption not None,
        Keeper stage,
        Permit permit,
        Permit publishing,
        bint is_urgent=False,
        bint is_owed_memory=False,
    ):
        """Subscribes to one of a client's buffers, and starts paused.

        `resumption` is a key, a base and repeats.
        """
        cdef Inlet self = Inlet.__new__(Inlet)
        cdef rb_resumption start = rb_resumption(resumption[0], resumption[1], resumption[2])
        cdef rb_terms terms = rb_terms(
            sender.replies,
            sender.resumes,
            sender.user,
            sender.vault,
            core_of(permit),
            core_of(publishing),
            NULL,
            sizing,
            False,
            sender.is_guarded,
            is_urgent,
            is_owed_memory,
            sender.address,
        )
        if stage is not None:
            terms.stage = &stage.keeper
        self.router, self.needed = router, (stage, permit, publishing)
        check(rb_inlet_create(router.router, link.conn, bid, size, terms, start, &self.inlet))
        return self

    @staticmethod
    def of_peer(
        Router router not None,
        Link link not None,
        uint32_t bid,
        uint32_t trunk,
        uint64_t size,
        uint64_t base,
        uint64_t repeats,
        Inlet elder,
    ):
        """Subscribes to another broker's trunk, where the retired `elder` left off, if any."""
        cdef rb_inlet *last = NULL if elder is None else elder.core()
        sender = Sender(trunk == RB_REPLY_TRUNK, True, 0, 0, False, 0)
        cdef Inlet self = Inlet.of_client(
            router, link, bid, size, 0, sender, (0, base, repeats), None, None, None, False, True
        )
        rb_inlet_make_trunk(self.inlet, trunk, last)
        return self

    @staticmethod
    def replay(Router router not None, Log stage not None, uint64_t key):
        """Brings live subscribers all that a stage holds, and with a `key` its logs too."""
        cdef Inlet self = Inlet.__new__(Inlet)
        self.router, self.needed = router, (stage,)
        check(rb_inlet_create_replay(router.router, stage.log, key, &self.inlet))
        return self

    def __dealloc__(self):
        self.destroy()

    cdef void destroy(self) noexcept:
        if self.inlet and is_ours(self):
            rb_inlet_destroy(self.inlet)
        self.inlet = NULL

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
            stats.memory,
            <double>stats.held_for / RB_SECOND,
            stats.held_by,
            stats.starved_at,
            stats.busy,
            stats.done,
            stats.is_recalled,
        )

    def set_permits(self, Permit permit, Permit publishing):
        rb_inlet_set_permits(self.core(), core_of(permit), core_of(publishing))
        self.needed = self.needed[0], permit, publishing

    def stop(self):
        rb_inlet_stop(self.core())

    def pause(self, bint paused):
        rb_inlet_pause(self.core(), paused)

    def retire(self):
        """Routes no more. Returns how far its stream is safe, and how far it is routed."""
        cdef rb_progress progress = rb_inlet_retire(self.core())
        return progress.safe, progress.routed

    def close(self):
        self.destroy()


@cython.final
@cython.no_gc
cdef class Outlet(Handle):
    """Feeds a subscriber's buffer with the messages that match its patterns."""

    def __cinit__(
        self,
        Router router not None,
        uint64_t id,
        str policy,
        *,
        uint64_t size=0,
        bint resumes=False,
        bint hears_gaps=False,
        uint64_t vault=0,
        Permit permit=None,
        uint64_t deaf_to=0,
        uint64_t express=0,
        bint drops_expired=False,
    ):
        """`permit` is for a requester: the topics on which it may be sent replies. It gets nothing
        from the stream whose key is `deaf_to`, and the outlet `express` gets its urgent ones."""
        cdef rb_outlet_terms terms = rb_outlet_terms(
            POLICIES[policy],
            resumes,
            hears_gaps,
            vault,
            core_of(permit),
            deaf_to,
            express,
            drops_expired,
        )
        self.router, self.permit, self.id = router, permit, id
        self.interests = {}
        check(rb_outlet_create(router.router, id, size, terms, &self.outlet))
        rb_router_charge(router.router, &self.charged, OUTLET_COST)

    def __dealloc__(self):
        self.destroy()

    cdef void destroy(self) noexcept:
        if self.outlet and is_ours(self):
            rb_outlet_destroy(self.outlet)
            rb_router_charge(self.router.router, &self.charged, 0)
        self.outlet = NULL

    cdef rb_outlet *core(self) except NULL:
        if not self.outlet:
            raise Closed("the outlet is closed")
        return self.outlet

    @property
    def patterns(self):
        return list(self.interests)

    @property
    def selection(self):
        """Each of its patterns with each filter that it has for that."""
        return [(pattern, where) for pattern, each in self.interests.items() for _, where in each]

    @property
    def memberships(self):
        return {its for each in self.interests.values() for _, its, _ in each.values() if its}

    def set_permit(self, Permit permit):
        rb_outlet_set_permit(self.core(), core_of(permit))
        self.permit = permit

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when it is over, and when it gets something while it is detached."""
        rb_mailbox_bind(mailbox.mailbox, &self.core().notice, token)

    def attach(self, Link link not None, uint32_t bid, uint64_t position):
        check(rb_outlet_attach(self.core(), link.conn, bid, position))

    def retire_vault(self):
        rb_outlet_retire_vault(self.core())

    def set_ration(self, uint64_t messages):
        rb_outlet_set_ration(self.core(), messages)

    def detach(self):
        rb_outlet_detach(self.core())

    cdef int count(self, str pattern, str where, Py_ssize_t cost, Py_ssize_t change) except -1:
        self.subscriptions += change
        self.characters += change * (len(pattern) + len(where or ""))
        rb_router_charge(self.router.router, &self.charged, self.charged + change * cost)
        return 0

    def subscribe(self, str pattern not None, membership, str where, Filter compiled):
        """`membership` is None outside a group, as `where` and `compiled` are for no filter."""
        cdef rb_bytes encoded = encode_topic(pattern, True)
        cdef rb_outlet *outlet = self.core()
        cdef const void *filter = NULL if compiled is None else &compiled.filter
        cdef rb_interest *interest
        cdef dict variants = self.interests.setdefault(pattern, {})
        group = membership and membership.group
        if (group, where) in variants:
            return
        cdef Py_ssize_t cost = cost_of(pattern, len(where or ""))
        if compiled is not None:
            cost += FILTER_PART_COST * (compiled.filter.test_count + compiled.filter.clause_count)
        if membership is None:
            interest = rb_outlet_add_interest(outlet, encoded, filter)
        else:
            name = membership.name.encode()
            # A NATS client can be in many groups, and each is sure of some copies.
            cost += MEMBERSHIP_COST + (RB_LEAST_COPIES if outlet.sink else 0)
            interest = rb_outlet_join(
                outlet, rb_membership(group, membership.user, membership.key, name), encoded, filter
            )
        variants[group, where] = <uintptr_t>interest, membership, cost
        self.count(pattern, where, cost, 1)
        if self.watcher is not None:
            self.watcher.count(pattern, where, membership, 1)

    def unsubscribe(self, str pattern not None):
        self.core()
        for (_, where), (interest, membership, cost) in self.interests.pop(pattern, {}).items():
            rb_outlet_remove_interest(<rb_interest *><uintptr_t>interest)
            self.count(pattern, where, cost, -1)
            if self.watcher is not None:
                self.watcher.count(pattern, where, membership, -1)

    def stats(self, bint closely=False):
        cdef rb_outlet_stats stats = rb_outlet_read_stats(self.core(), closely)
        return OutletStats(
            stats.traffic.messages,
            stats.traffic.bytes,
            stats.backlog,
            stats.unconfirmed,
            stats.dropped,
            stats.progress,
            stats.full,
            stats.evicted,
            stats.over,
            stats.attached,
            stats.starved,
        )

    def read_log(self, Log log not None, offset, time, until, until_time, bint reads_on, sent):
        """Without an `offset`, it starts at the oldest record. `rb_span` explains the rest."""
        cdef rb_span span = rb_span(
            RB_ANY_OFFSET if offset is None else offset,
            time,
            RB_ANY_OFFSET if until is None else until,
            reads_on,
            sent,
            until_time,
        )
        check(rb_outlet_read_log(self.core(), log.log, span))

    def follow(self, uint64_t offset):
        """`offset`, moved past the records after it that the reading has not wanted."""
        return rb_outlet_follow(self.core(), offset)

    def stop_reading(self, str reason not None):
        rb_outlet_stop_reading(self.core(), reason.encode())

    def tell_absence(self):
        rb_outlet_tell_absence(self.core())

    def evict(self):
        rb_outlet_evict(self.core())

    def close(self):
        self.destroy()
        watcher, self.watcher = self.watcher, None
        if watcher is None:
            return
        for pattern, variants in self.interests.items():
            for (_, where), (_, membership, _) in variants.items():
                watcher.count(pattern, where, membership, -1)
        watcher.end()
