#include "net/reactor.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fifo.h"
#include "base/map.h"
#include "base/process.h"
#include "base/thread.h"
#include "net/bypass.h"
#include "net/spin.h"
#include "net/turns.h"

enum {
    MAX_EVENTS = 64,
    MAX_BYPASSES = 8,
};

#define TIMERS_IN_SHORT_TURN (20 * RB_MICROSECOND)

struct rb_worker {
    struct rb_worker **slot;
    size_t users;
    int epoll, alarm;
    uint64_t alarm_at;
    bool polling;
    struct rb_spin spin;
    struct epoll_event events[MAX_EVENTS + MAX_BYPASSES];
    int event_count;
    /* Those that have had something since it last slept, each with a reference. */
    struct {
        struct rb_region *region;
        int fd;
    } bypasses[MAX_BYPASSES];
    size_t bypass_count;
    unsigned looks;
    struct rb_fifo timers;
    /* By descriptor, so that an event for a watch that has gone meanwhile finds nothing. */
    struct rb_map watches;
};

static struct {
    uint32_t generation;
    struct rb_worker *workers[2][RB_MAX_WORKERS]; /* free and pinned */
} reactor;

/* ---- Timers ---- */

static size_t timer_count(struct rb_worker *worker)
{
    return RB_COUNT(&worker->timers, struct rb_timer *);
}

static struct rb_timer *timer_at(struct rb_worker *worker, size_t place)
{
    return RB_ITEMS(&worker->timers, struct rb_timer *)[place - 1];
}

static void put_timer(struct rb_timer *timer, size_t place)
{
    RB_ITEMS(&timer->worker->timers, struct rb_timer *)[place - 1] = timer;
    timer->place = place;
}

/* Puts `timer` into the heap, starting from the hole at `place`. */
static void sift(struct rb_timer *timer, size_t place)
{
    struct rb_worker *worker = timer->worker;
    for (; place > 1 && timer_at(worker, place / 2)->deadline > timer->deadline; place /= 2)
        put_timer(timer_at(worker, place / 2), place);
    for (size_t child, count = timer_count(worker); (child = 2 * place) <= count; place = child) {
        if (child < count &&
            timer_at(worker, child + 1)->deadline < timer_at(worker, child)->deadline)
            child++;
        if (timer_at(worker, child)->deadline >= timer->deadline)
            break;
        put_timer(timer_at(worker, child), place);
    }
    put_timer(timer, place);
}

/* The alarm only moves forward by ringing: one early wake-up is cheaper than many system calls. */
static void set_alarm(struct rb_worker *worker, uint64_t deadline)
{
    if (deadline >= worker->alarm_at)
        return;
    worker->alarm_at = deadline;
    struct itimerspec when = {.it_value = rb_timespec(rb_max(deadline, 1))};
    timerfd_settime(worker->alarm, TFD_TIMER_ABSTIME, &when, NULL);
}

void rb_timer_set(struct rb_timer *timer, uint64_t deadline)
{
    struct rb_worker *worker = timer->worker;
    /* Stamped with the present, work that hands itself on waits for the worker's next turn. */
    timer->deadline = deadline ? deadline : rb_now();
    if (!timer->place)
        *RB_PUSH(&worker->timers, struct rb_timer *) = timer;
    sift(timer, timer->place ? timer->place : timer_count(worker));
    if (worker->polling)
        set_alarm(worker, timer->deadline);
}

void rb_timer_cancel(struct rb_timer *timer)
{
    if (!timer->place)
        return;
    struct rb_worker *worker = timer->worker;
    struct rb_timer *last = timer_at(worker, timer_count(worker));
    worker->timers.end -= sizeof last;
    if (last != timer)
        sift(last, timer->place);
    timer->place = 0;
}

static uint64_t next_deadline(struct rb_worker *worker)
{
    return timer_count(worker) ? timer_at(worker, 1)->deadline : RB_NEVER;
}

bool rb_worker_is_behind(struct rb_worker *worker)
{
    return next_deadline(worker) <= rb_now();
}

/* ---- Watches ---- */

enum rb_status rb_watch_set(struct rb_watch *watch, uint32_t events)
{
    if (events == watch->events)
        return RB_OK;
    struct rb_worker *worker = watch->worker;
    struct epoll_event event = {.events = events, .data.fd = watch->fd};
    int operation = !events ? EPOLL_CTL_DEL : watch->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    if (epoll_ctl(worker->epoll, operation, watch->fd, &event) < 0 && events)
        return rb_fail(RB_SYSTEM, "cannot watch a descriptor: %m");
    watch->events = events;
    if (events)
        rb_map_put(&worker->watches, (uint64_t)watch->fd, watch);
    else
        rb_map_remove(&worker->watches, (uint64_t)watch->fd);
    return RB_OK;
}

/* ---- Workers ---- */

static struct rb_watch *watch_of(struct rb_worker *worker, int fd)
{
    return rb_map_get(&worker->watches, (uint64_t)fd);
}

static void add_bypass(struct rb_worker *worker, const struct rb_watch *watch)
{
    for (size_t i = 0; i < worker->bypass_count; i++)
        if (worker->bypasses[i].region == watch->bypass)
            return;
    if (worker->bypass_count == MAX_BYPASSES)
        return;
    worker->bypasses[worker->bypass_count].region = rb_region_ref(watch->bypass);
    worker->bypasses[worker->bypass_count++].fd = watch->fd;
}

static void watch_bypasses(struct rb_worker *worker)
{
    for (size_t i = worker->bypass_count; i--;) {
        struct rb_watch *watch = watch_of(worker, worker->bypasses[i].fd);
        if (watch && watch->bypass == worker->bypasses[i].region && watch->events & EPOLLIN) {
            rb_bypass_watch(watch->bypass, true);
        } else {
            rb_region_unref(worker->bypasses[i].region);
            worker->bypasses[i] = worker->bypasses[--worker->bypass_count];
        }
    }
}

/* These three need no lock, and add to the events. */

static void poll_bypasses(struct rb_worker *worker)
{
    for (size_t i = 0; i < worker->bypass_count; i++)
        if (rb_bypass_has_news(worker->bypasses[i].region))
            worker->events[worker->event_count++] =
                (struct epoll_event){.events = EPOLLIN, .data.fd = worker->bypasses[i].fd};
}

static void leave_bypasses(struct rb_worker *worker)
{
    for (size_t i = 0; i < worker->bypass_count; i++)
        rb_bypass_watch(worker->bypasses[i].region, false);
    poll_bypasses(worker);
    while (worker->bypass_count)
        rb_region_unref(worker->bypasses[--worker->bypass_count].region);
}

static void poll_descriptors(struct rb_worker *worker, int timeout)
{
    int count =
        epoll_wait(worker->epoll, worker->events + worker->event_count, MAX_EVENTS, timeout);
    worker->event_count += count < 0 ? 0 : count;
}

static int look(void *subject, bool sleep)
{
    struct rb_worker *worker = subject;
    bool has_bypasses = worker->bypass_count;
    (sleep ? leave_bypasses : poll_bypasses)(worker);
    if (sleep || !has_bypasses || ++worker->looks % RB_LOOKS_PER_POLL == 0)
        poll_descriptors(worker, sleep && !worker->event_count ? -1 : 0);
    return worker->event_count;
}

static void take_turn(struct rb_worker *worker)
{
    bool due = rb_worker_is_behind(worker);
    if (!due)
        set_alarm(worker, next_deadline(worker));
    watch_bypasses(worker);
    worker->polling = !due;
    worker->event_count = 0;
    rb_unlock();
    if (due)
        look(worker, false);
    else
        rb_spin_then_sleep(&worker->spin, look, worker);
    rb_lock();
    worker->polling = false;

    for (int i = 0; i < worker->event_count; i++) {
        struct rb_watch *watch = watch_of(worker, worker->events[i].data.fd);
        if (watch && watch->bypass)
            add_bypass(worker, watch);
        if (watch)
            watch->ready(watch, worker->events[i].events);
    }
    rb_tasks_run();

    uint64_t now = rb_now();
    if (worker->alarm_at <= now)
        worker->alarm_at = RB_NEVER;
    while (next_deadline(worker) <= now) {
        struct rb_timer *timer = timer_at(worker, 1);
        rb_timer_cancel(timer);
        timer->expired(timer);
        if (rb_turns_are_short() && rb_now() > now + TIMERS_IN_SHORT_TURN)
            break;
    }
    rb_tasks_run();
}

static void destroy(struct rb_worker *worker)
{
    *worker->slot = NULL;
    while (worker->bypass_count)
        rb_region_unref(worker->bypasses[--worker->bypass_count].region);
    rb_fd_close(&worker->epoll);
    rb_fd_close(&worker->alarm);
    rb_fifo_free(&worker->timers);
    rb_map_free(&worker->watches);
    free(worker);
}

static void (*at_end)(void);

void rb_workers_at_end(void (*last)(void))
{
    rb_lock();
    at_end = last;
    rb_unlock();
}

static void *work(void *argument)
{
    struct rb_worker *worker = argument;
    pthread_setname_np(pthread_self(), "rb-worker");
    rb_lock();
    while (worker->users)
        take_turn(worker);
    destroy(worker);
    if (at_end)
        at_end();
    rb_unlock();
    return NULL;
}

/* Pins to the `index`th of the processors that the process may use, counting round. The calling
 * thread may be a pinned worker itself. */
static void pin(pthread_attr_t *attributes, uint32_t index)
{
    cpu_set_t allowed, one;
    if (sched_getaffinity(getpid(), sizeof allowed, &allowed) < 0)
        return;
    index %= (uint32_t)CPU_COUNT(&allowed);
    CPU_ZERO(&one);
    for (int cpu = 0; !CPU_COUNT(&one); cpu++)
        if (CPU_ISSET(cpu, &allowed) && !index--)
            CPU_SET(cpu, &one);
    pthread_attr_setaffinity_np(attributes, sizeof one, &one);
}

static bool start_thread(struct rb_worker *worker, bool pinned, uint32_t index)
{
    pthread_t thread;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    if (pinned)
        pin(&attributes, index);
    bool started = rb_thread_start(&thread, &attributes, work, worker);
    pthread_attr_destroy(&attributes);
    return started;
}

static bool start(bool pinned, uint32_t index)
{
    struct rb_worker *worker = rb_alloc(sizeof *worker);
    worker->slot = &reactor.workers[pinned][index];
    *worker->slot = worker;
    worker->alarm_at = RB_NEVER;
    worker->epoll = rb_fd_adopt(epoll_create1(EPOLL_CLOEXEC));
    worker->alarm = rb_fd_adopt(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    /* Edge-triggered, so the alarm is never read: setting it again clears it. */
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.fd = worker->alarm};
    if (worker->epoll >= 0 && worker->alarm >= 0 &&
        epoll_ctl(worker->epoll, EPOLL_CTL_ADD, worker->alarm, &event) == 0 &&
        start_thread(worker, pinned, index))
        return true;
    rb_fail(RB_SYSTEM, "cannot start a worker thread: %m; check `ulimit -n` and `ulimit -u`");
    destroy(worker);
    return false;
}

static size_t users_of(const struct rb_worker *worker)
{
    return worker ? worker->users : 0;
}

struct rb_worker *rb_worker_acquire(struct rb_worker_options options)
{
    if (reactor.generation != rb_generation) {
        memset(&reactor, 0, sizeof reactor);
        reactor.generation = rb_generation;
    }
    struct rb_worker **workers = reactor.workers[options.pinned];
    uint32_t best = 0;
    for (uint32_t i = 1; i < rb_min(options.count, RB_MAX_WORKERS); i++)
        if (users_of(workers[i]) < users_of(workers[best]))
            best = i;
    if (!workers[best] && !start(options.pinned, best))
        return NULL;
    workers[best]->users++;
    return workers[best];
}

void rb_worker_share(struct rb_worker *worker)
{
    worker->users++;
}

void rb_worker_release(struct rb_worker *worker)
{
    if (!--worker->users && worker->polling)
        set_alarm(worker, 0);
}
