/* A stream of records to a client: its patterns, its room, and what happens when it has none. */
#include <stdlib.h>

#include "base/clock.h"
#include "mq/router.h"

/* A shorter run is copied, since a range costs the kernel more than copying that much. The copy
 * leaves within the worker's turn, so its ring can be small, and stay in the cache. */
#define SPLICE_FROM (16 << 10)
#define COPY_RING_SIZE (256 << 10)
#define READING_RING_SIZE (1 << 20)
/* All inlets together may go this far, and one record, beyond an outlet's credit. */
#define MOST_OVERDRAWN (8 << 20)
/* A one-off ring counts for this much at least, which bounds how many mappings they take. */
#define LEAST_CHARGE (64 << 10)

static uint64_t backlog(const struct rb_outlet *outlet)
{
    return rb_writer_end(&outlet->writer) - outlet->writer.subscription->credit.consumed;
}

uint64_t rb_outlet_room(const struct rb_outlet *outlet)
{
    uint64_t size = outlet->writer.subscription->size;
    return size - rb_min(size, backlog(outlet));
}

bool rb_outlet_is_overdrawn(const struct rb_outlet *outlet)
{
    return backlog(outlet) > outlet->writer.subscription->size + MOST_OVERDRAWN;
}

/* One that has received everything may seem a quarter of its ring behind, for credit that is not
 * due, and another quarter for the last message, which it may still be reading in place. */
static bool keeps_up(const struct rb_outlet *outlet)
{
    return backlog(outlet) < outlet->writer.subscription->size / 2;
}

static uint64_t charge(uint64_t size)
{
    return rb_max(size, LEAST_CHARGE);
}

bool rb_outlet_fits(const struct rb_outlet *outlet, uint64_t size)
{
    const struct rb_router *router = outlet->router;
    if (size <= rb_outlet_room(outlet))
        return true;
    return (keeps_up(outlet) || outlet->policy == RB_REPLIES) &&
           router->aside[outlet->policy].bytes + charge(size) <= router->budget;
}

bool rb_outlet_copy(struct rb_outlet *outlet, const uint8_t *records, uint64_t size)
{
    struct rb_writer *writer = &outlet->writer;
    uint8_t *copy = size < SPLICE_FROM ? rb_writer_claim(writer, size) : NULL;
    if (!copy)
        return false;
    memcpy(copy, records, size);
    rb_ring_advance(writer->ring, size);
    rb_subscription_mark_ready(writer->subscription);
    rb_link_send(&writer->conn->link);
    return true;
}

void rb_outlet_splice(struct rb_outlet *outlet, struct rb_range range)
{
    rb_writer_splice(&outlet->writer, range);
    rb_link_send(&outlet->writer.conn->link);
}

/* ---- Setting aside ---- */

static bool copy_to_spare(struct rb_outlet *outlet, const uint8_t *records, uint64_t size)
{
    if (!outlet->spare)
        outlet->spare = rb_ring_create(outlet->writer.subscription->size);
    struct rb_ring *spare = outlet->spare;
    if (!spare || size > rb_ring_room(spare))
        return false;
    uint64_t start = rb_ring_head(spare);
    memcpy(rb_ring_at(spare, start), records, size);
    rb_ring_advance(spare, size);
    struct rb_range range = {rb_hold_create(spare, start), start, size};
    rb_outlet_splice(outlet, range);
    rb_hold_unref(range.hold);
    rb_ring_release(spare, start + size);
    return true;
}

static void on_one_off_sent(struct rb_hold *hold)
{
    struct rb_account *account = hold->owner;
    account->bytes -= charge(hold->ring->capacity);
    rb_router_resume(account->router);
    rb_router_unref(account->router);
}

/* Outlets that share a ring share a hold on it, so that it is charged once. */
static struct rb_hold *hold_on_account(struct rb_account *account, struct rb_ring *ring)
{
    RB_EACH (node, &ring->holds)
        if (RB_CONTAINER(node, struct rb_hold, node)->owner == account)
            return rb_hold_ref(RB_CONTAINER(node, struct rb_hold, node));
    struct rb_hold *hold = rb_hold_create(ring, 0);
    hold->ended = on_one_off_sent;
    hold->owner = account;
    account->router->references++;
    account->bytes += charge(ring->capacity);
    return hold;
}

void rb_outlet_set_aside(struct rb_outlet *outlet, const uint8_t *records, uint64_t size,
                         struct rb_ring *large)
{
    if (rb_outlet_copy(outlet, records, size) || copy_to_spare(outlet, records, size))
        return;
    struct rb_ring *ring = large ? rb_ring_ref(large) : rb_ring_create(size);
    if (!ring) {
        rb_link_reject(&outlet->writer.conn->link);
        return;
    }
    if (!large) {
        memcpy(rb_ring_at(ring, 0), records, size);
        rb_ring_advance(ring, size);
    }
    struct rb_hold *hold = hold_on_account(&outlet->router->aside[outlet->policy], ring);
    rb_outlet_splice(outlet, (struct rb_range){hold, 0, size});
    rb_hold_unref(hold);
    rb_ring_unref(ring);
}

static void note_evicted(struct rb_outlet *outlet)
{
    outlet->evicted = true;
    rb_notice_post(&outlet->notice);
}

void rb_outlet_overflow(struct rb_outlet *outlet, uint64_t messages)
{
    if (outlet->policy == RB_DISCONNECT) {
        rb_writer_finish(&outlet->writer, RB_END_TOO_SLOW, 0);
        note_evicted(outlet);
        return;
    }
    outlet->dropped += messages;
    outlet->router->stats.dropped += messages;
    rb_subscription_skip(outlet->writer.subscription, messages);
}

/* ---- For the control plane ---- */

static void on_changed(struct rb_writer *writer)
{
    struct rb_outlet *outlet = RB_CONTAINER(writer, struct rb_outlet, writer);
    if (outlet->memberships || outlet->awaited)
        rb_router_resume(outlet->router);
    outlet->awaited = false;
}

enum rb_status rb_outlet_create(struct rb_router *router, struct rb_conn *conn, uint32_t bid,
                                uint64_t id, enum rb_policy policy, struct rb_permit *permit,
                                struct rb_outlet **result)
{
    struct rb_outlet *outlet = rb_alloc(sizeof *outlet);
    uint64_t size = policy == RB_READS_LOG ? READING_RING_SIZE : COPY_RING_SIZE;
    rb_lock();
    enum rb_status status = rb_map_get(&router->outlets, id)
                                ? rb_fail(RB_MISUSE, "another client has that address for replies")
                                : rb_writer_open(&outlet->writer, conn, bid, size, false);
    if (status) {
        free(outlet);
        return rb_leave(status);
    }
    outlet->router = router;
    outlet->id = id;
    outlet->policy = policy;
    outlet->permit = permit;
    outlet->writer.changed = on_changed;
    rb_map_put(&router->outlets, id, outlet);
    *result = outlet;
    return rb_leave(RB_OK);
}

static void join(struct rb_interest *interest, uint64_t id)
{
    struct rb_router *router = interest->outlet->router;
    struct rb_group *group = rb_map_get(&router->groups, id);
    if (!group) {
        group = rb_alloc(sizeof *group);
        rb_map_put(&router->groups, group->id = id, group);
    }
    group->members++;
    interest->group = group;
    interest->outlet->memberships++;
    rb_router_resume(router);
}

static void leave(struct rb_interest *interest)
{
    struct rb_router *router = interest->outlet->router;
    interest->outlet->memberships--;
    if (!--interest->group->members) {
        rb_map_remove(&router->groups, interest->group->id);
        free(interest->group);
    }
    rb_router_resume(router);
}

struct rb_interest *rb_outlet_add_interest(struct rb_outlet *outlet, struct rb_bytes pattern,
                                           uint64_t group, const struct rb_filter *filter)
{
    struct rb_interest *interest = rb_alloc(sizeof *interest);
    interest->outlet = outlet;
    rb_lock();
    if (filter)
        rb_filter_set_add(interest, pattern, filter);
    else
        rb_trie_add(rb_outlet_trie(outlet), pattern, &interest->in_trie);
    rb_list_append(&outlet->interests, &interest->in_outlet);
    if (group)
        join(interest, group);
    rb_fifo_clear(&outlet->last_topic);
    if (outlet->cursor)
        rb_cursor_wake(outlet->cursor);
    rb_leave(RB_OK);
    return interest;
}

static void remove_interest(struct rb_interest *interest)
{
    if (interest->group)
        leave(interest);
    if (interest->filter_set)
        rb_filter_set_remove(interest);
    else
        rb_trie_remove(rb_outlet_trie(interest->outlet), &interest->in_trie);
    rb_fifo_clear(&interest->outlet->last_topic);
    rb_list_remove(&interest->in_outlet);
    free(interest);
}

void rb_outlet_remove_interest(struct rb_interest *interest)
{
    rb_lock();
    /* It may never read again, and so must not go on holding the publishers of that pattern. */
    struct rb_subscription *subscription = interest->outlet->writer.subscription;
    if (subscription && !interest->outlet->cursor)
        rb_subscription_set_aside(subscription);
    rb_router_resume(interest->outlet->router);
    remove_interest(interest);
    rb_leave(RB_OK);
}

struct rb_outlet_stats rb_outlet_read_stats(struct rb_outlet *outlet, bool closely)
{
    rb_lock();
    struct rb_subscription *subscription = outlet->writer.subscription;
    struct rb_outlet_stats stats = {
        .traffic = outlet->traffic, .dropped = outlet->dropped, .evicted = outlet->evicted};
    if (subscription) {
        stats.backlog = backlog(outlet);
        stats.consumed = subscription->credit.consumed;
        stats.full = !rb_outlet_room(outlet) || (outlet->memberships && !keeps_up(outlet));
        /* Unasked, a subscriber that has caught up would seem to stay up to a quarter behind. */
        if (stats.backlog)
            rb_subscription_ask(subscription, stats.consumed + (closely ? 1 : stats.backlog));
    }
    rb_leave(RB_OK);
    return stats;
}

void rb_outlet_evict(struct rb_outlet *outlet)
{
    rb_lock();
    if (outlet->writer.subscription) {
        rb_subscription_abandon(outlet->writer.subscription, RB_END_STALLED);
        note_evicted(outlet);
    }
    rb_leave(RB_OK);
}

void rb_outlet_destroy(struct rb_outlet *outlet)
{
    rb_lock();
    RB_EACH (node, &outlet->interests)
        remove_interest(RB_CONTAINER(node, struct rb_interest, in_outlet));
    rb_map_remove(&outlet->router->outlets, outlet->id);
    rb_notice_unbind(&outlet->notice);
    if (outlet->cursor)
        rb_cursor_destroy(outlet->cursor);
    rb_fifo_free(&outlet->last_topic);
    rb_fifo_free(&outlet->last_filter_sets);
    rb_ring_unref(outlet->spare);
    rb_writer_clear(&outlet->writer);
    free(outlet);
    rb_leave(RB_OK);
}
