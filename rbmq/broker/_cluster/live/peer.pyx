"""The control plane's handle on another broker's place in the router."""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from c_base cimport rb_mailbox_bind
from c_mq cimport (
    RB_PEER_CUT_OFF,
    RB_PEER_OPEN,
    RB_PEER_PARTED,
    RB_REPLY_TRUNK,
    RB_TENANT_TRUNKS,
    RB_TRUNKS,
    RB_URGENT_TRUNK,
    rb_bytes,
    rb_interest,
    rb_membership,
    rb_outlet,
    rb_peer,
    rb_peer_add_interest,
    rb_peer_create,
    rb_peer_destroy,
    rb_peer_read_stats,
    rb_peer_recall,
    rb_peer_remove_interest,
    rb_peer_set_blocks,
    rb_peer_set_max_payload,
    rb_peer_set_requester,
    rb_peer_set_state,
    rb_peer_stats,
)
from rbmq._filter.compiled cimport Filter
from rbmq._wire.encoding cimport encode_topic
from rbmq.broker._router cimport Router
from rbmq.broker._routing cimport Outlet
from rocketnet._core.calls cimport Handle, is_ours
from rocketnet._core.mailbox cimport Mailbox

from collections import namedtuple

from rbmq._filter import compile_filter
from rocketbufs import Closed

TRUNKS = RB_TRUNKS
PeerStats = namedtuple("PeerStats", "missed missed_blocking owes")
cdef dict STATES = {"cut off": RB_PEER_CUT_OFF, "open": RB_PEER_OPEN, "parted": RB_PEER_PARTED}


def trunk_sizes(str tenant not None):
    """By the index of each that it uses. A named one has fewer, since there may be many such."""
    count, size = (RB_TENANT_TRUNKS, 512 << 10) if tenant else (RB_URGENT_TRUNK, 2 << 20)
    sizes = dict.fromkeys([*range(count), *range(RB_URGENT_TRUNK, TRUNKS)], size)
    return sizes | {RB_URGENT_TRUNK: 256 << 10}


# Outside the collector, so that its trunks are sure to outlive it.
@cython.final
@cython.no_gc
cdef class Peer(Handle):
    """What another broker wants, and the trunks that lead to it. It is cut off at first."""

    cdef rb_peer *peer
    cdef readonly tuple trunks
    cdef dict interests
    cdef set requesters

    def __cinit__(self, Router router not None, new_id, uint64_t max_payload, uint64_t size):
        cdef rb_outlet *outlets[RB_TRUNKS]
        policies = ["replies" if index == RB_REPLY_TRUNK else "block" for index in range(TRUNKS)]
        self.trunks = tuple(
            [Outlet(router, new_id(), each, size=size, resumes=True) for each in policies]
        )
        self.interests, self.requesters = {}, set()
        for index, trunk in enumerate(self.trunks):
            outlets[index] = (<Outlet>trunk).core()
        self.peer = rb_peer_create(router.router, outlets, max_payload)

    def __dealloc__(self):
        self.destroy()

    cdef void destroy(self) noexcept:
        if self.peer and is_ours(self):
            for address in self.requesters:
                rb_peer_set_requester(self.peer, address, False)
            rb_peer_destroy(self.peer)
        self.peer = NULL

    cdef rb_peer *core(self) except NULL:
        if not self.peer:
            raise Closed("the other broker has been given up")
        return self.peer

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when it has missed messages."""
        rb_mailbox_bind(mailbox.mailbox, &self.core().notice, token)

    def set_max_payload(self, uint64_t max_payload):
        rb_peer_set_max_payload(self.core(), max_payload)

    def set_state(self, str state):
        rb_peer_set_state(self.core(), STATES[state])

    def subscribe(self, str pattern not None, str where, membership, bint blocks):
        """For one that it has already, this only sets `blocks`."""
        cdef rb_peer *peer = self.core()
        if known := self.interests.get((pattern, where, membership)):
            rb_peer_set_blocks(<rb_interest *><uintptr_t>known, blocks)
            return
        cdef rb_bytes encoded = encode_topic(pattern, True)
        cdef Filter compiled = None if where is None else Filter(compile_filter(where))
        cdef const void *filter = NULL if compiled is None else &compiled.filter
        cdef rb_membership joining
        if membership is not None:
            name = membership.name.encode()
            joining = rb_membership(membership.group, membership.user, membership.key, name)
        self.interests[pattern, where, membership] = <uintptr_t>rb_peer_add_interest(
            peer, encoded, filter, NULL if membership is None else &joining, blocks
        )

    def unsubscribe(self, str pattern not None, str where, membership):
        self.core()
        if known := self.interests.pop((pattern, where, membership), None):
            rb_peer_remove_interest(<rb_interest *><uintptr_t>known)

    def set_requester(self, address, bint is_there):
        rb_peer_set_requester(self.core(), address, is_there)
        if is_there:
            self.requesters.add(address)
        else:
            self.requesters.discard(address)

    def stats(self):
        """Also asks the peer for all the credit that it can give."""
        cdef rb_peer_stats stats = rb_peer_read_stats(self.core())
        return PeerStats(stats.missed[0], stats.missed[1], stats.owes)

    def recall(self):
        """Marks the inlets of what it has not confirmed. Returns whether that covers all."""
        return rb_peer_recall(self.core())

    def close(self):
        self.destroy()
        for trunk in self.trunks:
            trunk.close()
