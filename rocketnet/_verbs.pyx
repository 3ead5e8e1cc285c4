"""The RDMA transport's endpoints. Built only where rdma-core's headers are installed."""

from libc.stdint cimport uint16_t

from c_base cimport rb_status
from c_net cimport rb_endpoint
from rocketnet._core.calls cimport check
from rocketnet._core.endpoint cimport Endpoint


cdef extern from "net/rdma/rdma.h" nogil:
    size_t rb_rdma_count_devices()
    rb_status rb_rdma_listen(const char *host, uint16_t *port, rb_endpoint *)
    rb_status rb_rdma_dial(const char *host, uint16_t port, rb_endpoint *)


cdef Endpoint wrap(rb_endpoint made):
    cdef Endpoint endpoint = Endpoint.__new__(Endpoint)
    endpoint.endpoint = made
    endpoint.transport = "rdma"
    return endpoint


def count_devices():
    return rb_rdma_count_devices()


def listen(str ip not None, uint16_t port):
    """The endpoint, and the port that it got."""
    cdef rb_endpoint made
    check(rb_rdma_listen(ip.encode(), &port, &made))
    return wrap(made), port


def dial(str ip not None, uint16_t port):
    cdef rb_endpoint made
    check(rb_rdma_dial(ip.encode(), port, &made))
    return wrap(made)
