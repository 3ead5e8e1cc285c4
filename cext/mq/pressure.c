/* What an inlet's client is waiting for, and who keeps it waiting. */
#include "mq/peer.h"

void rb_inlet_note_held(struct rb_inlet *inlet)
{
    if (inlet->input)
        inlet->input->window.was_held = true;
    if (!inlet->held_since) {
        inlet->router->inlets_held++;
        inlet->router->held_since += inlet->held_since = rb_now();
    }
    if (!inlet->watched)
        rb_notice_post(&inlet->notice);
    inlet->watched = true;
}

void rb_inlet_note_caught_up(struct rb_inlet *inlet)
{
    struct rb_router *router = inlet->router;
    if (!inlet->held_since)
        return;
    router->inlets_held--;
    router->held_since -= inlet->held_since;
    router->stats.held += rb_now() - inlet->held_since;
    inlet->held_since = 0;
}

uint64_t rb_inlet_routed_in_credit(const struct rb_inlet *inlet)
{
    if (!inlet->overdraft)
        return inlet->routed;
    return inlet->overdraft->ring == inlet->ring ? inlet->overdraft->start : inlet->large_start;
}

uint64_t rb_inlet_taken(const struct rb_inlet *inlet)
{
    struct rb_node *unsynced = inlet->source.appends.first;
    uint64_t routed = rb_min(rb_inlet_routed_in_credit(inlet), rb_trunks_taken(inlet));
    if (!unsynced)
        return routed;
    uint64_t position = RB_CONTAINER(unsynced, struct rb_append, in_source)->run.position;
    return rb_min(routed, position - inlet->resumption.base);
}

void rb_inlet_tell_taken(struct rb_inlet *inlet)
{
    if (inlet->input && inlet->terms.resumes)
        rb_input_take(inlet->input, rb_inlet_taken(inlet));
    if (inlet->supplier)
        inlet->supplier->ops->progressed(inlet->supplier);
}

/* Whether its client's flush has yet to hear from another broker. */
static bool awaits_peer(const struct rb_inlet *inlet)
{
    return inlet->untaken.first && inlet->input && inlet->input->polled > rb_trunks_taken(inlet);
}

void rb_inlet_press(struct rb_inlet *inlet)
{
    struct rb_ring *ring = inlet->ring;
    uint64_t head = rb_ring_head(ring), asked = inlet->input ? inlet->input->asked : 0;
    uint64_t window = inlet->input ? inlet->input->window.size : ring->capacity;
    uint64_t step = inlet->input ? rb_window_step(&inlet->input->window) : window / 4;
    if (awaits_peer(inlet))
        asked = rb_max(asked, inlet->input->polled);
    bool is_over = inlet->retired || inlet->limit != UINT64_MAX;
    ring->wanted = is_over ? UINT64_MAX : rb_max(asked, head - rb_min(head, window / 2));
    bool is_pressed = ring->holds.first && rb_ring_tail(ring) < ring->wanted;
    /* A poll for each pass would double the frames of a subscriber that keeps up. */
    if (inlet->overdraft || is_over || (is_pressed && asked > rb_ring_tail(ring)) ||
        head - inlet->polled >= step) {
        inlet->polled = head;
        rb_streams_poll(inlet->router);
    }
    if (is_pressed || inlet->overdraft) {
        rb_list_append(&inlet->router->pressed, &inlet->pressed);
        rb_router_review_soon(inlet->router);
    }
}

/* An outlet that has had bytes of the ring for a while, without confirming any. */
static struct rb_outlet *silent_holder(const struct rb_inlet *inlet)
{
    uint64_t now = rb_now();
    RB_EACH (node, &inlet->router->keeping) {
        struct rb_outlet *outlet = RB_CONTAINER(node, struct rb_outlet, keeping);
        if (now - outlet->stirred_at >= RB_PLEDGE_TIME && rb_stream_holds(outlet, inlet->ring))
            return outlet;
    }
    RB_EACH (node, &inlet->router->deferring) {
        struct rb_outlet *outlet = RB_CONTAINER(node, struct rb_outlet, deferring);
        if (rb_stream_holds(outlet, inlet->ring))
            return outlet;
    }
    return NULL;
}

bool rb_inlet_review(struct rb_inlet *inlet)
{
    struct rb_ring *ring = inlet->ring;
    bool is_pressed =
        !rb_inlet_is_stopped(inlet) && ring->holds.first && rb_ring_tail(ring) < ring->wanted;
    if (!is_pressed)
        rb_list_remove(&inlet->pressed);
    if (rb_inlet_is_stopped(inlet))
        return false;
    bool waits = !inlet->input || inlet->input->asked > rb_ring_tail(ring) || !rb_ring_room(ring) ||
                 awaits_peer(inlet);
    struct rb_outlet *holder = is_pressed && waits ? silent_holder(inlet) : NULL;
    const struct rb_outlet *vault = rb_map_get(&inlet->router->outlets, inlet->terms.vault);
    /* A client that is leaving cannot be kept for as long as a group's backlog takes. */
    bool is_leaving = !inlet->arrival.is_trunk && (!vault || vault->retiring.list);
    if (holder && holder->deferred_size && is_leaving) {
        rb_stream_set_deferred_aside(holder);
    } else if (holder) {
        rb_fifo_clear(&inlet->debts);
        rb_inlet_note_debt(inlet, holder->id, UINT64_MAX);
        rb_inlet_note_held(inlet);
    } else {
        rb_inlet_note_caught_up(inlet);
    }
    return is_pressed;
}
