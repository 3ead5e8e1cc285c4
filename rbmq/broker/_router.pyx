"""The control plane's handle on a tenant's router."""

cimport cython
from libc.stdint cimport uint64_t
from libc.stdlib cimport free

from c_base cimport RB_NEVER, RB_SECOND, rb_mailbox_bind
from c_mq cimport (
    rb_expiry,
    rb_group_stats,
    rb_groups_expire,
    rb_groups_read_stats,
    rb_limits,
    rb_router_begin_closing,
    rb_router_charge,
    rb_router_check_room,
    rb_router_create,
    rb_router_create_beside,
    rb_router_destroy,
    rb_router_note_passed,
    rb_router_read_stats,
    rb_router_set_limits,
    rb_router_stats,
)
from rocketnet._core.calls cimport failure, is_ours
from rocketnet._core.mailbox cimport Mailbox

from collections import namedtuple

GroupStats = namedtuple("GroupStats", "name members backlog deserted")


@cython.final
cdef class Router(Handle):
    @staticmethod
    def of_default(uint64_t max_payload, double patience):
        """Messages wait for `patience` seconds for a group that has no member for them."""
        cdef Router self = Router.__new__(Router)
        self.max_payload = max_payload
        self.router = rb_router_create(max_payload, <uint64_t>(patience * RB_SECOND))
        return self

    def beside(self, str tenant not None):
        """That of a named tenant, which shares the broker's memory with this one."""
        cdef Router other = Router.__new__(Router)
        other.max_payload = self.max_payload
        other.router = rb_router_create_beside(self.router, tenant.encode())
        return other

    def __dealloc__(self):
        if self.router and is_ours(self):
            rb_router_destroy(self.router)

    def set_limits(self, tenant, uint64_t max_staged, uint64_t max_memory):
        cdef rb_limits limits = rb_limits(
            tenant.publish_rate or 0,
            tenant.deliver_rate or 0,
            tenant.max_memory or 0,
            tenant.max_disk or 0,
            max_staged,
            max_memory,
        )
        rb_router_set_limits(self.router, limits)

    def refusal_of(self, uint64_t size, *, bint in_reserve):
        """Why it cannot spare so many bytes, or None."""
        return failure() if rb_router_check_room(self.router, size, in_reserve) else None

    def note_passed(self, uint64_t expired, uint64_t dropped):
        rb_router_note_passed(self.router, expired, dropped)

    def bind(self, Mailbox mailbox not None, uint64_t token):
        """Posts `token` when `expire` may have something new to do."""
        rb_mailbox_bind(mailbox.mailbox, &self.router.notice, token)

    def expire(self, bint at_once=False):
        """Drops the backlogs that have waited long enough for a member, or all that wait.

        Returns the group and the number of messages of each, and how soon the next is due, if any
        is. The group is None for messages that never got into a backlog.
        """
        cdef rb_expiry expiry
        dropped = []
        while True:
            expiry = rb_groups_expire(self.router, at_once)
            if not expiry.messages:
                return dropped, None if expiry.next == RB_NEVER else <double>expiry.next / RB_SECOND
            try:
                dropped.append((expiry.group.decode() if expiry.group else None, expiry.messages))
            finally:
                free(expiry.group)

    def groups(self):
        cdef size_t count
        cdef rb_group_stats *groups = rb_groups_read_stats(self.router, &count)
        try:
            return [
                GroupStats(each.name.decode(), each.members, each.backlog, each.deserted)
                for each in groups[:count]
            ]
        finally:
            for index in range(count):
                free(groups[index].name)
            free(groups)

    def begin_closing(self):
        rb_router_begin_closing(self.router)

    @property
    def messages_crossed(self):
        """To other brokers, counted once for each."""
        return rb_router_read_stats(self.router).crossed.messages

    def stats(self):
        cdef rb_router_stats stats = rb_router_read_stats(self.router)
        return {
            "messages_in": stats.incoming.messages,
            "bytes_in": stats.incoming.bytes,
            "messages_out": stats.outgoing.messages,
            "bytes_out": stats.outgoing.bytes,
            "unmatched": stats.unmatched,
            "dropped": stats.dropped,
            "expired": stats.expired,
            "blocked_seconds": <double>stats.held / RB_SECOND,
            "memory": stats.memory,
            "disk": stats.disk,
        }


@cython.final
@cython.no_gc
cdef class Charge(Handle):
    """Counts so many bytes against a router's memory, for as long as it lives."""

    cdef Router router
    cdef uint64_t charged

    def __cinit__(self, Router router not None, uint64_t size):
        self.router = router
        rb_router_charge(router.router, &self.charged, size)

    def __dealloc__(self):
        if self.charged and is_ours(self):
            rb_router_charge(self.router.router, &self.charged, 0)
