/* Filters are tried in turns, so that no number of them, and no header, keeps the lock for long. A
 * *trial* is what is left to do for a record whose filters have outlasted a turn. Its result is
 * that of the filters which there are when it ends. Zeroed memory is no trial. */
#ifndef RB_TRIAL_H
#define RB_TRIAL_H

#include "base/fifo.h"
#include "base/list.h"
#include "mq/filter/like.h"

struct rb_trial {
    struct rb_node node;            /* in the router's list, while it is open */
    struct rb_router *router;       /* which outlives it */
    uint64_t key;                   /* tells its record from its owner's others */
    uint64_t serial;                /* it has found all the rules up to this one */
    struct rb_fifo pending, passed; /* rules */
    int32_t next;                   /* the first pending rule's test, if that `has_begun` */
    struct rb_like_place like;      /* and where in that test it is */
    bool has_begun;
};

enum rb_finding {
    RB_UNWANTED,
    RB_WANTED,
    RB_UNDECIDED, /* ask again in the next turn */
};

/* It may be closed already. */
void rb_trial_end(struct rb_trial *trial);

#endif
