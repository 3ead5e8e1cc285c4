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
    struct rb_list cohorts;
    struct rb_list backlogged; /* those with parcels, by the stamp of their first */
    struct rb_allowance allowance;
    struct rb_shelf shelf;
    struct rb_task dealing;
    bool awaited; /* an inlet waits for room in it */
    /* For the record at `stamp`: the best cohort so far. */
    uint64_t stamp;
    struct rb_cohort *choice;
    const struct rb_cohort *last_added; /* only to compare */
};

struct rb_cohort {
    struct rb_interest interest;
    struct rb_group *group;
    uint64_t key, user;
    struct rb_node in_group, backlogged, deserted;
    struct rb_list members, parcels;
    size_t resuming;               /* members that can be dealt to on demand */
    struct rb_allowance allowance; /* a deserted one keeps its last member's capacity */
    uint64_t deserted_at;
    bool may_rehome; /* it is deserted, and other cohorts may be able to take its backlog */
    uint64_t served; /* the stamp of the last record that it got */
};

/* Whole records, in memory of the broker's. */
struct rb_parcel {
    struct rb_node node; /* in its cohort's backlog, or in a hand */
    struct rb_cohort *cohort;
    struct rb_load load;
    struct rb_traffic traffic;
    uint64_t made_at;
    uint64_t origin; /* the id of its publisher's vault, or 0 */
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

void rb_cohort_leave(struct rb_interest *membership);
/* How many more bytes may wait for it. */
uint64_t rb_cohort_room(const struct rb_cohort *cohort);
/* Whether it has room for a record, or is too small for that one and keeps up. */
bool rb_cohort_fits(const struct rb_cohort *cohort, uint64_t size);
/* It has parcels and no members, and those or its group's members have just changed. */
void rb_cohort_note_deserted(struct rb_cohort *cohort);
/* Frees it if it has neither members nor parcels. */
void rb_cohort_settle(struct rb_cohort *cohort);
/* Whether a parcel that was routed before `stamp` waits for a cohort that the outlet is in. */
bool rb_member_has_backlog(const struct rb_outlet *outlet, uint64_t stamp);

/* Room for a copy of records on the shelf of the cohort's group. */
struct rb_range rb_cohort_claim(struct rb_cohort *cohort, uint64_t size);
/* Adds whole records to the backlog, with references of its own. */
void rb_cohort_add(struct rb_cohort *cohort, struct rb_load load, struct rb_traffic traffic,
                   uint64_t origin);
/* Takes the first `messages` of a parcel off as one of their own, which is in no backlog or hand.
 * That is the parcel itself if it has no more. */
struct rb_parcel *rb_parcel_split(struct rb_parcel *parcel, uint64_t messages, uint64_t most_bytes);
/* Puts a parcel that is in no backlog or hand at the end of the cohort's backlog. */
void rb_parcel_move(struct rb_parcel *parcel, struct rb_cohort *cohort);
void rb_parcel_free(struct rb_parcel *parcel);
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

struct rb_expiry {
    uint64_t messages; /* that were dropped; if 0, no cohort is due */
    uint64_t next;     /* then the nanoseconds until one may be, or RB_NEVER */
    char *group;       /* its name, for the caller to free; NULL for strays */
};

/* Drops the backlog of one cohort that has been deserted for the router's patience, or with
 * `at_once` for any time. Or else it reports strays. */
struct rb_expiry rb_groups_expire(struct rb_router *router, bool at_once);
/* How many bytes wait for groups that have members, or are in their hands. */
uint64_t rb_groups_read_backlog(struct rb_router *router);

#endif
