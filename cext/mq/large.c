/* How a record that is larger than its inlet's ring is put together, in a ring of its own. */
#include "mq/router.h"

/* The end of a large record stays unacknowledged until all of it has been delivered. */
#define LAST_WORD 8
/* A record's prefix, envelope, topic and headers are within this. */
#define MOST_LABEL rb_largest_record(0)

enum rb_step rb_large_start(struct rb_inlet *inlet)
{
    struct rb_record record;
    rb_record_read(rb_ring_at(inlet->ring, inlet->routed), sizeof(struct rb_prefix), &record);
    if (record.size > rb_largest_record(inlet->router->max_payload) + sizeof record.envelope ||
        record.size <= inlet->ring->capacity) {
        rb_fail(RB_LOST, "protocol error: a record is larger than max_message_size");
        return RB_MALFORMED;
    }
    if (!(inlet->large = rb_ring_create(record.size)))
        return RB_MALFORMED;
    inlet->large->wanted = UINT64_MAX;
    inlet->large_start = inlet->routed;
    inlet->assembly = RB_AWAITING_TURN;
    return RB_LARGE;
}

/* The budget is for records that are on their way in. One that waits for a subscriber must not keep
 * those for others out, and no more are assembled for that subscriber until it has gone. */
static void end_assembly(struct rb_inlet *inlet)
{
    if (inlet->assembly != RB_ASSEMBLING)
        return;
    inlet->assembly = RB_ASSEMBLED;
    inlet->router->assembling[inlet->terms.of_replies] -= inlet->large->capacity;
    rb_router_resume(inlet->router);
}

void rb_large_drop(struct rb_inlet *inlet)
{
    if (!inlet->large)
        return;
    end_assembly(inlet);
    rb_ring_disown(&inlet->large);
}

struct rb_ring *rb_large_copy(const struct rb_loan *loan)
{
    struct rb_ring *ring = rb_ring_create(loan->size);
    if (ring)
        memcpy(rb_ring_at(ring, 0), loan->bytes, loan->size);
    return ring;
}

/* Copies what has come of the first `size` bytes. Returns whether all of those have. */
static bool assemble(struct rb_inlet *inlet, uint64_t size)
{
    struct rb_ring *large = inlet->large;
    uint64_t have = rb_ring_head(large), from = inlet->large_start + have;
    uint64_t more =
        rb_min(size - have, rb_inlet_accepted(inlet) - rb_min(from, rb_inlet_accepted(inlet)));
    memcpy(rb_ring_at(large, have), rb_ring_at(inlet->ring, from), more);
    rb_ring_advance(large, more);
    rb_ring_release(inlet->ring,
                    inlet->large_start + rb_min(have + more, large->capacity - LAST_WORD));
    return have + more == size;
}

/* RB_LARGE once the record may take up memory: its subscribers have room, and so has the budget. */
static enum rb_step await_turn(struct rb_inlet *inlet)
{
    uint64_t size = inlet->large->capacity;
    uint64_t *charged = &inlet->router->assembling[inlet->terms.of_replies];
    if (!assemble(inlet, rb_min(size, MOST_LABEL)))
        return RB_INCOMPLETE;
    enum rb_step step = rb_router_preview(inlet);
    if (step != RB_LARGE)
        return step;
    if (*charged + size > inlet->router->budget)
        return RB_WAITING;
    *charged += size;
    inlet->assembly = RB_ASSEMBLING;
    return RB_LARGE;
}

enum rb_step rb_large_route(struct rb_inlet *inlet)
{
    uint64_t size = inlet->large->capacity, position = 0;
    enum rb_step step = inlet->assembly == RB_AWAITING_TURN ? await_turn(inlet) : RB_LARGE;
    if (step != RB_LARGE)
        return step;
    if (!assemble(inlet, size))
        return RB_INCOMPLETE;
    step = rb_router_pass(inlet, inlet->large, NULL, &position, size);
    end_assembly(inlet);
    if (step == RB_WAITING || step == RB_MALFORMED || (step == RB_INCOMPLETE && !position))
        return step;
    if (position != size) {
        rb_fail(RB_LOST, "protocol error: a record changed its size");
        return RB_MALFORMED;
    }
    inlet->routed += size;
    return RB_LARGE;
}
