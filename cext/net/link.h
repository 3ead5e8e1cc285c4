/* A link carries frames and data to one peer over a transport, and notices when the peer is gone.
 * link.c is its life, link_send.c and link_read.c decide which thread moves bytes and when, and
 * link_frames.c is the protocol that it speaks unless the layer above brings another.
 *
 * Invariants: one thread at a time has `sending`, one has `reading`, and the descriptor stays open
 * while either is set. A thread that yields holds a reference. */
#ifndef RB_LINK_H
#define RB_LINK_H

#include "net/reactor.h"
#include "net/spin.h"
#include "net/transport.h"
#include "net/turns.h"

enum rb_link_state {
    RB_LINK_GREETING,
    RB_LINK_OPEN,
    RB_LINK_PARTING, /* over for its user; the goodbye is on its way */
    RB_LINK_ENDED,   /* waiting for the threads inside the transport */
    RB_LINK_GONE,
};

/* What the bytes on a link mean. Only `pulse` may yield. */
struct rb_protocol {
    /* Queues what it says first. */
    void (*greet)(struct rb_link *);
    /* The greeting goes before a transport's own handshake, and so is not encrypted. */
    bool greets_in_clear;
    /* Calls rb_link_opened once the peer has greeted. */
    void (*parse)(struct rb_link *, const uint8_t *bytes, size_t size);
    /* Sets the link's `pulse`: when the link starts, when it opens, and when that `is_due`. */
    void (*pulse)(struct rb_link *, bool is_due);
    /* Optional. How many bytes it has room for, which may let a read be larger than usual. */
    size_t (*room)(struct rb_link *);
    /* Optional. Queues what it says last, with rb_failure() as the cause. */
    void (*say_goodbye)(struct rb_link *, bool is_fault);
};

extern const struct rb_protocol rb_frames;

/* The layer above. None of these yields. A status other than RB_OK blames the peer. */
struct rb_link_ops {
    const struct rb_protocol *protocol;
    /* These three are for rb_frames. */
    enum rb_status (*frame)(struct rb_link *, const struct rb_frame *, const uint8_t *body);
    /* Where the bytes of a DATA frame go. The memory stays valid until all have landed, or `gone`.
     */
    enum rb_status (*land)(struct rb_link *, uint32_t bid, uint64_t size, uint8_t **where);
    void (*landed)(struct rb_link *, uint64_t size, bool whole);
    /* Adds transfers with rb_batch_begin. Returns whether more could be sent at once. */
    bool (*fill)(struct rb_link *, struct rb_batch *);
    /* The batch is done or given up. */
    void (*release)(struct rb_link *, struct rb_batch *);
    void (*closed)(struct rb_link *);
    void (*gone)(struct rb_link *); /* optional */
    void (*destroy)(struct rb_link *);
};

struct rb_link_options {
    struct rb_worker_options workers;
    uint64_t peer_timeout;
    uint32_t most_subscriptions; /* that the peer may have at a time */
    bool busy_poll;              /* nobody sleeps on the link */
    bool any_user;               /* shared memory with another user's process is allowed */
    void *context;               /* for a listener's factory */
};

struct rb_link {
    const struct rb_link_ops *ops;
    struct rb_link_options options;
    struct rb_endpoint endpoint;
    size_t references;
    enum rb_link_state state;
    bool was_open;
    bool ever_heard, left_unheard; /* the latter: the peer hung up without having sent a byte */
    enum rb_status verdict;        /* RB_OK until it is over, then why */
    char *reason;
    char peer[96];
    char *credentials; /* see net/tls/credentials.c; or NULL. It is set before the link opens. */
    struct rb_greeting peer_greeting;
    uint16_t version; /* that it speaks */
    struct rb_watch watch;
    struct rb_signal signal;
    void (*on_wake)(void *owner); /* optional; it does not yield */
    void *wake_owner;
    /* Called once, when the greeting has succeeded or failed. */
    void (*greeted)(struct rb_link *link, void *greeter);
    void *greeter;
    struct rb_node greeter_node;
    struct rb_node rejected; /* while it tells its peer of a fault */

    struct rb_timer pulse;
    uint64_t last_heard, last_spoke;
    bool heard;     /* in this read; a card's own acknowledgements say nothing of the peer */
    bool suspected; /* silent at the last pulse, while another thread was reading */

    struct rb_fifo frames; /* for the next batch */
    struct rb_batch batch;
    struct rb_task send_task;
    struct rb_timer send_timer;
    bool sending, send_again, blocked, mute;
    bool is_bulky;     /* its last batch was large */
    bool is_backed_up; /* the last wait to finish sending was in vain, so the next is left out */
    bool owed;         /* the transport has bytes of its own to send, even if the batch is empty */
    struct rb_timer pace_timer;
    struct rb_node paced;
    uint64_t pause, waits_at_offer, paced_bytes;
    bool offered;
    bool in_clear; /* the greeting has yet to leave, past the transport's encryption */

    bool deaf; /* it is not read for now; rb_link_settle follows a change */
    bool reading, lent, borrowed, borrowed_lately, asleep, woken;
    int wake_fd;
    struct rb_spin spin;
    struct rb_timer lend_timer, poll_timer;
    uint64_t lend_period;
    struct rb_fifo partial; /* the start of a frame whose rest is still to come */
    struct {
        uint8_t *next;
        uint64_t left, size; /* `size` stays, once all of it has landed */
    } landing;
};

/* Takes the endpoint, and sends the greeting. Zeroed `link` gets one reference
 * for the caller; a failure shows in its verdict. */
void rb_link_start(struct rb_link *link, const struct rb_link_ops *ops,
                   const struct rb_link_options *options, struct rb_endpoint endpoint);
void rb_link_unref(struct rb_link *link);
/* How many descriptors the links in their handshake at one listener may have, and so may those that
 * are telling of a fault. Past that the oldest is ended, so strangers can neither keep others out
 * nor use up descriptors. Needs no lock. */
size_t rb_link_spare_descriptors(void);
/* Entry. Frees an endpoint that nothing has taken. */
void rb_endpoint_discard(struct rb_endpoint *endpoint);

/* Says goodbye after the frames that are queued. Data that is not yet in a batch is dropped. */
void rb_link_close(struct rb_link *link);
/* The same, with rb_failure() as the fault that the peer is told. */
void rb_link_reject(struct rb_link *link);
/* RB_OK, or the reason why the link is over. */
enum rb_status rb_link_check(const struct rb_link *link);

/* Queues a frame, and sends before this thread leaves the core. */
void rb_link_put(struct rb_link *link, struct rb_frame frame, const void *body);
/* There is data for `fill`: send before this thread leaves the core. */
void rb_link_send(struct rb_link *link);
/* Yields. Waits a little for its frames to be where the death of this process cannot stop them. */
void rb_link_finish_sending(struct rb_link *link);
/* A producer has `backlog` bytes for `fill`: send now if they are alone or many, and
 * otherwise in a moment, together with what follows. */
void rb_link_offer(struct rb_link *link, uint64_t backlog);
/* This thread is about to wait for a peer, so no burst is worth waiting for. */
void rb_links_end_bursts(void);
/* Starts a transfer, which takes a reference to the remote ring; adds a piece to the last one. */
void rb_batch_begin(struct rb_batch *batch, uint32_t bid, struct rb_remote remote,
                    uint64_t position);
void rb_batch_add(struct rb_batch *batch, struct rb_piece piece);
/* Makes the last transfer a loan of `size` bytes, of which its pieces are the first. */
void rb_batch_lend(struct rb_batch *batch, struct rb_loan_body body, uint64_t size);
/* Adds a frame, which goes before all of the transfers. */
void rb_batch_put(struct rb_batch *batch, struct rb_frame frame, const void *body);

/* Yields. Waits as rb_signal_wait does, for anything that arrives or for rb_link_wake. The caller
 * reads the link itself if it can, which saves a hand-off from the worker. What it waits for may
 * have come even with RB_AGAIN. */
enum rb_status rb_link_wait(struct rb_link *link, uint64_t deadline);
/* Yields. Reads what has come, if the worker has left the link to threads that wait for it. */
void rb_link_catch_up(struct rb_link *link);
/* Yields. For a busy thread that never has to wait: it reads a link that has a bypass, which costs
 * less than waking the worker for it, and so is expected back soon. */
void rb_link_glance(struct rb_link *link);
/* Opens the descriptor that a wait needs, so that a receiver has all of its own from the start. */
void rb_link_prepare_to_wait(struct rb_link *link);
void rb_link_wake(struct rb_link *link);

/* For transports: bytes that arrived, and bytes that were read straight to `landing.next`. */
void rb_link_parse(struct rb_link *link, const uint8_t *bytes, size_t size);
void rb_link_landed(struct rb_link *link, uint64_t size);
/* The same as a DATA frame, from a transport that does not carry data. */
void rb_link_placed(struct rb_link *link, uint32_t bid, uint64_t size);
/* Its handshake is over, so the greeting can be sent. */
void rb_link_greet(struct rb_link *link);
/* Has the transport's `send` called, even with nothing in the batch. */
void rb_link_send_own(struct rb_link *link);
/* A blocked send may be able to go on. */
void rb_link_unblock(struct rb_link *link);
/* Ends the link without a goodbye, with rb_failure() as the cause. */
void rb_link_end(struct rb_link *link, enum rb_status verdict);

/* Between the link's own files, and for protocols. */
void rb_link_init_sending(struct rb_link *link);
void rb_link_init_reading(struct rb_link *link);
void rb_link_opened(struct rb_link *link);
void rb_link_settle(struct rb_link *link);
void rb_link_read(struct rb_link *link);
void rb_link_drop_batch(struct rb_link *link);
bool rb_link_is_clogged(const struct rb_link *link);

/* The backlog from which an offer is sent at once. */
static inline uint64_t rb_link_burst(const struct rb_link *link)
{
    return link->endpoint.transport->burst;
}

static inline bool rb_link_is_over(const struct rb_link *link)
{
    return link->state > RB_LINK_OPEN;
}

#endif
