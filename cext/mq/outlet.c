/* An outlet's life and its patterns, for the control plane. */
#include <stdlib.h>

#include "mq/audience.h"
#include "mq/queue/queue.h"

void rb_outlet_note_room(struct rb_outlet *outlet)
{
    if (!outlet->trunk) {
        if (outlet->terms.policy == RB_DROP_OLDEST)
            rb_outlet_release_deferred(outlet);
        /* Otherwise a gap would be told only by the next message, which may never come. */
        if (outlet->consumed == outlet->end)
            rb_outlet_tell_drops(outlet);
        rb_member_hear(outlet);
    }
    if (outlet->awaited)
        rb_router_resume(outlet->router);
    outlet->awaited = false;
}

void rb_outlet_on_changed(struct rb_writer *writer)
{
    struct rb_outlet *outlet = RB_CONTAINER(writer, struct rb_outlet, writer);
    if (!writer->subscription) {
        if (!outlet->trunk && (!outlet->terms.resumes || !rb_link_is_over(&writer->conn->link)))
            rb_outlet_cut_off(outlet, RB_END_UNSUBSCRIBED);
        return;
    }
    outlet->size = writer->subscription->credit.capacity;
    outlet->round_trip = writer->subscription->round_trip;
    if (outlet->holder)
        rb_holder_hear(outlet->holder);
    if (outlet->terms.policy == RB_READS_LOG)
        return;
    rb_stream_hear(outlet);
    if (outlet->trunk)
        rb_trunk_hear(outlet->trunk);
    rb_outlet_note_room(outlet);
}

enum rb_status rb_outlet_create(struct rb_router *router, uint64_t id, uint64_t size,
                                struct rb_outlet_terms terms, struct rb_outlet **result)
{
    rb_lock();
    if (rb_map_get(&router->outlets, id))
        return rb_leave(rb_fail(RB_MISUSE, "another client has that address for replies"));
    struct rb_outlet *outlet = rb_alloc(sizeof *outlet);
    outlet->router = router;
    outlet->id = id;
    outlet->size = size;
    outlet->terms = terms;
    outlet->idler.trim = rb_stream_trim;
    rb_map_put(&router->outlets, id, *result = outlet);
    return rb_leave(RB_OK);
}

enum rb_status rb_outlet_attach(struct rb_outlet *outlet, struct rb_conn *conn, uint32_t bid,
                                uint64_t position)
{
    rb_lock();
    enum rb_status status = rb_stream_attach(outlet, conn, bid, position);
    if (!status && outlet->over)
        rb_writer_finish(&outlet->writer, outlet->eviction, 0);
    else if (!status)
        rb_outlet_on_changed(&outlet->writer);
    return rb_leave(status);
}

void rb_outlet_set_permit(struct rb_outlet *outlet, struct rb_permit *permit)
{
    rb_lock();
    outlet->terms.permit = permit;
    rb_unlock();
}

void rb_outlet_set_ration(struct rb_outlet *outlet, uint64_t messages)
{
    rb_lock();
    outlet->ration = messages;
    rb_outlet_count(outlet, (struct rb_traffic){0});
    rb_leave(RB_OK);
}

void rb_outlet_detach(struct rb_outlet *outlet)
{
    rb_lock();
    if (outlet->terms.resumes)
        rb_stream_detach(outlet, RB_END_PRODUCER_CLOSED);
    rb_leave(RB_OK);
}

struct rb_interest *rb_outlet_add_interest(struct rb_outlet *outlet, struct rb_bytes pattern,
                                           const struct rb_filter *filter)
{
    struct rb_interest *interest = rb_alloc(sizeof *interest);
    interest->outlet = outlet;
    rb_lock();
    rb_interest_enter(outlet->router, rb_outlet_trie(outlet), interest, pattern, filter);
    rb_list_append(&outlet->interests, &interest->in_outlet);
    rb_member_reconsider(outlet);
    rb_fifo_clear(&outlet->last_topic);
    if (outlet->cursor)
        rb_cursor_wake(outlet->cursor);
    rb_leave(RB_OK);
    return interest;
}

static void remove_interest(struct rb_interest *interest)
{
    struct rb_outlet *outlet = interest->outlet;
    if (interest->cohort)
        rb_cohort_leave(interest);
    else
        rb_interest_withdraw(outlet->router, rb_outlet_trie(outlet), interest);
    rb_fifo_clear(&outlet->last_topic);
    rb_list_remove(&interest->in_outlet);
    free(interest);
}

void rb_outlet_remove_interest(struct rb_interest *interest)
{
    rb_lock();
    struct rb_outlet *outlet = interest->outlet;
    if (outlet->over)
        rb_hand_take_back(outlet);
    remove_interest(interest);
    rb_member_reconsider(outlet);
    /* It may never read again, and so must not go on holding the publishers of that pattern. But a
     * client may have thousands that have had their ration, and each would get a copy. */
    if (outlet->terms.policy == RB_BLOCK && !(outlet->over && outlet->sink))
        rb_stream_set_aside(outlet, rb_outlet_wants_any);
    rb_outlet_release_deferred(outlet);
    rb_router_resume(outlet->router);
    rb_leave(RB_OK);
}

static bool is_full(const struct rb_outlet *outlet)
{
    bool is_silent = outlet->keeping.list && rb_now() - outlet->stirred_at >= RB_PLEDGE_TIME;
    if (is_silent || !rb_outlet_room(outlet))
        return true;
    return outlet->memberships.count &&
           (rb_member_has_backlog(outlet, UINT64_MAX) || !rb_outlet_keeps_up(outlet));
}

struct rb_outlet_stats rb_outlet_read_stats(struct rb_outlet *outlet, bool closely)
{
    rb_lock();
    struct rb_subscription *subscription = outlet->writer.subscription;
    struct rb_outlet_stats stats = {
        .traffic = outlet->traffic,
        .dropped = outlet->dropped,
        .evicted = outlet->eviction,
        .over = outlet->over,
        .attached = subscription,
    };
    if (!outlet->over || outlet->sink) {
        stats.backlog = rb_outlet_backlog(outlet);
        stats.progress = outlet->consumed + outlet->hand.received;
        stats.full = is_full(outlet);
        if (rb_outlet_keeps_bytes(outlet))
            stats.unconfirmed = outlet->end + outlet->deferred_size - outlet->arrived;
    }
    if (subscription) {
        uint64_t consumed = subscription->credit.consumed;
        uint64_t queued = rb_writer_end(&outlet->writer) - consumed;
        stats.backlog = queued + outlet->deferred_size;
        stats.starved = queued > outlet->size && !rb_credit_room(&subscription->credit);
        /* Unasked, a subscriber that has caught up would seem to stay up to a quarter behind. */
        if (queued)
            rb_subscription_ask(subscription, consumed + (closely ? 1 : queued));
    }
    rb_leave(RB_OK);
    return stats;
}

void rb_outlet_tell_absence(struct rb_outlet *outlet)
{
    rb_lock();
    rb_outlet_tell_drops(outlet);
    rb_outlet_queue_gap(outlet, RB_UNKNOWN_COUNT, "away");
    rb_leave(RB_OK);
}

void rb_outlet_evict(struct rb_outlet *outlet)
{
    rb_lock();
    rb_outlet_cut_off(outlet, outlet->terms.policy == RB_BLOCK ? RB_END_STALLED : RB_END_TOO_SLOW);
    rb_leave(RB_OK);
}

void rb_outlet_destroy(struct rb_outlet *outlet)
{
    rb_lock();
    struct rb_router *router = outlet->router;
    if (outlet->sink)
        outlet->sink->ops->ended(outlet->sink, false);
    outlet->over = true;
    rb_map_remove(&router->outlets, outlet->id);
    rb_hand_take_back(outlet);
    RB_EACH (node, &outlet->interests)
        remove_interest(RB_CONTAINER(node, struct rb_interest, in_outlet));
    rb_notice_unbind(&outlet->notice);
    if (outlet->cursor)
        rb_cursor_destroy(outlet->cursor);
    if (outlet->holder)
        rb_holder_lose_outlet(outlet->holder);
    rb_stream_detach(outlet, RB_END_PRODUCER_CLOSED);
    rb_stream_clear(outlet);
    rb_deposits_orphan(outlet);
    rb_fifo_free(&outlet->kept);
    rb_fifo_free(&outlet->deferred);
    rb_fifo_free(&outlet->last_topic);
    rb_fifo_free(&outlet->last_filter_sets);
    rb_map_free(&outlet->memberships);
    rb_shelf_free(&outlet->shelf);
    rb_list_remove(&outlet->idler.node);
    rb_trial_end(&outlet->trial);
    free(outlet);
    rb_router_resume(router);
    rb_router_stop_timers_if_idle(router);
    rb_leave(RB_OK);
}
