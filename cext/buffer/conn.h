/* A connection: a link, and the subscriptions, inputs and control messages that it carries. */
#ifndef RB_CONN_H
#define RB_CONN_H

#include "base/mailbox.h"
#include "base/map.h"
#include "net/link.h"

struct rb_subscription;

/* One end's control messages, both ways, and whether that end is in use. */
struct rb_control {
    struct rb_fifo inbox;                 /* each a 16-bit size, then the bytes */
    uint64_t received, taken, handled;    /* charges, for messages to this end */
    uint64_t sent, peer_handled;          /* charges, for messages from this end */
    struct rb_notice notice;              /* a message has come, or the connection is over */
    bool attached, detached, peer_closed; /* the last: the peer's opposite end has closed */
};

struct rb_conn {
    struct rb_link link;
    struct rb_control ends[2]; /* by enum rb_end */

    struct rb_map subscriptions; /* the peer's, by bid */
    struct rb_list ready;        /* those that may have something to send */
    void (*subscribed)(void *producer, struct rb_subscription *subscription);
    void *producer;
    struct rb_node producer_node;
    /* Bytes of data: ever put into a batch, in the present one, and left when the link ended. */
    uint64_t sent, in_batch, unsent;

    uint64_t flush_wanted, flush_sent, flush_done;
    uint64_t sent_before_sync, confirmed; /* `sent`, at the last SYNC and the last one answered */
    size_t unflushed; /* subscriptions that have yet to send what the flush is for */

    struct rb_map inputs; /* this side's subscriptions, by bid */
    struct rb_input *landing;
    struct rb_ring *landing_ring;
    size_t pools_shown, pools_borrowed;
    _Atomic uint64_t nudges; /* arrivals at those of its readers that nudge the others */
};

static inline struct rb_conn *rb_conn_of(struct rb_link *link)
{
    return RB_CONTAINER(link, struct rb_conn, link);
}

/* An rb_link_factory. */
struct rb_link *rb_conn_make(const struct rb_link_options *options, struct rb_endpoint endpoint);
/* Sends the SYNC for a flush once all that it waits for has left. */
void rb_conn_continue_flush(struct rb_conn *conn);

/* Entries. */

/* Takes an endpoint that is connected, or is dialling. The result has one reference. */
struct rb_conn *rb_conn_create(const struct rb_link_options *options, struct rb_endpoint endpoint);
enum rb_status rb_conn_await_greeting(struct rb_conn *conn, uint64_t deadline);
enum rb_status rb_conn_check(struct rb_conn *conn);
/* Lifts the limits on subscriptions that the handshake has set. The peer has to do the same. */
void rb_conn_trust(struct rb_conn *conn);
/* Bytes of data that have not left, and that have but are not known to have arrived. */
void rb_conn_count(struct rb_conn *conn, uint64_t *unsent, uint64_t *unconfirmed);
/* Starts a flush, which is done when all that is queued now has reached the peer's rings. */
uint64_t rb_conn_start_flush(struct rb_conn *conn);
enum rb_status rb_conn_await_flush(struct rb_conn *conn, uint64_t flush, uint64_t deadline);
enum rb_status rb_conn_attach(struct rb_conn *conn, enum rb_end end);
/* Closes the connection too, unless the other end is in use. */
void rb_conn_detach(struct rb_conn *conn, enum rb_end end);
/* With a `fault`, or with data still queued, the peer sees a failure and not a clean close. */
void rb_conn_close(struct rb_conn *conn, const char *fault);
/* Waits until a connection that is over has let go of its descriptors. */
enum rb_status rb_conn_await_gone(struct rb_conn *conn, uint64_t deadline);
/* Closes it and drops the owner's reference. */
void rb_conn_destroy(struct rb_conn *conn);

#endif
