/* Another broker of the cluster, as a subscriber of this one's router.
 *
 * Records go to a peer in *trunks*: outlets here, and inlets there. An inlet has a trunk to itself
 * for as long as there are enough, so the peer routes it as it would a publisher of its own, and a
 * slow subscriber there holds back only those who publish to it. A trunk's credit comes once a
 * crash of the peer could no longer lose the records, and only that ends the hold on their
 * publisher's ring.
 *
 * A peer's members of a group are a cohort here, which has no backlog: what is routed to it crosses
 * at once, under a note that names the group. Backlogs even out afterwards, as brokers with idle
 * members ask the others to hand parcels over.
 *
 * peer.c is what a peer wants, trunk.c what is on its way there, arrival.c the other end of a
 * trunk, sharing.c how parcels change brokers, and inquiry.c whether a request has found a
 * responder. */
#ifndef RB_PEER_H
#define RB_PEER_H

#include "mq/group.h"

enum {
    RB_REPLY_TRUNK = RB_PUBLISHER_TRUNKS, /* these two never wait for a subscriber */
    RB_PARCEL_TRUNK,
    RB_TRUNKS,
};

enum rb_peer_state {
    RB_PEER_CUT_OFF, /* what may hold a publisher back waits in the publisher's ring */
    RB_PEER_OPEN,
    RB_PEER_PARTED, /* it is stopping, so its trunks take nothing more */
};

struct rb_trunk {
    struct rb_peer *peer;
    struct rb_outlet *outlet;
    struct rb_list untaken, uncredited; /* passages, before and after the peer has routed them */
    struct rb_fifo groups;              /* the ids that its last notes named */
    uint64_t ask_to;
};

struct rb_peer {
    struct rb_router *router;
    struct rb_node node;
    enum rb_peer_state state;
    uint64_t max_payload;
    struct rb_trunk trunks[RB_TRUNKS];
    struct rb_list interests;
    struct rb_map cohorts;   /* by their keys in the peer */
    struct rb_list outbound; /* those of them with parcels to hand over */
    uint64_t copied;         /* bytes in its trunks that hold no publisher back */
    uint64_t missed[2];      /* messages that it wanted and was not sent, by whether it `blocks` */
    struct rb_notice notice; /* `missed` has risen */
    /* For the record at `stamp`: whether the peer may hold its publisher back. */
    uint64_t stamp;
    bool blocks;
};

/* A request whose only responders are on other brokers, where they may have just closed. */
struct rb_inquiry {
    struct rb_router *router;
    size_t unanswered;
    bool is_taken;
    struct rb_envelope envelope;
    uint8_t topic[RB_MAX_TOPIC];
    size_t topic_size;
    /* If a log is to keep it, its inlet is parked until that is decided. */
    struct rb_inlet *inlet;
    struct rb_run run;
    struct rb_hold *parking;
};

/* Whole records of an inlet, for one trunk. */
struct rb_consignment {
    struct rb_inlet *inlet;
    uint64_t position; /* the inlet's */
    struct rb_range range;
    struct rb_traffic traffic;
    struct rb_inquiry *inquiry; /* or NULL */
};

/* The payload of an RB_HANDED note. */
struct rb_handed {
    uint64_t user;
    uint64_t is_restricted; /* to that user's members */
};

/* ---- Between the router's own files ---- */

static inline struct rb_peer *rb_peer_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_peer, node);
}

/* How many more bytes it takes for subscribers that may not hold a publisher back. */
uint64_t rb_peer_room_to_copy(const struct rb_peer *peer);
void rb_peer_miss(struct rb_peer *peer, bool blocks, uint64_t messages);

/* The same index for every peer, and for as long as any of the inlet's records is on its way. */
struct rb_trunk *rb_trunk_for(struct rb_peer *peer, struct rb_inlet *inlet);
/* Sends them for the peer's plain subscribers, and for its cohorts in the router's `audience`.
 * Unless the peer `blocks`, they are copied. */
void rb_trunk_carry(struct rb_trunk *trunk, struct rb_consignment consignment);
/* Takes in what the peer has reported. */
void rb_trunk_hear(struct rb_trunk *trunk);
/* Asks for credit, which is all that ends a hold. */
void rb_trunk_press(struct rb_trunk *trunk);
/* The peer is gone. */
void rb_trunk_clear(struct rb_trunk *trunk);
void rb_trunks_forget(struct rb_inlet *inlet);
/* The inlet's position before which peers have routed all that its flush waits for. */
uint64_t rb_trunks_taken(const struct rb_inlet *inlet);

/* These are for an inlet that is a trunk. */
bool rb_arrival_heed(struct rb_inlet *inlet, const struct rb_record *note);
/* The request that ends at `position` has no responder here. */
void rb_arrival_refuse(struct rb_inlet *inlet, uint64_t position);
/* Asks every peer for so many messages for the cohort, in place of what it last asked for. */
void rb_arrivals_ask(const struct rb_cohort *cohort, uint64_t messages);
void rb_arrival_end(struct rb_inlet *inlet);

/* After dealing: gives what is left to peers that have asked, and asks for more where none is. */
void rb_group_share(struct rb_group *group);
/* Has a cohort of this broker's ask again, when next it is hungry. */
void rb_cohort_ask_anew(struct rb_cohort *cohort);
/* After an outlet's interests have changed. */
void rb_member_reconsider(struct rb_outlet *outlet);
/* These two are for a peer's cohort. */
void rb_cohort_set_appetite(struct rb_cohort *cohort, uint64_t messages);
void rb_cohort_invite(struct rb_cohort *cohort);
void rb_peer_hand_over(struct rb_peer *peer);
/* For a deserted cohort of a broker that is closing: hands a peer what no client would return. */
void rb_cohort_bequeath(struct rb_cohort *cohort);

struct rb_inquiry *rb_inquiry_create(struct rb_router *router, struct rb_envelope envelope,
                                     struct rb_bytes topic);
/* Takes references of its own to both holds. */
void rb_inquiry_defer_logging(struct rb_inquiry *inquiry, struct rb_inlet *inlet, struct rb_run run,
                              struct rb_hold *parking);
/* Ends the wait of its inlet, if it has one. */
void rb_inquiry_decide(struct rb_inquiry *inquiry, bool is_logged);
/* The last answer frees it. A peer that has gone may have had a responder, so counts as one. */
void rb_inquiry_answer(struct rb_inquiry *inquiry, bool is_taken);
void rb_say_no_responders(struct rb_router *router, struct rb_envelope envelope,
                          struct rb_bytes topic);

/* ---- Entries ---- */

/* It is cut off at first. Its RB_TRUNKS outlets resume, and outlive it. */
struct rb_peer *rb_peer_create(struct rb_router *router, struct rb_outlet **trunks,
                               uint64_t max_payload);
void rb_peer_set_max_payload(struct rb_peer *peer, uint64_t max_payload);
void rb_peer_set_state(struct rb_peer *peer, enum rb_peer_state state);
/* As rb_outlet_add_interest, or with a `membership` as rb_outlet_join. */
struct rb_interest *rb_peer_add_interest(struct rb_peer *peer, struct rb_bytes pattern,
                                         const struct rb_filter *filter,
                                         const struct rb_membership *membership, bool blocks);
/* Whether some subscriber behind the interest may hold publishers back. */
void rb_peer_set_blocks(struct rb_interest *interest, bool blocks);
void rb_peer_remove_interest(struct rb_interest *interest);
/* Whether it has the requester with that address. It must have none when it is destroyed. */
void rb_peer_set_requester(struct rb_peer *peer, uint64_t address, bool is_there);

struct rb_peer_stats {
    uint64_t missed[2];
    bool owes; /* something that is for it has had no credit */
};

struct rb_peer_stats rb_peer_read_stats(struct rb_peer *peer);
/* Marks the inlets whose records the peer has not confirmed, so that their publishers can be made
 * to send those again. Returns whether that covers all of them. */
bool rb_peer_recall(struct rb_peer *peer);
/* What its groups have not confirmed goes to other members, once its outlets are destroyed too. */
void rb_peer_destroy(struct rb_peer *peer);

/* Makes a new inlet, still paused, the end of the trunk `index`. It carries on from `elder`, the
 * trunk's last inlet, which is retired, or NULL. */
void rb_inlet_make_trunk(struct rb_inlet *inlet, uint32_t index, const struct rb_inlet *elder);

#endif
