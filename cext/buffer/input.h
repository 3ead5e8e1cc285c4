/* The receiving side of a subscription: the ring that data lands in, and the credit that goes back
 * as its tail moves. The connection owns it until the sender's END; a consumer opens it, takes a
 * reference to the ring, and releases what it has consumed. */
#ifndef RB_INPUT_H
#define RB_INPUT_H

#include "buffer/borrowing.h"
#include "buffer/conn.h"
#include "buffer/credit.h"
#include "buffer/ring.h"
#include "buffer/window.h"

/* The consumer's. None yields. */
struct rb_input_ops {
    /* The head has moved: by one segment, or in a stream by any number of bytes. */
    void (*arrived)(void *owner);
    /* Optional. The input has been confirmed, has a new ring, was asked for credit or polled, or
     * has heard of skipped messages. */
    void (*changed)(void *owner);
    /* The input is no longer the consumer's to use. RB_OK means that the buffer was closed;
     * any other status comes with rb_failure(). */
    void (*ended)(void *owner, enum rb_status status);
};

enum rb_input_mode {
    RB_INPUT_SEGMENTS,
    RB_INPUT_STREAM, /* it takes bytes in as they arrive */
    /* A stream whose sender keeps bytes until they are consumed: it hears of that soon, unasked. */
    RB_INPUT_ACKNOWLEDGED,
    /* The same, and it also hears how far the consumer has taken them in, with rb_input_take. */
    RB_INPUT_TAKEN_FIRST,
};

/* It does without what the peer or the transport cannot do. */
struct rb_input_terms {
    uint64_t size;
    enum rb_input_mode mode;
    unsigned sizing; /* of its window: enum rb_sizing */
    enum rb_loan_use loans;
    bool is_guarded; /* the sender must be unable to change what has arrived */
};

struct rb_input {
    struct rb_conn *conn;
    uint32_t bid;
    enum rb_input_mode mode;
    bool confirmed, lossy;
    bool is_guarded; /* its ring is its own, and gets a copy of what comes into the share */
    struct rb_ring *ring;
    struct rb_share share;
    /* As the sender knows it, or soon will. But the capacity is the ring's, since bytes may be on
     * their way from before the window shrank. */
    struct rb_credit credit;
    struct rb_window window;
    uint64_t opened_at;
    struct rb_borrowing borrowing;
    uint64_t asked, skipped;
    uint64_t skipped_at; /* the head when it last heard of skipped messages */
    uint64_t taken, taken_told, polled;
    struct rb_timer acknowledge;
    const struct rb_input_ops *ops; /* NULL once cancelled */
    void *owner;
};

/* `bid` must be free on the connection. */
enum rb_status rb_input_open(struct rb_conn *conn, uint32_t bid, struct rb_input_terms terms,
                             const struct rb_input_ops *ops, void *owner, struct rb_input **result);
/* Sends any progress that the sender has not heard of yet. */
void rb_input_report(struct rb_input *input);
void rb_input_report_soon(struct rb_input *input);
/* The consumer cannot go on until the window has room for so many bytes. */
void rb_input_need(struct rb_input *input, uint64_t bytes);
/* The consumer has acted on all before `position`, though the sender may have to keep it. */
void rb_input_take(struct rb_input *input, uint64_t position);
/* Tells the sender why nothing can be consumed, or with NULL that the fault is over. */
void rb_input_tell_fault(struct rb_input *input, const char *fault);
/* Gives its pages back, unless it has bytes or some are coming in. */
void rb_input_trim(struct rb_input *input);
/* The consumer lets go. The bid is free again once the sender has answered. */
void rb_input_cancel(struct rb_input *input);

/* For the connection. */
enum rb_status rb_inputs_on_frame(struct rb_conn *conn, const struct rb_frame *frame,
                                  const uint8_t *body);
enum rb_status rb_inputs_land(struct rb_link *link, uint32_t bid, uint64_t size, uint8_t **where);
void rb_inputs_landed(struct rb_link *link, uint64_t size, bool whole);
void rb_inputs_close(struct rb_conn *conn);

#endif
