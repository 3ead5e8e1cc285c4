/* A bypass is shared memory that carries a link's frames, in place of its socket, while the
 * receiver is spinning for them. That saves a system call on each side. Each entry says how many
 * bytes were sent on the socket before it, which keeps the two ways in order.
 *
 * A sender that finds the bypass unwatched once it has put an entry there must wake the receiver
 * through the socket. A receiver that stops watching must look once more. Needs no lock. */
#ifndef RB_BYPASS_H
#define RB_BYPASS_H

#include <stddef.h>

#include "base/region.h"

enum {
    RB_BYPASS_SIZE = 16 << 10,
    RB_BYPASS_ENTRIES = 15,
    RB_BYPASS_ENTRY = 1000, /* the most bytes in one */
};

/* Either end's. The peer can write all of the region, so each end counts for itself. */
struct rb_bypass {
    struct rb_region *region; /* NULL if there is none */
    uint64_t entries;         /* put, or taken */
    uint64_t known_taken;     /* by the sender */
};

/* For the sender. Where to write the next entry, or NULL if the bypass is full or unwatched. */
uint8_t *rb_bypass_claim(struct rb_bypass *bypass);
/* Returns whether the receiver is sure to see it. */
bool rb_bypass_commit(struct rb_bypass *bypass, size_t size, uint64_t after);

/* For the receiver. How many of the socket's bytes come before the next entry; UINT64_MAX if there
 * is none. */
uint64_t rb_bypass_next(const struct rb_bypass *bypass);
/* Copies that entry, and returns its size. */
size_t rb_bypass_take(struct rb_bypass *bypass, uint8_t bytes[RB_BYPASS_ENTRY]);

/* For any of the receiver's threads. */
void rb_bypass_watch(const struct rb_region *region, bool watches);
bool rb_bypass_has_news(const struct rb_region *region);

#endif
