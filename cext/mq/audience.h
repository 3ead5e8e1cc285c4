/* Who gets a record, and how. The result is the router's `audience`, of rb_seat. */
#ifndef RB_AUDIENCE_H
#define RB_AUDIENCE_H

#include "mq/router.h"

enum rb_way {
    RB_IN_LINE,   /* it may hold the publisher back */
    RB_SET_ASIDE, /* it may not */
    RB_OVERFLOW,
};

struct rb_seat {
    struct rb_outlet *outlet;
    enum rb_way way;
};

/* How far the same seats serve for the records that follow. */
struct rb_reach {
    uint64_t in_line, set_aside; /* the least room among those of each way */
    uint64_t overflow;           /* a record this small would fit one that overflows */
    struct rb_outlet *awaited;   /* if not NULL, the record has to wait for its credit */
    struct rb_log *log;          /* the one that keeps it, or NULL */
};

/* For a record whose patterns are the router's `matches`, and whose filters its `passed`. */
struct rb_reach rb_audience_of_matches(struct rb_router *router, uint64_t size);
/* The same, less every outlet. */
struct rb_reach rb_audience_of_logs(struct rb_router *router);
struct rb_reach rb_audience_of_reply(struct rb_router *router, uint64_t address,
                                     struct rb_bytes topic, uint64_t size);
/* The outlet for replies at that address, if it is there and could have asked on `topic`. */
struct rb_outlet *rb_find_requester(struct rb_router *router, uint64_t address,
                                    struct rb_bytes topic);

#endif
