/* One pass over an inlet. pass.c finds the runs of records, stamps.c completes them, and runs.c
 * queues them. */
#ifndef RB_PASS_H
#define RB_PASS_H

#include "mq/audience.h"

struct pass {
    struct rb_router *router;
    struct rb_inlet *inlet;
    struct rb_ring *ring;
    struct rb_loan *loan;
    struct rb_ring *copy; /* of the run, once own_ring has made one */
    bool has_copied;      /* the run, in that way or another */
    const uint8_t *next;  /* the first record that is not in a run */
    uint64_t position, end;
    uint64_t stop;           /* no run starts from here on, for the sake of its tenant's rates */
    uint64_t origin;         /* the inlet's position at the ring's 0 */
    struct rb_record record; /* the one at `next` */
    uint8_t topic[RB_MAX_TOPIC];
    size_t topic_size;                /* of the topic that `matches` is for; 0 at first */
    bool has_filters;                 /* some of those patterns have filters */
    struct rb_hold *hold, *overdraft; /* each made when it is first needed */
    uint64_t payloads;                /* bytes so far */
    uint64_t overdrawn_bytes, overdrawn_runs;
    uint8_t manner;    /* the records of a run are alike in being urgent, and in having expired */
    bool is_forbidden; /* the record is passed over for that */
    struct rb_inquiry *inquiry; /* for the request that is being queued, or NULL */
};

/* In short turns, a long record is copied a step at a time before it is routed, if the inlet's last
 * one needed a copy. Returns whether the record at `next` can be routed now. */
bool rb_pass_copy_ahead(struct pass *pass);

/* Each of these three is for the `size` bytes before `next`. */
void rb_pass_queue_run(struct pass *pass, uint64_t size, struct rb_traffic traffic);
void rb_pass_queue_in_log(struct pass *pass, struct rb_keeper *keeper, uint64_t size);
/* Takes over the reference to `copy`, which is of those. */
void rb_pass_add_to_backlog(struct pass *pass, struct rb_cohort *cohort, struct rb_range copy,
                            uint64_t size, struct rb_traffic traffic);

/* These two change the record at `next` where it lies, and fail if that cannot be written. */
bool rb_pass_stamp_expiry(struct pass *pass, struct rb_handling handling);
bool rb_pass_stamp_address(struct pass *pass);

#endif
