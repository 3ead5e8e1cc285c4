/* Which thread reads a link. The worker does, until a thread that has to wait for the link borrows
 * it. The worker then leaves the descriptor alone, and takes it back once it lies unused. */
#include <poll.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "base/process.h"
#include "net/bypass.h"
#include "net/link.h"

/* How often the worker looks whether a lent link is in use: less often the longer it has been. */
#define LEAST_LEND_PERIOD RB_MILLISECOND
#define MOST_LEND_PERIOD (16 * RB_MILLISECOND)
#define LAST_READS 16
#define CATCH_UP_READS 64

void rb_link_parse(struct rb_link *link, const uint8_t *bytes, size_t size)
{
    link->heard = true;
    link->ops->protocol->parse(link, bytes, size);
}

/* Returns whether anything came of it. The caller has set `reading`. */
static bool receive(struct rb_link *link)
{
    enum rb_status status = link->endpoint.transport->receive(link);
    if (link->heard && link->state == RB_LINK_OPEN) {
        link->last_heard = rb_now();
        link->suspected = false;
    }
    link->ever_heard |= link->heard;
    link->heard = false;
    if (status > RB_AGAIN) {
        link->left_unheard = status == RB_LOST && !link->ever_heard;
        rb_link_end(link, status);
    }
    return status != RB_AGAIN;
}

static void stop_reading(struct rb_link *link)
{
    link->reading = false;
    rb_signal_wake(&link->signal);
    rb_link_settle(link);
}

void rb_link_read(struct rb_link *link)
{
    if (link->state >= RB_LINK_ENDED)
        return;
    link->references++;
    link->reading = true;
    receive(link);
    stop_reading(link);
    rb_link_unref(link);
}

static void on_poll_timer(struct rb_timer *timer)
{
    struct rb_link *link = RB_CONTAINER(timer, struct rb_link, poll_timer);
    /* A borrower polls by itself, and wants the lock more than this thread does. */
    if (link->options.busy_poll)
        rb_timer_set(timer, link->lent ? rb_now() + LEAST_LEND_PERIOD : 0);
    if (!link->reading && !link->lent)
        rb_link_read(link);
}

static void watch_bypass(const struct rb_link *link, bool watches)
{
    if (link->watch.bypass)
        rb_bypass_watch(link->watch.bypass, watches);
}

/* Returns whether something is there, of which the descriptor may not tell. */
static bool leave_bypass(const struct rb_link *link)
{
    watch_bypass(link, false);
    return link->watch.bypass && rb_bypass_has_news(link->watch.bypass);
}

/* Nobody listens for a link that is lent and lies unused, so its bypass is watched until now. */
static void take_back(struct rb_link *link)
{
    link->lent = false;
    if (leave_bypass(link))
        rb_timer_set(&link->poll_timer, 0);
    rb_link_settle(link);
}

static void on_lend_timer(struct rb_timer *timer)
{
    struct rb_link *link = RB_CONTAINER(timer, struct rb_link, lend_timer);
    if (link->borrowed_lately) {
        link->borrowed_lately = false;
        link->lend_period = rb_min(2 * link->lend_period, MOST_LEND_PERIOD);
        rb_timer_set(timer, rb_now() + link->lend_period);
    } else if (!link->borrowed) {
        link->lend_period = LEAST_LEND_PERIOD;
        take_back(link);
    } /* Else the borrower sleeps, and so does the worker. */
}

static void note_borrower(struct rb_link *link)
{
    link->lent = true;
    /* An event loop listens to a lent link too, but only to its descriptor. */
    if (!link->borrowed && !link->on_wake)
        watch_bypass(link, true);
    else if (!link->borrowed && leave_bypass(link))
        rb_link_wake(link);
    if (rb_timer_is_set(&link->lend_timer))
        link->borrowed_lately = true;
    else if (link->state < RB_LINK_ENDED)
        rb_timer_set(&link->lend_timer, rb_now() + link->lend_period);
}

struct vigil {
    struct pollfd fds[2];
    uint64_t deadline;
    const struct rb_region *bypass; /* or NULL */
    unsigned looks;
};

static int look(void *subject, bool sleep)
{
    struct vigil *vigil = subject;
    if (vigil->bypass) {
        if (sleep)
            rb_bypass_watch(vigil->bypass, false);
        if (rb_bypass_has_news(vigil->bypass))
            return 1;
        if (!sleep && ++vigil->looks % RB_LOOKS_PER_POLL)
            return 0;
    }
    bool endless = sleep && vigil->deadline == RB_NEVER;
    uint64_t left = sleep && !endless ? vigil->deadline - rb_min(vigil->deadline, rb_now()) : 0;
    struct timespec span = rb_timespec(left);
    return ppoll(vigil->fds, 2, endless ? NULL : &span, NULL);
}

/* RB_OK if the descriptor became readable or the link was woken. */
static enum rb_status sleep_on_descriptor(struct rb_link *link, uint64_t deadline)
{
    if (deadline <= rb_now())
        return RB_AGAIN;
    struct vigil vigil = {
        {{link->watch.fd, POLLIN, 0}, {link->wake_fd, POLLIN, 0}}, deadline, link->watch.bypass, 0};
    bool busy = link->options.busy_poll;
    watch_bypass(link, true);
    link->asleep = true;
    rb_unlock();
    int ready = busy ? look(&vigil, false) : rb_spin_then_sleep(&link->spin, look, &vigil);
    rb_lock();
    eventfd_t count;
    if (!link->asleep)
        eventfd_read(link->wake_fd, &count);
    link->asleep = false;
    return ready > 0 || (!ready && busy) ? RB_OK : RB_AGAIN;
}

static enum rb_status borrow(struct rb_link *link, uint64_t deadline)
{
    enum rb_status status = RB_OK;
    link->references++;
    link->reading = link->borrowed = link->lent = true;
    link->woken = false;
    rb_link_settle(link);
    if (!receive(link) && !link->woken) {
        status = sleep_on_descriptor(link, deadline);
        if (!status && link->state < RB_LINK_ENDED)
            receive(link);
    } else if (rb_now() >= deadline) {
        /* Out of time, it still takes what has come, but no flood keeps it here. */
        for (int i = 0; i < LAST_READS && !link->woken && receive(link); i++)
            continue;
        status = RB_AGAIN;
    }
    link->borrowed = false;
    note_borrower(link);
    stop_reading(link);
    rb_link_unref(link);
    return status;
}

void rb_link_catch_up(struct rb_link *link)
{
    if (!link->lent || link->reading || link->state >= RB_LINK_ENDED)
        return;
    link->references++;
    link->reading = true;
    for (int i = 0; i < CATCH_UP_READS && link->state < RB_LINK_ENDED && receive(link); i++)
        continue;
    note_borrower(link);
    stop_reading(link);
    rb_link_unref(link);
}

void rb_link_glance(struct rb_link *link)
{
    if (!link->watch.bypass || link->reading || link->state >= RB_LINK_ENDED)
        return;
    note_borrower(link);
    rb_link_read(link);
}

void rb_link_prepare_to_wait(struct rb_link *link)
{
    if (link->wake_fd < 0 && link->state < RB_LINK_ENDED)
        link->wake_fd = rb_fd_adopt(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

/* A caller that parks does not watch the descriptor, so the worker has to. */
static enum rb_status park(struct rb_link *link)
{
    if (!link->lent || link->borrowed)
        return rb_signal_wait(&link->signal, RB_PARK);
    take_back(link);
    return RB_OK;
}

enum rb_status rb_link_wait(struct rb_link *link, uint64_t deadline)
{
    if (deadline)
        rb_links_end_bursts();
    if (rb_tasks_run())
        return RB_OK;
    if (deadline == RB_PARK)
        return park(link);
    rb_link_prepare_to_wait(link);
    if (link->wake_fd < 0 || link->state >= RB_LINK_ENDED)
        return rb_signal_wait(&link->signal, deadline);
    if (!link->reading)
        return borrow(link, deadline);
    /* Whoever reads now wakes this thread after it, and the worker then stands back. */
    note_borrower(link);
    return rb_signal_wait(&link->signal, deadline);
}

void rb_link_wake(struct rb_link *link)
{
    link->woken = true;
    if (link->on_wake)
        link->on_wake(link->wake_owner);
    if (link->asleep)
        eventfd_write(link->wake_fd, 1);
    link->asleep = false;
    rb_signal_wake(&link->signal);
}

void rb_link_init_reading(struct rb_link *link)
{
    link->wake_fd = -1;
    link->lend_period = LEAST_LEND_PERIOD;
    link->lend_timer = (struct rb_timer){.worker = link->watch.worker, .expired = on_lend_timer};
    link->poll_timer = (struct rb_timer){.worker = link->watch.worker, .expired = on_poll_timer};
    if (link->options.busy_poll && link->watch.worker)
        rb_timer_set(&link->poll_timer, 0);
}
