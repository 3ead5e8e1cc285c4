from libc.stdint cimport uint16_t, uint32_t, uint64_t

from c_base cimport rb_fifo, rb_notice, rb_status
from c_mq cimport rb_bytes, rb_log, rb_outlet


cdef extern from "mq/queue/answer.h" nogil:
    enum:
        RB_MOST_ANSWERED
        RB_MOST_REASON
        RB_ATTEMPT_MASK

    ctypedef uint32_t rb_leeway

    cdef enum rb_verdict:
        RB_HOLD
        RB_ACK
        RB_RETRY
        RB_REJECT

    cdef struct rb_answer:
        uint64_t offset
        uint32_t ticket
        uint32_t delay
        uint16_t count
        uint16_t reason_size
        uint32_t verdict

    const char *rb_answer_read(rb_bytes *rest, rb_answer *, rb_bytes *reason)


cdef extern from "mq/queue/queue.h" nogil:
    enum:
        RB_MOST_JOBS

    cdef struct rb_queue:
        rb_notice notice

    cdef struct rb_holder

    cdef struct rb_queue_terms:
        rb_outlet *wanted
        rb_outlet *former
        uint64_t former_until
        bint ordered
        uint32_t max_attempts
        uint64_t ack_timeout
        uint64_t pull_timeout
        uint64_t most_started

    cdef struct rb_grave:
        uint64_t offset
        uint64_t time
        uint32_t attempts
        uint32_t reason_size
        uint64_t record_size

    cdef struct rb_saved_sheet:
        uint64_t index
        uint64_t size

    cdef struct rb_changes:
        uint64_t floor
        uint64_t horizon
        uint64_t reach
        uint64_t buried
        rb_fifo sheets
        rb_fifo graves
        rb_fifo released

    cdef struct rb_queue_stats:
        uint64_t unfinished
        uint64_t in_hand
        uint64_t delayed
        uint64_t oldest
        uint64_t retries
        uint64_t done

    cdef struct rb_pull_stats:
        uint64_t pending
        uint64_t started
        uint64_t repeated
        uint64_t received
        uint64_t received_to
        uint64_t floor
        uint64_t before_floor

    cdef struct rb_queue_news:
        int urgency
        uint64_t wakes_at
        uint64_t condemned
        uint64_t lost
        uint64_t set_aside
        uint64_t reach
        bint is_full
        bint has_fault

    cdef struct rb_redrive_room:
        uint64_t size
        uint64_t jobs
        size_t lacking

    rb_status rb_queue_create(rb_log *, uint64_t horizon, uint64_t reach, rb_queue **)
    void rb_queue_start_at(rb_queue *, uint64_t offset)
    rb_status rb_queue_restore(rb_queue *, uint64_t index, rb_bytes sheet)
    void rb_queue_expect_redriven(rb_queue *, uint64_t offset, uint64_t serial)
    void rb_queue_set_terms(rb_queue *, rb_queue_terms)
    void rb_queue_open(rb_queue *)
    rb_redrive_room rb_queue_room_to_redrive(rb_queue *, uint64_t *offsets, size_t most)
    rb_status rb_queue_redrive(
        rb_queue *, uint64_t offset, uint64_t serial, uint64_t time, rb_bytes record
    )
    void rb_queue_tell_fault(rb_queue *, const char *fault)
    rb_queue_news rb_queue_tick(rb_queue *)
    void rb_queue_collect(rb_queue *, rb_changes *)
    void rb_queue_note_saved(rb_queue *)
    rb_queue_stats rb_queue_read_stats(rb_queue *)
    rb_pull_stats rb_queue_read_pull_stats(rb_queue *)
    void rb_queue_destroy(rb_queue *)
    rb_holder *rb_holder_create(rb_queue *, bint is_restored)
    void rb_holder_attach(rb_holder *, rb_outlet *, bint pulls)
    void rb_holder_resume(rb_holder *)
    bint rb_holder_is_empty(const rb_holder *)
    uint64_t rb_holder_take_stale(rb_holder *)
    void rb_holder_dismiss(rb_holder *, bint has_died, const char *reason)
