/* A subscription's ranges: how they go into batches, or are given up. */
#include "buffer/subscription.h"

/* A batch stops growing here, so that other buffers, and frames, get their turn. */
#define BATCH_BYTES (UINT64_C(1) << 20)
#define BATCH_LOANS 64

/* A stream's receiver that keeps up returns a quarter of its ring sooner than this. To ask at once
 * would get back one record's worth at a time. */
#define ASK_AFTER (2 * RB_MILLISECOND)

static struct rb_range *oldest(const struct rb_subscription *subscription)
{
    return rb_fifo_size(&subscription->ranges) ? rb_fifo_front(&subscription->ranges) : NULL;
}

/* Takes `size` bytes off the oldest range. */
static void dequeue(struct rb_subscription *subscription, uint64_t size)
{
    struct rb_range *range = oldest(subscription);
    range->start += size;
    range->size -= size;
    subscription->dequeued += size;
    if (!range->size) {
        rb_hold_unref(range->hold);
        rb_fifo_drop(&subscription->ranges, sizeof *range);
    }
}

void rb_subscription_empty(struct rb_subscription *subscription)
{
    while (oldest(subscription))
        dequeue(subscription, oldest(subscription)->size);
}

void rb_subscription_mark_ready(struct rb_subscription *subscription)
{
    rb_list_append(&subscription->conn->ready, &subscription->ready);
}

void rb_subscription_push(struct rb_subscription *subscription, struct rb_range range)
{
    rb_hold_ref(range.hold);
    *RB_PUSH(&subscription->ranges, struct rb_range) = range;
    subscription->queued += range.size;
    rb_subscription_mark_ready(subscription);
}

/* ---- Letting go of rings, and flow control off ---- */

/* NULL stands for every ring. */
static bool pins(const struct rb_hold *hold, const struct rb_ring *ring, uint64_t position)
{
    return !ring || (hold->ring == ring && hold->start < position);
}

static void copy_out_of_batch(struct rb_link *link, struct rb_ring *ring, uint64_t position)
{
    struct rb_batch *batch = &link->batch;
    if (!link->blocked || link->sending || batch->being_read)
        return;
    struct rb_piece *pieces = RB_ITEMS(&batch->pieces, struct rb_piece);
    size_t count = RB_COUNT(&batch->pieces, struct rb_piece);
    uint64_t size = 0;
    for (size_t i = 0; i < count; i++)
        size += pins(pieces[i].owner, ring, position) ? pieces[i].size : 0;
    struct rb_ring *spare = size ? rb_ring_create(size) : NULL;
    if (!spare)
        return;
    struct rb_hold *hold = rb_hold_create(spare, 0);
    for (struct rb_piece *piece = pieces; piece < pieces + count; piece++) {
        if (!pins(piece->owner, ring, position))
            continue;
        piece->data = memcpy(rb_ring_at(spare, rb_ring_head(spare)), piece->data, piece->size);
        rb_ring_advance(spare, piece->size);
        rb_hold_unref(piece->owner);
        piece->region = spare->region;
        piece->owner = rb_hold_ref(hold);
    }
    rb_hold_unref(hold);
    rb_ring_unref(spare);
}

void rb_subscriptions_copy_batch(struct rb_conn *conn)
{
    copy_out_of_batch(&conn->link, NULL, 0);
}

void rb_subscription_set_aside(struct rb_subscription *subscription, struct rb_account *account)
{
    rb_subscriptions_copy_batch(subscription->conn);
    uint64_t size = rb_subscription_backlog(subscription);
    struct rb_ring *spare = size ? rb_ring_create(size) : NULL;
    if (!spare)
        return;
    rb_ring_charge(spare, account, size);
    for (struct rb_range *range; (range = oldest(subscription));) {
        memcpy(rb_ring_at(spare, rb_ring_head(spare)), rb_range_bytes(*range), range->size);
        rb_ring_advance(spare, range->size);
        dequeue(subscription, range->size);
    }
    subscription->dequeued -= size;
    *RB_PUSH(&subscription->ranges, struct rb_range) =
        (struct rb_range){rb_hold_create(spare, 0), 0, size};
    rb_ring_unref(spare);
}

bool rb_subscription_is_stuck(const struct rb_subscription *subscription)
{
    return subscription->conn->link.blocked || subscription->widening ||
           rb_subscription_backlog(subscription) > rb_credit_room(&subscription->credit);
}

void rb_subscription_shed(struct rb_subscription *subscription, struct rb_ring *ring,
                          uint64_t position)
{
    /* Ranges of other rings that lie before the last one to go are older still, and go too. */
    size_t doomed = 0;
    const struct rb_range *ranges = oldest(subscription);
    for (size_t i = 0; i < RB_COUNT(&subscription->ranges, struct rb_range); i++) {
        if (pins(ranges[i].hold, ring, position))
            doomed = i + 1;
        else if (ranges[i].hold->ring == ring)
            break;
    }
    while (doomed--)
        dequeue(subscription, oldest(subscription)->size);
    rb_subscription_note_progress(subscription);
    rb_subscription_mark_ready(subscription);
    copy_out_of_batch(&subscription->conn->link, ring, position);
}

/* ---- Sending ---- */

static bool is_full(const struct rb_batch *batch)
{
    size_t parts =
        RB_COUNT(&batch->transfers, struct rb_transfer) + RB_COUNT(&batch->pieces, struct rb_piece);
    return batch->size - rb_fifo_size(&batch->frames) >= rb_turn_size(BATCH_BYTES) ||
           batch->loans == BATCH_LOANS || parts + 2 > RB_BATCH_PARTS;
}

static void on_ask_timer(struct rb_timer *timer)
{
    struct rb_subscription *subscription = RB_CONTAINER(timer, struct rb_subscription, ask_timer);
    const struct rb_credit *credit = &subscription->credit;
    if (oldest(subscription) && !rb_credit_room(credit))
        rb_subscription_ask(subscription, rb_credit_needed(credit, credit->sent + 1));
}

void rb_subscription_init_queue(struct rb_subscription *subscription)
{
    subscription->ask_timer =
        (struct rb_timer){.worker = subscription->conn->link.watch.worker, .expired = on_ask_timer};
}

static void ask_for_room(struct rb_subscription *subscription, uint64_t size)
{
    struct rb_credit *credit = &subscription->credit;
    /* Unasked credit may never come while most of the ring holds the start of one record. */
    if (!subscription->stream || oldest(subscription)->size > credit->capacity / 4)
        rb_subscription_ask(subscription, rb_credit_needed(credit, credit->sent + size));
    else
        rb_timer_set(&subscription->ask_timer, rb_now() + ASK_AFTER);
}

struct rb_piece rb_piece_of(struct rb_range range, uint64_t size)
{
    struct rb_hold *hold = rb_hold_ref(range.hold);
    struct rb_region *region = hold->loan ? hold->loan->pool->region : hold->ring->region;
    return (struct rb_piece){rb_range_bytes(range), size, region, hold};
}

/* Returns how many bytes of the range there was credit for. */
static uint64_t add_bytes(struct rb_subscription *subscription, struct rb_range range,
                          struct rb_batch *batch, bool joins_last)
{
    struct rb_credit *credit = &subscription->credit;
    uint64_t size = range.size;
    if (subscription->stream)
        size = rb_max(1, rb_min(rb_turn_size(rb_min(size, BATCH_BYTES)), rb_credit_room(credit)));
    if (!rb_credit_spend(credit, size)) {
        ask_for_room(subscription, size);
        return 0;
    }
    if (!joins_last)
        rb_batch_begin(batch, subscription->bid, subscription->remote, credit->sent - size);
    rb_batch_add(batch, rb_piece_of(range, size));
    return size;
}

/* Moves ranges into the batch. Returns whether only the batch's size stopped it. */
static bool drain(struct rb_subscription *subscription, struct rb_batch *batch)
{
    bool joins_last = false;
    for (struct rb_range *range; (range = oldest(subscription));) {
        if (is_full(batch))
            return true;
        enum rb_lent lent = rb_lending_try(subscription, *range, batch);
        if (lent == RB_LENT_SOON)
            break;
        uint64_t size = lent ? range->size : add_bytes(subscription, *range, batch, joins_last);
        if (!size)
            break;
        joins_last = subscription->stream && !lent;
        dequeue(subscription, size);
        subscription->conn->in_batch += size;
        subscription->conn->sent += size;
    }
    return false;
}

/* Straight into the batch, so that there is one such frame at most, however long a link blocks. */
static void tell_news(struct rb_subscription *subscription, struct rb_batch *batch,
                      enum rb_frame_type type, uint64_t *told, uint64_t value)
{
    if (value <= *told || subscription->finished)
        return;
    struct rb_frame frame = {.type = type, .bid = subscription->bid, .value = *told = value};
    rb_batch_put(batch, frame, NULL);
}

bool rb_subscriptions_fill(struct rb_link *link, struct rb_batch *batch)
{
    struct rb_conn *conn = rb_conn_of(link);
    while (conn->ready.first && !is_full(batch)) {
        struct rb_subscription *subscription =
            RB_CONTAINER(conn->ready.first, struct rb_subscription, ready);
        if (subscription->ops && subscription->ops->refill)
            subscription->ops->refill(subscription->owner);
        rb_list_remove(&subscription->ready);
        tell_news(subscription, batch, RB_FRAME_SKIPPED, &subscription->skipped_told,
                  subscription->skipped);
        if (!subscription->widening && drain(subscription, batch))
            rb_subscription_mark_ready(subscription);
        tell_news(subscription, batch, RB_FRAME_POLL, &subscription->polled,
                  rb_min(subscription->poll_to, subscription->credit.sent));
        rb_subscription_note_progress(subscription);
    }
    return conn->ready.first;
}

void rb_subscriptions_release(struct rb_link *link, struct rb_batch *batch)
{
    rb_conn_of(link)->in_batch = 0;
    for (size_t i = 0; i < RB_COUNT(&batch->pieces, struct rb_piece); i++)
        rb_hold_unref(RB_ITEMS(&batch->pieces, struct rb_piece)[i].owner);
}
