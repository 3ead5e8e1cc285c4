/* Where an inlet's next records lie: in its ring, in a loan, or in a ring of their own. */
#include "mq/router.h"

static enum rb_step refuse_overlap(void)
{
    rb_fail(RB_LOST, "protocol error: a record lies partly in a loan");
    return RB_MALFORMED;
}

/* A subscriber finds a loan by a record's place, and gets the record's label in its own ring. */
static void consider_passing(struct rb_loan *loan)
{
    struct rb_record record;
    loan->passes = rb_record_read(loan->bytes, loan->size, &record) && record.size == loan->size &&
                   record.kind == RB_PLAIN;
    loan->front = loan->passes ? (uint64_t)(record.payload.data - loan->bytes) : 0;
}

static void need(struct rb_inlet *inlet, uint64_t bytes)
{
    if (inlet->input)
        rb_input_need(inlet->input, bytes);
}

enum rb_step rb_inlet_route_stretch(struct rb_inlet *inlet)
{
    struct rb_ring *ring = inlet->ring;
    struct rb_loan *next = rb_ring_pass_loans(ring, inlet->routed);
    if (inlet->large && inlet->routed == inlet->large_start) {
        if (next && next->start < inlet->large_start + inlet->large->capacity)
            return refuse_overlap();
        need(inlet, ring->capacity);
        return rb_large_route(inlet);
    }
    rb_large_drop(inlet);
    struct rb_loan *loan = next && next->start <= inlet->routed ? next : NULL;
    uint64_t edge = loan ? rb_loan_end(loan) : next ? next->start : UINT64_MAX;
    uint64_t end = rb_min(edge, rb_max(rb_inlet_accepted(inlet), inlet->routed));
    if (loan && inlet->routed == loan->start)
        consider_passing(loan);
    enum rb_step step = rb_router_pass(inlet, ring, loan, &inlet->routed, end);
    struct rb_record rest = {0};
    bool is_cut =
        (step == RB_INCOMPLETE || step == RB_LARGE) && inlet->routed < end &&
        !rb_record_read(rb_bytes_at(ring, loan, inlet->routed), end - inlet->routed, &rest);
    rb_ring_release(ring, inlet->routed);
    if (is_cut && end == edge)
        return refuse_overlap();
    if (is_cut)
        need(inlet, rest.size);
    if (step == RB_LARGE && loan)
        return RB_INCOMPLETE;
    if (step == RB_LARGE && !inlet->overdraft)
        return rb_large_start(inlet);
    return step == RB_INCOMPLETE && inlet->routed == edge && !inlet->inquiry ? RB_LARGE : step;
}
