#include "buffer/slots.h"

#include <stdlib.h>

#include "base/clock.h"
#include "buffer/lending.h"

#define PAGE 4096
/* A pool is dropped only once it lies unused, since making one costs more than many copies. */
#define MOST_RACKS 16
#define SWEEP_EVERY (5 * RB_SECOND)

/* A pool, and the slots of one size in it. */
struct rack {
    struct rb_node node;
    struct rb_slots *slots;
    struct rb_pool *pool;
    uint64_t slot_size;
    uint64_t touched;    /* the slots from this offset on have never been used */
    struct rb_fifo free; /* the offsets of others */
    bool used_lately;
    size_t key_size;
    uint8_t key[RB_MOST_KEY];
};

static struct rack *rack_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rack, node);
}

static void drop(struct rack *rack)
{
    rb_list_remove(&rack->node);
    rack->slots->touched -= rack->touched;
    rb_pool_disown(rack->pool);
    rb_fifo_free(&rack->free);
    free(rack);
}

static void on_returned(const struct rb_loan *loan)
{
    struct rack *rack = loan->pool->owner;
    *RB_PUSH(&rack->free, uint64_t) = rb_loan_offset(loan) / rack->slot_size * rack->slot_size;
}

static void on_recalled(struct rb_pool *pool)
{
    drop(pool->owner);
}

static const struct rb_pool_ops pool_ops = {on_returned, on_recalled};

static void on_sweep(struct rb_timer *timer)
{
    struct rb_slots *slots = RB_CONTAINER(timer, struct rb_slots, sweep);
    RB_EACH (node, &slots->racks) {
        if (rack_at(node)->used_lately)
            rack_at(node)->used_lately = false;
        else
            drop(rack_at(node));
    }
    if (slots->racks.first)
        rb_timer_set(timer, rb_now() + SWEEP_EVERY);
}

static struct rack *find(const struct rb_slots *slots, struct rb_slot_request request,
                         uint64_t slot_size)
{
    RB_EACH (node, &slots->racks) {
        struct rack *rack = rack_at(node);
        if (rack->slot_size == slot_size && rack->key_size == request.key_size &&
            memcmp(rack->key, request.key, request.key_size) == 0)
            return rack;
    }
    return NULL;
}

static struct rack *make(struct rb_slots *slots, struct rb_slot_request request, uint64_t slot_size,
                         uint64_t pool_size)
{
    if (slots->racks.count == MOST_RACKS)
        return NULL;
    struct rack *rack = rb_alloc(sizeof *rack);
    *rack = (struct rack){.slots = slots, .slot_size = slot_size, .key_size = request.key_size};
    if (!(rack->pool = rb_pool_create(pool_size, &pool_ops, rack))) {
        free(rack);
        return NULL;
    }
    memcpy(rack->key, request.key, request.key_size);
    rb_list_append(&slots->racks, &rack->node);
    slots->sweep.expired = on_sweep;
    if (!rb_timer_is_set(&slots->sweep))
        rb_timer_set(&slots->sweep, rb_now() + SWEEP_EVERY);
    return rack;
}

static uint64_t power_of_two_for(uint64_t size)
{
    return UINT64_C(2) << (63 - __builtin_clzll(rb_max(size, PAGE) - 1));
}

static uint64_t lead_of(struct rb_slot_request request)
{
    return (request.label + PAGE - 1) / PAGE * PAGE;
}

static uint64_t slot_size_for(struct rb_slot_request request)
{
    return lead_of(request) + power_of_two_for(request.size - request.label);
}

bool rb_slots_has_free(const struct rb_slots *slots, struct rb_slot_request request)
{
    const struct rack *rack = find(slots, request, slot_size_for(request));
    return rack && rb_fifo_size(&rack->free);
}

struct rb_loan *rb_slots_take(struct rb_slots *slots, struct rb_slot_request request,
                              uint64_t capacity)
{
    uint64_t lead = lead_of(request), slot_size = slot_size_for(request);
    uint64_t budget = rb_max(RB_WINDOWS_LENT * capacity, RB_FEW_LOANS * slot_size), offset;
    struct rack *rack = find(slots, request, slot_size);
    if (rack && rb_fifo_size(&rack->free)) {
        offset = RB_ITEMS(&rack->free, uint64_t)[RB_COUNT(&rack->free, uint64_t) - 1];
        rack->free.end -= sizeof offset;
    } else {
        if (slots->touched + slot_size > budget ||
            (!rack && !(rack = make(slots, request, slot_size, budget))) ||
            rack->touched + slot_size > rack->pool->region->size)
            return NULL;
        offset = rack->touched;
        rack->touched += slot_size;
        slots->touched += slot_size;
    }
    rack->used_lately = true;
    struct rb_loan *loan = rb_loan_create(rack->pool, offset + lead - request.label, request.size);
    loan->passes = true;
    return loan;
}

void rb_slots_clear(struct rb_slots *slots)
{
    RB_EACH (node, &slots->racks)
        drop(rack_at(node));
    rb_timer_cancel(&slots->sweep);
}
