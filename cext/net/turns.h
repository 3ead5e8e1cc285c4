/* *Short turns* are for when several parties share the process, and none may keep a worker for
 * long. Links then move few bytes at a time, and workers look for events between their timers.
 * Guarded by the core lock. */
#ifndef RB_TURNS_H
#define RB_TURNS_H

#include <stdbool.h>
#include <stdint.h>

enum {
    RB_SHORT_TURN = 64 << 10
};

void rb_turns_shorten(uint64_t until);
bool rb_turns_are_short(void);

/* The most bytes to move at once, for one that usually moves `most`. */
static inline uint64_t rb_turn_size(uint64_t most)
{
    return most > RB_SHORT_TURN && rb_turns_are_short() ? RB_SHORT_TURN : most;
}

#endif
