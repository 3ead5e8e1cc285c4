/* The policy RB_DROP_OLDEST. What its subscriber has no room for waits among the deferred records,
 * and the oldest of those go. The subscriber then knows that all in its own buffer is older still,
 * and drops that too. */
#include "mq/group.h"

/* It drops whole loads, so none is more than this part of what it keeps. */
#define PARTS 8

static uint64_t most_kept(const struct rb_outlet *outlet)
{
    return rb_min(outlet->size, rb_memory_room_to_copy(outlet->router, 0));
}

uint64_t rb_newest_run(const struct rb_outlet *outlet)
{
    return most_kept(outlet) / PARTS;
}

/* What is sent can no longer be dropped, and takes memory here until it has arrived. */
bool rb_newest_may_send(const struct rb_outlet *outlet, uint64_t size)
{
    uint64_t sent = outlet->end - outlet->consumed, unarrived = outlet->end - outlet->arrived;
    if (unarrived && unarrived + size > rb_memory_room_to_copy(outlet->router, 0))
        return false;
    return sent < outlet->size / 2 || sent + size <= outlet->size;
}

/* A note is a load of its own. */
static uint64_t count_messages(struct rb_range range)
{
    struct rb_record record;
    uint64_t count = 0;
    for (uint64_t at = 0; rb_record_read(rb_range_bytes(range) + at, range.size - at, &record);
         at += record.size)
        count += record.kind < RB_PLACE;
    return count;
}

void rb_newest_trim(struct rb_outlet *outlet)
{
    struct rb_fifo *loads = &outlet->deferred;
    while (outlet->deferred_size > most_kept(outlet) && RB_COUNT(loads, struct rb_load) > 1) {
        struct rb_load load = *RB_ITEMS(loads, struct rb_load);
        uint64_t messages = count_messages(load.range);
        rb_fifo_drop(loads, sizeof load);
        outlet->deferred_size -= load.range.size;
        if (messages)
            rb_outlet_overflow(outlet, messages);
        else
            rb_stream_append(outlet, load, false);
        rb_load_drop(&load);
    }
}

void rb_newest_make_room(struct rb_cohort *cohort, struct rb_outlet *member, uint64_t size)
{
    while (cohort->parcels.first && rb_cohort_room(cohort) < size) {
        struct rb_parcel *parcel =
            rb_parcel_split(rb_parcel_at(cohort->parcels.first), UINT64_MAX, size);
        rb_outlet_overflow(member, parcel->traffic.messages);
        rb_parcel_free(parcel);
    }
}
