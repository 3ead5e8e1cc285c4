/* A writer's own pools, cut into slots for its loans. Whoever is lent one slot can read the whole
 * pool, so a pool has only loans with the same key. The slot that came back last is filled next,
 * since that is the likeliest to be in a cache. */
#ifndef RB_SLOTS_H
#define RB_SLOTS_H

#include "buffer/loan.h"
#include "net/reactor.h"

enum {
    RB_MOST_KEY = 255
};

/* Zeroed but for the timer's worker, it is ready for use. */
struct rb_slots {
    struct rb_list racks;
    uint64_t touched; /* bytes of the slots that have ever been used */
    struct rb_timer sweep;
};

struct rb_slot_request {
    const uint8_t *key;
    size_t key_size;
    uint64_t size;
    uint64_t label; /* what follows so many bytes starts a page */
};

/* A loan for the caller to fill, or NULL if there is no slot for it. The slots come to a few times
 * `capacity` at most, or a few of this size. */
struct rb_loan *rb_slots_take(struct rb_slots *slots, struct rb_slot_request request,
                              uint64_t capacity);
/* Whether it has one that has been used before. */
bool rb_slots_has_free(const struct rb_slots *slots, struct rb_slot_request request);
/* Loans stay as they are. */
void rb_slots_clear(struct rb_slots *slots);

#endif
