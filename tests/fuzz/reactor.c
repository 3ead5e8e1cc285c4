/* Stands in for net/reactor.c. It has no thread, and a timer expires only when the input says. */
#include "peer.h"

struct rb_worker {
    size_t users, count;
    struct rb_timer *timers[1 << 16];
};

static struct rb_worker worker;

struct rb_worker *rb_worker_acquire(struct rb_worker_options options)
{
    (void)options;
    worker.users++;
    return &worker;
}

void rb_worker_share(struct rb_worker *shared)
{
    CHECK(shared->users++);
}

void rb_worker_release(struct rb_worker *released)
{
    CHECK(--released->users || !released->count);
}

enum rb_status rb_watch_set(struct rb_watch *watch, uint32_t events)
{
    watch->events = events;
    return RB_OK;
}

void rb_timer_set(struct rb_timer *timer, uint64_t deadline)
{
    (void)deadline;
    CHECK(worker.users);
    if (timer->place)
        return;
    worker.timers[worker.count++] = timer;
    timer->place = worker.count;
}

void rb_timer_cancel(struct rb_timer *timer)
{
    if (!timer->place)
        return;
    struct rb_timer *last = worker.timers[--worker.count];
    worker.timers[timer->place - 1] = last;
    last->place = timer->place;
    timer->place = 0;
    worker.timers[worker.count] = NULL;
}

bool rb_worker_is_behind(struct rb_worker *asked)
{
    return asked->count;
}

void expire_timer(size_t choice)
{
    rb_lock();
    if (worker.count) {
        struct rb_timer *timer = worker.timers[choice % worker.count];
        rb_timer_cancel(timer);
        timer->expired(timer);
    }
    rb_leave(RB_OK);
}
