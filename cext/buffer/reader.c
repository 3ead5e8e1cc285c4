#include "buffer/reader.h"

#include <stdlib.h>

static void on_arrived(void *owner)
{
    struct rb_reader *reader = owner;
    if (reader->alertness >= RB_ON_ARRIVALS)
        rb_notice_post(&reader->notice);
    if (reader->alertness == RB_NUDGING)
        reader->conn->nudges++;
    rb_link_wake(&reader->conn->link);
}

static void on_changed(void *owner)
{
    struct rb_reader *reader = owner;
    const struct rb_input *input = reader->input;
    if (reader->skipped != input->skipped ||
        (reader->asked != input->asked && reader->alertness >= RB_ON_REQUESTS))
        rb_notice_post(&reader->notice);
    reader->skipped = input->skipped;
    reader->skipped_at = input->skipped_at;
    reader->asked = input->asked;
}

static void on_ended(void *owner, enum rb_status status)
{
    struct rb_reader *reader = owner;
    if (!status)
        rb_fail(RB_LOST, "%s closed the stream", reader->conn->link.peer);
    reader->input = NULL;
    /* A stream has no natural end, so even a polite one is a loss. */
    reader->ending = status == RB_EVICTED ? status : RB_LOST;
    reader->reason = rb_strdup(rb_failure());
    rb_link_wake(&reader->conn->link);
}

static const struct rb_input_ops input_ops = {on_arrived, on_changed, on_ended};

enum rb_status rb_reader_create(struct rb_conn *conn, uint32_t bid, struct rb_input_terms terms,
                                enum rb_alertness alertness, struct rb_reader **result)
{
    struct rb_reader *reader = rb_alloc(sizeof *reader);
    rb_lock();
    enum rb_status status = rb_input_open(conn, bid, terms, &input_ops, reader, &reader->input);
    if (status) {
        free(reader);
        return rb_leave(status);
    }
    reader->conn = conn;
    reader->alertness = alertness;
    reader->borrows = reader->input->borrowing.use;
    reader->shrinks = reader->input->window.sizing & RB_SHRINKS;
    reader->ring = rb_ring_ref(reader->input->ring);
    conn->link.references++;
    rb_link_prepare_to_wait(&conn->link);
    *result = reader;
    return rb_leave(RB_OK);
}

static enum rb_status check(const struct rb_reader *reader)
{
    if (!reader->ring)
        return rb_fail(RB_CLOSED, "the stream is closed");
    return reader->input ? RB_OK : rb_fail(reader->ending, "%s", reader->reason);
}

enum rb_status rb_reader_await(struct rb_reader *reader, uint64_t position, uint64_t nudges,
                               uint64_t deadline)
{
    rb_lock();
    enum rb_status status = RB_OK;
    while (!reader->ring ||
           (rb_ring_head(reader->ring) <= position && reader->conn->nudges == nudges)) {
        if (status || (status = check(reader)))
            return rb_leave(status);
        status = rb_link_wait(&reader->conn->link, deadline);
    }
    return rb_leave(RB_OK);
}

uint64_t rb_reader_read_skipped(struct rb_reader *reader, enum rb_status *ending)
{
    rb_lock();
    uint64_t skipped = reader->skipped;
    *ending = reader->ending;
    rb_unlock();
    return skipped;
}

struct rb_loan *rb_reader_find_loan(struct rb_reader *reader, uint64_t position, uint64_t size,
                                    bool keeps)
{
    rb_lock();
    struct rb_loan *loan = rb_ring_pass_loans(reader->ring, position);
    if (loan && (loan->start != position || loan->size != size))
        loan = NULL;
    if (keeps)
        rb_loan_ref(loan);
    rb_leave(RB_OK);
    return loan;
}

void rb_reader_pass_loans(struct rb_reader *reader, uint64_t position)
{
    rb_lock();
    rb_ring_pass_loans(reader->ring, position);
    rb_leave(RB_OK);
}

void rb_reader_copy(struct rb_reader *reader, uint8_t *to, uint64_t start, uint64_t end)
{
    rb_lock();
    rb_ring_copy(reader->ring, to, start, end);
    rb_unlock();
}

void rb_reader_need(struct rb_reader *reader, uint64_t bytes)
{
    rb_lock();
    if (reader->input)
        rb_input_need(reader->input, bytes);
    rb_leave(RB_OK);
}

void rb_reader_report(struct rb_reader *reader)
{
    rb_lock();
    rb_ring_settle(reader->ring);
    /* The sender may be keeping bytes until they arrive. If they waited in the socket until the
     * ring was empty, it would stand still meanwhile. */
    if (reader->input)
        rb_link_catch_up(&reader->conn->link);
    rb_leave(RB_OK);
}

void rb_reader_want(struct rb_reader *reader, uint64_t received, uint8_t flags, const void *body,
                    uint16_t size)
{
    rb_lock();
    if (reader->input) {
        struct rb_frame frame = {RB_FRAME_WANT, flags, size, reader->input->bid, received};
        rb_link_put(&reader->conn->link, frame, body);
    }
    rb_leave(RB_OK);
}

void rb_reader_finish_sending(struct rb_reader *reader)
{
    rb_lock();
    rb_link_finish_sending(&reader->conn->link);
    rb_leave(RB_OK);
}

void rb_reader_close(struct rb_reader *reader)
{
    rb_lock();
    if (reader->input) {
        /* So that the sender knows just what was not consumed. */
        rb_ring_settle(reader->ring);
        rb_input_report(reader->input);
        rb_input_cancel(reader->input);
    }
    reader->input = NULL;
    rb_ring_unref(reader->ring);
    reader->ring = NULL;
    rb_notice_unbind(&reader->notice);
    rb_link_wake(&reader->conn->link);
    rb_leave(RB_OK);
}

void rb_reader_destroy(struct rb_reader *reader)
{
    rb_reader_close(reader);
    rb_lock();
    rb_link_unref(&reader->conn->link);
    rb_unlock();
    free(reader->reason);
    free(reader);
}
