/* Who gets a record, and how. The result is the router's `audience`, of rb_seat. */
#ifndef RB_AUDIENCE_H
#define RB_AUDIENCE_H

#include "mq/group.h"

enum rb_way {
    RB_IN_LINE,    /* it may hold the publisher back */
    RB_SET_ASIDE,  /* it may not */
    RB_OVERFLOW,   /* of an outlet, or with none of a deserted cohort */
    RB_IN_BACKLOG, /* of a cohort */
    RB_OWED,       /* the outlet, which has a seat before this, takes it for the cohort */
};

struct rb_seat {
    struct rb_outlet *outlet;
    struct rb_cohort *cohort;
    enum rb_way way;
};

/* How far the same seats serve for the records that follow. */
struct rb_reach {
    uint64_t in_line, copied; /* the least room among those in line, and among those that copy */
    uint64_t overflow;        /* a record this small would fit one that overflows */
    bool waits;               /* the record has to wait for room */
    uint64_t holder;          /* then the id of an outlet that is to blame, or 0 */
    struct rb_keeper *keeper; /* of the log that keeps it, or NULL */
};

/* For a record whose patterns are the router's `matches`, and whose filters its `passed`. */
struct rb_reach rb_audience_of_matches(struct rb_router *router, const struct rb_record *record);
/* The same, less all but the group that it is returned to. If `user` is not NULL, less the cohorts
 * of other users too. */
struct rb_reach rb_audience_of_returned(struct rb_router *router, const struct rb_record *record,
                                        const uint64_t *user);
/* The same, less every outlet and group. */
struct rb_reach rb_audience_of_logs(struct rb_router *router);
struct rb_reach rb_audience_of_reply(struct rb_router *router, const struct rb_record *record,
                                     struct rb_bytes topic);
/* The outlet for replies at that address, if it is there and could have asked on `topic`. */
struct rb_outlet *rb_find_requester(struct rb_router *router, uint64_t address,
                                    struct rb_bytes topic);

/* These two are not for use during a pass. */

/* A cohort of its group that has members and may take the parcel, which is one record. */
struct rb_cohort *rb_cohort_for_parcel(const struct rb_parcel *parcel);
/* Whether its patterns outside groups match one of these. */
bool rb_outlet_wants_any(struct rb_outlet *outlet, struct rb_range records);

#endif
