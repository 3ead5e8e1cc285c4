/* The consumer behind an RIn: its inputs, the boundaries of the segments in them, and splices. */
#ifndef RB_IN_H
#define RB_IN_H

#include "buffer/input.h"
#include "buffer/out.h"

struct rb_in {
    struct rb_conn *conn;
    struct rb_map buffers;
    struct rb_list ready;   /* buffers with something to hand out */
    struct rb_list stalled; /* buffers whose sender has asked for room */
    struct rb_notice notice;
    bool gated; /* a callback takes the arrivals, and sees spliced ones before they go on */
    bool closed;
};

/* Bytes in a ring, to which the receiver of this gets a reference. No bytes: the buffer closed. */
struct rb_arrival {
    uint32_t bid;
    struct rb_ring *ring;
    uint64_t start, size;
};

/* All of these are entries. */
struct rb_in *rb_in_create(struct rb_conn *conn);
enum rb_status rb_in_subscribe(struct rb_in *in, uint32_t bid, uint64_t size, bool grows);
enum rb_status rb_in_await_confirmed(struct rb_in *in, uint32_t bid, uint64_t deadline);
enum rb_status rb_in_unsubscribe(struct rb_in *in, uint32_t bid);
/* Waits until the sender has let go of `bid`, if it was unsubscribed. */
enum rb_status rb_in_await_released(struct rb_in *in, uint32_t bid, uint64_t deadline);
/* The bids of the live subscriptions, in an array that the caller frees. */
uint32_t *rb_in_list(struct rb_in *in, size_t *count);

enum rb_status rb_in_receive(struct rb_in *in, uint64_t deadline, struct rb_arrival *arrival);
/* Neither waits nor reads the link. */
enum rb_status rb_in_poll(struct rb_in *in, bool for_callback, struct rb_arrival *arrival);
/* All that has arrived and is not consumed. */
enum rb_status rb_in_peek(struct rb_in *in, uint32_t bid, struct rb_arrival *arrival);
enum rb_status rb_in_consume(struct rb_in *in, uint32_t bid, uint64_t size);

void rb_in_set_gated(struct rb_in *in, bool gated);
/* The callback has seen what was handed out, so a splice may forward it. */
void rb_in_pass(struct rb_in *in, uint32_t bid);
enum rb_status rb_in_splice(struct rb_in *in, uint32_t bid, struct rb_out *out, bool lossy);

/* With a `fault` it ends the connection too, and the sender does not take that for a wish to get
 * no more. */
void rb_in_close(struct rb_in *in, const char *fault);
void rb_in_destroy(struct rb_in *in);

#endif
