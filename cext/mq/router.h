/* The broker's data path. An inlet is a stream of records from a client and an outlet is one to a
 * client; the router walks each inlet's records and queues them on the outlets that they are for.
 *
 * An inlet may queue a little beyond a blocking outlet's credit, always as ranges of its own ring.
 * It then parks until that overdraft has been sent. So the broker holds no memory for a slow
 * subscriber, and publishers take their turns at it in the order of its queue. An outlet that must
 * hold nobody up gets copies, set aside in memory of its own.
 * Python owns all three kinds of object, and destroys the router last. */
#ifndef RB_ROUTER_H
#define RB_ROUTER_H

#include "buffer/input.h"
#include "buffer/writer.h"
#include "mq/filter/index.h"
#include "mq/log/cursor.h"
#include "mq/permit.h"

struct rb_traffic {
    uint64_t messages, bytes; /* of payload */
};

static inline void rb_traffic_add(struct rb_traffic *total, struct rb_traffic more)
{
    total->messages += more.messages;
    total->bytes += more.bytes;
}

struct rb_router_stats {
    struct rb_traffic in, out;
    uint64_t unmatched, dropped;
    uint64_t held; /* nanoseconds, summed over the inlets */
};

/* What becomes of a record that an outlet has no room for. */
enum rb_policy {
    RB_BLOCK,
    RB_DROP,
    RB_DISCONNECT,
    RB_REPLIES,   /* set aside while the budget lasts, and then dropped */
    RB_READS_LOG, /* it gets nothing from the router, and its cursor waits for room */
};

struct rb_account {
    struct rb_router *router;
    uint64_t bytes;
};

struct rb_router {
    size_t references; /* Python's, and one for each one-off that it has set aside */
    uint64_t max_payload;
    /* Bytes in one-off rings. Each account stays within `budget`, and they are kept apart so that
     * stalled clients of one kind cannot take what those of another need. */
    uint64_t budget;
    uint64_t assembling[2];                  /* by whether they are replies */
    struct rb_account aside[RB_REPLIES + 1]; /* by the outlet's policy */
    struct rb_list waiting; /* inlets: for the budget, or for credit at an `awaited` outlet */
    struct rb_trie trie;
    struct rb_map outlets;     /* by id */
    struct rb_map groups;      /* by id */
    struct rb_map filter_sets; /* by the list of members, in any trie, that each is in */
    struct rb_names names;
    struct rb_router_stats stats;
    uint64_t inlets_held, held_since; /* how many are now, and the sum of their `held_since` */
    struct rb_quota staged;
    /* Scratch space for one pass over an inlet, which does not yield. */
    struct rb_fifo matches, next_matches, audience, choices;
    struct rb_fifo matched_filter_sets;
    struct rb_fifo passed, next_passed; /* interests whose filter holds, each as a uint64_t */
    uint64_t stamp;
};

struct rb_outlet {
    struct rb_router *router;
    uint64_t id; /* for a requester's outlet, the address in its requests */
    enum rb_policy policy;
    struct rb_permit
        *permit; /* a requester's, outside which it gets no replies. It outlives this. */
    struct rb_writer writer;
    struct rb_ring *spare; /* for what is set aside; made when it is first needed */
    struct rb_list interests;
    size_t memberships;
    /* For the reader of a log: its patterns, the last topic that it met, and what that matched.
     */
    struct rb_cursor *cursor;
    struct rb_trie own_trie;
    struct rb_fifo last_topic;
    struct rb_fifo last_filter_sets;
    bool last_matched; /* a pattern without a filter */
    uint64_t stamp, dropped;
    struct rb_traffic traffic;
    struct rb_notice notice; /* it has been evicted */
    bool evicted;
    bool awaited; /* since its last credit, an inlet has come to wait for it */
};

struct rb_group {
    uint64_t id, stamp;
    size_t members;
    struct rb_interest *choice; /* the best member so far, for the record at `stamp` */
    int rank;
};

/* One pattern of one outlet, or of one log. With a filter it is in a filter set, and not in the
 * trie. */
struct rb_interest {
    struct rb_node in_trie, in_outlet;
    struct rb_outlet *outlet;
    struct rb_log *log;
    struct rb_filter_set *filter_set;
    struct rb_rule *rule;
    struct rb_group *group;
    uint64_t served; /* the stamp of the last record that it got for its group */
};

/* An outlet has yet to send its stream up to `end`. */
struct rb_debt {
    uint64_t outlet, end;
};

/* What a new inlet carries on from. */
struct rb_resumption {
    uint64_t key;  /* the stream's, in logs */
    uint64_t base; /* the position in the stream of the inlet's first byte */
    uint64_t
        repeats; /* subscribers have had this many bytes from there, so they are for logs only */
};

/* How far a stream came: logs have synced all before `settled`, and it was routed up to `routed`.
 */
struct rb_progress {
    uint64_t settled, routed;
};

/* What a client may send on an inlet, and where that goes. All of it outlives the inlet. */
struct rb_terms {
    bool of_replies;
    struct rb_permit *permit;
    struct rb_log *stage; /* or NULL. It takes all the records. */
};

/* It outlives its connection until all that arrived whole is routed. */
struct rb_inlet {
    struct rb_router *router;
    struct rb_terms terms;
    struct rb_input *input; /* NULL once no more can arrive */
    struct rb_resumption resumption;
    struct rb_source source;
    /* A replay brings subscribers what a stage held, once a log has that. It has no connection. */
    struct rb_cursor *cursor;
    bool replaying;       /* its cursor has more to bring */
    struct rb_ring *ring; /* NULL once it is done */
    uint64_t routed;      /* the position after the last record that was routed */
    uint64_t limit;       /* what lies past this position is not accepted */
    /* A record that is larger than the ring, from `large_start` on, as far as it has come. */
    struct rb_ring *large;
    uint64_t large_start;
    struct rb_task task;
    struct rb_hold *overdraft; /* without a reference; set while it is parked */
    struct rb_node waiting;
    struct rb_fifo debts;
    uint64_t held_since;     /* when it parked or waited, if it has not caught up since; else 0 */
    struct rb_notice notice; /* it is held and not `watched`, or it is done */
    bool watched;
    struct rb_traffic traffic;
};

struct rb_inlet_stats {
    struct rb_traffic traffic;
    uint64_t backlog, held_for, held_by;
    uint64_t starved_at; /* its position within a large record whose sender could send more; or 0 */
    bool busy;           /* it has whole records that are not yet sent on, or synced */
    bool done;
};

struct rb_outlet_stats {
    struct rb_traffic traffic;
    uint64_t backlog; /* bytes that the subscriber is not known to have consumed */
    uint64_t consumed, dropped;
    bool full, evicted;
};

/* ---- Between the router's own files ---- */

/* Why a pass ended. Within it, the first two say how a record compares with the one before. */
enum rb_step {
    RB_SAME_MATCHES,
    RB_OTHER_MATCHES,
    RB_INCOMPLETE,
    RB_LARGE, /* the next record is larger than the ring */
    RB_WAITING,
    RB_MALFORMED, /* with rb_failure() */
};

/* Routes records of `ring` from `*position` on, and moves that. It may park the inlet. */
enum rb_step rb_router_pass(struct rb_inlet *inlet, struct rb_ring *ring, uint64_t *position,
                            uint64_t end);
/* There may be room or budget for the inlets that wait. */
void rb_router_resume(struct rb_router *router);
void rb_router_unref(struct rb_router *router);
void rb_inlet_park(struct rb_inlet *inlet, struct rb_hold *overdraft);

/* How many more bytes the subscriber has credit for. */
uint64_t rb_outlet_room(const struct rb_outlet *outlet);
/* Whether so much is queued beyond its credit that no inlet may add to that. */
bool rb_outlet_is_overdrawn(const struct rb_outlet *outlet);
/* Whether a record can be set aside for it: it has room, or is too small for it and keeps up. */
bool rb_outlet_fits(const struct rb_outlet *outlet, uint64_t size);
/* Each queues whole records. The first fails, unless they are few enough to be worth copying. */
bool rb_outlet_copy(struct rb_outlet *outlet, const uint8_t *records, uint64_t size);
void rb_outlet_splice(struct rb_outlet *outlet, struct rb_range range);
/* `large`, if not NULL, is a one-off ring that holds just these bytes, and is shared. */
void rb_outlet_set_aside(struct rb_outlet *outlet, const uint8_t *records, uint64_t size,
                         struct rb_ring *large);
/* Applies its policy to messages that it has no room for. */
void rb_outlet_overflow(struct rb_outlet *outlet, uint64_t messages);

void rb_filter_set_add(struct rb_interest *interest, struct rb_bytes pattern,
                       const struct rb_filter *filter);
void rb_filter_set_remove(struct rb_interest *interest);
/* Sets `filter_sets` to those among a trie's matches. Returns whether these have any other member.
 */
bool rb_filter_sets_find(const struct rb_router *router, const struct rb_fifo *matches,
                         struct rb_fifo *filter_sets);
/* Sets `passed` to the interests in `filter_sets` whose filter holds for these headers. */
void rb_filter_sets_match(struct rb_router *router, const struct rb_fifo *filter_sets,
                          struct rb_bytes headers, struct rb_fifo *passed);

/* The trie that an outlet's patterns are in. */
static inline struct rb_trie *rb_outlet_trie(struct rb_outlet *outlet)
{
    return outlet->policy == RB_READS_LOG ? &outlet->own_trie : &outlet->router->trie;
}

/* ---- Entries ---- */

struct rb_router *rb_router_create(uint64_t max_payload, uint64_t max_staged);
struct rb_router_stats rb_router_read_stats(struct rb_router *router);
void rb_router_destroy(struct rb_router *router);
/* The log keeps the topics that match `pattern`, which no other log does, until it is removed. */
struct rb_interest *rb_router_add_log(struct rb_router *router, struct rb_log *log,
                                      struct rb_bytes pattern);
void rb_router_remove_log(struct rb_router *router, struct rb_interest *interest);

enum rb_status rb_inlet_create(struct rb_router *router, struct rb_conn *conn, uint32_t bid,
                               uint64_t size, struct rb_terms terms,
                               struct rb_resumption resumption, struct rb_inlet **result);
enum rb_status rb_inlet_create_replay(struct rb_router *router, struct rb_log *stage,
                                      struct rb_inlet **result);
/* Reading them while it is held sets `watched`, and otherwise clears it, if `watch` is set. */
struct rb_inlet_stats rb_inlet_read_stats(struct rb_inlet *inlet, bool watch);
/* Accepts nothing more than has arrived. */
void rb_inlet_stop(struct rb_inlet *inlet);
struct rb_progress rb_inlet_destroy(struct rb_inlet *inlet);

enum rb_status rb_outlet_create(struct rb_router *router, struct rb_conn *conn, uint32_t bid,
                                uint64_t id, enum rb_policy policy, struct rb_permit *permit,
                                struct rb_outlet **result);
/* `pattern` is well-formed, `group` is 0 for none, and `filter` may be NULL. The result lasts until
 * it is removed or the outlet is destroyed. */
struct rb_interest *rb_outlet_add_interest(struct rb_outlet *outlet, struct rb_bytes pattern,
                                           uint64_t group, const struct rb_filter *filter);
void rb_outlet_remove_interest(struct rb_interest *interest);
/* Also asks the subscriber to report: at its next step with `closely`, else once it has caught up.
 */
struct rb_outlet_stats rb_outlet_read_stats(struct rb_outlet *outlet, bool closely);
/* For one with the policy RB_READS_LOG. A later call rewinds it. */
enum rb_status rb_outlet_read_log(struct rb_outlet *outlet, struct rb_log *log,
                                  struct rb_span span);
/* As rb_cursor_follow. */
uint64_t rb_outlet_follow(struct rb_outlet *outlet, uint64_t offset);
/* Ends its reading, after what it has read. */
void rb_outlet_stop_reading(struct rb_outlet *outlet, const char *reason);
/* Ends its stream at once, telling the subscriber that it has stalled. */
void rb_outlet_evict(struct rb_outlet *outlet);
void rb_outlet_destroy(struct rb_outlet *outlet);

#endif
