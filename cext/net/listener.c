#include "net/listener.h"

#include <stdlib.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/process.h"

enum {
    ACCEPTS_PER_TURN = 32
};

/* Out of descriptors, the socket stays readable: without a rest the worker would spin. */
#define REST (100 * RB_MILLISECOND)

static void note_refusal(struct rb_listener *listener, const char *reason)
{
    listener->refusals++;
    strcpy(listener->last_refusal, reason);
    rb_notice_post(&listener->notice);
}

static void on_greeted(struct rb_link *link, void *greeter)
{
    struct rb_listener *listener = greeter;
    listener->handshakes--;
    rb_list_remove(&link->greeter_node);
    if (link->verdict) {
        /* That is how a health check, or a client that wonders what listens here, knocks. */
        if (!link->left_unheard)
            note_refusal(listener, link->reason);
        rb_link_unref(link);
        return;
    }
    rb_list_append(&listener->greeted, &link->greeter_node);
    rb_signal_wake(&listener->signal);
    rb_notice_post(&listener->notice);
}

static void greet(struct rb_listener *listener, struct rb_endpoint accepted)
{
    struct rb_link *link = listener->factory(&listener->options, accepted);
    listener->handshakes++;
    if (link->verdict) {
        on_greeted(link, listener);
        return;
    }
    link->greeted = on_greeted;
    link->greeter = listener;
    rb_list_append(&listener->greeting, &link->greeter_node);
}

static void end_oldest_handshake(struct rb_listener *listener)
{
    rb_link_end(RB_CONTAINER(listener->greeting.first, struct rb_link, greeter_node),
                rb_fail(RB_LOST,
                        "it was the oldest of %zu unfinished handshakes, which is too many",
                        listener->handshakes));
}

static void rest(struct rb_listener *listener)
{
    rb_watch_set(&listener->watch, 0);
    rb_timer_set(&listener->retry, rb_now() + REST);
}

static void note_outage(struct rb_listener *listener, const char *reason)
{
    if (!reason != !listener->outage[0]) {
        rb_signal_wake(&listener->signal);
        rb_notice_post(&listener->notice);
    }
    strcpy(listener->outage, reason ? reason : "");
}

static void take_connections(struct rb_listener *listener)
{
    enum rb_status status = RB_OK;
    struct rb_endpoint accepted;
    for (int i = 0; i < ACCEPTS_PER_TURN && !status; i++)
        if (!(status = listener->endpoint.transport->accept(&listener->endpoint, &accepted)))
            greet(listener, accepted);
    note_outage(listener, status == RB_CLOSED ? rb_failure() : NULL);
    if (status > RB_AGAIN && status != RB_CLOSED)
        note_refusal(listener, rb_failure());
    if (status > RB_AGAIN)
        rest(listener);
    size_t most = rb_link_spare_descriptors() / rb_endpoint_descriptors(&listener->endpoint);
    while (listener->handshakes > most)
        end_oldest_handshake(listener);
}

static void on_ready(struct rb_watch *watch, uint32_t events)
{
    (void)events;
    take_connections(RB_CONTAINER(watch, struct rb_listener, watch));
}

static void on_retry(struct rb_timer *timer)
{
    struct rb_listener *listener = RB_CONTAINER(timer, struct rb_listener, retry);
    if (rb_watch_set(&listener->watch, EPOLLIN)) {
        note_refusal(listener, rb_failure());
        rest(listener);
    } else if (listener->outage[0]) {
        take_connections(listener);
    }
}

static void stop(struct rb_listener *listener)
{
    if (listener->watch.worker) {
        rb_watch_set(&listener->watch, 0);
        rb_timer_cancel(&listener->retry);
        rb_worker_release(listener->watch.worker);
        listener->watch.worker = NULL;
    }
    if (listener->endpoint.fd >= 0)
        listener->endpoint.transport->close(&listener->endpoint);
    for (struct rb_node *node;
         (node = rb_list_pop(&listener->greeting)) || (node = rb_list_pop(&listener->greeted));) {
        struct rb_link *link = RB_CONTAINER(node, struct rb_link, greeter_node);
        link->greeted = NULL;
        rb_link_close(link);
        rb_link_unref(link);
    }
    rb_notice_unbind(&listener->notice);
    rb_signal_wake(&listener->signal);
}

enum rb_status rb_listener_create(const struct rb_link_options *options, rb_link_factory *factory,
                                  struct rb_endpoint endpoint, struct rb_listener **result)
{
    struct rb_listener *listener = *result = rb_alloc(sizeof *listener);
    listener->options = *options;
    listener->factory = factory;
    listener->endpoint = endpoint;
    rb_lock();
    struct rb_worker *worker = rb_worker_acquire(options->workers);
    listener->watch =
        (struct rb_watch){.worker = worker, .ready = on_ready, .fd = rb_fd_adopt(endpoint.fd)};
    listener->retry = (struct rb_timer){.worker = worker, .expired = on_retry};
    enum rb_status status = worker ? rb_watch_set(&listener->watch, EPOLLIN) : RB_SYSTEM;
    if (status) {
        stop(listener);
        free(listener);
        *result = NULL;
    }
    return rb_leave(status);
}

enum rb_status rb_listener_accept(struct rb_listener *listener, uint64_t deadline,
                                  struct rb_link **link)
{
    rb_lock();
    while (!listener->greeted.first) {
        if (listener->endpoint.fd < 0)
            return rb_leave(rb_fail(RB_CLOSED, "the listener is closed"));
        if (listener->outage[0])
            return rb_leave(rb_fail(RB_UNAVAILABLE, "%s", listener->outage));
        if (rb_signal_wait(&listener->signal, deadline))
            return rb_leave(RB_AGAIN);
    }
    *link = RB_CONTAINER(rb_list_pop(&listener->greeted), struct rb_link, greeter_node);
    return rb_leave(RB_OK);
}

uint64_t rb_listener_take_refusals(struct rb_listener *listener)
{
    rb_lock();
    uint64_t count = listener->refusals;
    listener->refusals = 0;
    rb_fail(RB_LOST, "%s", listener->last_refusal);
    rb_unlock();
    return count;
}

void rb_listener_close(struct rb_listener *listener)
{
    rb_lock();
    stop(listener);
    rb_leave(RB_OK);
}

void rb_listener_destroy(struct rb_listener *listener)
{
    rb_listener_close(listener);
    free(listener);
}
