/* The producer behind an ROut: its buffers, and the subscriptions to them on all its connections.
 */
#ifndef RB_OUT_H
#define RB_OUT_H

#include "buffer/subscription.h"

struct rb_out {
    struct rb_map buffers;
    struct rb_fifo draining; /* the rings of closed buffers that still have data queued */
    struct rb_list conns;
    struct rb_signal signal;
    struct rb_notice notice; /* a buffer's tail has moved, a splice has ended, or a loss */
    size_t feeds;
    bool reports_delivery, closed;
    struct rb_fifo losses; /* texts of RB_TEXT_MAX bytes, which the program has yet to hear */
};

/* It exists from the first subscription, which may come before it is created. */
struct rb_out_buffer {
    struct rb_out *out;
    uint32_t bid;
    bool created, lossy, claimed;
    bool is_discarding;   /* its last segment found no subscriber */
    uint64_t claimant;    /* a thread, or a greenlet */
    struct rb_ring *ring; /* NULL if only splices feed it */
    struct rb_list subscriptions, feeds;
};

/* A splice's place in the buffer that it feeds. `buffer` turns NULL when that is closed. */
struct rb_feed {
    struct rb_node node;
    struct rb_out_buffer *buffer;
};

/* Creates the buffer if need be. */
enum rb_status rb_out_add_feed(struct rb_out *out, uint32_t bid, bool lossy, struct rb_feed *feed);
/* Not all of the feed's source will be forwarded. However the buffer ends, its present subscribers
 * will learn that they were cut off. */
void rb_out_cut_feed(struct rb_feed *feed);
/* The buffer closes with its last feed. `fault` is for the program to hear, or NULL. */
void rb_out_remove_feed(struct rb_feed *feed, const char *fault);
/* The feed's source waits for `ring` to be freed up to `position`. A lossy buffer gives way. */
void rb_out_relieve(struct rb_feed *feed, struct rb_ring *ring, uint64_t position);
/* Queues one segment of a feed's ring for the current subscribers. */
void rb_out_forward(struct rb_feed *feed, struct rb_ring *ring, uint64_t start, uint64_t size);

/* Entries. */
struct rb_out *rb_out_create(void);
enum rb_status rb_out_add_conn(struct rb_out *out, struct rb_conn *conn);
enum rb_status rb_out_create_buffer(struct rb_out *out, uint32_t bid, uint64_t size, bool lossy);
enum rb_status rb_out_close_buffer(struct rb_out *out, uint32_t bid);
/* Claims `size` bytes at the head of `*ring`, to which the caller gets a reference. */
enum rb_status rb_out_claim(struct rb_out *out, uint32_t bid, uint64_t size, uint64_t claimant,
                            uint64_t deadline, struct rb_ring **ring);
/* Ends the claim by queueing its first `size` bytes, or none. */
enum rb_status rb_out_deliver(struct rb_out *out, uint32_t bid, struct rb_ring *ring,
                              uint64_t size);
enum rb_status rb_out_await_subscribers(struct rb_out *out, uint32_t bid, size_t count,
                                        uint64_t deadline);
void rb_out_report_delivery(struct rb_out *out);
/* Answers the notice. RB_LOST once for each loss. */
enum rb_status rb_out_tidy(struct rb_out *out, size_t *feeds);
/* Takes no more data, and wakes whoever waits. What is queued still goes out. */
void rb_out_close(struct rb_out *out);
void rb_out_destroy(struct rb_out *out);

#endif
