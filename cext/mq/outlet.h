/* A stream of records to a client. If the client resumes, the outlet outlives its connections, and
 * keeps each byte until that is known to have arrived. One that has a *sink* in place of one of our
 * connections keeps each byte until the sink has taken it.
 *
 * outlet.c is its life and its patterns, stream.c its bytes across connections, and overflow.c what
 * happens when it has no room. Its positions count from its first byte, whichever subscription
 * carries them. Invariant: consumed <= arrived <= end, and `kept` is the bytes from `arrived` on.
 */
#ifndef RB_OUTLET_H
#define RB_OUTLET_H

#include "buffer/writer.h"
#include "mq/router.h"
#include "mq/shelf.h"

/* Bytes for an outlet, with a reference to each of the two holds. */
struct rb_load {
    struct rb_range range;
    struct rb_hold *pledge; /* or NULL */
    uint64_t stamp;         /* while it is deferred: when it was routed */
    uint64_t passed;        /* bytes before the range that it began with, and that have arrived */
    bool lent;              /* the range lies in an inlet's ring */
};

/* What a member has been dealt, and has not said that it has received. */
struct rb_hand {
    struct rb_list parcels;
    struct rb_list owed;      /* copies of a group's records that it got outside any deal */
    uint64_t dealt, received; /* messages, not counting those that were taken back */
    uint64_t settled;         /* `dealt` before the first of `parcels` */
    struct rb_want want;
    uint64_t wanted_at;
    uint64_t served; /* the stamp at which it last got something of a group's */
};

/* What takes an outlet's records in place of one of our connections. None of its functions yields.
 */
struct rb_sink {
    const struct rb_sink_ops *ops;
    struct rb_outlet *outlet; /* NULL once either has let go */
};

struct rb_sink_ops {
    /* So many more bytes of whole records are kept for it. */
    void (*queued)(struct rb_sink *, uint64_t size);
    /* The outlet is about to give up what it keeps: it is evicted, or else being destroyed. */
    void (*ended)(struct rb_sink *, bool is_evicted);
    /* The bytes that are kept for all the sinks of its client. */
    uint64_t (*pending)(const struct rb_sink *);
};

/* Who the client is, and what it can do. */
struct rb_outlet_terms {
    enum rb_policy policy;
    bool resumes, hears_gaps;
    uint64_t vault; /* the id of the client's, or 0 */
    struct rb_permit
        *permit;        /* a requester's, outside which it gets no replies. It outlives this */
    uint64_t deaf_to;   /* the key of a stream whose records it does not get, or 0 */
    uint64_t express;   /* the id of the outlet that takes its urgent records, or 0 */
    bool drops_expired; /* its client passes over what has expired, and so may be sent it */
};

struct rb_outlet {
    struct rb_router *router;
    uint64_t id; /* for a requester's outlet, the address in its requests */
    struct rb_outlet_terms terms;
    struct rb_notice notice; /* it is over, or has bytes and no subscription */
    bool over;               /* it takes no more: it has been evicted, or its client has left */
    enum rb_end_reason eviction;
    bool awaited; /* since its last credit, an inlet has come to wait for it */

    struct rb_writer writer; /* its `conn` is NULL while it is detached */
    struct rb_sink *sink;
    uint64_t ration;     /* it is over once it has had so many messages, unless that is 0 */
    uint64_t size;       /* of the client's window */
    uint64_t round_trip; /* if it is long; otherwise 0 */
    /* If a window's worth passes within a few such trips, it is the link that is slow, and not the
     * subscriber. */
    uint64_t lap_start, lap_at, link_limits_until;
    uint64_t base; /* the position at which the subscription began */
    uint64_t end, arrived, consumed;
    struct rb_fifo kept;
    uint64_t stirred_at; /* when `arrived` last moved, or had caught up */
    bool laggard;        /* its pledges have lapsed since it last caught up */
    struct rb_node keeping, unpolled;
    struct rb_shelf shelf;
    struct rb_idler idler;
    uint64_t trimmed_at; /* the head of its writer's ring */

    struct rb_list interests;
    struct rb_map memberships; /* by the id of a group, how many it has in that */
    uint64_t share;            /* what it adds to their capacity */
    size_t joined;             /* how many of its interests are memberships */
    bool is_mixed;             /* it is in a group, and has a pattern outside that */
    struct rb_hand hand;
    struct rb_list deposits; /* a vault's parcels */
    struct rb_node retiring;
    /* What is routed to it outside its groups waits here while they have an older backlog. */
    struct rb_fifo deferred;
    uint64_t deferred_size;
    struct rb_node deferring;

    struct rb_trunk *trunk; /* if it leads to another broker */

    /* For the reader of a log: its patterns, the last topic that it met, and what that matched. */
    struct rb_cursor *cursor;
    struct rb_holder *holder; /* a worker has this in place of a cursor */
    struct rb_trie own_trie;
    struct rb_fifo last_topic;
    struct rb_fifo last_filter_sets;
    bool last_matched; /* a pattern without a filter */
    struct rb_trial trial;
    uint64_t rests_until;

    uint64_t stamp;          /* of the last record for which it was seated */
    uint64_t met, met_twice; /* and of those that it matched in some way, and in two */
    uint64_t dropped, dropped_told;
    struct rb_traffic traffic;
};

struct rb_outlet_stats {
    struct rb_traffic traffic;
    uint64_t backlog;     /* bytes that the subscriber is not known to have consumed */
    uint64_t unconfirmed; /* bytes that are not known to have arrived, if it resumes */
    uint64_t progress;    /* it rises as the subscriber takes messages */
    uint64_t dropped;
    bool full, evicted, over, attached;
    bool starved; /* it has bytes to send, and no credit for them */
};

/* ---- Between the router's own files ---- */

typedef bool rb_range_test(struct rb_outlet *outlet, struct rb_range range);

static inline bool rb_outlet_keeps_bytes(const struct rb_outlet *outlet)
{
    return outlet->terms.resumes || outlet->sink;
}

/* After they have been queued. What it keeps is still delivered when its ration has run out. */
static inline void rb_outlet_count(struct rb_outlet *outlet, struct rb_traffic traffic)
{
    rb_traffic_add(&outlet->traffic, traffic);
    if (outlet->ration && outlet->traffic.messages >= outlet->ration) {
        outlet->over = true;
        rb_notice_post(&outlet->notice);
    }
}

static inline uint64_t rb_outlet_backlog(const struct rb_outlet *outlet)
{
    return outlet->end + outlet->deferred_size - outlet->consumed;
}

/* How many more bytes the subscriber has credit for. */
static inline uint64_t rb_outlet_room(const struct rb_outlet *outlet)
{
    return outlet->size - rb_min(outlet->size, rb_outlet_backlog(outlet));
}

/* How long its queue may get before inlets park. An inlet stays parked for a round trip after the
 * queue has gone, which would leave a long link idle. */
static inline uint64_t rb_outlet_line(const struct rb_outlet *outlet)
{
    bool link_is_limit = outlet->link_limits_until && rb_now() < outlet->link_limits_until;
    return link_is_limit ? 4 * outlet->size : outlet->size;
}

static inline uint64_t rb_outlet_room_in_line(const struct rb_outlet *outlet)
{
    return rb_outlet_line(outlet) - rb_min(rb_outlet_line(outlet), rb_outlet_backlog(outlet));
}

static inline struct rb_trie *rb_outlet_trie(struct rb_outlet *outlet)
{
    return outlet->terms.policy == RB_READS_LOG ? &outlet->own_trie : &outlet->router->trie;
}

static inline void rb_load_ref(const struct rb_load *load)
{
    rb_hold_ref(load->range.hold);
    if (load->pledge)
        rb_hold_ref(load->pledge);
}

static inline void rb_load_drop(const struct rb_load *load)
{
    rb_hold_unref(load->range.hold);
    rb_hold_unref(load->pledge);
}

/* Gives a lent load the memory `copy`, with its reference, unless that is a failure. */
static inline void rb_load_move(struct rb_load *load, struct rb_range copy)
{
    if (!copy.hold)
        return;
    memcpy(rb_range_bytes(copy), rb_range_bytes(load->range), copy.size);
    rb_hold_unref(load->range.hold);
    load->range = copy;
    load->lent = false;
}

/* Adds to the stream, with references of its own. With `pins`, even a short range is not copied. */
void rb_stream_append(struct rb_outlet *outlet, struct rb_load load, bool pins);
/* On its shelf. Failure is a lack of memory, and evicts the subscriber. */
struct rb_range rb_stream_claim(struct rb_outlet *outlet, uint64_t size);
/* A record without topic or headers. Its payload is `text`, and then `more` bytes still to come. */
struct rb_range rb_stream_make_note(struct rb_outlet *outlet, enum rb_kind kind,
                                    struct rb_envelope envelope, struct rb_bytes text,
                                    uint64_t more);
/* Appends such a note. */
void rb_stream_note(struct rb_outlet *outlet, enum rb_kind kind, struct rb_envelope envelope,
                    struct rb_bytes text, uint64_t more);
enum rb_status rb_stream_attach(struct rb_outlet *outlet, struct rb_conn *conn, uint32_t bid,
                                uint64_t position);
void rb_stream_detach(struct rb_outlet *outlet, enum rb_end_reason reason);
/* For a sink: the first of the bytes that are kept, as whole records. They may move once the lock
 * is let go. */
static inline struct rb_bytes rb_stream_front(const struct rb_outlet *outlet)
{
    struct rb_range range = RB_ITEMS(&outlet->kept, struct rb_load)->range;
    return (struct rb_bytes){rb_range_bytes(range), range.size};
}
/* For a sink: it has taken so many of those. */
void rb_stream_pass(struct rb_outlet *outlet, uint64_t size);
void rb_stream_trim(struct rb_idler *idler);
/* Takes in what the subscriber has reported. */
void rb_stream_hear(struct rb_outlet *outlet);
/* Whether bytes that it has yet to deliver lie in `ring`. */
bool rb_stream_holds(const struct rb_outlet *outlet, const struct rb_ring *ring);
/* Copies what it has yet to deliver of any inlet's ring, except the ranges that `stays` picks. With
 * NULL for that, it copies all and lets its pledges go too. Without the memory, it does nothing. */
void rb_stream_set_aside(struct rb_outlet *outlet, rb_range_test *stays);
void rb_stream_set_deferred_aside(struct rb_outlet *outlet);
/* Gives up all that has not arrived. */
void rb_stream_clear(struct rb_outlet *outlet);
void rb_streams_poll(struct rb_router *router);
/* Lets the pledges lapse that are due to. Returns whether others soon may. */
bool rb_streams_review(struct rb_router *router);

/* Whether so much is queued beyond its credit that no inlet may add to that. */
bool rb_outlet_is_overdrawn(const struct rb_outlet *outlet);
/* The lesser of its room and the memory that there is for it. */
uint64_t rb_outlet_room_to_copy(const struct rb_outlet *outlet);
/* Whether there is memory to copy all that it has yet to deliver. */
bool rb_outlet_may_copy_all(const struct rb_outlet *outlet);
/* Whether there is memory for another record of any size. */
bool rb_outlet_may_have_one(const struct rb_outlet *outlet);
/* Whether a record can be set aside for it: it has room, or is too small for it and keeps up. */
bool rb_outlet_fits_as(const struct rb_outlet *outlet, uint64_t size, enum rb_policy policy);

static inline bool rb_outlet_fits(const struct rb_outlet *outlet, uint64_t size)
{
    return rb_outlet_fits_as(outlet, size, outlet->terms.policy);
}

bool rb_outlet_keeps_up(const struct rb_outlet *outlet);
/* Queues whole records that were routed to it, as rb_stream_append does, but in their turn. */
void rb_outlet_queue(struct rb_outlet *outlet, struct rb_load load, bool pins);
/* `large`, if not NULL, is a one-off ring that holds just these bytes, and may be shared. */
void rb_outlet_set_aside(struct rb_outlet *outlet, struct rb_bytes records, struct rb_ring *large,
                         struct rb_hold *pledge);
/* Applies its policy to messages that it has no room for. */
void rb_outlet_overflow(struct rb_outlet *outlet, uint64_t messages);
void rb_outlet_queue_gap(struct rb_outlet *outlet, uint64_t messages, const char *reason);
/* Queues a note for the messages that it has dropped since the last one, if any. */
void rb_outlet_tell_drops(struct rb_outlet *outlet);
/* Appends the deferred records that no group's backlog is older than. */
void rb_outlet_release_deferred(struct rb_outlet *outlet);
/* With RB_END_TOO_SLOW it still delivers what it has. */
void rb_outlet_cut_off(struct rb_outlet *outlet, enum rb_end_reason reason);
/* These three are for the policy RB_DROP_OLDEST. The first is the longest run that it takes. */
uint64_t rb_newest_run(const struct rb_outlet *outlet);
bool rb_newest_may_send(const struct rb_outlet *outlet, uint64_t size);
void rb_newest_trim(struct rb_outlet *outlet);
/* For the policy RB_READS_LOG. */
enum rb_finding rb_outlet_judge(struct rb_outlet *outlet, const struct rb_record *record,
                                struct rb_trial *trial, uint64_t key);
void rb_outlet_on_changed(struct rb_writer *writer);
/* It may have more room. */
void rb_outlet_note_room(struct rb_outlet *outlet);

/* ---- Entries ---- */

/* `size` is that of the client's buffer, until a subscription says otherwise. */
enum rb_status rb_outlet_create(struct rb_router *router, uint64_t id, uint64_t size,
                                struct rb_outlet_terms terms, struct rb_outlet **result);
/* Carries on from `position`, in the peer's subscription `bid`. */
enum rb_status rb_outlet_attach(struct rb_outlet *outlet, struct rb_conn *conn, uint32_t bid,
                                uint64_t position);
/* It is over once it has had so many messages in all, as it may have already. */
void rb_outlet_set_ration(struct rb_outlet *outlet, uint64_t messages);
void rb_outlet_set_permit(struct rb_outlet *outlet, struct rb_permit *permit);
/* Ends its subscription at once, if it has one. */
void rb_outlet_detach(struct rb_outlet *outlet);
/* `pattern` is well-formed, and `filter` may be NULL. The result lasts until it is removed or the
 * outlet is destroyed. */
struct rb_interest *rb_outlet_add_interest(struct rb_outlet *outlet, struct rb_bytes pattern,
                                           const struct rb_filter *filter);
/* Also for a membership. */
void rb_outlet_remove_interest(struct rb_interest *interest);
/* Also asks the subscriber to report: at its next step with `closely`, else once it has caught up.
 */
struct rb_outlet_stats rb_outlet_read_stats(struct rb_outlet *outlet, bool closely);
/* For an attached one with the policy RB_READS_LOG. A later call rewinds it. */
enum rb_status rb_outlet_read_log(struct rb_outlet *outlet, struct rb_log *log,
                                  struct rb_span span);
/* As rb_cursor_follow. */
uint64_t rb_outlet_follow(struct rb_outlet *outlet, uint64_t offset);
/* Ends its reading, after what it has read. */
void rb_outlet_stop_reading(struct rb_outlet *outlet, const char *reason);
/* Tells the subscriber that it may have missed messages of another broker's. */
void rb_outlet_tell_absence(struct rb_outlet *outlet);
/* Ends its stream at once, telling the subscriber that it has stalled. */
void rb_outlet_evict(struct rb_outlet *outlet);
void rb_outlet_destroy(struct rb_outlet *outlet);

#endif
