#include "buffer/subscription.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"

#define EACH_SUBSCRIPTION(subscription, conn)                                                      \
    struct rb_subscription *subscription;                                                          \
    for (size_t cursor = 0; (subscription = rb_map_next(&(conn)->subscriptions, &cursor));)

void rb_subscription_put(struct rb_subscription *subscription, enum rb_frame_type type,
                         uint64_t value)
{
    struct rb_frame frame = {.type = type, .bid = subscription->bid, .value = value};
    if (!subscription->finished)
        rb_link_put(&subscription->conn->link, frame, NULL);
}

void rb_subscription_note_progress(struct rb_subscription *subscription)
{
    struct rb_conn *conn = subscription->conn;
    if (subscription->finishing && !subscription->finished &&
        !rb_subscription_backlog(subscription)) {
        subscription->finished = true;
        rb_link_put(&conn->link, subscription->end, NULL);
    }
    if (subscription->flush_to && subscription->dequeued >= subscription->flush_to) {
        subscription->flush_to = 0;
        conn->unflushed--;
        rb_conn_continue_flush(conn);
    }
}

void rb_subscription_adopt(struct rb_subscription *subscription,
                           const struct rb_subscription_ops *ops, void *owner)
{
    subscription->ops = ops;
    subscription->owner = owner;
    subscription->adopted = true;
    rb_subscription_put(subscription, RB_FRAME_SUBSCRIBED, 0);
}

void rb_subscription_make_lossy(struct rb_subscription *subscription)
{
    subscription->lossy = subscription->widening = true;
    rb_subscription_put(subscription, RB_FRAME_LOSSY, 0);
}

void rb_subscription_ask(struct rb_subscription *subscription, uint64_t position)
{
    uint64_t consumed = subscription->credit.consumed;
    /* The receiver remembers one question, so an earlier position that is open stands. */
    if (position <= consumed || (subscription->asked > consumed && subscription->asked <= position))
        return;
    subscription->asked = position;
    rb_subscription_put(subscription, RB_FRAME_ASK, position);
}

void rb_subscription_poll(struct rb_subscription *subscription, uint64_t position)
{
    if (position <= subscription->poll_to)
        return;
    subscription->poll_to = position;
    rb_subscription_mark_ready(subscription);
    rb_link_send(&subscription->conn->link);
}

void rb_subscription_finish(struct rb_subscription *subscription, enum rb_end_reason reason,
                            uint64_t value)
{
    subscription->ops = NULL;
    rb_list_remove(&subscription->owner_node);
    if (!subscription->finishing)
        subscription->end = (struct rb_frame){
            .type = RB_FRAME_END, .flags = reason, .bid = subscription->bid, .value = value};
    subscription->finishing = true;
    rb_subscription_note_progress(subscription);
}

/* Ends it at once, and tells the producer. */
static void cut_off(struct rb_subscription *subscription, enum rb_end_reason reason)
{
    const struct rb_subscription_ops *ops = subscription->ops;
    rb_subscription_empty(subscription);
    rb_subscription_finish(subscription, reason, 0);
    if (ops)
        ops->ended(subscription->owner, subscription);
}

static void destroy(struct rb_subscription *subscription)
{
    cut_off(subscription, RB_END_UNSUBSCRIBED);
    rb_lending_end(subscription);
    rb_list_remove(&subscription->ready);
    rb_timer_cancel(&subscription->ask_timer);
    rb_region_unref(subscription->remote.region);
    rb_fifo_free(&subscription->ranges);
    free(subscription->fault);
    free(subscription);
}

void rb_subscription_skip(struct rb_subscription *subscription, uint64_t messages)
{
    subscription->skipped += messages;
    rb_subscription_mark_ready(subscription);
    rb_link_send(&subscription->conn->link);
}

void rb_subscription_abandon(struct rb_subscription *subscription, enum rb_end_reason reason)
{
    cut_off(subscription, reason);
    rb_subscriptions_copy_batch(subscription->conn);
}

static void resume(struct rb_subscription *subscription)
{
    if (!rb_subscription_backlog(subscription))
        return;
    rb_subscription_mark_ready(subscription);
    rb_link_send(&subscription->conn->link);
}

/* ---- Frames ---- */

static enum rb_status attach(struct rb_subscription *subscription, const struct rb_frame *frame,
                             const uint8_t *body)
{
    struct rb_link *link = &subscription->conn->link;
    const struct rb_transport *transport = link->endpoint.transport;
    rb_region_unref(subscription->remote.region);
    subscription->remote.region = NULL;
    subscription->credit.capacity = frame->value;
    if (!transport->attach)
        return RB_OK;
    return transport->attach(link, frame->value, body, frame->body_size, &subscription->remote);
}

static enum rb_status on_subscribe(struct rb_conn *conn, const struct rb_frame *frame,
                                   const uint8_t *body)
{
    bool may_borrow = frame->flags & RB_SUBSCRIBE_STREAM && conn->link.version >= 2 &&
                      conn->link.endpoint.transport->enclose;
    if (frame->flags & ~(RB_SUBSCRIBE_STREAM | (may_borrow ? RB_SUBSCRIBE_BORROWS : 0)))
        return rb_fail(RB_LOST, "SUBSCRIBE has the flags %u", frame->flags);
    if (!frame->value || frame->value > RB_MAX_BUFFER_SIZE)
        return rb_fail(RB_LOST, "SUBSCRIBE names a buffer of %" PRIu64 " bytes", frame->value);
    if (conn->subscriptions.count == conn->link.options.most_subscriptions)
        return rb_fail(RB_LOST, "more than %zu subscriptions", conn->subscriptions.count);
    struct rb_subscription *subscription = rb_alloc(sizeof *subscription);
    subscription->conn = conn;
    rb_subscription_init_queue(subscription);
    subscription->lending.is_welcome = frame->flags & RB_SUBSCRIBE_BORROWS;
    subscription->bid = frame->bid;
    subscription->stream = frame->flags & RB_SUBSCRIBE_STREAM;
    subscription->size = frame->value;
    rb_map_put(&conn->subscriptions, frame->bid, subscription);
    if (attach(subscription, frame, body))
        return RB_LOST;
    if (conn->ends[RB_END_OUT].detached)
        rb_subscription_finish(subscription, RB_END_PRODUCER_CLOSED, 0);
    else if (conn->subscribed)
        conn->subscribed(conn->producer, subscription);
    return RB_OK;
}

static enum rb_status on_widened(struct rb_subscription *subscription, const struct rb_frame *frame,
                                 const uint8_t *body)
{
    if (!subscription->widening || frame->flags != RB_SUBSCRIBE_WIDENED ||
        frame->value != 2 * subscription->size)
        return rb_fail(RB_LOST, "a second SUBSCRIBE to buffer %" PRIu32, frame->bid);
    if (attach(subscription, frame, body))
        return RB_LOST;
    subscription->widening = false;
    resume(subscription);
    return RB_OK;
}

static enum rb_status note_report(struct rb_subscription *subscription)
{
    if (subscription->ops && subscription->ops->reported)
        subscription->ops->reported(subscription->owner);
    return RB_OK;
}

static enum rb_status on_credit(struct rb_subscription *subscription, uint64_t consumed)
{
    if (!rb_credit_grant(&subscription->credit, consumed))
        return rb_fail(RB_LOST, "credit on buffer %" PRIu32 " goes back, or is for data never sent",
                       subscription->bid);
    subscription->taken = rb_max(subscription->taken, consumed);
    resume(subscription);
    return note_report(subscription);
}

static enum rb_status on_window(struct rb_subscription *subscription, const struct rb_frame *frame,
                                const uint8_t *body)
{
    struct rb_window_body window;
    /* A ring that this side writes into stays as it is, and a segment has to fit whole. */
    bool carries_data = subscription->conn->link.endpoint.transport->carries_data;
    uint64_t least = subscription->stream ? 1 : subscription->size;
    uint64_t most = carries_data ? RB_MAX_BUFFER_SIZE : subscription->size;
    if (frame->body_size != sizeof window || frame->value < least || frame->value > most)
        return rb_fail(RB_LOST, "WINDOW is malformed, or has a size that buffer %" PRIu32 " cannot",
                       subscription->bid);
    memcpy(&window, body, sizeof window);
    subscription->credit.capacity = frame->value;
    subscription->round_trip = rb_min(window.round_trip, RB_SECOND);
    rb_subscription_put(subscription, RB_FRAME_ECHO, window.stamp);
    resume(subscription);
    return note_report(subscription);
}

static enum rb_status on_taken(struct rb_subscription *subscription, uint64_t taken)
{
    if (taken > subscription->credit.sent)
        return rb_fail(RB_LOST, "TAKEN on buffer %" PRIu32 " is for data never sent",
                       subscription->bid);
    subscription->taken = rb_max(subscription->taken, taken);
    return note_report(subscription);
}

static enum rb_status on_want(struct rb_subscription *subscription, const struct rb_frame *frame,
                              const uint8_t *body)
{
    struct rb_want *want = &subscription->want;
    if (frame->body_size < sizeof want->body)
        return rb_fail(RB_LOST, "WANT has a body of %u bytes", frame->body_size);
    memcpy(&want->body, body, sizeof want->body);
    want->received = frame->value;
    want->flags = frame->flags;
    want->serial++;
    want->more = body + sizeof want->body;
    want->more_size = frame->body_size - sizeof want->body;
    note_report(subscription);
    want->more = NULL;
    return want->fault ? rb_fail(RB_LOST, "an answer %s", want->fault) : RB_OK;
}

static enum rb_status on_fault(struct rb_subscription *subscription, const uint8_t *body,
                               size_t size)
{
    free(subscription->fault);
    rb_fail_quoting(RB_HELD_BACK, body, size);
    subscription->fault = size ? rb_strdup(rb_failure()) : NULL;
    return note_report(subscription);
}

enum rb_status rb_subscriptions_on_frame(struct rb_conn *conn, const struct rb_frame *frame,
                                         const uint8_t *body)
{
    struct rb_subscription *subscription = rb_map_get(&conn->subscriptions, frame->bid);
    if (frame->type == RB_FRAME_SUBSCRIBE)
        return subscription ? on_widened(subscription, frame, body)
                            : on_subscribe(conn, frame, body);
    if (!subscription)
        return rb_fail(RB_LOST, "a frame names the unknown buffer %" PRIu32, frame->bid);
    if (frame->type == RB_FRAME_CREDIT)
        return on_credit(subscription, frame->value);
    if (frame->type == RB_FRAME_TAKEN)
        return on_taken(subscription, frame->value);
    if (frame->type == RB_FRAME_WANT)
        return on_want(subscription, frame, body);
    if (frame->type == RB_FRAME_WINDOW)
        return on_window(subscription, frame, body);
    if (frame->type == RB_FRAME_MAPPED)
        resume(subscription);
    if (frame->type >= RB_FRAME_RETURN)
        return rb_lending_on_frame(subscription, frame, body);
    if (frame->type == RB_FRAME_FAULT)
        return on_fault(subscription, body, frame->body_size);
    rb_map_remove(&conn->subscriptions, frame->bid);
    destroy(subscription);
    return RB_OK;
}

/* ---- All of a connection's ---- */

uint64_t rb_subscriptions_backlog(const struct rb_conn *conn)
{
    uint64_t total = 0;
    EACH_SUBSCRIPTION (subscription, conn)
        total += rb_subscription_backlog(subscription);
    return total;
}

void rb_subscriptions_mark_flush(struct rb_conn *conn)
{
    EACH_SUBSCRIPTION (subscription, conn) {
        if (subscription->ops && subscription->ops->refill)
            subscription->ops->refill(subscription->owner);
        if (!rb_subscription_backlog(subscription))
            continue;
        conn->unflushed += !subscription->flush_to;
        subscription->flush_to = subscription->queued;
    }
}

void rb_subscriptions_dismiss(struct rb_conn *conn)
{
    rb_list_remove(&conn->producer_node);
    conn->subscribed = NULL;
    EACH_SUBSCRIPTION (subscription, conn)
        cut_off(subscription, RB_END_PRODUCER_CLOSED);
}

void rb_subscriptions_close(struct rb_conn *conn)
{
    EACH_SUBSCRIPTION (subscription, conn)
        destroy(subscription);
    rb_map_free(&conn->subscriptions);
}
