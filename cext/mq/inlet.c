/* A client's stream of records in the broker: when it is routed, and how a record that is larger
 * than its ring is put together. */
#include <stdlib.h>

#include "base/clock.h"
#include "mq/router.h"

/* The end of a large record stays unacknowledged until all of it has been sent on. */
#define LAST_WORD 8
#define REPLAY_RING_SIZE (1 << 20)

static uint64_t accepted(const struct rb_inlet *inlet)
{
    return rb_min(rb_ring_head(inlet->ring), inlet->limit);
}

static void note_held(struct rb_inlet *inlet)
{
    if (!inlet->held_since) {
        inlet->router->inlets_held++;
        inlet->router->held_since += inlet->held_since = rb_now();
    }
    if (!inlet->watched)
        rb_notice_post(&inlet->notice);
    inlet->watched = true;
}

static void note_caught_up(struct rb_inlet *inlet)
{
    struct rb_router *router = inlet->router;
    if (!inlet->held_since)
        return;
    router->inlets_held--;
    router->held_since -= inlet->held_since;
    router->stats.held += rb_now() - inlet->held_since;
    inlet->held_since = 0;
}

/* ---- Large records ---- */

/* RB_LARGE once there is a ring for the record at `routed`. */
static enum rb_step start_large(struct rb_inlet *inlet)
{
    struct rb_router *router = inlet->router;
    struct rb_record record;
    rb_record_read(rb_ring_at(inlet->ring, inlet->routed), sizeof(struct rb_prefix), &record);
    if (record.size > rb_largest_record(router->max_payload) ||
        record.size <= inlet->ring->capacity) {
        rb_fail(RB_LOST, "protocol error: a record is larger than max_message_size");
        return RB_MALFORMED;
    }
    if (router->assembling[inlet->terms.of_replies] + record.size > router->budget)
        return RB_WAITING;
    if (!(inlet->large = rb_ring_create(record.size)))
        return RB_MALFORMED;
    inlet->large_start = inlet->routed;
    router->assembling[inlet->terms.of_replies] += record.size;
    return RB_LARGE;
}

static void drop_large(struct rb_inlet *inlet)
{
    if (!inlet->large)
        return;
    inlet->router->assembling[inlet->terms.of_replies] -= inlet->large->capacity;
    rb_ring_disown(&inlet->large);
    rb_router_resume(inlet->router);
}

/* RB_LARGE once it is routed. */
static enum rb_step route_large(struct rb_inlet *inlet)
{
    struct rb_ring *large = inlet->large;
    uint64_t have = rb_ring_head(large), from = inlet->large_start + have, position = 0;
    uint64_t size = rb_min(large->capacity - have, accepted(inlet) - rb_min(from, accepted(inlet)));
    memcpy(rb_ring_at(large, have), rb_ring_at(inlet->ring, from), size);
    rb_ring_advance(large, size);
    have += size;
    rb_ring_release(inlet->ring, inlet->large_start + rb_min(have, large->capacity - LAST_WORD));
    if (have < large->capacity)
        return RB_INCOMPLETE;
    enum rb_step step = rb_router_pass(inlet, large, &position, have);
    if (step == RB_WAITING || step == RB_MALFORMED)
        return step;
    if (position != have) {
        rb_fail(RB_LOST, "protocol error: a record changed its size");
        return RB_MALFORMED;
    }
    inlet->routed += have;
    return RB_LARGE;
}

/* ---- Routing ---- */

/* RB_LARGE: there is more to do, unless the inlet has parked. */
static enum rb_step route_some(struct rb_inlet *inlet)
{
    if (inlet->large && inlet->routed == inlet->large_start)
        return route_large(inlet);
    drop_large(inlet);
    uint64_t end = rb_max(accepted(inlet), inlet->routed);
    enum rb_step step = rb_router_pass(inlet, inlet->ring, &inlet->routed, end);
    rb_ring_release(inlet->ring, inlet->routed);
    return step == RB_LARGE && !inlet->overdraft ? start_large(inlet) : step;
}

static void stop_replay(struct rb_inlet *inlet)
{
    if (inlet->cursor)
        rb_cursor_destroy(inlet->cursor);
    inlet->cursor = NULL;
}

static void finish(struct rb_inlet *inlet)
{
    note_caught_up(inlet);
    stop_replay(inlet);
    drop_large(inlet);
    rb_list_remove(&inlet->waiting);
    rb_task_cancel(&inlet->task);
    rb_ring_unref(inlet->ring);
    inlet->ring = NULL;
}

static void on_task(struct rb_task *task)
{
    struct rb_inlet *inlet = RB_CONTAINER(task, struct rb_inlet, task);
    rb_fifo_clear(&inlet->debts);
    rb_list_remove(&inlet->waiting);
    enum rb_step step;
    while ((step = route_some(inlet)) == RB_LARGE && !inlet->overdraft)
        continue;
    if (step == RB_MALFORMED) {
        if (inlet->input)
            rb_link_reject(&inlet->input->conn->link);
        inlet->replaying = false;
    } else if (inlet->overdraft) {
        return;
    } else if (step == RB_WAITING) {
        rb_list_append(&inlet->router->waiting, &inlet->waiting);
        note_held(inlet);
        return;
    }
    note_caught_up(inlet);
    if (!inlet->input && !inlet->replaying) {
        finish(inlet);
        rb_notice_post(&inlet->notice);
    }
}

static void on_arrived(void *owner)
{
    struct rb_inlet *inlet = owner;
    if (inlet->ring && !inlet->overdraft && !inlet->waiting.list)
        rb_task_defer(&inlet->task);
}

static void on_ended(void *owner, enum rb_status status)
{
    (void)status;
    struct rb_inlet *inlet = owner;
    inlet->input = NULL;
    on_arrived(inlet);
}

static const struct rb_input_ops input_ops = {.arrived = on_arrived, .ended = on_ended};

static void on_replayed(void *owner, bool last)
{
    struct rb_inlet *inlet = owner;
    inlet->replaying = !last;
    on_arrived(inlet);
}

static const struct rb_cursor_ops replay_ops = {.wrote = on_replayed};

static void on_fault(struct rb_source *source, const char *fault)
{
    struct rb_inlet *inlet = RB_CONTAINER(source, struct rb_inlet, source);
    if (inlet->input)
        rb_input_tell_fault(inlet->input, fault);
}

static void on_repaid(struct rb_hold *hold)
{
    struct rb_inlet *inlet = hold->owner;
    inlet->overdraft = NULL;
    on_arrived(inlet);
}

void rb_inlet_park(struct rb_inlet *inlet, struct rb_hold *overdraft)
{
    inlet->overdraft = overdraft;
    overdraft->ended = on_repaid;
    overdraft->owner = inlet;
    /* A replay's ring refills as it is released, which may have called for another pass. */
    rb_task_cancel(&inlet->task);
    note_held(inlet);
}

/* ---- For the control plane ---- */

/* The id of an outlet that the inlet waits for, or else last waited for; or 0. */
static uint64_t holder(const struct rb_inlet *inlet)
{
    uint64_t id = 0;
    for (size_t i = 0; i < RB_COUNT(&inlet->debts, struct rb_debt); i++) {
        struct rb_debt debt = RB_ITEMS(&inlet->debts, struct rb_debt)[i];
        const struct rb_outlet *outlet = rb_map_get(&inlet->router->outlets, debt.outlet);
        if (!outlet || !outlet->writer.subscription)
            continue;
        id = debt.outlet;
        if (outlet->writer.subscription->dequeued < debt.end)
            break;
    }
    return id;
}

enum rb_status rb_inlet_create(struct rb_router *router, struct rb_conn *conn, uint32_t bid,
                               uint64_t size, struct rb_terms terms,
                               struct rb_resumption resumption, struct rb_inlet **result)
{
    struct rb_inlet *inlet = rb_alloc(sizeof *inlet);
    *inlet = (struct rb_inlet){
        .router = router,
        .terms = terms,
        .resumption = resumption,
        .source = {.key = resumption.key, .on_fault = on_fault},
        .limit = UINT64_MAX,
        .task.run = on_task,
    };
    rb_lock();
    enum rb_status status =
        rb_input_open(conn, bid, size, RB_INPUT_ACKNOWLEDGED, &input_ops, inlet, &inlet->input);
    if (status) {
        free(inlet);
    } else {
        inlet->ring = rb_ring_ref(inlet->input->ring);
        *result = inlet;
    }
    return rb_leave(status);
}

enum rb_status rb_inlet_create_replay(struct rb_router *router, struct rb_log *stage,
                                      struct rb_inlet **result)
{
    struct rb_ring *ring = rb_ring_create(REPLAY_RING_SIZE);
    if (!ring)
        return RB_SYSTEM;
    struct rb_inlet *inlet = rb_alloc(sizeof *inlet);
    *inlet = (struct rb_inlet){.router = router,
                               .replaying = true,
                               .ring = ring,
                               .limit = UINT64_MAX,
                               .task.run = on_task};
    rb_lock();
    struct rb_span all = {.until = stage->next_offset};
    enum rb_status status = rb_cursor_create(stage, all, ring, &replay_ops, inlet, &inlet->cursor);
    if (status) {
        rb_ring_unref(ring);
        free(inlet);
    } else {
        *result = inlet;
    }
    return rb_leave(status);
}

struct rb_inlet_stats rb_inlet_read_stats(struct rb_inlet *inlet, bool watch)
{
    rb_lock();
    struct rb_inlet_stats stats = {.traffic = inlet->traffic, .done = !inlet->ring};
    if (inlet->ring) {
        stats.busy = inlet->overdraft || inlet->waiting.list || inlet->task.node.list;
        stats.backlog = accepted(inlet) - rb_min(rb_ring_tail(inlet->ring), accepted(inlet)) +
                        (inlet->large ? rb_ring_head(inlet->large) : 0);
        if (inlet->large && inlet->input && rb_ring_room(inlet->ring) &&
            rb_ring_head(inlet->large) < inlet->large->capacity)
            stats.starved_at = inlet->large_start + rb_ring_head(inlet->large);
    }
    stats.busy |= inlet->replaying || (inlet->source.appends.first && !inlet->source.faulted_by);
    if (inlet->held_since) {
        stats.held_for = rb_max(rb_now() - inlet->held_since, 1);
        stats.held_by = holder(inlet);
    }
    if (watch)
        inlet->watched = inlet->held_since;
    rb_unlock();
    return stats;
}

void rb_inlet_stop(struct rb_inlet *inlet)
{
    rb_lock();
    if (inlet->ring && !inlet->cursor)
        inlet->limit = accepted(inlet);
    rb_unlock();
}

/* Otherwise its overdraft would keep the whole of its ring in memory. */
static void settle_debts(struct rb_inlet *inlet)
{
    inlet->overdraft->ended = NULL;
    uint64_t stamp = ++inlet->router->stamp;
    for (size_t i = 0; i < RB_COUNT(&inlet->debts, struct rb_debt) && !inlet->large; i++) {
        uint64_t id = RB_ITEMS(&inlet->debts, struct rb_debt)[i].outlet;
        struct rb_outlet *outlet = rb_map_get(&inlet->router->outlets, id);
        if (outlet && outlet->writer.subscription && outlet->stamp != stamp) {
            outlet->stamp = stamp;
            rb_subscription_set_aside(outlet->writer.subscription);
        }
    }
}

struct rb_progress rb_inlet_destroy(struct rb_inlet *inlet)
{
    rb_lock();
    uint64_t base = inlet->resumption.base;
    struct rb_progress progress = {rb_source_leave(&inlet->source, base + inlet->routed),
                                   base + rb_max(inlet->routed, inlet->resumption.repeats)};
    if (inlet->input) {
        /* The publisher learns how far it got, and so what it has to send again. */
        rb_input_report(inlet->input);
        rb_input_cancel(inlet->input);
    }
    if (inlet->overdraft)
        settle_debts(inlet);
    finish(inlet);
    rb_fifo_free(&inlet->debts);
    rb_notice_unbind(&inlet->notice);
    free(inlet);
    rb_leave(RB_OK);
    return progress;
}
