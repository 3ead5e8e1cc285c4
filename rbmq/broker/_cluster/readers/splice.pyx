"""The control plane's handle on a relayed stream."""

cimport cython

from c_relay cimport rb_relay, rb_relay_create, rb_relay_destroy
from rocketnet._core.calls cimport Handle, as_bid, check, check_ours, is_ours
from rocketnet._core.link cimport Link


@cython.final
cdef class Splice(Handle):
    """Has the stream `bid` of `upstream` go to the client's subscription to that `bid`."""

    cdef rb_relay *relay

    def __cinit__(self, Link client not None, Link upstream not None, bid):
        check_ours(client)
        check_ours(upstream)
        check(rb_relay_create(client.conn, upstream.conn, as_bid(bid), &self.relay))

    def __dealloc__(self):
        self.destroy()

    def close(self):
        """Ends `upstream` as a failure, unless that is closed already."""
        self.destroy()

    cdef void destroy(self) noexcept:
        if self.relay and is_ours(self):
            rb_relay_destroy(self.relay)
        self.relay = NULL
