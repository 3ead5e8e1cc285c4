/* What the broker writes into a record as it takes it in: when it expires, and whom it is from. */
#include "mq/pass.h"

/* Bytes that arrive within this count as one arrival, at the time of the first. */
#define ARRIVAL_SPAN 5000
#define LONGEST_LIFE (INT64_C(1) << 56)

/* The bytes before `end`, and after those of the one before. */
struct arrival {
    uint64_t end;
    int64_t time;
};

static struct arrival *first_unrouted(struct rb_inlet *inlet, uint64_t position)
{
    struct rb_fifo *arrivals = &inlet->arrivals;
    while (rb_fifo_size(arrivals) && RB_ITEMS(arrivals, struct arrival)->end <= position)
        rb_fifo_drop(arrivals, sizeof(struct arrival));
    return rb_fifo_size(arrivals) ? rb_fifo_front(arrivals) : NULL;
}

void rb_inlet_note_arrival(struct rb_inlet *inlet)
{
    uint64_t head = rb_ring_head(inlet->ring);
    struct arrival *last = first_unrouted(inlet, inlet->routed);
    last = last ? last + RB_COUNT(&inlet->arrivals, struct arrival) - 1 : NULL;
    if (head <= (last ? last->end : inlet->routed))
        return;
    int64_t now = (int64_t)rb_wall_time();
    if (last && now - last->time < ARRIVAL_SPAN)
        last->end = head;
    else
        *RB_PUSH(&inlet->arrivals, struct arrival) = (struct arrival){head, now};
}

bool rb_pass_stamp_expiry(struct pass *pass, struct rb_handling handling)
{
    if (pass->loan)
        return false;
    uint64_t end = pass->origin + pass->position + pass->record.size;
    const struct arrival *arrival = first_unrouted(pass->inlet, end - 1);
    int64_t life = handling.expiry < -LONGEST_LIFE ? LONGEST_LIFE : -handling.expiry;
    handling.expiry = (arrival ? arrival->time : (int64_t)rb_wall_time()) + life;
    rb_handling_write((uint8_t *)pass->record.headers.data, handling);
    return true;
}

bool rb_pass_stamp_address(struct pass *pass)
{
    if (pass->loan)
        return false;
    pass->record.envelope.address = pass->inlet->terms.address;
    memcpy((uint8_t *)pass->next + sizeof(struct rb_prefix), &pass->record.envelope,
           sizeof pass->record.envelope);
    return true;
}
