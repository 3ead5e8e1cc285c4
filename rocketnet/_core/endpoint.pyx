from libc.stdint cimport uint64_t

from c_base cimport RB_SECOND
from c_net cimport RB_MAX_BUFFERS, rb_endpoint_discard, rb_shm, rb_tcp
from rocketnet._core.calls cimport is_ours

from rocketnet._errors import Closed


cdef class Endpoint(Handle):
    """A transport's end of a connection, or its place to listen, until the core takes it."""

    def __dealloc__(self):
        if self.endpoint.transport and is_ours(self):
            rb_endpoint_discard(&self.endpoint)

    @staticmethod
    def of_socket(socket, str transport):
        """Takes the descriptor from a socket that is connected or listens."""
        cdef Endpoint endpoint = Endpoint.__new__(Endpoint)
        socket.setblocking(False)
        endpoint.endpoint.fd = socket.detach()
        endpoint.endpoint.transport = &rb_shm if transport == "shm" else &rb_tcp
        endpoint.transport = transport
        return endpoint

    cdef rb_link_options options(self, object config) except *:
        cdef rb_link_options options
        cdef bint is_rdma = self.transport == "rdma"
        options.workers.count = config.rdma.num_threads if is_rdma else config.tcp.num_threads
        options.workers.pinned = not is_rdma and config.tcp.thread_pinning
        options.peer_timeout = <uint64_t>(<double>config.peer_timeout * RB_SECOND)
        options.most_subscriptions = RB_MAX_BUFFERS
        options.busy_poll = is_rdma and config.rdma.busy_poll
        options.any_user = config.shm.allow_other_users
        options.context = NULL
        return options

    cdef rb_endpoint take(self) except *:
        cdef rb_endpoint endpoint = self.endpoint
        if not endpoint.transport:
            raise Closed("the endpoint has been taken")
        self.endpoint.transport = NULL
        return endpoint
