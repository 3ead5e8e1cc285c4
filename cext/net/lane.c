#include "net/lane.h"

#include <string.h>

#include "base/clock.h"

struct entry {
    _Atomic uint64_t number; /* counting from 1; written last */
    _Atomic uint64_t after, size;
    uint8_t bytes[RB_LANE_ENTRY];
};

/* The stores and loads of `watched` and `number` are sequentially consistent: either the receiver
 * sees the entry at its last look, or the sender sees that it has stopped looking. */
struct layout {
    _Atomic uint64_t watched;
    _Alignas(512) _Atomic uint64_t taken;
    _Alignas(1024) struct entry entries[RB_LANE_ENTRIES];
};

_Static_assert(sizeof(struct layout) == RB_LANE_SIZE, "docs/protocol.md gives the layout");

static struct layout *layout_of(const struct rb_region *region)
{
    return (struct layout *)region->base;
}

static struct entry *entry_after(const struct rb_region *region, uint64_t count)
{
    return &layout_of(region)->entries[count % RB_LANE_ENTRIES];
}

uint8_t *rb_lane_claim(struct rb_lane *lane)
{
    if (!lane->region || !layout_of(lane->region)->watched)
        return NULL;
    if (lane->entries - lane->known_taken >= RB_LANE_ENTRIES)
        lane->known_taken = layout_of(lane->region)->taken;
    bool has_room = lane->entries - lane->known_taken < RB_LANE_ENTRIES;
    return has_room ? entry_after(lane->region, lane->entries)->bytes : NULL;
}

bool rb_lane_commit(struct rb_lane *lane, size_t size, uint64_t after)
{
    struct entry *entry = entry_after(lane->region, lane->entries);
    atomic_store_explicit(&entry->after, after, memory_order_relaxed);
    atomic_store_explicit(&entry->size, size, memory_order_relaxed);
    entry->number = ++lane->entries;
    return layout_of(lane->region)->watched;
}

uint64_t rb_lane_next(const struct rb_lane *lane)
{
    const struct entry *entry = lane->region ? entry_after(lane->region, lane->entries) : NULL;
    return entry && entry->number == lane->entries + 1 ? entry->after : UINT64_MAX;
}

size_t rb_lane_take(struct rb_lane *lane, uint8_t bytes[RB_LANE_ENTRY])
{
    const struct entry *entry = entry_after(lane->region, lane->entries);
    size_t size = rb_min(entry->size, RB_LANE_ENTRY);
    memcpy(bytes, entry->bytes, size);
    /* Release: the sender may write there again as soon as it sees this. */
    atomic_store_explicit(&layout_of(lane->region)->taken, ++lane->entries, memory_order_release);
    return size;
}

void rb_lane_watch(const struct rb_region *region, bool watches)
{
    /* A store would take the line away from the sender, which reads it for every entry. */
    if (!watches || !layout_of(region)->watched)
        layout_of(region)->watched = watches;
}

bool rb_lane_has_news(const struct rb_region *region)
{
    uint64_t taken = layout_of(region)->taken;
    return entry_after(region, taken)->number == taken + 1;
}
