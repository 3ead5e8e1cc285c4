/* A lane is shared memory that carries a link's frames, in place of its socket, while the receiver
 * is spinning for them. That saves a system call on each side. Each entry says how many bytes were
 * sent on the socket before it, which keeps the two ways in order.
 *
 * A sender that finds the lane unwatched once it has put an entry there must wake the receiver
 * through the socket. A receiver that stops watching must look once more. Needs no lock. */
#ifndef RB_LANE_H
#define RB_LANE_H

#include <stddef.h>

#include "base/region.h"

enum {
    RB_LANE_SIZE = 16 << 10,
    RB_LANE_ENTRIES = 15,
    RB_LANE_ENTRY = 1000, /* the most bytes in one */
};

/* Either end's. The peer can write all of the region, so each end counts for itself. */
struct rb_lane {
    struct rb_region *region; /* NULL if there is none */
    uint64_t entries;         /* put, or taken */
    uint64_t known_taken;     /* by the sender */
};

/* For the sender. Where to write the next entry, or NULL if the lane is full or unwatched. */
uint8_t *rb_lane_claim(struct rb_lane *lane);
/* Returns whether the receiver is sure to see it. */
bool rb_lane_commit(struct rb_lane *lane, size_t size, uint64_t after);

/* For the receiver. How many of the socket's bytes come before the next entry; UINT64_MAX if there
 * is none. */
uint64_t rb_lane_next(const struct rb_lane *lane);
/* Copies that entry, and returns its size. */
size_t rb_lane_take(struct rb_lane *lane, uint8_t bytes[RB_LANE_ENTRY]);

/* For any of the receiver's threads. */
void rb_lane_watch(const struct rb_region *region, bool watches);
bool rb_lane_has_news(const struct rb_region *region);

#endif
