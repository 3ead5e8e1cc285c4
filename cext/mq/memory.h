/* How a router shares its memory out, and takes back what lies idle.
 *
 * Credit cannot be taken back, so an inlet's ring counts in full from the start, and gets smaller
 * as there are more. Copies count as they are made, and no holder has more of them than it leaves
 * spare. Both leave a quarter of the memory, the *reserve*, to large records and new clients. */
#ifndef RB_MEMORY_H
#define RB_MEMORY_H

#include "buffer/account.h"
#include "net/reactor.h"

struct rb_router;

enum {
    RB_LEAST_RING = 16 << 10,
    RB_LEAST_COPIES = 16 << 10, /* for each holder. What its connection is charged covers them. */
};

/* Something with memory that it can give back. It starts as zeros, but for `trim`. */
struct rb_idler {
    void (*trim)(struct rb_idler *); /* It does not yield. */
    struct rb_node node;
    uint64_t due;
    bool is_busy;
};

/* The size for a new ring. 0 is a failure. */
uint64_t rb_memory_grant(const struct rb_router *router, uint64_t wanted);
/* What is free beyond the reserve. */
uint64_t rb_memory_spare(const struct rb_router *router);
/* What clients have does not drain by itself, so they leave enough for records to move. */
uint64_t rb_memory_room_for_clients(const struct rb_router *router);
/* How many more bytes may be copied for one who has `held` of them. */
uint64_t rb_memory_room_to_copy(const struct rb_router *router, uint64_t held);
/* Whether such a one may have another record, of any size. */
bool rb_memory_allows_one(const struct rb_router *router, uint64_t held);
/* Whether an inlet that waits may be waiting for memory. */
bool rb_memory_is_short(const struct rb_router *router);
/* Fails with the limit that leaves no room. */
enum rb_status rb_memory_refuse(const struct rb_router *router);

void rb_idler_enlist(struct rb_router *router, struct rb_idler *idler);
void rb_idlers_review(struct rb_timer *timer);

/* It is trimmed once this has not been called for a while. */
static inline void rb_idler_stir(struct rb_router *router, struct rb_idler *idler)
{
    idler->is_busy = true;
    if (!idler->node.list)
        rb_idler_enlist(router, idler);
}

#endif
