from libc.stdint cimport uint32_t, uint64_t

from c_base cimport rb_fifo, rb_status
from c_buffer cimport rb_conn
from c_mq cimport rb_courier, rb_log


cdef extern from "mq/courier.h" nogil:
    cdef struct rb_intake

    rb_courier *rb_courier_create()
    void rb_courier_detach(rb_courier *)
    void rb_courier_attach_log(rb_courier *, rb_log *)
    rb_status rb_courier_attach(rb_courier *, rb_conn *, uint32_t bid)
    uint64_t rb_courier_stalled_for(rb_courier *)
    void rb_courier_review(rb_courier *, rb_fifo *keys)
    void rb_courier_close(rb_courier *)
    void rb_courier_destroy(rb_courier *)

    rb_status rb_intake_create(rb_log *, rb_conn *, uint32_t bid, rb_intake **)
    void rb_intake_destroy(rb_intake *)


cdef extern from "mq/log/copies.h" nogil:
    cdef struct rb_log_feed

    cdef struct rb_bookmark:
        uint64_t file
        uint64_t position
        uint64_t offset

    cdef struct rb_log_feed_stats:
        uint64_t synced
        uint64_t bytes

    cdef struct rb_copies_stats:
        uint64_t committed
        uint64_t damaged
        bint has_failed

    void rb_log_share(rb_log *)
    void rb_log_set_quorate(rb_log *, bint)
    void rb_log_await_commit(rb_log *, uint64_t offset)
    void rb_log_bear_damage(rb_log *)
    rb_copies_stats rb_log_read_copies(rb_log *)
    rb_bookmark rb_log_oldest_file(rb_log *)
    rb_status rb_log_follow(rb_log *, rb_conn *, uint32_t bid)
    rb_status rb_log_locate(rb_log *, uint64_t offset, rb_bookmark *)
    rb_status rb_log_scrub(rb_log *, rb_bookmark *, uint64_t *size)

    rb_status rb_log_feed_create(
        rb_log *, rb_conn *, uint32_t bid, uint64_t offset, bint counts, rb_log_feed **
    )
    void rb_log_feed_set_counts(rb_log_feed *, bint)
    rb_log_feed_stats rb_log_feed_read_stats(rb_log_feed *)
    void rb_log_feed_destroy(rb_log_feed *)
