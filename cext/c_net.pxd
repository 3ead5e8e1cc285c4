from libc.stdint cimport uint32_t, uint64_t

from c_base cimport rb_notice, rb_status


cdef extern from "net/link.h" nogil:
    enum:
        RB_MAX_BODY
        RB_MAX_BUFFERS
        RB_MAX_BUFFER_SIZE

    cdef enum rb_end:
        RB_END_OUT
        RB_END_IN

    cdef struct rb_transport:
        pass

    const rb_transport rb_tcp
    const rb_transport rb_shm

    cdef struct rb_endpoint:
        const rb_transport *transport
        int fd
        void *state

    cdef struct rb_worker_options:
        uint32_t count
        bint pinned

    cdef struct rb_link_options:
        rb_worker_options workers
        uint64_t peer_timeout
        uint32_t most_subscriptions
        bint busy_poll
        bint any_user
        void *context

    cdef struct rb_link:
        rb_endpoint endpoint
        char peer[96]
        char *credentials

    size_t rb_link_spare_descriptors()
    size_t rb_endpoint_descriptors(const rb_endpoint *)
    void rb_endpoint_discard(rb_endpoint *)


cdef extern from "net/listener.h" nogil:
    cdef struct rb_listener:
        rb_endpoint endpoint
        rb_notice notice

    ctypedef rb_link *(*rb_link_factory)(const rb_link_options *, rb_endpoint) noexcept nogil

    rb_status rb_listener_create(
        const rb_link_options *, rb_link_factory, rb_endpoint, rb_listener **
    )
    rb_status rb_listener_accept(rb_listener *, uint64_t deadline, rb_link **)
    uint64_t rb_listener_take_refusals(rb_listener *)
    void rb_listener_close(rb_listener *)
    void rb_listener_destroy(rb_listener *)


cdef extern from "net/doorbell.h" nogil:
    cdef struct rb_doorbell:
        int fd

    rb_status rb_doorbell_create(rb_doorbell **)
    void rb_doorbell_attach(rb_doorbell *, rb_link *)
    void rb_doorbell_arm(rb_doorbell *)
    void rb_doorbell_ring(rb_doorbell *)
    void rb_doorbell_answer(rb_doorbell *)
    void rb_doorbell_close(rb_doorbell *)
    void rb_doorbell_destroy(rb_doorbell *)
