/* A client's stream of records in the broker: its life, and when it is routed. */
#include <stdlib.h>

#include "mq/peer.h"

#define REPLAY_RING_SIZE (4 << 20)

/* ---- The end ---- */

static void finish(struct rb_inlet *inlet)
{
    rb_inlet_note_caught_up(inlet);
    if (inlet->overdraft)
        inlet->overdraft->ended = NULL;
    inlet->overdraft = NULL;
    rb_large_drop(inlet);
    rb_list_remove(&inlet->pressed);
    rb_list_remove(&inlet->idler.node);
    rb_task_cancel(&inlet->task);
    rb_ring_disown(&inlet->ring);
}

static void on_freed(void *owner)
{
    rb_task_defer(&((struct rb_inlet *)owner)->task);
}

static void retire(struct rb_inlet *inlet)
{
    if (inlet->retired)
        return;
    inlet->retired = true;
    if (inlet->inquiry)
        rb_inquiry_decide(inlet->inquiry, true);
    inlet->synced = rb_source_leave(&inlet->source, inlet->resumption.base + inlet->routed);
    if (inlet->input) {
        /* The publisher learns how far it got, and so what it has to send again. */
        rb_input_report(inlet->input);
        rb_input_cancel(inlet->input);
    }
    inlet->input = NULL;
    if (inlet->supplier) {
        inlet->supplier->inlet = NULL;
        inlet->supplier->ops->retired(inlet->supplier);
    }
    inlet->supplier = NULL;
    if (inlet->cursor)
        rb_cursor_destroy(inlet->cursor);
    inlet->cursor = NULL;
    inlet->replaying = false;
    rb_list_remove(&inlet->waiting);
    rb_trial_end(&inlet->trial);
    rb_ring_disown(&inlet->ahead);
    if (!inlet->overdraft) {
        rb_large_drop(inlet);
        rb_inlet_note_caught_up(inlet);
    }
    inlet->ring->freed = on_freed;
    inlet->ring->owner = inlet;
    rb_ring_release(inlet->ring, rb_max(inlet->routed, rb_ring_released(inlet->ring)));
    rb_inlet_press(inlet);
    rb_task_defer(&inlet->task);
}

/* ---- Routing ---- */

static void route(struct rb_inlet *inlet)
{
    rb_fifo_clear(&inlet->debts);
    rb_list_remove(&inlet->waiting);
    rb_idler_stir(inlet->router, &inlet->idler);
    rb_pace_note_work(&inlet->router->pace, inlet->router);
    inlet->rests = false;
    enum rb_step step;
    while ((step = rb_inlet_route_stretch(inlet)) == RB_LARGE && !inlet->overdraft)
        continue;
    rb_inlet_note_arrival(inlet);
    rb_inlet_tell_taken(inlet);
    rb_inlet_press(inlet);
    if (step == RB_MALFORMED) {
        if (inlet->input)
            rb_link_reject(&inlet->input->conn->link);
        retire(inlet);
    } else if (step == RB_WAITING && !inlet->overdraft && inlet->rests) {
        rb_inlet_note_caught_up(inlet);
        rb_inlet_rest(inlet);
    } else if (step == RB_WAITING && !inlet->overdraft) {
        rb_list_append(&inlet->router->waiting, &inlet->waiting);
        if (rb_memory_is_short(inlet->router)) {
            inlet->router->looks_again = true;
            rb_router_review_soon(inlet->router);
        }
        rb_inlet_note_held(inlet);
    } else if (!inlet->overdraft) {
        rb_inlet_note_caught_up(inlet);
        /* Nobody would send a replay's records again, so it stays until they are committed. */
        if (!inlet->input && !inlet->supplier && !inlet->replaying &&
            !(inlet->cursor && inlet->source.appends.first))
            retire(inlet);
    }
}

static void on_task(struct rb_task *task)
{
    struct rb_inlet *inlet = RB_CONTAINER(task, struct rb_inlet, task);
    if (inlet->overdraft)
        return;
    if (!inlet->retired && !inlet->paused) {
        route(inlet);
    } else if (inlet->retired && !inlet->ring->holds.first) {
        finish(inlet);
        rb_notice_post(&inlet->notice);
    }
}

static void on_arrived(void *owner)
{
    struct rb_inlet *inlet = owner;
    if (inlet->ring && (rb_inlet_is_stopped(inlet) || inlet->paused))
        rb_inlet_note_arrival(inlet);
    if (inlet->ring && !rb_inlet_is_stopped(inlet))
        rb_task_defer(&inlet->task);
}

static void on_asked(void *owner)
{
    rb_inlet_press(owner);
}

/* Its ring will use no more pages than it has. */
static void note_end_of_bytes(struct rb_inlet *inlet)
{
    struct rb_ring *ring = inlet->ring;
    if (ring && !ring->region->is_pinned) {
        uint64_t used = rb_max(rb_ring_head(ring), RB_LEAST_RING);
        rb_ring_charge(ring, inlet->router->memory, rb_min(used, ring->capacity));
    }
    on_arrived(inlet);
}

static void on_ended(void *owner, enum rb_status status)
{
    (void)status;
    struct rb_inlet *inlet = owner;
    inlet->input = NULL;
    note_end_of_bytes(inlet);
}

static const struct rb_input_ops input_ops = {on_arrived, on_asked, on_ended};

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

static void on_committed(struct rb_source *source)
{
    struct rb_inlet *inlet = RB_CONTAINER(source, struct rb_inlet, source);
    rb_inlet_tell_taken(inlet);
    if (inlet->cursor && !source->appends.first)
        on_arrived(inlet);
}

static void on_receipt(struct rb_source *source, struct rb_bytes bytes, struct rb_receipt receipt)
{
    struct rb_supplier *supplier = RB_CONTAINER(source, struct rb_inlet, source)->supplier;
    struct rb_record record;
    if (supplier && rb_record_read(bytes.data, bytes.size, &record))
        supplier->ops->logged(supplier, &record, receipt);
}

static void on_room(void *owner)
{
    struct rb_supplier *supplier = ((struct rb_inlet *)owner)->supplier;
    if (supplier)
        supplier->ops->progressed(supplier);
}

void rb_inlet_note_supply(struct rb_inlet *inlet)
{
    on_arrived(inlet);
}

void rb_inlet_end_supply(struct rb_supplier *supplier)
{
    struct rb_inlet *inlet = supplier->inlet;
    supplier->inlet = NULL;
    inlet->supplier = NULL;
    note_end_of_bytes(inlet);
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
    rb_inlet_note_held(inlet);
}

/* ---- For the control plane ---- */

/* The id of an outlet that the inlet waits for, or else last waited for; or 0. */
static uint64_t holder(const struct rb_inlet *inlet)
{
    uint64_t id = 0;
    for (size_t i = 0; i < RB_COUNT(&inlet->debts, struct rb_debt); i++) {
        struct rb_debt debt = RB_ITEMS(&inlet->debts, struct rb_debt)[i];
        const struct rb_outlet *outlet = rb_map_get(&inlet->router->outlets, debt.outlet);
        if (!outlet || (outlet->over && !outlet->sink))
            continue;
        id = debt.outlet;
        uint64_t delivered =
            rb_outlet_keeps_bytes(outlet) ? outlet->arrived : outlet->writer.subscription->dequeued;
        if (delivered < debt.end)
            break;
    }
    return id;
}

static uint64_t received(const struct rb_inlet *inlet)
{
    struct rb_supplier *supplier = inlet->supplier;
    return supplier ? rb_min(supplier->ops->received(supplier), inlet->limit)
                    : rb_inlet_accepted(inlet);
}

static void trim(struct rb_idler *idler)
{
    struct rb_inlet *inlet = RB_CONTAINER(idler, struct rb_inlet, idler);
    struct rb_ring *ring = inlet->ring;
    if (rb_ring_tail(ring) != rb_ring_head(ring))
        rb_idler_stir(inlet->router, idler); /* Nothing else would tell it of the last holds. */
    else if (inlet->input)
        rb_input_trim(inlet->input);
    else if (inlet->supplier)
        inlet->supplier->ops->trim(inlet->supplier);
}

static struct rb_inlet *make(struct rb_router *router)
{
    struct rb_inlet *inlet = rb_alloc(sizeof *inlet);
    *inlet = (struct rb_inlet){
        .router = router,
        .source = {.on_fault = on_fault, .on_committed = on_committed, .on_receipt = on_receipt},
        .made_at = rb_now(),
        .limit = UINT64_MAX,
        .task.run = on_task,
        .idler.trim = trim,
    };
    return inlet;
}

enum rb_status rb_inlet_create(struct rb_router *router, struct rb_conn *conn, uint32_t bid,
                               uint64_t size, struct rb_terms terms,
                               struct rb_resumption resumption, struct rb_inlet **result)
{
    struct rb_inlet *inlet = make(router);
    inlet->terms = terms;
    inlet->resumption = resumption;
    inlet->paused = true;
    struct rb_input_terms input = {
        size, terms.resumes ? RB_INPUT_TAKEN_FIRST : RB_INPUT_ACKNOWLEDGED, terms.sizing,
        terms.of_replies ? RB_NO_LOANS : RB_PASSES_LOANS, terms.is_guarded};
    rb_lock();
    input.size = rb_memory_grant(router, size);
    if (!input.size && terms.is_owed_memory)
        input.size = RB_LEAST_RING;
    enum rb_status status =
        input.size ? rb_input_open(conn, bid, input, &input_ops, inlet, &inlet->input) : RB_LOST;
    if (status) {
        free(inlet);
    } else {
        inlet->ring = rb_ring_ref(inlet->input->ring);
        rb_ring_charge(inlet->ring, router->memory, input.size << inlet->input->is_guarded);
        inlet->input->window.passes_on = true;
        router->inlets++;
        rb_router_start_timers(router, conn->link.watch.worker);
        *result = inlet;
    }
    return rb_leave(status);
}

enum rb_status rb_inlet_create_supplied(struct rb_router *router, struct rb_supplier *supplier,
                                        struct rb_worker *worker, uint64_t size, uint64_t key,
                                        struct rb_inlet **result)
{
    if (!(size = rb_memory_grant(router, size)))
        return RB_LOST;
    struct rb_ring *ring = rb_ring_create(size);
    if (!ring)
        return RB_SYSTEM;
    rb_ring_charge(ring, router->memory, size);
    struct rb_inlet *inlet = *result = make(router);
    inlet->terms.is_checked = inlet->paused = true;
    inlet->resumption.key = key;
    inlet->supplier = supplier;
    inlet->ring = ring;
    ring->freed = on_room;
    ring->owner = inlet;
    supplier->inlet = inlet;
    router->inlets++;
    rb_router_start_timers(router, worker);
    return RB_OK;
}

enum rb_status rb_inlet_create_replay(struct rb_router *router, struct rb_log *stage, uint64_t key,
                                      struct rb_inlet **result)
{
    struct rb_ring *ring = rb_ring_create(REPLAY_RING_SIZE);
    if (!ring)
        return RB_SYSTEM;
    struct rb_inlet *inlet = make(router);
    inlet->resumption.key = key;
    inlet->replaying = true;
    inlet->ring = ring;
    rb_ring_charge(ring, router->memory, REPLAY_RING_SIZE);
    rb_lock();
    struct rb_span all = {.until = stage->next_offset};
    enum rb_status status = rb_cursor_create(stage, all, ring, &replay_ops, inlet, &inlet->cursor);
    if (status) {
        rb_ring_unref(ring);
        free(inlet);
    } else {
        router->inlets++;
        *result = inlet;
    }
    return rb_leave(status);
}

void rb_inlet_pause(struct rb_inlet *inlet, bool paused)
{
    rb_lock();
    inlet->paused = paused;
    on_arrived(inlet);
    rb_leave(RB_OK);
}

struct rb_inlet_stats rb_inlet_read_stats(struct rb_inlet *inlet, bool watch)
{
    rb_lock();
    struct rb_ring *ring = inlet->ring, *large = inlet->large;
    struct rb_inlet_stats stats = {
        .traffic = inlet->traffic, .done = !ring, .is_recalled = inlet->is_recalled};
    if (ring) {
        uint64_t end = received(inlet);
        stats.busy = rb_inlet_is_stopped(inlet) || inlet->task.node.list || inlet->replaying ||
                     (ring->holds.first && !inlet->source.faulted_by) ||
                     (inlet->paused && !inlet->retired && end > inlet->routed);
        stats.busy |= inlet->input && inlet->routed < inlet->resumption.repeats;
        stats.busy |= inlet->supplier && inlet->routed < end;
        stats.backlog = end - rb_min(rb_inlet_taken(inlet), end);
        stats.memory = ring->charged + (large ? large->charged : 0);
        if (large && (inlet->input || inlet->supplier) && rb_ring_room(ring) &&
            inlet->assembly == RB_ASSEMBLING)
            stats.starved_at = inlet->large_start + rb_ring_head(large);
    }
    if (inlet->held_since) {
        stats.held_for = rb_max(rb_now() - inlet->held_since, 1);
        stats.held_by = holder(inlet);
    }
    if (watch)
        inlet->watched = inlet->held_since;
    rb_unlock();
    return stats;
}

void rb_inlet_set_permits(struct rb_inlet *inlet, struct rb_permit *permit,
                          struct rb_permit *publishing)
{
    rb_lock();
    inlet->terms.permit = permit;
    inlet->terms.publishing = publishing;
    rb_unlock();
}

void rb_inlet_stop(struct rb_inlet *inlet)
{
    rb_lock();
    if (inlet->ring && !inlet->cursor) {
        /* Its client has to hear that these are done, or it would send them to the next broker. */
        inlet->limit = rb_max(received(inlet), inlet->resumption.repeats);
        rb_inlet_press(inlet);
    }
    rb_leave(RB_OK);
}

struct rb_progress rb_inlet_retire(struct rb_inlet *inlet)
{
    rb_lock();
    retire(inlet);
    uint64_t base = inlet->resumption.base, safe = rb_inlet_routed_in_credit(inlet);
    if (inlet->ring)
        safe = rb_min(safe, rb_ring_tail(inlet->ring));
    struct rb_progress progress = {rb_min(base + safe, inlet->synced),
                                   base + rb_max(inlet->routed, inlet->resumption.repeats)};
    rb_leave(RB_OK);
    return progress;
}

/* Otherwise a few bytes would keep the whole of its ring in memory. */
static void free_ring(struct rb_inlet *inlet)
{
    struct rb_router *router = inlet->router;
    uint64_t stamp = ++router->stamp;
    for (size_t i = 0; i < RB_COUNT(&inlet->debts, struct rb_debt) && !inlet->large; i++) {
        uint64_t id = RB_ITEMS(&inlet->debts, struct rb_debt)[i].outlet;
        struct rb_outlet *outlet = rb_map_get(&router->outlets, id);
        if (outlet && outlet->stamp != stamp) {
            outlet->stamp = stamp;
            rb_stream_set_aside(outlet, NULL);
        }
    }
    RB_EACH (node, &router->keeping) {
        struct rb_outlet *outlet = RB_CONTAINER(node, struct rb_outlet, keeping);
        if (rb_stream_holds(outlet, inlet->ring))
            rb_stream_set_aside(outlet, NULL);
    }
}

void rb_inlet_destroy(struct rb_inlet *inlet)
{
    rb_lock();
    retire(inlet);
    if (inlet->ring && inlet->ring->holds.first)
        free_ring(inlet);
    finish(inlet);
    rb_trunks_forget(inlet);
    rb_arrival_end(inlet);
    rb_fifo_free(&inlet->debts);
    rb_fifo_free(&inlet->arrivals);
    rb_notice_unbind(&inlet->notice);
    inlet->router->inlets--;
    rb_router_stop_timers_if_idle(inlet->router);
    free(inlet);
    rb_leave(RB_OK);
}
