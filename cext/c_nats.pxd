from libc.stdint cimport uint32_t, uint64_t

from c_base cimport rb_fifo, rb_notice, rb_status
from c_buffer cimport rb_conn
from c_mq cimport rb_bytes, rb_inlet, rb_outlet, rb_permit, rb_router
from c_net cimport rb_endpoint, rb_link, rb_link_options
from c_queue cimport rb_verdict


cdef extern from "mq/nats/nats.h" nogil:
    cdef struct rb_nats_port:
        uint64_t max_payload

    cdef struct rb_nats_terms:
        bint is_verbose
        bint is_pedantic
        bint has_headers
        bint hears_no_responders
        bint pings_early
        rb_permit *publishing
        rb_permit *subscribing

    cdef enum rb_step_kind:
        RB_CALL_CONNECT
        RB_CALL_SUB
        RB_CALL_UNSUB
        RB_CALL_JETSTREAM

    cdef struct rb_call:
        rb_step_kind kind
        rb_bytes parts[3]
        uint64_t count
        bint is_followed

    cdef struct rb_nats_message:
        rb_bytes subject
        rb_bytes reply
        rb_bytes headers
        rb_bytes payload

    cdef struct rb_nats:
        rb_link link
        rb_notice notice
        uint64_t id

    cdef struct rb_nats_state:
        bint is_over
        bint has_fault
        uint64_t unsent

    rb_nats *rb_nats_of(rb_link *)
    void rb_nats_port_set_info(rb_nats_port *, const char *info)
    rb_link *rb_nats_make(const rb_link_options *, rb_endpoint) noexcept
    bint rb_nats_read_call(rb_nats *, rb_call *, rb_fifo *copy)
    void rb_nats_finish_call(rb_nats *)
    void rb_nats_set_terms(rb_nats *, rb_nats_terms)
    rb_status rb_nats_open_inlet(rb_nats *, rb_router *, uint64_t size, uint64_t key, rb_inlet **)
    rb_status rb_nats_subscribe(rb_nats *, rb_outlet *, rb_bytes sid, rb_bytes pattern)
    void rb_nats_send(rb_nats *, rb_bytes text)
    void rb_nats_send_answer(rb_nats *, rb_nats_message)
    void rb_nats_dismiss(rb_nats *)
    void rb_nats_close(rb_nats *, const char *error)
    rb_nats_state rb_nats_read_state(rb_nats *)
    void rb_nats_destroy(rb_nats *)


cdef extern from "mq/nats/puller.h" nogil:
    enum:
        RB_PULLER_RING_SIZE

    cdef struct rb_pull_terms:
        uint64_t batch
        uint64_t max_bytes
        uint64_t expires
        uint64_t heartbeat
        bint no_wait

    cdef struct rb_puller:
        rb_notice notice

    cdef struct rb_puller_state:
        bint has_jobs
        bint has_fault

    rb_puller *rb_puller_create(rb_nats *, rb_bytes name)
    rb_status rb_puller_attach(rb_puller *, rb_conn *, uint32_t bid)
    void rb_puller_start(rb_puller *)
    bint rb_puller_add(rb_puller *, rb_bytes subject, rb_pull_terms, size_t most)
    void rb_puller_send_answer(
        rb_puller *, uint64_t offset, uint32_t attempt, rb_verdict, uint32_t delay, rb_bytes reason
    )
    void rb_puller_refuse(rb_puller *, const char *status)
    rb_puller_state rb_puller_read_state(rb_puller *)
    void rb_puller_destroy(rb_puller *)
