/* Worker threads, each with an epoll set and a heap of timers. A worker runs for as long as
 * something uses it, blocks every POSIX signal, and never takes the GIL. Its callbacks may yield.
 */
#ifndef RB_REACTOR_H
#define RB_REACTOR_H

#include "base/lock.h"
#include "base/region.h"

enum {
    RB_MAX_WORKERS = 1024
};

struct rb_worker;

struct rb_worker_options {
    uint32_t count;
    bool pinned;
};

/* Picks the least used of the first `count` workers, and starts it if need be. NULL on failure. */
struct rb_worker *rb_worker_acquire(struct rb_worker_options options);
/* One more user of a worker that has some. */
void rb_worker_share(struct rb_worker *worker);
/* The user's watches and timers must be off. */
void rb_worker_release(struct rb_worker *worker);

/* Entry. Has each worker call that as the last thing that it does. */
void rb_workers_at_end(void (*last)(void));

/* Level-triggered. `ready` may be called when the descriptor is not. */
struct rb_watch {
    struct rb_worker *worker;
    void (*ready)(struct rb_watch *watch, uint32_t events);
    int fd;
    uint32_t events;
    /* Optional. Until the worker next sleeps it may watch this too, and tells of news there as
     * EPOLLIN. It may leave it watched if EPOLLIN is turned off meanwhile. */
    struct rb_region *bypass;
};

/* `events` are epoll's; 0 turns the watch off. */
enum rb_status rb_watch_set(struct rb_watch *watch, uint32_t events);

struct rb_timer {
    struct rb_worker *worker;
    void (*expired)(struct rb_timer *timer);
    uint64_t deadline;
    size_t place; /* in the heap, from 1; 0 when off */
};

/* Any thread may call these. A deadline of 0 hands work to the worker at once. */
void rb_timer_set(struct rb_timer *timer, uint64_t deadline);
void rb_timer_cancel(struct rb_timer *timer);

/* Whether a timer is due. */
bool rb_worker_is_behind(struct rb_worker *worker);

static inline bool rb_timer_is_set(const struct rb_timer *timer)
{
    return timer->place;
}

#endif
