/* A NATS client's connection: a link that speaks NATS's protocol, and is the supplier of one inlet
 * and the sink of an outlet for each subscription.
 *
 * What the client sends takes effect in order. Messages become records in the inlet's ring. All
 * else becomes a *step*, which waits until the records before it are routed, while those after it
 * wait for the step. A step is something to say, or a *call*, which Python carries out.
 *
 * connection.c is its life, reading.c finds operations in its bytes, publishing.c makes records of
 * its messages, steps.c keeps the order, pings.c answers its PINGs, writing.c is what it is sent,
 * and liveness.c notices when it is gone. Python owns it, and destroys its pullers first. */
#ifndef RB_NATS_H
#define RB_NATS_H

#include "mq/nats/syntax.h"
#include "mq/nats/text.h"
#include "mq/outlet.h"

/* Past so many unread bytes of subscriptions that it has ended, it can end no more. */
#define RB_NATS_MOST_KEPT (16 << 20)

/* The context of a listener. Its owner changes it only by rb_nats_port_set_info. */
struct rb_nats_port {
    char *info; /* the members of INFO's object that are the same for every client */
    uint64_t clients, max_payload;
};

/* What CONNECT has asked for, and what its user may do. The permits outlive the connection. */
struct rb_nats_terms {
    bool is_verbose, is_pedantic, has_headers, hears_no_responders;
    bool pings_early; /* see pings.c */
    struct rb_permit *publishing, *subscribing;
};

enum rb_step_kind {
    RB_SAY,
    RB_SAY_PONG,
    RB_SAY_LAST, /* an error that ends the connection */
    RB_CALL_CONNECT,
    RB_CALL_SUB,
    RB_CALL_UNSUB,
    RB_CALL_JETSTREAM,
};

/* By its kind: the options; subject, group and sid; the sid; subject, reply and payload. */
struct rb_call {
    enum rb_step_kind kind;
    struct rb_bytes parts[3];
    uint64_t count;   /* of UNSUB */
    bool is_followed; /* by another of its kind, with no message between */
};

struct rb_nats_reading {
    struct rb_fifo line;   /* the start of one, or all that of a message which has yet to end */
    struct rb_fifo body;   /* the part of that message which is needed in one piece */
    struct rb_fifo unread; /* what has come while a CONNECT is being judged */
    struct rb_operation operation;
    uint64_t needed, left; /* bytes of the message: for `body`, and in all with its line end */
    uint64_t start;        /* of its record */
    struct rb_fifo error;  /* why it is not published, to be said once it has ended */
    bool is_begun, is_paused, is_refused;
    uint8_t allowed[RB_MAX_TOPIC]; /* the last subject on which it has published */
    size_t allowed_size;
    uint64_t received;
    uint64_t published, subscribed; /* rb_nats_bits_of all its subjects, and of all its patterns */
};

/* Invariant: the ring's head <= written <= end, and `spill` has the bytes between the last two. */
struct rb_nats_order {
    uint64_t written, end;
    uint64_t doubtful; /* where the last word of a record is, while its message has not ended */
    struct rb_fifo spill, steps;
    bool has_call; /* Python has the first step */
    struct rb_task task;
    struct rb_timer impatience;
    /* While it is held back, it is still read now and then, as far as its next PING. */
    struct rb_timer round;
    uint64_t leeway, round_wait, unheard_since, received_at_round;
    bool is_in_round, has_pinged;
};

struct rb_nats_pings {
    bool is_greeted;
    uint32_t early;  /* those that wait for the client's PONG */
    uint64_t others; /* PONGs that it owes, and for which none of those waits */
    struct rb_timer timer;
};

struct rb_nats_writing {
    struct rb_fifo turns; /* whose bytes come next */
    struct rb_fifo said;  /* those that are no subscription's */
    uint64_t batch_size;
    uint64_t pending, kept; /* bytes: of all turns, and of those whose outlets are gone */
    struct {
        uint64_t next, left, size; /* in the first turn's first record, whose payload has begun */
    } large;
    struct rb_list subscriptions;
    struct rb_trie trie; /* those of them that are in no group */
    struct rb_fifo matches, scratch;
    uint64_t unsent; /* bytes of messages that it had when it ended */
};

struct rb_nats {
    struct rb_link link;
    struct rb_notice notice; /* there is a call, or it is over */
    uint64_t id, max_payload;
    struct rb_nats_terms terms;
    struct rb_supplier supplier;
    struct rb_router *router;   /* NULL until it is admitted */
    struct rb_account *account; /* the router's, with a reference */
    uint64_t charged;
    struct rb_nats_reading reading;
    struct rb_nats_order order;
    struct rb_nats_pings pings;
    struct rb_nats_writing writing;
    struct rb_list pullers;
    bool is_leaving; /* its sending side is shut once all has been sent */
    bool hangs_up;   /* and then it is closed, or at the next pulse */
    char *fault;     /* the error with which it was refused */
    uint64_t received_at_pulse, silent_pulses;
    bool has_unread;    /* it has been sent messages since its last PONG */
    bool is_unanswered; /* at the last pulse, its host had not acknowledged all */
};

/* ---- Between its own files ---- */

static inline struct rb_nats *rb_nats_of(struct rb_link *link)
{
    return RB_CONTAINER(link, struct rb_nats, link);
}

/* A subject can match a pattern only if they have a bit in common. */
static inline uint64_t rb_nats_bits_of(struct rb_bytes text)
{
    struct rb_bytes first = rb_topic_next_token(&text);
    bool is_wild = rb_token_is(first, '*') || rb_token_is(first, '>');
    uint64_t sum = 0;
    for (size_t i = 0; i < first.size; i++)
        sum = sum * 31 + first.data[i];
    return is_wild ? UINT64_MAX : UINT64_C(1) << sum % 61;
}

/* connection.c */
/* Sends the error, unless that is NULL, after all that is queued, and hangs up. */
void rb_nats_hang_up(struct rb_nats *nats, const char *error);
/* Brings its tenant's account up to date with its queues. */
void rb_nats_charge(struct rb_nats *nats);
/* Does what is due for one that is leaving. */
void rb_nats_go_on_leaving(struct rb_nats *nats);

/* reading.c */
void rb_nats_parse(struct rb_link *link, const uint8_t *bytes, size_t size);
/* Its CONNECT has been judged. */
void rb_nats_read_on(struct rb_nats *nats);

/* publishing.c. The first is for a message that has come whole, and the next three for any other.
 */
void rb_nats_publish(struct rb_nats *nats, const struct rb_operation *operation,
                     const uint8_t *body);
/* How many bytes of the message rb_nats_begin and rb_nats_end need as `body`. */
uint64_t rb_nats_needs(const struct rb_operation *operation);
/* Returns whether the rest of it is to follow in the inlet. */
bool rb_nats_begin(struct rb_nats *nats, const struct rb_operation *operation,
                   struct rb_bytes body);
void rb_nats_end(struct rb_nats *nats, const struct rb_operation *operation, struct rb_bytes body);

/* jetstream.c */
bool rb_nats_may_log(struct rb_supplier *, const struct rb_record *, const struct rb_keeper *);
void rb_nats_tell_logged(struct rb_supplier *, const struct rb_record *, struct rb_receipt);

/* steps.c */
void rb_nats_init_order(struct rb_nats *nats);
/* Gives up its steps. Its records are still routed. */
void rb_nats_end_order(struct rb_nats *nats);
void rb_nats_drop_spill(struct rb_nats *nats);
/* At `position`, which is not before that of an earlier step. */
void rb_nats_add_step(struct rb_nats *nats, uint64_t position, struct rb_call step);
void rb_nats_note_ping(struct rb_nats *nats);
uint8_t *rb_nats_spill(struct rb_nats *nats, size_t size);

/* The position after its last whole record. */
static inline uint64_t rb_nats_whole_end(const struct rb_nats *nats)
{
    return nats->reading.left ? nats->reading.start : nats->order.end;
}

/* It is read only so that its PING is found. */
static inline bool rb_nats_is_long_held(const struct rb_nats *nats)
{
    return nats->order.leeway && rb_fifo_size(&nats->order.spill);
}

static inline void rb_nats_stir(struct rb_nats *nats)
{
    rb_task_defer(&nats->order.task);
}

/* Where to write the next `size` bytes of its records, more than 0. */
static inline uint8_t *rb_nats_claim(struct rb_nats *nats, size_t size)
{
    struct rb_nats_order *order = &nats->order;
    const struct rb_ring *ring = nats->supplier.inlet->ring;
    uint64_t start = order->end;
    order->end += size;
    if (start != order->written || order->end - rb_ring_tail(ring) > ring->capacity)
        return rb_nats_spill(nats, size);
    order->written = order->end;
    return rb_ring_at(ring, start);
}

/* pings.c */
void rb_nats_ping(struct rb_nats *nats);
void rb_nats_hear_ping(struct rb_nats *nats);
void rb_nats_hear_pong(struct rb_nats *nats);

/* writing.c */
void rb_nats_say(struct rb_nats *nats, struct rb_bytes text);
/* Whether one of its own subscriptions would get an answer on that subject. */
bool rb_nats_listens(struct rb_nats *nats, struct rb_bytes subject);
/* Gives the message to those subscriptions, past the router. */
void rb_nats_answer(struct rb_nats *nats, struct rb_bytes subject,
                    const struct rb_nats_message *message);
bool rb_nats_fill(struct rb_link *link, struct rb_batch *batch);
/* Cuts its outlets off, and gives up all that is queued. */
void rb_nats_end_writing(struct rb_nats *nats);

/* liveness.c */
void rb_nats_pulse(struct rb_link *link, bool is_due);

/* ---- Entries ---- */

void rb_nats_port_set_info(struct rb_nats_port *port, const char *info);
/* An rb_link_factory, and no entry. The options' context is an rb_nats_port. */
struct rb_link *rb_nats_make(const struct rb_link_options *options, struct rb_endpoint endpoint);
/* The call that is waiting, if any. Its parts lie in `copy`, for the caller to free. */
bool rb_nats_read_call(struct rb_nats *nats, struct rb_call *call, struct rb_fifo *copy);
void rb_nats_finish_call(struct rb_nats *nats);
void rb_nats_set_terms(struct rb_nats *nats, struct rb_nats_terms terms);
/* Once, before its first call is finished. `key` is that of its stream in logs. */
enum rb_status rb_nats_open_inlet(struct rb_nats *nats, struct rb_router *router, uint64_t size,
                                  uint64_t key, struct rb_inlet **result);
/* Becomes the sink of a new outlet. `pattern` is well-formed, or is empty for a group's member. */
enum rb_status rb_nats_subscribe(struct rb_nats *nats, struct rb_outlet *outlet,
                                 struct rb_bytes sid, struct rb_bytes pattern);
void rb_nats_send(struct rb_nats *nats, struct rb_bytes text);
void rb_nats_send_answer(struct rb_nats *nats, struct rb_nats_message message);
/* Sends no more than is queued, which makes a client leave. What it has sent is still read. */
void rb_nats_dismiss(struct rb_nats *nats);
/* `error` may be NULL. */
void rb_nats_close(struct rb_nats *nats, const char *error);

struct rb_nats_state {
    bool is_over;
    bool has_fault;  /* rb_failure() then says what it was told */
    uint64_t unsent; /* bytes of messages, now or when it ended */
};

struct rb_nats_state rb_nats_read_state(struct rb_nats *nats);
/* Ends it at once, and drops the owner's reference. */
void rb_nats_destroy(struct rb_nats *nats);

#endif
