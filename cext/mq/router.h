/* The broker's data path. An inlet is a stream of records from a client and an outlet is one to a
 * client; the router walks each inlet's records and queues them on the outlets that they are for,
 * or with their groups.
 *
 * An inlet may queue a little beyond a blocking outlet's credit, always as ranges of its own ring.
 * It then parks until that overdraft has gone. So the broker holds no memory for a slow subscriber,
 * and publishers take their turns at it in the order of its queue. An outlet that must hold nobody
 * up gets copies, set aside in memory of its own.
 *
 * A hold on an inlet's ring also keeps its credit back, so the client keeps those bytes, and would
 * send them to the next broker. A *pledge* is such a hold for records that have been copied. It
 * lapses when it has kept the client waiting for RB_PLEDGE_TIME.
 *
 * Each tenant has a router of its own, so nothing in one can name anything of another's.
 *
 * Python owns the router, its inlets and its outlets, and destroys the router last. */
#ifndef RB_ROUTER_H
#define RB_ROUTER_H

#include "base/clock.h"
#include "buffer/input.h"
#include "mq/filter/index.h"
#include "mq/foreign.h"
#include "mq/keeper.h"
#include "mq/log/cursor.h"
#include "mq/memory.h"
#include "mq/pace.h"
#include "mq/permit.h"
#include "mq/trial.h"

#define RB_PLEDGE_TIME (50 * RB_MILLISECOND)

/* To each other broker; see peer.h. A named tenant uses only the first few, and the last. */
enum {
    RB_TENANT_TRUNKS = 4,
    RB_URGENT_TRUNK = 14,
    RB_PUBLISHER_TRUNKS,
};

struct rb_traffic {
    uint64_t messages, bytes; /* of payload */
};

static inline void rb_traffic_add(struct rb_traffic *total, struct rb_traffic more)
{
    total->messages += more.messages;
    total->bytes += more.bytes;
}

struct rb_group;

struct rb_router_stats {
    struct rb_traffic in, out; /* from clients, and to them */
    struct rb_traffic crossed; /* to other brokers */
    uint64_t unmatched, dropped, expired;
    uint64_t memory, disk;
    uint64_t held; /* nanoseconds, summed over the inlets */
};

/* What becomes of a record that an outlet has no room for. */
enum rb_policy {
    RB_BLOCK,
    RB_DROP,
    RB_DISCONNECT,
    RB_DROP_OLDEST,
    RB_REPLIES,   /* set aside while there is memory, and then dropped */
    RB_READS_LOG, /* it gets nothing from the router, and its cursor waits for room */
    RB_VAULT,     /* it gets only deposits */
};

/* In bytes, and bytes a second. 0 is no limit. */
struct rb_limits {
    uint64_t publish_rate, deliver_rate;
    uint64_t memory, disk, staged;
    uint64_t whole_memory; /* of all the broker's routers */
};

struct rb_router {
    char table[96]; /* that has its limits in the config */
    uint64_t max_payload;
    uint64_t patience; /* how long messages wait for a group that has no member for them */
    struct rb_account *memory;
    uint64_t in_large; /* bytes that are charged for its inlets' large records */
    struct rb_list idlers;
    struct rb_pace pace;
    struct rb_list waiting; /* inlets: for memory, or for room at an outlet or in a group */
    struct rb_list pressed; /* inlets whose clients may be waiting for their holds to end */
    size_t inlets;
    struct rb_trie trie;
    struct rb_map outlets;    /* by id */
    struct rb_list keeping;   /* outlets with bytes that are not known to have arrived */
    struct rb_list unpolled;  /* those of them that have not been asked about all of those */
    struct rb_list deferring; /* outlets with records that wait behind a group's backlog */
    /* These have a worker while there are inlets or outlets. */
    struct rb_timer poll, review, trimming;
    struct rb_map groups, cohorts; /* by id, and by key */
    struct rb_list deserted;    /* cohorts without members, in the order in which they lost them */
    struct rb_list undeposited; /* parcels */
    struct rb_list retiring;    /* vaults whose clients are leaving */
    uint64_t tickets;           /* deposits so far */
    uint64_t barrier;           /* the stamp of the last record for a member, outside its group */
    uint64_t strays;         /* messages for a group that it could not keep, since Python asked */
    bool looks_again;        /* an inlet waits for memory, or for a member to return messages to */
    struct rb_notice notice; /* there are strays, or a cohort has been deserted */
    bool closing;            /* groups take all that has been accepted */
    struct rb_map filter_sets; /* by the list of members, in any trie, that each is in */
    struct rb_names names;
    uint64_t rules_made;
    struct rb_list trials;
    struct rb_fifo removed_rules; /* since there was last no trial */
    uint64_t rushed_until;
    struct rb_router_stats stats;
    uint64_t inlets_held, held_since; /* how many are now, and the sum of their `held_since` */
    struct rb_quota staged, disk;
    struct rb_list peers;
    uint32_t trunks;                           /* how many its publishers share */
    struct rb_map requesters;                  /* the peer that has each, by its address */
    uint64_t trunk_loads[RB_PUBLISHER_TRUNKS]; /* how many passages each has, to all peers */
    struct rb_list parcel_trunks;              /* inlets: one from each peer */
    /* Scratch space for one pass over an inlet, which does not yield. */
    struct rb_fifo matches, next_matches, audience, choices;
    struct rb_fifo matched_filter_sets, peers_met;
    struct rb_fifo passed, next_passed; /* interests whose filter holds, each as a uint64_t */
    uint64_t stamp;
};

/* One pattern of an outlet, a cohort, a log or a peer. With a filter it is in a filter set, and not
 * in the trie. One with both an outlet and a cohort is a membership, and is in the cohort's list.
 */
struct rb_interest {
    struct rb_node in_trie, in_outlet;
    struct rb_outlet *outlet;
    struct rb_cohort *cohort;
    struct rb_keeper *keeper;
    struct rb_filter_set *filter_set;
    struct rb_rule *rule;
    struct rb_peer *peer;
    bool blocks;   /* a peer's may hold publishers back */
    bool is_inbox; /* so it gets answers */
};

/* An outlet has yet to deliver its stream up to `end`. */
struct rb_debt {
    uint64_t outlet, end;
};

/* What a new inlet carries on from. */
struct rb_resumption {
    uint64_t key;     /* the stream's, in logs */
    uint64_t base;    /* the position in the stream of the inlet's first byte */
    uint64_t repeats; /* subscribers have had this many bytes from there, so only logs get them */
};

/* How far a stream came: its client can forget all before `safe`, and it was routed up to `routed`.
 */
struct rb_progress {
    uint64_t safe, routed;
};

/* What a client may send on an inlet, and where that goes. All of it outlives the inlet. */
struct rb_terms {
    bool of_replies;
    bool resumes; /* the client has that capability */
    uint64_t user;
    uint64_t vault; /* the id of the client's, or 0 */
    struct rb_permit *permit;
    struct rb_permit *publishing; /* with `of_replies`: for those that go to a reply subject */
    struct rb_keeper *stage;      /* or NULL. It takes all the records. */
    unsigned sizing;              /* of its window: enum rb_sizing */
    bool is_checked;              /* by a supplier */
    bool is_guarded;              /* as an input may be */
    bool is_urgent;
    bool is_owed_memory; /* it gets a ring even if there is no room for one */
    uint64_t address;    /* that its requests get, whichever they name; or 0 */
};

/* A large record is charged from the second of these on. */
enum rb_assembly {
    RB_AWAITING_TURN,
    RB_ASSEMBLING,
    RB_ASSEMBLED,
};

/* What the notes on a trunk from another broker have said of the records that follow. */
struct rb_trunk_end {
    bool is_trunk, has_parcels;
    struct rb_fifo groups;
    /* With `has_parcels`, these take the place of `groups`. */
    uint64_t group, cohort, user;
    bool is_restricted;
    struct rb_node node;
};

/* What fills an inlet's ring in place of one of our connections. It sends only records that it has
 * checked, which may be replies too. None of its functions yields. */
struct rb_supplier {
    const struct rb_supplier_ops *ops;
    struct rb_inlet *inlet; /* NULL once either has let go */
};

struct rb_supplier_ops {
    /* Where the last whole record that it has ends, even if the ring has yet to get that. */
    uint64_t (*received)(struct rb_supplier *);
    /* The ring may have more room, or more may have been routed or taken. */
    void (*progressed)(struct rb_supplier *);
    /* The inlet has long been idle, and nothing holds its ring. */
    void (*trim)(struct rb_supplier *);
    /* The inlet takes no more. */
    void (*retired)(struct rb_supplier *);
    /* These three are for a request with a reply subject. The first two are called in a pass. */
    bool (*may_log)(struct rb_supplier *, const struct rb_record *, const struct rb_keeper *);
    void (*unanswered)(struct rb_supplier *, const struct rb_record *);
    void (*logged)(struct rb_supplier *, const struct rb_record *, struct rb_receipt);
};

/* It outlives its connection until all that arrived whole is routed, and nothing holds its ring. */
struct rb_inlet {
    struct rb_router *router;
    struct rb_terms terms;
    /* It has one of these two, until no more can arrive. */
    struct rb_input *input;
    struct rb_supplier *supplier;
    struct rb_resumption resumption;
    struct rb_source source;
    /* A replay brings subscribers what a stage held, once a log has that. It has no connection. */
    struct rb_cursor *cursor;
    bool replaying; /* its cursor has more to bring */
    bool paused;
    bool retired;         /* it routes no more */
    struct rb_ring *ring; /* NULL once it is done */
    uint64_t routed;      /* the position after the last record that was routed */
    uint64_t limit;       /* what lies past this position is not accepted */
    uint64_t made_at;
    uint64_t polled; /* `routed`, when it last had the outlets polled */
    uint64_t synced; /* in the stream, when it was retired */
    /* A record that is larger than the ring, from `large_start` on, as far as it has come. */
    struct rb_ring *large;
    uint64_t large_start;
    enum rb_assembly assembly;
    /* See rb_pass_copy_ahead. */
    struct rb_ring *ahead;
    uint64_t ahead_start;
    bool copies_ahead;
    struct rb_task task;
    struct rb_hold *overdraft; /* without a reference; set while it is parked */
    struct rb_node waiting, pressed;
    bool rests; /* its last pass ended for its tenant's pace, and not for room */
    struct rb_trial trial;
    struct rb_idler idler;
    struct rb_fifo debts;
    struct rb_fifo arrivals; /* when the bytes came that it could not route at once */
    uint64_t held_since;     /* when it parked or waited, if it has not caught up since; else 0 */
    struct rb_notice notice; /* it is held and not `watched`, or it is done */
    bool watched;
    struct rb_traffic traffic;
    /* What it has sent to other brokers. */
    uint32_t trunk;
    uint64_t passes, passages;
    struct rb_list untaken;     /* the passages that a flush waits for */
    struct rb_inquiry *inquiry; /* for which it is parked */
    bool has_succeeded, is_recalled;
    struct rb_trunk_end arrival;
};

struct rb_inlet_stats {
    struct rb_traffic traffic;
    uint64_t backlog, memory, held_for, held_by;
    uint64_t starved_at; /* its position within a large record whose sender could send more; or 0 */
    bool busy;           /* it has whole records that are not yet delivered, or synced */
    bool done, is_recalled;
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

/* Routes records of `ring` from `*position` on, and moves that. They lie in `loan`, unless that is
 * NULL. It may park the inlet. */
enum rb_step rb_router_pass(struct rb_inlet *inlet, struct rb_ring *ring, struct rb_loan *loan,
                            uint64_t *position, uint64_t end);
/* Routes what comes next, wherever that lies. RB_LARGE: there is more to do, unless the inlet has
 * parked. */
enum rb_step rb_inlet_route_stretch(struct rb_inlet *inlet);
/* RB_LARGE if the inlet's large record, of which the topic and headers have come, could be routed.
 */
enum rb_step rb_router_preview(struct rb_inlet *inlet);
/* There may be room or memory for the inlets that wait. */
void rb_router_resume(struct rb_router *router);
/* Empties a list of inlets by their `waiting`. */
void rb_inlets_wake(struct rb_list *inlets);
/* Has pledges and undeposited parcels looked at, in a while. */
void rb_router_review_soon(struct rb_router *router);
/* An inlet or an outlet has a connection, which that worker serves. */
void rb_router_start_timers(struct rb_router *router, struct rb_worker *worker);
/* One has been destroyed, perhaps the last. */
void rb_router_stop_timers_if_idle(struct rb_router *router);

void rb_inlet_note_debt(struct rb_inlet *inlet, uint64_t outlet, uint64_t end);
/* For bytes that will not be routed at once. */
void rb_inlet_note_arrival(struct rb_inlet *inlet);
void rb_inlet_note_held(struct rb_inlet *inlet);
void rb_inlet_note_caught_up(struct rb_inlet *inlet);
/* Hurries whatever holds the part of the ring that its client needs, or will soon. */
void rb_inlet_press(struct rb_inlet *inlet);
/* The position before which all has been queued within its subscribers' credit. */
uint64_t rb_inlet_routed_in_credit(const struct rb_inlet *inlet);
void rb_inlet_park(struct rb_inlet *inlet, struct rb_hold *overdraft);
/* The position before which all is routed and synced, though it may be on its way still. */
uint64_t rb_inlet_taken(const struct rb_inlet *inlet);
void rb_inlet_tell_taken(struct rb_inlet *inlet);
/* It is paused at first. `worker` is for the router's timers. */
enum rb_status rb_inlet_create_supplied(struct rb_router *router, struct rb_supplier *supplier,
                                        struct rb_worker *worker, uint64_t size, uint64_t key,
                                        struct rb_inlet **result);
/* For a supplier: it has moved the ring's head; it will not again. */
void rb_inlet_note_supply(struct rb_inlet *inlet);
void rb_inlet_end_supply(struct rb_supplier *supplier);
/* The keeper of the log that keeps a topic, or NULL. Not for use during a pass. */
struct rb_keeper *rb_router_find_keeper(struct rb_router *router, struct rb_bytes topic);
/* For a pressed one: notes who holds its ring. Returns whether to look again. */
bool rb_inlet_review(struct rb_inlet *inlet);

static inline bool rb_inlet_is_stopped(const struct rb_inlet *inlet)
{
    return inlet->overdraft || inlet->waiting.list;
}

static inline uint64_t rb_inlet_accepted(const struct rb_inlet *inlet)
{
    return rb_min(rb_ring_head(inlet->ring), inlet->limit);
}

/* Its client keeps bytes until an outlet has them, so its window has to last that trip too. */
static inline void rb_inlet_wait_for(struct rb_inlet *inlet, uint64_t round_trip)
{
    if (round_trip && inlet->input)
        rb_window_note_onward(&inlet->input->window, round_trip);
}

/* RB_LARGE once there is a ring for the record at `routed`. Its pages cost nothing as yet. */
enum rb_step rb_large_start(struct rb_inlet *inlet);
/* RB_LARGE once it is routed. */
enum rb_step rb_large_route(struct rb_inlet *inlet);
void rb_large_drop(struct rb_inlet *inlet);
/* A new ring that has just those, or NULL. */
struct rb_ring *rb_large_copy(struct rb_router *router, struct rb_bytes records);

static inline bool rb_hold_is_pressed(const struct rb_hold *hold)
{
    return hold->start < hold->ring->wanted;
}

/* `pattern` is well-formed, and `filter` may be NULL. */
void rb_interest_enter(struct rb_router *router, struct rb_trie *trie, struct rb_interest *interest,
                       struct rb_bytes pattern, const struct rb_filter *filter);
void rb_interest_withdraw(struct rb_router *router, struct rb_trie *trie,
                          struct rb_interest *interest);
/* Sets `filter_sets` to those among a trie's matches. Returns whether these have any other member.
 */
bool rb_filter_sets_find(const struct rb_router *router, const struct rb_fifo *matches,
                         struct rb_fifo *filter_sets);
/* Sets `passed` to the interests in `filter_sets` whose filter holds for the record, which `key`
 * stands for. Returns false if the turn is over first, and is then to be called again. */
bool rb_filter_sets_match(struct rb_router *router, const struct rb_fifo *filter_sets,
                          const struct rb_record *record, struct rb_trial *trial, uint64_t key,
                          struct rb_fifo *passed);
/* The same for one who cannot wait, and cares only for a group or for an outlet. Filters that would
 * take too long do not hold. */
void rb_filter_sets_match_now(struct rb_router *router, const struct rb_fifo *filter_sets,
                              const struct rb_record *record, const struct rb_group *group,
                              const struct rb_outlet *outlet, struct rb_fifo *passed);

/* ---- Entries ---- */

/* The default tenant's. Like the next, it has no limits. */
struct rb_router *rb_router_create(uint64_t max_payload, uint64_t patience);
/* That of a named tenant, in the same broker as the default one's. */
struct rb_router *rb_router_create_beside(const struct rb_router *first, const char *tenant);
void rb_router_set_limits(struct rb_router *router, struct rb_limits limits);
/* These two are for memory that the control plane uses, and need no lock. */
enum rb_status rb_router_check_room(const struct rb_router *router, uint64_t size, bool in_reserve);
void rb_router_charge(struct rb_router *router, uint64_t *charged, uint64_t size);
/* A client has passed over so many messages. */
void rb_router_note_passed(struct rb_router *router, uint64_t expired, uint64_t dropped);
struct rb_router_stats rb_router_read_stats(struct rb_router *router);
void rb_router_begin_closing(struct rb_router *router);
void rb_router_destroy(struct rb_router *router);
/* The log keeps the topics that match `pattern`, which no other log does, until it is removed. */
struct rb_interest *rb_router_add_log(struct rb_router *router, struct rb_keeper *keeper,
                                      struct rb_bytes pattern);
void rb_router_remove_log(struct rb_router *router, struct rb_interest *interest);

/* It is paused at first. */
enum rb_status rb_inlet_create(struct rb_router *router, struct rb_conn *conn, uint32_t bid,
                               uint64_t size, struct rb_terms terms,
                               struct rb_resumption resumption, struct rb_inlet **result);
/* With a `key`, the records go to their logs too, as that stream. */
enum rb_status rb_inlet_create_replay(struct rb_router *router, struct rb_log *stage, uint64_t key,
                                      struct rb_inlet **result);
void rb_inlet_pause(struct rb_inlet *inlet, bool paused);
/* Reading them while it is held sets `watched`, and otherwise clears it, if `watch` is set. */
struct rb_inlet_stats rb_inlet_read_stats(struct rb_inlet *inlet, bool watch);
void rb_inlet_set_permits(struct rb_inlet *inlet, struct rb_permit *permit,
                          struct rb_permit *publishing);
/* Accepts nothing more than has arrived. */
void rb_inlet_stop(struct rb_inlet *inlet);
/* Routes nothing more, and tells its client how far it came. */
struct rb_progress rb_inlet_retire(struct rb_inlet *inlet);
/* What outlets have yet to deliver of it is copied. */
void rb_inlet_destroy(struct rb_inlet *inlet);

#endif
