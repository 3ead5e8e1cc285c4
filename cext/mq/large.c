/* How a record that is larger than its inlet's ring is put together, in a ring of its own. */
#include "mq/router.h"

/* The end of a large record stays unacknowledged until all of it has been delivered. */
#define LAST_WORD 8
/* A record's prefix, envelope, topic and headers are within this. */
#define MOST_LABEL rb_largest_record(0)

/* Senders are told of a lower limit, but a reload can overtake one. Another broker would send the
 * record for ever, so that is let in, once it is the only one. */
static bool is_beyond_limit(const struct rb_router *router, uint64_t size)
{
    return size > rb_account_most(router->memory) / 2;
}

enum rb_step rb_large_start(struct rb_inlet *inlet)
{
    struct rb_record record;
    rb_record_read(rb_ring_at(inlet->ring, inlet->routed), sizeof(struct rb_prefix), &record);
    if (record.size > rb_largest_record(inlet->router->max_payload) + sizeof record.envelope ||
        record.size <= inlet->ring->capacity) {
        rb_fail(RB_LOST, "protocol error: a record is larger than max_message_size");
        return RB_MALFORMED;
    }
    if (is_beyond_limit(inlet->router, record.size) && !inlet->arrival.is_trunk) {
        rb_fail(RB_LOST, "a message is larger than half of max_memory");
        return RB_MALFORMED;
    }
    if (!(inlet->large = rb_ring_create(record.size)))
        return RB_MALFORMED;
    inlet->large->wanted = UINT64_MAX;
    inlet->large_start = inlet->routed;
    inlet->assembly = RB_AWAITING_TURN;
    return RB_LARGE;
}

void rb_large_drop(struct rb_inlet *inlet)
{
    if (!inlet->large)
        return;
    inlet->router->in_large -= inlet->large->charged;
    rb_ring_disown(&inlet->large);
    rb_router_resume(inlet->router);
}

struct rb_ring *rb_large_copy(struct rb_router *router, struct rb_bytes records)
{
    struct rb_ring *ring = rb_ring_create(records.size);
    if (ring) {
        memcpy(rb_ring_at(ring, 0), records.data, records.size);
        rb_ring_charge(ring, router->memory, records.size);
    }
    return ring;
}

/* Copies what has come of the first `size` bytes. RB_LARGE once it has all of those. */
static enum rb_step assemble(struct rb_inlet *inlet, uint64_t size)
{
    struct rb_ring *large = inlet->large;
    uint64_t have = rb_ring_head(large), from = inlet->large_start + have;
    uint64_t come =
        rb_min(size - have, rb_inlet_accepted(inlet) - rb_min(from, rb_inlet_accepted(inlet)));
    uint64_t more = rb_pace_copy(&inlet->router->pace, come, false);
    memcpy(rb_ring_at(large, have), rb_ring_at(inlet->ring, from), more);
    rb_ring_advance(large, more);
    rb_ring_release(inlet->ring,
                    inlet->large_start + rb_min(have + more, large->capacity - LAST_WORD));
    inlet->rests = more < come;
    return inlet->rests ? RB_WAITING : have + more == size ? RB_LARGE : RB_INCOMPLETE;
}

/* RB_LARGE once the record may take up memory: its subscribers have room, and so has its tenant.
 * Messages leave some to replies, since their subscribers may be waiting to send those. */
static enum rb_step await_turn(struct rb_inlet *inlet)
{
    uint64_t size = inlet->large->capacity;
    struct rb_router *router = inlet->router;
    enum rb_step step = assemble(inlet, rb_min(size, MOST_LABEL));
    if (step != RB_LARGE || (step = rb_router_preview(inlet)) != RB_LARGE)
        return step;
    uint64_t kept =
        inlet->terms.of_replies ? 0 : rb_min(router->in_large, rb_account_most(router->memory) / 4);
    if (is_beyond_limit(router, size) ? router->in_large
                                      : size + kept > rb_account_room(router->memory))
        return RB_WAITING;
    rb_ring_charge(inlet->large, router->memory, size);
    router->in_large += size;
    inlet->assembly = RB_ASSEMBLING;
    return RB_LARGE;
}

enum rb_step rb_large_route(struct rb_inlet *inlet)
{
    uint64_t size = inlet->large->capacity, position = 0;
    enum rb_step step = inlet->assembly == RB_AWAITING_TURN ? await_turn(inlet) : RB_LARGE;
    if (step != RB_LARGE || (step = assemble(inlet, size)) != RB_LARGE)
        return step;
    step = rb_router_pass(inlet, inlet->large, NULL, &position, size);
    inlet->assembly = RB_ASSEMBLED;
    if (step == RB_WAITING || step == RB_MALFORMED || (step == RB_INCOMPLETE && !position))
        return step;
    if (position != size) {
        rb_fail(RB_LOST, "protocol error: a record changed its size");
        return RB_MALFORMED;
    }
    inlet->routed += size;
    return RB_LARGE;
}
