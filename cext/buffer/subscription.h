/* The sending side of a subscription: a queue of ranges in rings, drained as far as the receiver's
 * credit reaches. The connection owns it, from the peer's SUBSCRIBE to its UNSUBSCRIBE; a producer
 * adopts it to fill the queue. subscription.c is its life and its frames, and queue.c its ranges.
 */
#ifndef RB_SUBSCRIPTION_H
#define RB_SUBSCRIPTION_H

#include "buffer/conn.h"
#include "buffer/credit.h"
#include "buffer/lending.h"

/* The last WANT. */
struct rb_want {
    uint64_t received, serial; /* the second counts the frames */
    struct rb_want_body body;
    const uint8_t *more; /* the rest of the frame while it is being reported, and otherwise NULL */
    size_t more_size;
    const char *fault; /* what the producer has found wrong with that */
    uint8_t flags;
};

/* The producer's. None yields; all but `ended` may be NULL. */
struct rb_subscription_ops {
    /* A batch is being built: the last moment to push. */
    void (*refill)(void *owner);
    /* The receiver has reported: `credit`, `taken` or `want` may have changed. */
    void (*reported)(void *owner);
    /* The subscription is no longer the producer's to use. */
    void (*ended)(void *owner, struct rb_subscription *subscription);
};

/* How a subscription's `fault` starts, before ": ". */
#define RB_HELD_BACK "the broker holds the messages back"

struct rb_subscription {
    struct rb_conn *conn;
    uint32_t bid;
    bool stream;
    uint64_t size; /* as the receiver asked; the largest segment that it takes */
    struct rb_credit credit;
    uint64_t round_trip; /* if the receiver has found it long; otherwise 0 */
    struct rb_remote remote;
    struct rb_lending lending;
    uint64_t asked;
    struct rb_timer ask_timer;
    uint64_t taken;           /* never less than what is consumed */
    uint64_t polled, poll_to; /* the last POLL, and how far they are to go */
    struct rb_want want;
    char *fault; /* why the receiver cannot consume, if it has said */

    struct rb_fifo ranges;
    uint64_t queued, dequeued; /* bytes ever */
    uint64_t skipped, skipped_told;
    uint64_t flush_to; /* `dequeued` that a flush waits for, or 0 */
    struct rb_node ready;

    const struct rb_subscription_ops *ops;
    void *owner;
    struct rb_node owner_node;
    bool adopted, lossy, widening, finishing, finished;
    bool cut_off; /* the producer's note that data will be missing at its end */
    struct rb_frame end;
};

void rb_subscription_adopt(struct rb_subscription *subscription,
                           const struct rb_subscription_ops *ops, void *owner);
/* Turns flow control off, before the first push. */
void rb_subscription_make_lossy(struct rb_subscription *subscription);
/* Queues a range, with a reference of its own to the hold. The caller has the link send. */
void rb_subscription_push(struct rb_subscription *subscription, struct rb_range range);
/* Has `refill` called for the next batch. */
void rb_subscription_mark_ready(struct rb_subscription *subscription);
/* Asks the receiver to report as soon as it has consumed up to `position`. */
void rb_subscription_ask(struct rb_subscription *subscription, uint64_t position);
/* Asks a stream's receiver to report as soon as it has taken in what is sent, up to `position`. */
void rb_subscription_poll(struct rb_subscription *subscription, uint64_t position);
/* Whether sending all that is queued has to wait for the peer. */
bool rb_subscription_is_stuck(const struct rb_subscription *subscription);
/* For a lossy one: lets go of what it holds of `ring` before `position`, unless that is being sent
 * this instant. Queued segments are skipped, and those in a blocked batch are copied. */
void rb_subscription_shed(struct rb_subscription *subscription, struct rb_ring *ring,
                          uint64_t position);
/* For a stream: copies what is queued, or blocked on its way, and so lets go of other rings. */
void rb_subscription_set_aside(struct rb_subscription *subscription, struct rb_account *account);
/* Tells the receiver, ahead of any later data, that more messages were left out. */
void rb_subscription_skip(struct rb_subscription *subscription, uint64_t messages);
/* Ends it at once, and lets go of every ring. The producer's `ended` is called. */
void rb_subscription_abandon(struct rb_subscription *subscription, enum rb_end_reason reason);
/* The producer lets go. The subscription ends once its queue is sent. */
void rb_subscription_finish(struct rb_subscription *subscription, enum rb_end_reason reason,
                            uint64_t value);

static inline uint64_t rb_subscription_backlog(const struct rb_subscription *subscription)
{
    return subscription->queued - subscription->dequeued;
}

/* Between the subscription's own files. */
void rb_subscription_init_queue(struct rb_subscription *subscription);
/* Queues a frame, unless END has gone. */
void rb_subscription_put(struct rb_subscription *subscription, enum rb_frame_type type,
                         uint64_t value);
void rb_subscription_note_progress(struct rb_subscription *subscription);
void rb_subscription_empty(struct rb_subscription *subscription);
/* Lets go of every ring in a batch that is blocked. */
void rb_subscriptions_copy_batch(struct rb_conn *conn);
/* The first `size` bytes of a range, with a reference to its hold. */
struct rb_piece rb_piece_of(struct rb_range range, uint64_t size);

/* For the connection. */
enum rb_status rb_subscriptions_on_frame(struct rb_conn *conn, const struct rb_frame *frame,
                                         const uint8_t *body);
bool rb_subscriptions_fill(struct rb_link *link, struct rb_batch *batch);
void rb_subscriptions_release(struct rb_link *link, struct rb_batch *batch);
uint64_t rb_subscriptions_backlog(const struct rb_conn *conn);
void rb_subscriptions_mark_flush(struct rb_conn *conn);
/* The producer has closed: ends them all, and takes no more. */
void rb_subscriptions_dismiss(struct rb_conn *conn);
void rb_subscriptions_close(struct rb_conn *conn);

#endif
