/* Records that are routed to an outlet: its room for them, their turn, and what happens when it has
 * no room. */
#include "mq/group.h"

/* All inlets together may go this far, and one record, beyond an outlet's credit. */
#define MOST_OVERDRAWN (8 << 20)
/* This far beyond its credit, an outlet shares a large record, and gets no copy. */
#define SHARE_FROM (512 << 10)
/* Replies may go this far, and one record, beyond it. */
#define MOST_REPLIES (256 << 20)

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

/* The bytes that this broker has for it. */
static uint64_t held(const struct rb_outlet *outlet)
{
    const struct rb_subscription *subscription = outlet->writer.subscription;
    if (rb_outlet_keeps_bytes(outlet))
        return outlet->deferred_size + outlet->end - outlet->arrived;
    return outlet->deferred_size +
           (subscription ? rb_writer_end(&outlet->writer) - subscription->dequeued : 0);
}

/* Outside groups, a client's sinks are charged too little for each to be sure of some copies. */
uint64_t rb_outlet_room_to_copy(const struct rb_outlet *outlet)
{
    const struct rb_sink *sink = outlet->memberships.count ? NULL : outlet->sink;
    uint64_t has = sink ? sink->ops->pending(sink) : held(outlet);
    return rb_min(rb_outlet_room(outlet), rb_memory_room_to_copy(outlet->router, has));
}

/* Twice, since its connection has ranges of its own. */
bool rb_outlet_may_copy_all(const struct rb_outlet *outlet)
{
    return 2 * held(outlet) <= rb_memory_room_to_copy(outlet->router, 0);
}

bool rb_outlet_may_have_one(const struct rb_outlet *outlet)
{
    return rb_memory_allows_one(outlet->router, held(outlet));
}

bool rb_outlet_fits_as(const struct rb_outlet *outlet, uint64_t size, enum rb_policy policy)
{
    if (size <= rb_outlet_room_to_copy(outlet))
        return true;
    if (policy == RB_DROP_OLDEST)
        return size <= rb_newest_run(outlet) || rb_memory_allows_one(outlet->router, 0);
    bool is_welcome = policy == RB_REPLIES
                          ? held(outlet) < MOST_REPLIES
                          : size <= rb_outlet_room(outlet) || rb_outlet_keeps_up(outlet);
    return is_welcome && rb_outlet_may_have_one(outlet);
}

/* ---- In turn ---- */

static bool must_wait(const struct rb_outlet *outlet, struct rb_load load, uint64_t stamp)
{
    return rb_member_has_backlog(outlet, stamp) ||
           (outlet->terms.policy == RB_DROP_OLDEST && !rb_newest_may_send(outlet, load.range.size));
}

static void tell_drops_of_oldest(struct rb_outlet *outlet)
{
    if (outlet->terms.policy == RB_DROP_OLDEST)
        rb_outlet_tell_drops(outlet);
}

void rb_outlet_queue(struct rb_outlet *outlet, struct rb_load load, bool pins)
{
    struct rb_router *router = outlet->router;
    if (outlet->memberships.count)
        router->barrier = router->stamp;
    /* A sink has one pattern, and so nothing outside its group. */
    if (outlet->over || outlet->sink ||
        !(outlet->deferred_size || must_wait(outlet, load, UINT64_MAX))) {
        tell_drops_of_oldest(outlet);
        rb_stream_append(outlet, load, pins);
        return;
    }
    load.stamp = router->stamp;
    load.pledge = NULL;
    rb_load_ref(&load);
    *RB_PUSH(&outlet->deferred, struct rb_load) = load;
    outlet->deferred_size += load.range.size;
    if (outlet->terms.policy == RB_DROP_OLDEST)
        rb_newest_trim(outlet);
    if (outlet->memberships.count)
        rb_list_append(&router->deferring, &outlet->deferring);
}

static void release_before(struct rb_outlet *outlet, bool all)
{
    while (outlet->deferred_size) {
        struct rb_load load = *RB_ITEMS(&outlet->deferred, struct rb_load);
        if (!all && must_wait(outlet, load, load.stamp))
            return;
        tell_drops_of_oldest(outlet);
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

void rb_outlet_set_aside(struct rb_outlet *outlet, struct rb_bytes records, struct rb_ring *large,
                         struct rb_hold *pledge)
{
    struct rb_load load = {.pledge = pledge};
    if (outlet->terms.policy != RB_DROP_OLDEST)
        rb_outlet_tell_drops(outlet);
    if (large && (rb_outlet_backlog(outlet) + records.size > outlet->size + SHARE_FROM ||
                  rb_memory_is_short(outlet->router) || rb_turns_are_short()))
        load.range = (struct rb_range){rb_hold_create(large, 0), 0, records.size};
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
    if (outlet->terms.policy == RB_DROP_OLDEST) /* They came before all that is deferred. */
        rb_stream_note(outlet, RB_GAP, (struct rb_envelope){.token = messages}, RB_TEXT("dropped"),
                       0);
    else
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
