/* Waiting without sleeping, for a thread that runs many greenlets.
 *
 * A wait whose deadline is RB_PARK notes the signal that it would sleep on, and returns RB_AGAIN.
 * The caller lets other greenlets run until its thread's lot names that signal, and calls again.
 * A signal is named by its address, which nothing follows, so it may be freed at any time. */
#ifndef RB_PARKING_H
#define RB_PARKING_H

#include "base/lock.h"

struct rb_lot;

/* For lock.c. A `signal` of NULL says that this thread's last wait did not park. */
void rb_parking_note(struct rb_signal *signal);
void rb_parking_tell(struct rb_signal *signal);

/* What this thread's last wait parked on, or 0. It answers once, and needs no lock. */
uint64_t rb_parking_take(void);

/* Entries. A thread's waits park once it has a lot. `bell` is an eventfd, and stays the caller's.
 */
struct rb_lot *rb_lot_create(int bell);
/* A signal that has been woken since a wait parked on it, or 0 if there are no more. */
uint64_t rb_lot_take(struct rb_lot *lot);
void rb_lot_destroy(struct rb_lot *lot);

#endif
