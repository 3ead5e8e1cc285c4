#include "buffer/out.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"

/* With flow control off, a claim waits only for a send that is in progress. It looks again this
 * often, and goes on past its deadline for this long. */
#define SHED_INTERVAL RB_MILLISECOND
#define SHED_PATIENCE (100 * RB_MILLISECOND)

struct loss {
    char text[RB_TEXT_MAX];
};

static struct rb_subscription *subscription_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_subscription, owner_node);
}

static struct rb_out_buffer *find_or_add(struct rb_out *out, uint32_t bid)
{
    struct rb_out_buffer *buffer = rb_map_get(&out->buffers, bid);
    if (!buffer) {
        buffer = rb_alloc(sizeof *buffer);
        *buffer = (struct rb_out_buffer){.out = out, .bid = bid};
        rb_map_put(&out->buffers, bid, buffer);
    }
    return buffer;
}

static enum rb_status check_open(const struct rb_out *out)
{
    return out->closed ? rb_fail(RB_CLOSED, "the ROut is closed") : RB_OK;
}

static enum rb_status find_created(struct rb_out *out, uint32_t bid, struct rb_out_buffer **buffer)
{
    *buffer = rb_map_get(&out->buffers, bid);
    if (out->closed || (*buffer && (*buffer)->created))
        return check_open(out);
    return rb_fail(RB_MISUSE, "there is no buffer %" PRIu32 "; call create_buffer first", bid);
}

/* Has the program hear rb_failure(). */
static void note_loss(struct rb_out *out)
{
    strcpy(RB_PUSH(&out->losses, struct loss)->text, rb_failure());
    rb_notice_post(&out->notice);
}

static void cut_off(struct rb_out_buffer *buffer)
{
    RB_EACH (node, &buffer->subscriptions)
        subscription_at(node)->cut_off = true;
}

static void unfeed(struct rb_feed *feed)
{
    struct rb_out *out = feed->buffer->out;
    rb_list_remove(&feed->node);
    feed->buffer = NULL;
    out->feeds--;
    rb_notice_post(&out->notice);
}

static void dismantle(struct rb_out_buffer *buffer, enum rb_end_reason reason)
{
    RB_EACH (node, &buffer->subscriptions) {
        if (subscription_at(node)->cut_off)
            rb_subscription_finish(subscription_at(node), RB_END_STALLED, RB_END_CUT_OFF);
        else
            rb_subscription_finish(subscription_at(node), reason, 0);
    }
    RB_EACH (node, &buffer->feeds)
        unfeed(RB_CONTAINER(node, struct rb_feed, node));
    rb_signal_wake(&buffer->out->signal);
    /* What is queued is still reported as it leaves, by a ring that the list keeps in sight. */
    if (buffer->ring)
        *RB_PUSH(&buffer->out->draining, struct rb_ring *) = buffer->ring;
    free(buffer);
}

/* Lets go of the rings of closed buffers: those that have drained, or all. */
static void sweep(struct rb_out *out, bool all)
{
    struct rb_ring **rings = RB_ITEMS(&out->draining, struct rb_ring *);
    size_t count = RB_COUNT(&out->draining, struct rb_ring *), kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (all || !rings[i]->holds.first)
            rb_ring_disown(&rings[i]);
        else
            rings[kept++] = rings[i];
    }
    out->draining.end -= (count - kept) * sizeof *rings;
}

static void close_buffer(struct rb_out_buffer *buffer)
{
    struct rb_out *out = buffer->out;
    rb_map_remove(&out->buffers, buffer->bid);
    dismantle(buffer, RB_END_BUFFER_CLOSED);
    sweep(out, false);
}

/* ---- Subscribers ---- */

static void on_ended(void *owner, struct rb_subscription *subscription)
{
    (void)subscription;
    struct rb_out_buffer *buffer = owner;
    if (!buffer->created && !buffer->subscriptions.first)
        close_buffer(buffer);
}

static const struct rb_subscription_ops subscription_ops = {.ended = on_ended};

static void on_subscribed(void *producer, struct rb_subscription *subscription)
{
    struct rb_out *out = producer;
    struct rb_out_buffer *buffer = find_or_add(out, subscription->bid);
    rb_list_append(&buffer->subscriptions, &subscription->owner_node);
    if (buffer->lossy)
        rb_subscription_make_lossy(subscription);
    rb_subscription_adopt(subscription, &subscription_ops, buffer);
    rb_signal_wake(&out->signal);
}

enum rb_status rb_out_add_conn(struct rb_out *out, struct rb_conn *conn)
{
    rb_lock();
    if (out->closed || rb_link_is_over(&conn->link))
        return rb_leave(check_open(out));
    conn->subscribed = on_subscribed;
    conn->producer = out;
    rb_list_append(&out->conns, &conn->producer_node);
    struct rb_subscription *subscription;
    for (size_t cursor = 0; (subscription = rb_map_next(&conn->subscriptions, &cursor));)
        on_subscribed(out, subscription);
    return rb_leave(RB_OK);
}

enum rb_status rb_out_await_subscribers(struct rb_out *out, uint32_t bid, size_t count,
                                        uint64_t deadline)
{
    rb_lock();
    enum rb_status status;
    do {
        struct rb_out_buffer *buffer = rb_map_get(&out->buffers, bid);
        if ((status = check_open(out)) || (buffer ? buffer->subscriptions.count : 0) >= count)
            break;
    } while (!(status = rb_signal_wait(&out->signal, deadline)));
    return rb_leave(status);
}

/* ---- Buffers ---- */

static void on_freed(void *owner)
{
    struct rb_out *out = owner;
    rb_signal_wake(&out->signal);
    if (out->reports_delivery || rb_fifo_size(&out->draining))
        rb_notice_post(&out->notice);
}

static void create(struct rb_out_buffer *buffer, bool lossy)
{
    buffer->created = true;
    buffer->lossy = lossy;
    if (lossy)
        RB_EACH (node, &buffer->subscriptions)
            rb_subscription_make_lossy(subscription_at(node));
}

enum rb_status rb_out_create_buffer(struct rb_out *out, uint32_t bid, uint64_t size, bool lossy)
{
    struct rb_ring *ring = rb_ring_create(size);
    if (!ring)
        return RB_SYSTEM;
    rb_lock();
    struct rb_out_buffer *buffer = rb_map_get(&out->buffers, bid);
    enum rb_status status = check_open(out);
    if (buffer && buffer->created)
        status = rb_fail(RB_MISUSE, "buffer %" PRIu32 " exists already; close it first", bid);
    if (status) {
        rb_ring_unref(ring);
        return rb_leave(status);
    }
    buffer = find_or_add(out, bid);
    buffer->ring = ring;
    ring->freed = on_freed;
    ring->owner = out;
    create(buffer, lossy);
    return rb_leave(RB_OK);
}

enum rb_status rb_out_close_buffer(struct rb_out *out, uint32_t bid)
{
    rb_lock();
    struct rb_out_buffer *buffer;
    enum rb_status status = find_created(out, bid, &buffer);
    if (!status)
        close_buffer(buffer);
    return rb_leave(status);
}

/* ---- Delivering ---- */

static void shed(struct rb_out_buffer *buffer, struct rb_ring *ring, uint64_t position)
{
    if (position > rb_ring_tail(ring))
        RB_EACH (node, &buffer->subscriptions)
            rb_subscription_shed(subscription_at(node), ring, position);
}

static void note_discard(struct rb_out_buffer *buffer)
{
    if (buffer->lossy || buffer->is_discarding)
        return;
    buffer->is_discarding = true;
    rb_fail(RB_LOST,
            "buffer %" PRIu32 " has no subscriber, so its segments are discarded; "
            "wait_for_subscribers waits for one",
            buffer->bid);
    note_loss(buffer->out);
}

static void distribute(struct rb_out_buffer *buffer, struct rb_ring *ring, uint64_t start,
                       uint64_t size, bool spliced)
{
    if (!buffer->subscriptions.first) {
        note_discard(buffer);
        return;
    }
    buffer->is_discarding = false;
    struct rb_range range = {rb_hold_create(ring, start), start, size};
    RB_EACH (node, &buffer->subscriptions) {
        struct rb_subscription *subscription = subscription_at(node);
        struct rb_link *link = &subscription->conn->link;
        if (size > subscription->size) {
            rb_subscription_finish(subscription, RB_END_TOO_LARGE, size);
            continue;
        }
        rb_subscription_push(subscription, range);
        /* All that one read brought is forwarded before any of it is sent: a batch already. */
        if (spliced)
            rb_link_send(link);
        else
            rb_link_offer(link, rb_subscription_backlog(subscription));
    }
    rb_hold_unref(range.hold);
}

static enum rb_status check_claim(const struct rb_out_buffer *buffer, uint64_t size,
                                  uint64_t claimant)
{
    if (!buffer->ring)
        return rb_fail(RB_MISUSE, "buffer %" PRIu32 " is fed by a splice, and has no memory",
                       buffer->bid);
    if (size > buffer->ring->capacity)
        return rb_fail(RB_TOO_LARGE,
                       "a segment of %" PRIu64 " bytes does not fit the %" PRIu64
                       " of buffer %" PRIu32 "; create it larger",
                       size, buffer->ring->capacity, buffer->bid);
    if (buffer->claimed && buffer->claimant == claimant)
        return rb_fail(RB_MISUSE,
                       "buffer %" PRIu32 " has a claimed segment; deliver or drop that one first",
                       buffer->bid);
    return RB_OK;
}

/* Yields. RB_OK: look again. */
static enum rb_status make_room(struct rb_out_buffer *buffer, uint64_t size, uint64_t deadline,
                                uint64_t *patience)
{
    struct rb_signal *signal = &buffer->out->signal;
    rb_links_end_bursts();
    if (rb_tasks_run())
        return RB_OK;
    if (!buffer->lossy || buffer->claimed)
        return rb_signal_wait(signal, deadline);

    struct rb_ring *ring = buffer->ring;
    shed(buffer, ring, rb_ring_head(ring) + size - ring->capacity);
    if (rb_ring_room(ring) >= size)
        return RB_OK;
    uint64_t now = rb_now();
    *patience = *patience ? *patience : now + SHED_PATIENCE;
    if (deadline == RB_PARK || now >= rb_max(deadline, *patience))
        return rb_signal_wait(signal, 0); /* It does not park: only time can help here. */
    rb_signal_wait(signal, now + SHED_INTERVAL);
    return RB_OK;
}

enum rb_status rb_out_claim(struct rb_out *out, uint32_t bid, uint64_t size, uint64_t claimant,
                            uint64_t deadline, struct rb_ring **ring)
{
    rb_lock();
    struct rb_out_buffer *buffer;
    enum rb_status status;
    uint64_t patience = 0;
    while (!(status = find_created(out, bid, &buffer)) &&
           !(status = check_claim(buffer, size, claimant))) {
        if (!buffer->claimed && rb_ring_room(buffer->ring) >= size) {
            buffer->claimed = true;
            buffer->claimant = claimant;
            *ring = rb_ring_ref(buffer->ring);
            break;
        }
        if ((status = make_room(buffer, size, deadline, &patience)))
            break;
    }
    return rb_leave(status);
}

enum rb_status rb_out_deliver(struct rb_out *out, uint32_t bid, struct rb_ring *ring, uint64_t size)
{
    rb_lock();
    struct rb_out_buffer *buffer = rb_map_get(&out->buffers, bid);
    if (!buffer || buffer->ring != ring)
        return rb_leave(rb_fail(RB_CLOSED, "buffer %" PRIu32 " is closed", bid));
    buffer->claimed = false;
    rb_signal_wake(&out->signal);
    if (size) {
        uint64_t start = rb_ring_head(ring);
        rb_ring_advance(ring, size);
        distribute(buffer, ring, start, size, false);
        rb_ring_release(ring, start + size);
    }
    return rb_leave(RB_OK);
}

void rb_out_report_delivery(struct rb_out *out)
{
    rb_lock();
    out->reports_delivery = true;
    rb_unlock();
}

/* ---- Splices ---- */

enum rb_status rb_out_add_feed(struct rb_out *out, uint32_t bid, bool lossy, struct rb_feed *feed)
{
    if (out->closed)
        return check_open(out);
    feed->buffer = find_or_add(out, bid);
    if (!feed->buffer->created)
        create(feed->buffer, lossy);
    rb_list_append(&feed->buffer->feeds, &feed->node);
    out->feeds++;
    return RB_OK;
}

void rb_out_cut_feed(struct rb_feed *feed)
{
    if (feed->buffer)
        cut_off(feed->buffer);
}

void rb_out_remove_feed(struct rb_feed *feed, const char *fault)
{
    struct rb_out_buffer *buffer = feed->buffer;
    if (!buffer)
        return;
    unfeed(feed);
    if (fault) {
        rb_fail(RB_LOST, "a splice into buffer %" PRIu32 " has ended: %s", buffer->bid, fault);
        note_loss(buffer->out);
    }
    if (!buffer->feeds.first)
        close_buffer(buffer);
}

void rb_out_relieve(struct rb_feed *feed, struct rb_ring *ring, uint64_t position)
{
    if (!feed->buffer->lossy || position <= rb_ring_tail(ring))
        return;
    /* A subscriber that keeps up is only waiting for this thread to send. */
    RB_EACH (node, &feed->buffer->subscriptions)
        if (rb_subscription_is_stuck(subscription_at(node)))
            rb_subscription_shed(subscription_at(node), ring, position);
}

void rb_out_forward(struct rb_feed *feed, struct rb_ring *ring, uint64_t start, uint64_t size)
{
    /* A subscriber that falls half a ring behind would otherwise hold up the source. */
    if (start > ring->capacity / 2)
        rb_out_relieve(feed, ring, start - ring->capacity / 2);
    distribute(feed->buffer, ring, start, size, true);
}

enum rb_status rb_out_tidy(struct rb_out *out, size_t *feeds)
{
    rb_lock();
    *feeds = out->feeds;
    sweep(out, false);
    if (!rb_fifo_size(&out->losses))
        return rb_leave(RB_OK);
    rb_fail(RB_LOST, "%s", RB_ITEMS(&out->losses, struct loss)->text);
    rb_fifo_drop(&out->losses, sizeof(struct loss));
    return rb_leave(RB_LOST);
}

/* ---- Life ---- */

struct rb_out *rb_out_create(void)
{
    return rb_alloc(sizeof(struct rb_out));
}

void rb_out_close(struct rb_out *out)
{
    rb_lock();
    out->closed = true;
    for (struct rb_node *node; (node = rb_list_pop(&out->conns));)
        RB_CONTAINER(node, struct rb_conn, producer_node)->subscribed = NULL;
    struct rb_out_buffer *buffer;
    for (size_t cursor = 0; (buffer = rb_map_next(&out->buffers, &cursor));) {
        if (buffer->feeds.first)
            cut_off(buffer);
        dismantle(buffer, RB_END_PRODUCER_CLOSED);
    }
    rb_map_free(&out->buffers);
    sweep(out, true);
    rb_fifo_free(&out->draining);
    rb_notice_unbind(&out->notice);
    rb_signal_wake(&out->signal);
    rb_leave(RB_OK);
}

void rb_out_destroy(struct rb_out *out)
{
    rb_out_close(out);
    rb_fifo_free(&out->losses);
    free(out);
}
