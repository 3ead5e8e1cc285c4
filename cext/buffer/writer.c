#include "buffer/writer.h"

#include <inttypes.h>
#include <stdlib.h>

#include "buffer/window.h"

static void seal_up_to(struct rb_writer *writer, uint64_t end, struct rb_loan *loan)
{
    uint64_t start = writer->sealed;
    if (end == start)
        return;
    struct rb_range range = {rb_hold_create(writer->ring, start), start, end - start};
    range.hold->loan = rb_loan_ref(loan);
    rb_subscription_push(writer->subscription, range);
    rb_hold_unref(range.hold);
    writer->sealed = end;
    if (!writer->retains)
        rb_ring_release(writer->ring, end);
}

static void seal(struct rb_writer *writer)
{
    for (struct rb_loan *loan; (loan = writer->unsealed);) {
        writer->unsealed = rb_loan_at(loan->node.next);
        seal_up_to(writer, loan->start, NULL);
        seal_up_to(writer, rb_loan_end(loan), loan);
    }
    seal_up_to(writer, atomic_load(&writer->ring->head), NULL);
}

static void on_refill(void *owner)
{
    struct rb_writer *writer = owner;
    atomic_store(&writer->offer_at, 0);
    seal(writer);
}

static uint64_t one_off_end(const struct rb_writer *writer)
{
    return writer->one_off.start + writer->one_off.size;
}

/* Moves as much of the one-off into the ring as fits, and frees it once it is consumed. */
static void feed(struct rb_writer *writer)
{
    struct rb_ring *ring = writer->ring;
    if (!writer->one_off.bytes || !writer->subscription)
        return;
    uint64_t head = rb_ring_head(ring), end = one_off_end(writer);
    if (writer->barred) {
        uint64_t size = rb_min(end - head, rb_ring_room(ring));
        memcpy(rb_ring_at(ring, head), writer->one_off.bytes + (head - writer->one_off.start),
               size);
        rb_ring_advance(ring, size);
        rb_subscription_mark_ready(writer->subscription);
        rb_link_send(&writer->conn->link);
        writer->barred = head + size < end;
    } else if (rb_ring_tail(ring) >= end) {
        free(writer->one_off.bytes);
        writer->one_off.bytes = NULL;
    }
}

static void fit_window(struct rb_writer *writer)
{
    writer->window = rb_min(writer->ring->capacity,
                            writer->retains ? writer->subscription->credit.capacity : UINT64_MAX);
}

static void on_reported(void *owner)
{
    struct rb_writer *writer = owner;
    writer->taken = writer->subscription->taken;
    if (writer->retains) {
        fit_window(writer);
        rb_ring_release(writer->ring, writer->subscription->credit.consumed);
        rb_link_wake(&writer->conn->link);
    }
    if (writer->changed)
        writer->changed(writer);
}

static void on_ended(void *owner, struct rb_subscription *subscription)
{
    (void)subscription;
    struct rb_writer *writer = owner;
    writer->subscription = NULL;
    writer->barred = true;
    rb_slots_clear(&writer->slots);
    rb_link_wake(&writer->conn->link);
    if (writer->changed)
        writer->changed(writer);
}

static void on_freed(void *owner)
{
    feed(owner);
}

static const struct rb_subscription_ops subscription_ops = {on_refill, on_reported, on_ended};

/* Bytes that stay until they are consumed can be written straight into a receiver's shared ring. */
static struct rb_region *region_to_retain(const struct rb_subscription *subscription, uint64_t size)
{
    if (subscription->remote.region && size == subscription->size)
        return rb_region_ref(subscription->remote.region);
    return rb_region_create(size, NULL);
}

enum rb_status rb_writer_open(struct rb_writer *writer, struct rb_conn *conn, uint32_t bid,
                              uint64_t size, bool retains)
{
    struct rb_subscription *subscription = rb_map_get(&conn->subscriptions, bid);
    if (rb_link_is_over(&conn->link))
        return rb_link_check(&conn->link);
    if (!subscription || !subscription->stream || subscription->adopted)
        return rb_fail(RB_LOST, "%s has not subscribed to stream %" PRIu32, conn->link.peer, bid);
    writer->ring =
        retains ? rb_ring_over(region_to_retain(subscription, size), size) : rb_ring_create(size);
    if (!writer->ring)
        return RB_SYSTEM;
    writer->ring->freed = retains ? on_freed : NULL;
    writer->ring->owner = writer;
    writer->conn = conn;
    writer->subscription = subscription;
    writer->retains = retains;
    writer->lends = subscription->lending.is_welcome;
    writer->slots.sweep.worker = conn->link.watch.worker;
    fit_window(writer);
    conn->link.references++;
    rb_subscription_adopt(subscription, &subscription_ops, writer);
    return RB_OK;
}

void rb_writer_splice(struct rb_writer *writer, struct rb_range range)
{
    seal(writer);
    rb_subscription_push(writer->subscription, range);
}

void rb_writer_finish(struct rb_writer *writer, enum rb_end_reason reason, uint64_t value)
{
    struct rb_subscription *subscription = writer->subscription;
    if (subscription) {
        seal(writer);
        rb_subscription_finish(subscription, reason, value);
        rb_link_send(&writer->conn->link);
        on_ended(writer, subscription);
    }
    rb_ring_disown(&writer->ring);
}

void rb_writer_clear(struct rb_writer *writer)
{
    rb_writer_finish(writer, RB_END_PRODUCER_CLOSED, 0);
    free(writer->one_off.bytes);
    rb_link_unref(&writer->conn->link);
}

enum rb_status rb_writer_create(struct rb_conn *conn, uint32_t bid, uint64_t size, bool polls,
                                struct rb_writer **result)
{
    struct rb_writer *writer = rb_alloc(sizeof *writer);
    writer->polls = polls;
    rb_lock();
    enum rb_status status = rb_writer_open(writer, conn, bid, size, true);
    if (status)
        free(writer);
    else
        *result = writer;
    return rb_leave(status);
}

static void offer(struct rb_writer *writer)
{
    if (!writer->subscription)
        return;
    uint64_t head = rb_ring_head(writer->ring), backlog = head - writer->sealed;
    /* Loans have no second copy to find them in a cache, so more of them go at a time. */
    uint64_t stretch = writer->unsealed && writer->lends ? 2 : 1;
    uint64_t burst = stretch * rb_link_burst(&writer->conn->link);
    /* A send is now sure to come, so the next offer is due only if much more piles up. */
    atomic_store(&writer->offer_at, (backlog < burst ? writer->sealed : head) + burst);
    rb_subscription_mark_ready(writer->subscription);
    rb_link_offer(&writer->conn->link, backlog / stretch);
}

void rb_writer_offer(struct rb_writer *writer)
{
    rb_lock();
    offer(writer);
    rb_leave(RB_OK);
}

struct rb_loan *rb_writer_take_slot(struct rb_writer *writer, struct rb_slot_request request)
{
    rb_lock();
    if (writer->subscription && !rb_slots_has_free(&writer->slots, request))
        rb_link_glance(&writer->conn->link);
    /* A device would lock the whole of each pool into memory. */
    bool has_slots = writer->subscription &&
                     (writer->lends || writer->conn->link.endpoint.transport->carries_data);
    struct rb_loan *loan =
        has_slots ? rb_slots_take(&writer->slots, request, writer->ring->capacity) : NULL;
    rb_leave(RB_OK);
    return loan;
}

void rb_writer_commit_loan(struct rb_writer *writer, struct rb_loan *loan, bool keeps)
{
    rb_lock();
    rb_ring_add_loan(writer->ring, keeps ? rb_loan_ref(loan) : loan);
    if (!writer->unsealed)
        writer->unsealed = loan;
    if (rb_ring_head(writer->ring) >= writer->offer_at)
        offer(writer);
    rb_leave(RB_OK);
}

bool rb_writer_follow_window(struct rb_writer *writer)
{
    rb_lock();
    const struct rb_subscription *subscription = writer->subscription;
    uint64_t size = subscription ? rb_min(subscription->credit.capacity, RB_MOST_GROWN_WINDOW) : 0;
    struct rb_region *region =
        subscription && size > subscription->size && rb_ring_may_grow(writer->ring, size)
            ? rb_region_create(size, NULL)
            : NULL;
    if (region) {
        rb_ring_grow(writer->ring, region);
        fit_window(writer);
    }
    rb_unlock();
    return region;
}

static enum rb_status check(const struct rb_writer *writer)
{
    if (writer->subscription)
        return RB_OK;
    if (rb_link_is_over(&writer->conn->link))
        return rb_fail(RB_LOST, "%s", writer->conn->link.reason);
    return rb_fail(RB_LOST, "%s takes no more data", writer->conn->link.peer);
}

/* Yields. A wait that the receiver has said cannot end is an error. */
static enum rb_status await_credit(struct rb_writer *writer, uint64_t deadline)
{
    if (writer->subscription->fault)
        return rb_fail(RB_STORAGE, "%s", writer->subscription->fault);
    return rb_link_wait(&writer->conn->link, deadline);
}

bool rb_writer_put_one_off(struct rb_writer *writer, uint8_t *bytes, uint64_t size)
{
    rb_lock();
    bool taken = writer->subscription && !writer->one_off.bytes;
    if (taken) {
        writer->one_off.bytes = bytes;
        writer->one_off.start = rb_ring_head(writer->ring);
        writer->one_off.size = size;
        writer->barred = true;
        feed(writer);
    }
    rb_leave(RB_OK);
    return taken;
}

static struct rb_writer_progress progress(const struct rb_writer *writer)
{
    uint64_t end = rb_max(rb_ring_head(writer->ring), one_off_end(writer));
    const struct rb_loan *loan = rb_loan_at(writer->ring->loans.first);
    while (loan && rb_loan_end(loan) <= writer->taken)
        loan = rb_loan_at(loan->node.next);
    return (struct rb_writer_progress){rb_ring_released(writer->ring), writer->taken, end,
                                       writer->one_off.bytes, loan && loan->start < writer->taken};
}

struct rb_writer_progress rb_writer_read_progress(struct rb_writer *writer)
{
    rb_lock();
    struct rb_writer_progress now = progress(writer);
    rb_unlock();
    return now;
}

enum rb_status rb_writer_await(struct rb_writer *writer, uint64_t position, uint64_t deadline)
{
    rb_lock();
    enum rb_status status = RB_OK;
    while (!writer->ring || writer->taken < position) {
        if (status || (status = check(writer)))
            return rb_leave(status);
        (writer->polls ? rb_subscription_poll : rb_subscription_ask)(writer->subscription,
                                                                     position);
        status = await_credit(writer, deadline);
    }
    return rb_leave(RB_OK);
}

void rb_writer_ask(struct rb_writer *writer)
{
    rb_lock();
    if (writer->subscription)
        rb_subscription_ask(writer->subscription, progress(writer).end);
    rb_leave(RB_OK);
}

enum rb_status rb_writer_await_room(struct rb_writer *writer, uint64_t size, uint64_t deadline)
{
    rb_lock();
    enum rb_status status, waited = RB_OK;
    while (
        !(status = writer->stopped ? rb_fail(RB_LOST, "the stream is closing") : check(writer))) {
        struct rb_ring *ring = writer->ring;
        bool large = size > ring->capacity;
        bool has_room =
            large ? !writer->one_off.bytes : !writer->barred && rb_writer_has_room(writer, size);
        if (has_room || (status = waited))
            break;
        if (large)
            rb_subscription_ask(writer->subscription, one_off_end(writer));
        else if (!writer->barred)
            rb_subscription_ask(writer->subscription,
                                rb_ring_head(ring) + rb_min(size, writer->window) - writer->window);
        waited = await_credit(writer, deadline);
    }
    return rb_leave(status);
}

void rb_writer_stop(struct rb_writer *writer)
{
    rb_lock();
    writer->stopped = true;
    rb_link_wake(&writer->conn->link);
    rb_unlock();
}

static void copy_from_ring(const struct rb_writer *writer, struct rb_leftover *left, uint64_t from,
                           uint64_t to)
{
    rb_ring_copy(writer->ring, left->bytes + (from - left->start), from, to);
}

struct rb_leftover rb_writer_close(struct rb_writer *writer)
{
    rb_lock();
    struct rb_writer_progress now = progress(writer);
    struct rb_leftover left = {.start = now.consumed, .consumed = now.consumed};
    if (now.has_one_off)
        left.start = rb_min(left.start, writer->one_off.start);
    if (writer->ring->loans.first)
        left.start = rb_min(left.start, rb_loan_at(writer->ring->loans.first)->start);
    left.size = now.end - left.start;
    left.bytes = rb_realloc(NULL, left.size + 1);
    if (now.has_one_off) {
        copy_from_ring(writer, &left, left.start, writer->one_off.start);
        memcpy(left.bytes + (writer->one_off.start - left.start), writer->one_off.bytes,
               writer->one_off.size);
        free(writer->one_off.bytes);
        writer->one_off.bytes = NULL;
    }
    copy_from_ring(writer, &left, now.has_one_off ? one_off_end(writer) : left.start, now.end);
    rb_writer_finish(writer, RB_END_PRODUCER_CLOSED, 0);
    rb_leave(RB_OK);
    return left;
}

void rb_writer_destroy(struct rb_writer *writer)
{
    rb_lock();
    rb_writer_clear(writer);
    rb_leave(RB_OK);
    free(writer);
}
