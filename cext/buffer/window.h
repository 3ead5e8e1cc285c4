/* How many bytes a receiver lets its sender have on the way or waiting. By Little's law, that is
 * the rate at which they are consumed, times how long each takes: the round trip, and whatever time
 * they are allowed to wait. This is arithmetic alone, and needs no lock. */
#ifndef RB_WINDOW_H
#define RB_WINDOW_H

#include <stdbool.h>

#include "base/clock.h"

/* With neither, it is fixed. */
enum rb_sizing {
    RB_GROWS = 1,   /* past the size that was asked for, on a long link */
    RB_SHRINKS = 2, /* behind a slow consumer */
};

enum {
    RB_LEAST_WINDOW = 4 << 10,
    RB_MOST_GROWN_WINDOW = 256 << 20,
};

struct rb_window {
    unsigned sizing;
    uint64_t size;
    uint64_t asked_for;
    uint64_t needed; /* lately, for the consumer to get on at all */

    uint64_t shortest_trip;
    unsigned trips;

    /* The rate is measured over an epoch. */
    uint64_t epoch_at, epoch_consumed;
    uint64_t onward; /* the longest round trip for which the consumer has lately kept bytes */
    bool was_full;
    /* A consumer that passes bytes on may keep them for a disk, which needs a large window. So it
     * says when it is a reader that it has had to wait for. */
    bool passes_on, was_held;
    bool was_tight; /* in the last epoch, what was on the way nearly filled the ring */
};

struct rb_window rb_window_start(uint64_t size, unsigned sizing, uint64_t now);
/* Returns whether to time another at once. */
bool rb_window_note_trip(struct rb_window *window, uint64_t trip);
/* That of a long link, once it is sure; otherwise 0. */
uint64_t rb_window_trip(const struct rb_window *window);
/* The size that it should have, now that the bytes up to `arrived` are there. */
uint64_t rb_window_review(struct rb_window *window, uint64_t now, uint64_t consumed,
                          uint64_t arrived, uint64_t capacity);
/* The size that it should have for a consumer that cannot go on with fewer than `bytes`. */
uint64_t rb_window_need(struct rb_window *window, uint64_t bytes, uint64_t capacity);

static inline void rb_window_note_onward(struct rb_window *window, uint64_t trip)
{
    window->onward = rb_max(window->onward, trip);
}

/* Credit is due after so many bytes. A grown window would waste a quarter of itself on waiting. */
static inline uint64_t rb_window_step(const struct rb_window *window)
{
    return rb_max(rb_min(window->size, window->asked_for) / 4, 1);
}

#endif
