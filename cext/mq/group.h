/* Groups of live subscribers. A group's backlog waits here, in parcels, and is dealt to its members
 * as they want it. What a member has not received is taken back when it leaves.
 *
 * The members that share a user, a pattern and a filter form a cohort, which stands for them in the
 * trie: any of them can take any of its parcels. group.c is who is in which, dealing.c where each
 * parcel is, and deposit.c how parcels outlive the broker. */
#ifndef RB_GROUP_H
#define RB_GROUP_H

#include "mq/outlet.h"

/* How many bytes of records may wait, and how many do, in a backlog or in a hand. */
struct rb_allowance {
    uint64_t capacity, used;
};

struct rb_group {
    struct rb_router *router;
    uint64_t id;
    char *name;
    size_t members;
    uint64_t joins;
    struct rb_list cohorts;
    struct rb_list backlogged; /* those with members and parcels, by the stamp of their first */
    struct rb_allowance allowance;
    struct rb_shelf shelf;
    struct rb_idler idler;
    struct rb_task dealing;
    bool awaited; /* an inlet waits for room in it */
    /* For the record at `stamp`: the best cohort so far. */
    uint64_t stamp;
    struct rb_cohort *choice;
    const struct rb_cohort *last_added; /* only to compare */
    uint64_t named;                     /* the stamp of the last record that a peer sent for it */
    size_t abroad, hungry;  /* how many cohorts peers have in it, and how many with an appetite */
    struct rb_list unasked; /* its own cohorts that have no question standing with peers */
};

struct rb_cohort {
    struct rb_interest interest;
    struct rb_group *group;
    uint64_t key, user;
    uint64_t deaf_to; /* as its members are */
    struct rb_node in_group, backlogged, deserted;
    struct rb_list members, parcels;
    size_t resuming;               /* members that can be dealt to on demand */
    size_t displacing;             /* and those with RB_DROP_OLDEST */
    struct rb_allowance allowance; /* a deserted one keeps its last member's capacity */
    uint64_t deserted_at;
    bool blocks;         /* while it is deserted: its last member could hold publishers back */
    uint64_t rehomed_at; /* its group's `joins` when others were last offered its backlog; or 0 */
    uint64_t served;     /* the stamp of the last record that it got */
    /* A peer's has no members here, and its parcels are not in the group's allowance. */
    struct rb_peer *peer;
    uint64_t appetite; /* how many messages that has asked for */
    bool draws;        /* it asks other brokers for messages when it has none */
    bool is_orphan;    /* it has no pattern, and only keeps parcels until another takes them */
    struct rb_node unasked;
};

/* Its backlog then gets no pledges or deposits: a flood would pass through them without end. */
static inline bool rb_cohort_keeps_newest(const struct rb_cohort *cohort)
{
    return cohort->displacing && cohort->displacing == cohort->members.count;
}

/* The client that brought a parcel. */
struct rb_origin {
    uint64_t vault; /* its id, or 0 */
    bool is_member; /* it may not publish, so only its own user's members may get the parcel */
    bool is_handed; /* it is another broker, which has handed the parcel over */
};

/* Whole records. While it has a pledge, they may still lie in their publisher's ring. */
struct rb_parcel {
    struct rb_node node; /* in its cohort's backlog, or in a hand */
    struct rb_cohort *cohort;
    struct rb_load load;
    struct rb_traffic traffic;
    uint64_t made_at;
    struct rb_origin origin;
    uint64_t owed_until; /* if it is owed: the position after it in its member's stream */
    /* A deposit is a copy in a client's vault. The parcel lies at `offset` in it. */
    struct rb_node in_vault; /* or among the router's `undeposited` */
    struct rb_outlet *vault;
    uint64_t ticket, offset;
};

/* Who is joining which cohort. */
struct rb_membership {
    uint64_t group, user;
    uint64_t key; /* the same for the same group, user, pattern and filter */
    const char *name;
};

/* ---- Between the router's own files ---- */

static inline struct rb_interest *rb_member_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_interest, in_trie);
}

static inline struct rb_parcel *rb_parcel_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_parcel, node);
}

/* It is not yet in the trie, nor in the router's `cohorts`. */
struct rb_cohort *rb_cohort_create(struct rb_router *router, struct rb_membership membership);
/* For what a peer has sent to a group that has no member for it here. Add a parcel to it. */
struct rb_cohort *rb_orphan_cohort(struct rb_router *router, uint64_t group, uint64_t user);
void rb_group_note_join(struct rb_group *group);
void rb_cohort_leave(struct rb_interest *membership);
/* How many more bytes may wait for it. */
uint64_t rb_cohort_room(const struct rb_cohort *cohort);
/* Whether it has room for a record, or is too small for that one and keeps up. */
bool rb_cohort_fits(const struct rb_cohort *cohort, uint64_t size);
/* It has no members, and has just lost the last or been given parcels back. */
void rb_cohort_note_deserted(struct rb_cohort *cohort);
/* Frees it if it has neither members nor parcels. */
void rb_cohort_settle(struct rb_cohort *cohort);
/* Whether a parcel that was routed before `stamp` waits for a cohort that the outlet is in. */
bool rb_member_has_backlog(const struct rb_outlet *outlet, uint64_t stamp);

/* After its first parcel has changed, or it has got a first member or lost its last. */
void rb_cohort_take_turn(struct rb_cohort *cohort);
/* Room for a copy of records on the shelf of the cohort's group. */
struct rb_range rb_cohort_claim(struct rb_cohort *cohort, uint64_t size);
/* Adds whole records to the backlog, with references of its own. */
void rb_cohort_add(struct rb_cohort *cohort, struct rb_load load, struct rb_traffic traffic,
                   struct rb_origin origin);
/* Notes that a member has just had these queued on its stream, and not dealt. They are taken back
 * with its hand, unless it has consumed them. */
void rb_member_owe(struct rb_outlet *member, struct rb_cohort *cohort, struct rb_load load,
                   struct rb_traffic traffic, struct rb_origin origin);
void rb_member_settle_owed(struct rb_outlet *member);
/* Takes the first `messages` of a parcel off as one of their own, which is in no backlog or hand.
 * That is the parcel itself if it has no more. */
struct rb_parcel *rb_parcel_split(struct rb_parcel *parcel, uint64_t messages, uint64_t most_bytes);
/* Puts a parcel that is in no backlog or hand at the end of the cohort's backlog. */
void rb_parcel_move(struct rb_parcel *parcel, struct rb_cohort *cohort);
/* Drops the oldest of its backlog until it has room, in the name of a member. */
void rb_newest_make_room(struct rb_cohort *cohort, struct rb_outlet *member, uint64_t size);
void rb_parcel_copy_lent(struct rb_parcel *parcel);
void rb_parcel_free(struct rb_parcel *parcel);
/* How many more messages it has asked for, and has room for. These two serve workers as well. */
uint64_t rb_member_appetite(const struct rb_outlet *member, uint64_t now);
bool rb_member_is_needier(const struct rb_outlet *one, const struct rb_outlet *other);
void rb_group_deal(struct rb_task *dealing);
/* Takes in what a member has said that it wants, and has received. */
void rb_member_hear(struct rb_outlet *outlet);
void rb_hand_take_back(struct rb_outlet *outlet);

/* Deposits the parcels that are due for it. Returns whether others soon may be. */
bool rb_deposits_review(struct rb_router *router);
/* Tells the parcel's vault, if it has one, that its copy is no longer needed. */
void rb_deposit_withdraw(struct rb_parcel *parcel);
/* The outlet is over: what was deposited in it needs another. */
void rb_deposits_orphan(struct rb_outlet *vault);

/* ---- Entries ---- */

/* As rb_outlet_add_interest. */
struct rb_interest *rb_outlet_join(struct rb_outlet *outlet, struct rb_membership membership,
                                   struct rb_bytes pattern, const struct rb_filter *filter);

/* Its client is leaving: its deposits move to other vaults, and it is told to forget them. */
void rb_outlet_retire_vault(struct rb_outlet *vault);

struct rb_expiry {
    uint64_t messages; /* that were dropped; if 0, no cohort is due */
    uint64_t next;     /* then the nanoseconds until one may be, or RB_NEVER */
    char *group;       /* its name, for the caller to free; NULL for strays */
};

/* Drops the backlog of one cohort that has been deserted for the router's patience, or with
 * `at_once` for any time. Or else it reports strays. */
struct rb_expiry rb_groups_expire(struct rb_router *router, bool at_once);

struct rb_group_stats {
    char *name;
    uint64_t members;
    uint64_t backlog;  /* bytes that wait, or are in its members' hands */
    uint64_t deserted; /* those of them that no member could take */
};

/* The caller frees each name, and the array. */
struct rb_group_stats *rb_groups_read_stats(struct rb_router *router, size_t *count);

#endif
