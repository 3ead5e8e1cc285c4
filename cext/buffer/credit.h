/* The credit that a receiver has granted on one buffer. Both sides keep one.
 * Invariant: consumed <= sent. Only a loan, or a capacity that shrinks, leaves `sent` past
 * consumed + capacity. Guarded by the core lock. */
#ifndef RB_CREDIT_H
#define RB_CREDIT_H

#include <stdbool.h>
#include <stdint.h>

struct rb_credit {
    uint64_t sent;
    uint64_t consumed;
    uint64_t capacity;
};

static inline uint64_t rb_credit_room(const struct rb_credit *credit)
{
    uint64_t used = credit->sent - credit->consumed;
    return used < credit->capacity ? credit->capacity - used : 0;
}

/* Fails, and changes nothing, if there is no credit for `size` bytes. */
static inline bool rb_credit_spend(struct rb_credit *credit, uint64_t size)
{
    if (size > rb_credit_room(credit))
        return false;
    credit->sent += size;
    return true;
}

/* Fails, and changes nothing, if the position goes back or lies past what was sent. */
static inline bool rb_credit_grant(struct rb_credit *credit, uint64_t consumed)
{
    if (consumed < credit->consumed || consumed > credit->sent)
        return false;
    credit->consumed = consumed;
    return true;
}

/* The consumed position from which there is credit up to the position `end`. */
static inline uint64_t rb_credit_needed(const struct rb_credit *credit, uint64_t end)
{
    return end > credit->capacity ? end - credit->capacity : 0;
}

#endif
