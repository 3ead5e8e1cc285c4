from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

from c_base cimport rb_notice, rb_region, rb_status
from c_net cimport rb_end, rb_endpoint, rb_link, rb_link_options


cdef extern from "buffer/ring.h" nogil:
    cdef struct rb_loan:
        uint8_t *bytes
        uint64_t size

    void rb_loan_let_go(rb_loan *)

    cdef struct rb_ring:
        rb_region *region
        uint64_t capacity

    void rb_ring_unref(rb_ring *)
    uint8_t *rb_ring_at(const rb_ring *, uint64_t position)
    uint64_t rb_ring_head(const rb_ring *)
    uint64_t rb_ring_tail(const rb_ring *)
    bint rb_ring_is_intact(rb_ring *, uint64_t start)


cdef extern from "buffer/input.h" nogil:
    enum:
        RB_LEAST_LOAN
        RB_GROWS
        RB_SHRINKS

    cdef enum rb_input_mode:
        RB_INPUT_STREAM

    cdef enum rb_loan_use:
        RB_NO_LOANS
        RB_READS_LOANS

    cdef struct rb_input_terms:
        uint64_t size
        rb_input_mode mode
        unsigned sizing
        rb_loan_use loans
        bint is_guarded


cdef extern from "buffer/control.h" nogil:
    cdef struct rb_control:
        rb_notice notice

    cdef struct rb_conn:
        uint64_t nudges
        rb_link link
        rb_control ends[2]

    rb_conn *rb_conn_of(rb_link *)
    rb_link *rb_conn_make(const rb_link_options *, rb_endpoint)
    rb_conn *rb_conn_create(const rb_link_options *, rb_endpoint)
    rb_status rb_conn_await_greeting(rb_conn *, uint64_t deadline)
    rb_status rb_conn_check(rb_conn *)
    void rb_conn_trust(rb_conn *)
    void rb_conn_count(rb_conn *, uint64_t *unsent, uint64_t *unconfirmed)
    uint64_t rb_conn_start_flush(rb_conn *)
    rb_status rb_conn_await_flush(rb_conn *, uint64_t flush, uint64_t deadline)
    rb_status rb_conn_attach(rb_conn *, rb_end)
    void rb_conn_detach(rb_conn *, rb_end)
    void rb_conn_close(rb_conn *, const char *fault)
    rb_status rb_conn_await_gone(rb_conn *, uint64_t deadline)
    void rb_conn_destroy(rb_conn *)
    bint rb_control_has_mail(rb_conn *, rb_end)
    rb_status rb_control_ending(rb_conn *, rb_end)
    rb_status rb_control_send(rb_conn *, rb_end, const void *data, size_t size)
    rb_status rb_control_take(rb_conn *, rb_end, uint8_t *data, size_t *size)


cdef extern from "buffer/out.h" nogil:
    cdef struct rb_out:
        rb_notice notice

    rb_out *rb_out_create()
    rb_status rb_out_add_conn(rb_out *, rb_conn *)
    rb_status rb_out_create_buffer(rb_out *, uint32_t bid, uint64_t size, bint lossy)
    rb_status rb_out_close_buffer(rb_out *, uint32_t bid)
    rb_status rb_out_claim(
        rb_out *, uint32_t bid, uint64_t size, uint64_t claimant, uint64_t deadline, rb_ring **
    )
    rb_status rb_out_deliver(rb_out *, uint32_t bid, rb_ring *, uint64_t size)
    rb_status rb_out_await_subscribers(rb_out *, uint32_t bid, size_t count, uint64_t deadline)
    void rb_out_report_delivery(rb_out *)
    rb_status rb_out_tidy(rb_out *, size_t *feeds)
    void rb_out_close(rb_out *)
    void rb_out_destroy(rb_out *)


cdef extern from "buffer/in.h" nogil:
    cdef struct rb_in:
        rb_notice notice

    cdef struct rb_arrival:
        uint32_t bid
        rb_ring *ring
        uint64_t start
        uint64_t size

    rb_in *rb_in_create(rb_conn *)
    rb_status rb_in_subscribe(rb_in *, uint32_t bid, uint64_t size, bint grows)
    rb_status rb_in_await_confirmed(rb_in *, uint32_t bid, uint64_t deadline)
    rb_status rb_in_unsubscribe(rb_in *, uint32_t bid)
    rb_status rb_in_await_released(rb_in *, uint32_t bid, uint64_t deadline)
    uint32_t *rb_in_list(rb_in *, size_t *count)
    rb_status rb_in_receive(rb_in *, uint64_t deadline, rb_arrival *)
    rb_status rb_in_poll(rb_in *, bint for_callback, rb_arrival *)
    rb_status rb_in_peek(rb_in *, uint32_t bid, rb_arrival *)
    rb_status rb_in_consume(rb_in *, uint32_t bid, uint64_t size)
    void rb_in_set_gated(rb_in *, bint gated)
    void rb_in_pass(rb_in *, uint32_t bid)
    rb_status rb_in_splice(rb_in *, uint32_t bid, rb_out *, bint lossy)
    void rb_in_close(rb_in *, const char *fault)
    void rb_in_destroy(rb_in *)


cdef extern from "buffer/writer.h" nogil:
    cdef struct rb_writer:
        rb_ring *ring
        bint lends

    cdef struct rb_slot_request:
        const uint8_t *key
        size_t key_size
        uint64_t size
        uint64_t label

    cdef struct rb_writer_progress:
        uint64_t consumed
        uint64_t taken
        uint64_t end
        bint has_one_off
        bint is_within_loan

    cdef struct rb_leftover:
        uint8_t *bytes
        uint64_t start
        uint64_t size
        uint64_t consumed

    rb_status rb_writer_create(rb_conn *, uint32_t bid, uint64_t size, bint polls, rb_writer **)
    uint8_t *rb_writer_claim(rb_writer *, uint64_t size)
    bint rb_writer_commit(rb_writer *, uint64_t size)
    void rb_writer_offer(rb_writer *)
    rb_loan *rb_writer_take_slot(rb_writer *, rb_slot_request)
    void rb_writer_commit_loan(rb_writer *, rb_loan *, bint keeps)
    bint rb_writer_follow_window(rb_writer *)
    rb_status rb_writer_await(rb_writer *, uint64_t position, uint64_t deadline)
    rb_status rb_writer_await_room(rb_writer *, uint64_t size, uint64_t deadline)
    bint rb_writer_put_one_off(rb_writer *, uint8_t *bytes, uint64_t size)
    rb_writer_progress rb_writer_read_progress(rb_writer *)
    void rb_writer_ask(rb_writer *)
    void rb_writer_stop(rb_writer *)
    rb_leftover rb_writer_close(rb_writer *)
    void rb_writer_destroy(rb_writer *)


cdef extern from "buffer/reader.h" nogil:
    cdef struct rb_reader:
        rb_conn *conn
        void *input
        rb_ring *ring
        uint64_t skipped_at
        bint borrows
        bint shrinks
        rb_notice notice

    cdef enum rb_alertness:
        RB_ON_SKIPS
        RB_ON_REQUESTS
        RB_ON_ARRIVALS
        RB_NUDGING

    cdef struct rb_want_body:
        uint32_t appetite
        uint32_t round

    enum:
        RB_WANT_IDLE
        RB_WANT_LASTING
        RB_WANT_TO_KEEP
        RB_WANT_BUSY

    rb_status rb_reader_create(rb_conn *, uint32_t bid, rb_input_terms, rb_alertness, rb_reader **)
    rb_loan *rb_reader_find_loan(rb_reader *, uint64_t position, uint64_t size, bint keeps)
    void rb_reader_pass_loans(rb_reader *, uint64_t position)
    void rb_reader_copy(rb_reader *, uint8_t *to, uint64_t start, uint64_t end)
    void rb_reader_need(rb_reader *, uint64_t size)
    void rb_reader_want(rb_reader *, uint64_t received, uint8_t flags, const void *, uint16_t)
    void rb_reader_finish_sending(rb_reader *)
    uint64_t rb_reader_read_skipped(rb_reader *, rb_status *ending)
    rb_status rb_reader_await(rb_reader *, uint64_t position, uint64_t nudges, uint64_t deadline)
    void rb_reader_consume(rb_reader *, uint64_t position)
    void rb_reader_close(rb_reader *)
    void rb_reader_destroy(rb_reader *)
