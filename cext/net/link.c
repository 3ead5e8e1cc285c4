#include "net/link.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/process.h"

/* How long a goodbye may take. The peer hangs up on it; to hang up first could reset it away. */
#define PARTING_TIME RB_SECOND

static struct {
    uint32_t generation;
    struct rb_list links;
    size_t descriptors;
} rejected;

size_t rb_link_spare_descriptors(void)
{
    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    return rb_max(4, rb_min(2048, descriptors.rlim_cur / 8));
}

static void note_rejected(struct rb_link *link)
{
    if (rejected.generation != rb_generation) {
        memset(&rejected, 0, sizeof rejected);
        rejected.generation = rb_generation;
    }
    rb_list_append(&rejected.links, &link->rejected);
    rejected.descriptors += rb_endpoint_descriptors(&link->endpoint);
    while (rejected.descriptors > rb_link_spare_descriptors()) {
        struct rb_link *oldest =
            RB_CONTAINER(rb_list_pop(&rejected.links), struct rb_link, rejected);
        rejected.descriptors -= rb_endpoint_descriptors(&oldest->endpoint);
        /* By its worker, since the caller may be in the middle of a walk over links. */
        rb_timer_set(&oldest->pulse, 0);
    }
}

void rb_link_unref(struct rb_link *link)
{
    if (--link->references)
        return;
    free(link->reason);
    free(link->credentials);
    link->ops->destroy(link);
}

void rb_endpoint_discard(struct rb_endpoint *endpoint)
{
    rb_lock();
    endpoint->transport->close(endpoint);
    rb_unlock();
}

enum rb_status rb_link_check(const struct rb_link *link)
{
    return link->verdict ? rb_fail(link->verdict, "%s", link->reason) : RB_OK;
}

static void tell_greeter(struct rb_link *link)
{
    void (*greeted)(struct rb_link *, void *) = link->greeted;
    link->greeted = NULL;
    if (greeted)
        greeted(link, link->greeter);
}

/* Makes the link over for its user, with rb_failure() as the cause. */
static void conclude(struct rb_link *link, enum rb_status verdict, enum rb_link_state state)
{
    if (verdict == RB_LOST && link->peer[0])
        rb_fail(verdict, "%s %s: %s",
                link->state == RB_LINK_GREETING ? "no handshake with" : "lost the connection to",
                link->peer, rb_failure());
    link->state = state;
    link->verdict = verdict;
    link->reason = rb_strdup(rb_failure());
    link->landing.left = 0;
    rb_list_remove(&link->paced);
    link->ops->closed(link);
    tell_greeter(link);
    rb_link_wake(link);
}

static void tear_down(struct rb_link *link)
{
    link->state = RB_LINK_GONE;
    if (link->rejected.list)
        rejected.descriptors -= rb_endpoint_descriptors(&link->endpoint);
    rb_list_remove(&link->rejected);
    /* First, so that no device reads the batch's pieces once they are let go. */
    link->endpoint.transport->close(&link->endpoint);
    link->watch.bypass = NULL;
    rb_link_drop_batch(link);
    rb_task_cancel(&link->send_task);
    if (link->watch.worker) {
        rb_timer_cancel(&link->pulse);
        rb_timer_cancel(&link->send_timer);
        rb_timer_cancel(&link->pace_timer);
        rb_timer_cancel(&link->lend_timer);
        rb_timer_cancel(&link->poll_timer);
        rb_worker_release(link->watch.worker);
    }
    rb_fd_close(&link->wake_fd);
    rb_fifo_free(&link->frames);
    rb_fifo_free(&link->partial);
    rb_fifo_free(&link->batch.frames);
    rb_fifo_free(&link->batch.transfers);
    rb_fifo_free(&link->batch.pieces);
    if (link->ops->gone)
        link->ops->gone(link);
    rb_link_wake(link);
    rb_link_unref(link); /* the one that it holds while it has a descriptor */
}

/* Brings the watch into line with the state, and tears down an ended link once it is unused. */
void rb_link_settle(struct rb_link *link)
{
    if (link->state < RB_LINK_ENDED) {
        /* Where only reading can unblock a send, the link cannot lie with an absent borrower. */
        bool by_reading = link->endpoint.transport->unblocks_itself;
        if (link->blocked && by_reading && !link->borrowed)
            link->lent = false;
        uint32_t events = (link->lent || link->deaf ? 0 : EPOLLIN) |
                          (link->blocked && !by_reading ? EPOLLOUT : 0);
        if (rb_watch_set(&link->watch, events))
            rb_link_end(link, RB_LOST);
    } else if (link->state == RB_LINK_ENDED) {
        rb_watch_set(&link->watch, 0);
        if (!link->reading && !link->sending)
            tear_down(link);
    }
}

void rb_link_end(struct rb_link *link, enum rb_status verdict)
{
    if (link->state >= RB_LINK_ENDED)
        return;
    link->references++;
    if (!link->verdict)
        conclude(link, verdict, RB_LINK_ENDED);
    if (link->state < RB_LINK_ENDED)
        link->state = RB_LINK_ENDED;
    rb_link_wake(link);
    rb_link_settle(link);
    rb_link_unref(link);
}

static void part(struct rb_link *link, enum rb_status verdict)
{
    if (link->ops->protocol->say_goodbye)
        link->ops->protocol->say_goodbye(link, verdict == RB_LOST);
    conclude(link, verdict, RB_LINK_PARTING);
    rb_link_send(link);
    rb_timer_set(&link->pulse, rb_now() + PARTING_TIME);
    if (verdict == RB_LOST)
        note_rejected(link);
}

void rb_link_close(struct rb_link *link)
{
    if (!rb_link_is_over(link))
        part(link, rb_fail(RB_CLOSED, "the connection to %s is closed", link->peer));
}

void rb_link_reject(struct rb_link *link)
{
    if (!rb_link_is_over(link))
        part(link, RB_LOST);
}

static void on_pulse(struct rb_timer *timer)
{
    struct rb_link *link = RB_CONTAINER(timer, struct rb_link, pulse);
    if (rb_link_is_over(link)) {
        rb_link_end(link, link->verdict);
        return;
    }
    link->references++;
    link->ops->protocol->pulse(link, true);
    rb_link_unref(link);
}

void rb_link_opened(struct rb_link *link)
{
    link->state = RB_LINK_OPEN;
    link->was_open = true;
    link->last_heard = rb_now();
    link->ops->protocol->pulse(link, false);
    tell_greeter(link);
    rb_link_wake(link);
}

static void on_ready(struct rb_watch *watch, uint32_t events)
{
    struct rb_link *link = RB_CONTAINER(watch, struct rb_link, watch);
    if (events & ~(uint32_t)EPOLLIN)
        rb_link_unblock(link);
    if (events & ~(uint32_t)EPOLLOUT && !link->reading)
        rb_link_read(link);
}

static void greet(struct rb_link *link)
{
    link->ops->protocol->greet(link);
    rb_link_send(link);
}

void rb_link_greet(struct rb_link *link)
{
    if (!rb_link_is_over(link) && !link->ops->protocol->greets_in_clear)
        greet(link);
}

void rb_link_start(struct rb_link *link, const struct rb_link_ops *ops,
                   const struct rb_link_options *options, struct rb_endpoint endpoint)
{
    struct rb_worker *worker = rb_worker_acquire(options->workers);
    link->ops = ops;
    link->options = *options;
    link->endpoint = endpoint;
    link->references = 2;
    link->watch = (struct rb_watch){.worker = worker, .ready = on_ready, .fd = endpoint.fd};
    link->pulse = (struct rb_timer){.worker = worker, .expired = on_pulse};
    link->last_heard = link->last_spoke = rb_now();
    rb_link_init_sending(link);
    rb_link_init_reading(link);

    enum rb_status status = worker ? endpoint.transport->open(link) : RB_SYSTEM;
    if (status) {
        rb_link_end(link, status);
        return;
    }
    link->in_clear = ops->protocol->greets_in_clear;
    if (link->in_clear || !endpoint.transport->shakes_hands)
        greet(link);
    ops->protocol->pulse(link, false);
    rb_link_settle(link);
}
