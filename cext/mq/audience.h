/* Who gets a record, and how. The result is the router's `audience`, of rb_seat. */
#ifndef RB_AUDIENCE_H
#define RB_AUDIENCE_H

#include "mq/peer.h"

enum rb_way {
    RB_IN_LINE,    /* it may hold the publisher back */
    RB_SET_ASIDE,  /* it may not */
    RB_AS_ANSWER,  /* the same, and it may go as far as a reply may */
    RB_OVERFLOW,   /* of an outlet, or with none of a deserted cohort */
    RB_EXPIRED,    /* for a client that would not know */
    RB_IN_BACKLOG, /* of a cohort */
    RB_DISPLACING, /* the same, in place of the oldest, which the outlet counts as dropped */
    RB_OWED,       /* the outlet, which has a seat before this, takes it for the cohort */
    RB_ACROSS,     /* the outlet is a trunk */
    RB_ABROAD,     /* the cohort is a peer's, whose trunk has a seat after this */
    RB_MISSED,     /* by the peer that has the cohort, or that the outlet leads to */
    RB_ORPHANED,   /* a peer has sent it for the group, which has no member for it */
};

struct rb_seat {
    struct rb_outlet *outlet;
    struct rb_cohort *cohort;
    enum rb_way way;
    uint64_t group;
};

/* How far the same seats serve for the records that follow. */
struct rb_reach {
    uint64_t in_line, copied; /* the least room among those in line, and among those that copy */
    uint64_t overflow;        /* a record this small would fit one that overflows */
    bool waits;               /* the record has to wait for room */
    bool waits_for_peer;      /* or for one that takes nothing at present */
    uint64_t holder;          /* then the id of an outlet that is to blame, or 0 */
    struct rb_keeper *keeper; /* of the log that keeps it, or NULL */
};

/* For a record whose patterns are the router's `matches`, and whose filters its `passed`. */
struct rb_reach rb_audience_of_matches(struct rb_inlet *inlet, const struct rb_record *record);
/* For one in a parcel that a peer has handed over. */
struct rb_reach rb_audience_of_handed(struct rb_inlet *inlet, const struct rb_record *record);
/* The same, less all but the group that it is returned to. If `user` is not NULL, less the cohorts
 * of other users too. */
struct rb_reach rb_audience_of_returned(struct rb_router *router, const struct rb_record *record,
                                        const uint64_t *user);
/* The same, less every outlet and group. */
struct rb_reach rb_audience_of_logs(struct rb_router *router);
struct rb_reach rb_audience_of_reply(struct rb_router *router, const struct rb_record *record,
                                     struct rb_bytes topic, bool may_cross);
/* For an answer, whose patterns are the router's `matches`. */
struct rb_reach rb_audience_of_answer(struct rb_inlet *inlet, const struct rb_record *record);
/* The outlet for replies at that address, if it is there and could have asked on `topic`. */
struct rb_outlet *rb_find_requester(struct rb_router *router, uint64_t address,
                                    struct rb_bytes topic);

/* Whether all its seats are of peers. Sets `blocks` to whether all of those may hold it back. */
bool rb_audience_is_abroad(const struct rb_router *router, bool *blocks);

/* These three are not for use during a pass. */

/* A cohort of its group that has members and may take the parcel, which is one record. */
struct rb_cohort *rb_cohort_for_parcel(const struct rb_parcel *parcel);
/* A peer's that has asked for more, and may take the parcel's record at `*at`. It moves that on. */
struct rb_cohort *rb_hungry_cohort_for(const struct rb_parcel *parcel, uint64_t *at);
/* Whether its patterns outside groups match one of these. */
bool rb_outlet_wants_any(struct rb_outlet *outlet, struct rb_range records);

#endif
