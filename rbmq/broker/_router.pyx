"""The control plane's handle on the router."""

cimport cython
from libc.stdint cimport uint64_t

from c_base cimport RB_SECOND
from c_mq cimport rb_router_create, rb_router_destroy, rb_router_read_stats, rb_router_stats
from rocketnet._core.calls cimport is_ours


@cython.final
cdef class Router(Handle):
    def __cinit__(self, uint64_t max_payload, uint64_t max_staged):
        self.router = rb_router_create(max_payload, max_staged)

    def __dealloc__(self):
        if self.router and is_ours(self):
            rb_router_destroy(self.router)

    def stats(self):
        cdef rb_router_stats stats = rb_router_read_stats(self.router)
        return {
            "messages_in": stats.incoming.messages,
            "bytes_in": stats.incoming.bytes,
            "messages_out": stats.outgoing.messages,
            "bytes_out": stats.outgoing.bytes,
            "unmatched": stats.unmatched,
            "dropped": stats.dropped,
            "blocked_seconds": <double>stats.held / RB_SECOND,
        }
