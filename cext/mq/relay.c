#include "mq/relay.h"

#include <inttypes.h>
#include <stdlib.h>

static void stop(struct rb_relay *relay)
{
    if (relay->input)
        rb_input_cancel(relay->input);
    if (relay->subscription)
        rb_subscription_finish(relay->subscription, RB_END_PRODUCER_CLOSED, 0);
    relay->input = NULL;
    relay->subscription = NULL;
}

/* ---- From upstream ---- */

static void on_arrived(void *owner)
{
    struct rb_relay *relay = owner;
    struct rb_ring *ring = relay->input->ring;
    uint64_t start = relay->passed, head = rb_ring_head(ring);
    if (head == start)
        return;
    struct rb_range range = {rb_hold_create(ring, start), start, head - start};
    rb_subscription_push(relay->subscription, range);
    rb_hold_unref(range.hold);
    relay->passed = head;
    rb_link_send(&relay->subscription->conn->link);
}

static void on_changed(void *owner)
{
    struct rb_relay *relay = owner;
    rb_subscription_ask(relay->subscription, relay->input->asked);
}

/* The subscription stays, since a client connects again only when its connection ends. */
static void on_input_ended(void *owner, enum rb_status status)
{
    struct rb_relay *relay = owner;
    relay->input = NULL;
    relay->subscription->ops = NULL;
    relay->subscription = NULL;
    if (rb_link_is_over(&relay->upstream->link))
        return;
    if (!status)
        rb_fail(RB_LOST, "%s closed the stream", relay->upstream->link.peer);
    rb_link_reject(&relay->upstream->link);
}

static const struct rb_input_ops input_ops = {on_arrived, on_changed, on_input_ended};

/* ---- From the client ---- */

/* At once, so that no request that the client makes later can overtake it. */
static void pass_want(struct rb_relay *relay, struct rb_want *want)
{
    struct rb_link *link = &relay->upstream->link;
    if (rb_link_is_clogged(link)) {
        want->fault = "cannot be passed on, because the log's leader takes nothing in";
        return;
    }
    uint8_t body[RB_MAX_BODY];
    memcpy(body, &want->body, sizeof want->body);
    memcpy(body + sizeof want->body, want->more, want->more_size);
    uint16_t size = (uint16_t)(sizeof want->body + want->more_size);
    struct rb_frame frame = {RB_FRAME_WANT, want->flags, size, relay->input->bid, want->received};
    rb_link_put(link, frame, body);
}

static void on_reported(void *owner)
{
    struct rb_relay *relay = owner;
    struct rb_subscription *subscription = relay->subscription;
    if (subscription->want.more) {
        pass_want(relay, &subscription->want);
        return;
    }
    rb_ring_release(relay->input->ring, subscription->credit.consumed);
    rb_input_report(relay->input);
}

static void on_subscription_ended(void *owner, struct rb_subscription *subscription)
{
    (void)subscription;
    struct rb_relay *relay = owner;
    relay->subscription = NULL;
    stop(relay);
}

static const struct rb_subscription_ops subscription_ops = {NULL, on_reported,
                                                            on_subscription_ended};

/* A hello does not say whether the client is to be relayed, so it may have an outlet already. */
static void take_over(struct rb_subscription *subscription, struct rb_relay *relay)
{
    const struct rb_subscription_ops *former = subscription->ops;
    if (!former) {
        rb_subscription_adopt(subscription, &subscription_ops, relay);
        return;
    }
    former->ended(subscription->owner, subscription);
    subscription->ops = &subscription_ops;
    subscription->owner = relay;
}

enum rb_status rb_relay_create(struct rb_conn *client, struct rb_conn *upstream, uint32_t bid,
                               struct rb_relay **result)
{
    rb_lock();
    struct rb_subscription *subscription = rb_map_get(&client->subscriptions, bid);
    if (!subscription || !subscription->stream || subscription->finishing || subscription->queued)
        return rb_leave(
            rb_fail(RB_LOST, "%s has no unused stream %" PRIu32, client->link.peer, bid));
    struct rb_relay *relay = rb_alloc(sizeof *relay);
    struct rb_input_terms terms = {.size = subscription->size, .mode = RB_INPUT_STREAM};
    enum rb_status status = rb_input_open(upstream, bid, terms, &input_ops, relay, &relay->input);
    if (status) {
        free(relay);
        return rb_leave(status);
    }
    relay->upstream = upstream;
    upstream->link.references++;
    relay->subscription = subscription;
    take_over(subscription, *result = relay);
    return rb_leave(RB_OK);
}

void rb_relay_destroy(struct rb_relay *relay)
{
    rb_lock();
    rb_fail(RB_LOST, "the broker in between has stopped relaying");
    rb_link_reject(&relay->upstream->link);
    stop(relay);
    rb_link_unref(&relay->upstream->link);
    rb_leave(RB_OK);
    free(relay);
}

enum rb_status rb_log_check_span(const struct rb_log *log, struct rb_span span)
{
    rb_lock();
    return rb_leave(rb_span_check(log, span));
}
