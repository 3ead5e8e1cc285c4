"""The RDMA transport's endpoints. Built only where rdma-core's headers are installed."""

from libc.stdint cimport uint16_t

from c_base cimport rb_status
from c_net cimport rb_endpoint
from rocketnet._core.calls cimport check
from rocketnet._core.endpoint cimport Endpoint


cdef extern from "net/rdma/rdma.h" nogil:
    struct ibv_device

    ibv_device **ibv_get_device_list(int *count)
    void ibv_free_device_list(ibv_device **)
    const char *ibv_get_device_name(ibv_device *)
    const char *rb_rdma_lack(const ibv_device *)
    rb_status rb_rdma_listen(const char *host, uint16_t *port, rb_endpoint *)
    rb_status rb_rdma_dial(const char *host, uint16_t port, rb_endpoint *)


cdef Endpoint wrap(rb_endpoint made):
    cdef Endpoint endpoint = Endpoint.__new__(Endpoint)
    endpoint.endpoint = made
    endpoint.transport = "rdma"
    return endpoint


def list_devices():
    """The name of each, with why it is of no use, or None."""
    cdef int count = 0
    cdef const char *lack
    cdef ibv_device **found = ibv_get_device_list(&count)
    devices = {}
    if not found:
        return devices
    try:
        for index in range(count):
            name = ibv_get_device_name(found[index]).decode(errors="replace")
            lack = rb_rdma_lack(found[index])
            devices[name] = f"{name} {lack.decode()}" if lack else None
    finally:
        ibv_free_device_list(found)
    return devices


def listen(str ip not None, uint16_t port):
    """The endpoint, and the port that it got."""
    cdef rb_endpoint made
    check(rb_rdma_listen(ip.encode(), &port, &made))
    return wrap(made), port


def dial(str ip not None, uint16_t port):
    cdef rb_endpoint made
    check(rb_rdma_dial(ip.encode(), port, &made))
    return wrap(made)
