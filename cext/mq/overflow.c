/* Records that are routed to an outlet: its room for them, their turn, and what happens when it has
 * no room. */
#include "mq/group.h"

/* All inlets together may go this far, and one record, beyond an outlet's credit. */
#define MOST_OVERDRAWN (8 << 20)
/* Copies for an outlet count against the budget once they are this far beyond its credit. */
#define UNCHARGED (512 << 10)
/* A one-off ring counts for this much at least, which bounds how many mappings they take. */
#define LEAST_CHARGE (64 << 10)

bool rb_outlet_is_overdrawn(const struct rb_outlet *outlet)
{
    return rb_outlet_backlog(outlet) > rb_outlet_line(outlet) + MOST_OVERDRAWN;
}

/* One that has received everything may seem a quarter of its ring behind, for credit that is not
 * due, and another quarter for the last message, which it may still be reading in place. */
bool rb_outlet_keeps_up(const struct rb_outlet *outlet)
{
    return rb_outlet_backlog(outlet) < outlet->size / 2;
}

static uint64_t charge(uint64_t size)
{
    return rb_max(size, LEAST_CHARGE);
}

bool rb_outlet_fits_as(const struct rb_outlet *outlet, uint64_t size, enum rb_policy policy)
{
    const struct rb_router *router = outlet->router;
    if (size <= rb_outlet_room(outlet))
        return true;
    return (rb_outlet_keeps_up(outlet) || policy == RB_REPLIES) &&
           router->aside[policy].bytes + charge(size) <= router->budget;
}

/* ---- In turn with a group's backlog ---- */

void rb_outlet_queue(struct rb_outlet *outlet, struct rb_load load, bool pins)
{
    struct rb_router *router = outlet->router;
    if (outlet->memberships.count)
        router->barrier = router->stamp;
    /* A sink has one pattern, and so nothing outside its group. */
    if (outlet->over || outlet->sink ||
        !(outlet->deferred_size || rb_member_has_backlog(outlet, UINT64_MAX))) {
        rb_stream_append(outlet, load, pins);
        return;
    }
    load.stamp = router->stamp;
    load.pledge = NULL;
    rb_load_ref(&load);
    *RB_PUSH(&outlet->deferred, struct rb_load) = load;
    outlet->deferred_size += load.range.size;
    rb_list_append(&router->deferring, &outlet->deferring);
}

static void release_before(struct rb_outlet *outlet, bool all)
{
    while (outlet->deferred_size) {
        struct rb_load load = *RB_ITEMS(&outlet->deferred, struct rb_load);
        if (!all && rb_member_has_backlog(outlet, load.stamp))
            return;
        rb_fifo_drop(&outlet->deferred, sizeof load);
        outlet->deferred_size -= load.range.size;
        rb_stream_append(outlet, load, load.lent && !rb_outlet_room(outlet));
        rb_load_drop(&load);
    }
    rb_list_remove(&outlet->deferring);
}

void rb_outlet_release_deferred(struct rb_outlet *outlet)
{
    release_before(outlet, false);
}

/* ---- Setting aside ---- */

static void on_one_off_gone(struct rb_hold *hold)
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
    hold->ended = on_one_off_gone;
    hold->owner = account;
    account->router->references++;
    account->bytes += charge(ring->capacity);
    return hold;
}

static struct rb_range make_one_off(struct rb_outlet *outlet, struct rb_bytes records,
                                    struct rb_ring *large, enum rb_policy policy)
{
    struct rb_ring *ring = large ? rb_ring_ref(large) : rb_ring_create(records.size);
    if (!ring) {
        rb_outlet_cut_off(outlet, RB_END_TOO_SLOW);
        return (struct rb_range){0};
    }
    if (!large)
        memcpy(rb_ring_at(ring, 0), records.data, records.size);
    struct rb_hold *hold = hold_on_account(&outlet->router->aside[policy], ring);
    rb_ring_unref(ring);
    return (struct rb_range){hold, 0, records.size};
}

void rb_outlet_set_aside(struct rb_outlet *outlet, struct rb_bytes records, struct rb_ring *large,
                         struct rb_hold *pledge, enum rb_policy policy)
{
    struct rb_load load = {.pledge = pledge};
    rb_outlet_tell_drops(outlet);
    if (rb_outlet_backlog(outlet) + records.size > outlet->size + UNCHARGED)
        load.range = make_one_off(outlet, records, large, policy);
    else if ((load.range = rb_stream_claim(outlet, records.size)).hold)
        memcpy(rb_range_bytes(load.range), records.data, records.size);
    if (load.range.hold)
        rb_outlet_queue(outlet, load, false);
    rb_hold_unref(load.range.hold);
}

/* ---- No room ---- */

void rb_outlet_queue_gap(struct rb_outlet *outlet, uint64_t messages, const char *reason)
{
    struct rb_envelope count = {.token = messages};
    struct rb_bytes text = {(const uint8_t *)reason, strlen(reason)};
    struct rb_range note = rb_stream_make_note(outlet, RB_GAP, count, text, 0);
    if (note.hold)
        rb_outlet_queue(outlet, (struct rb_load){.range = note}, false);
    rb_hold_unref(note.hold);
}

void rb_outlet_tell_drops(struct rb_outlet *outlet)
{
    uint64_t messages = outlet->dropped - outlet->dropped_told;
    if (!messages || !outlet->terms.hears_gaps)
        return;
    outlet->dropped_told = outlet->dropped;
    rb_outlet_queue_gap(outlet, messages, "dropped");
}

void rb_outlet_cut_off(struct rb_outlet *outlet, enum rb_end_reason reason)
{
    if (outlet->sink)
        outlet->sink->ops->ended(outlet->sink, true);
    if (outlet->over)
        return;
    if (reason == RB_END_TOO_SLOW)
        release_before(outlet, true);
    outlet->over = true;
    outlet->eviction = reason;
    rb_notice_post(&outlet->notice);
    if (reason != RB_END_TOO_SLOW)
        rb_stream_clear(outlet);
    if (outlet->writer.subscription && reason == RB_END_TOO_SLOW)
        rb_writer_finish(&outlet->writer, reason, 0);
    else if (outlet->writer.subscription)
        rb_subscription_abandon(outlet->writer.subscription, reason);
    rb_deposits_orphan(outlet);
    rb_router_resume(outlet->router);
}

void rb_outlet_overflow(struct rb_outlet *outlet, uint64_t messages)
{
    if (outlet->terms.policy == RB_DISCONNECT) {
        rb_outlet_cut_off(outlet, RB_END_TOO_SLOW);
        return;
    }
    struct rb_subscription *subscription = outlet->writer.subscription;
    if (subscription && outlet->terms.hears_gaps && outlet->dropped == outlet->dropped_told)
        rb_subscription_ask(subscription, outlet->end - outlet->base);
    outlet->dropped += messages;
    outlet->router->stats.dropped += messages;
    if (subscription)
        rb_subscription_skip(subscription, messages);
}
