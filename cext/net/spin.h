/* Looks for an event for a moment before going to sleep for it. Waking a processor that has gone
 * idle takes longer than a hop over loopback, so this shortens a quick exchange. It spins only
 * while waits have been that short, and offers its processor to others between looks.
 * One thread at a time uses a spin, without the core lock. Zeroed memory is ready for use. */
#ifndef RB_SPIN_H
#define RB_SPIN_H

#include <stdbool.h>
#include <stdint.h>

struct rb_spin {
    bool promising;  /* the last wait was short */
    unsigned misses; /* spins in a row that found nothing */
    uint64_t traffic, rests_until, rest;
};

/* Needs the core lock. Bulk traffic wants the processor more than a spin does. */
void rb_spin_note_traffic(uint64_t bytes);

/* A spin that has a bypass to look at asks the kernel only at one of so many looks. */
enum {
    RB_LOOKS_PER_POLL = 4
};

/* Returns what poll does. It does not wait unless it is told to `sleep`. */
typedef int rb_look(void *subject, bool sleep);

/* Returns the first result of `look` that is not 0, or else that of the one that slept. */
int rb_spin_then_sleep(struct rb_spin *spin, rb_look *look, void *subject);

#endif
