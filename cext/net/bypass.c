#include "net/bypass.h"

#include <string.h>

#include "base/clock.h"

struct entry {
    _Atomic uint64_t number; /* counting from 1; written last */
    _Atomic uint64_t after, size;
    uint8_t bytes[RB_BYPASS_ENTRY];
};

/* The stores and loads of `watched` and `number` are sequentially consistent: either the receiver
 * sees the entry at its last look, or the sender sees that it has stopped looking. */
struct layout {
    _Atomic uint64_t watched;
    _Alignas(512) _Atomic uint64_t taken;
    _Alignas(1024) struct entry entries[RB_BYPASS_ENTRIES];
};

_Static_assert(sizeof(struct layout) == RB_BYPASS_SIZE, "docs/protocol.md gives the layout");

static struct layout *layout_of(const struct rb_region *region)
{
    return (struct layout *)region->base;
}

static struct entry *entry_after(const struct rb_region *region, uint64_t count)
{
    return &layout_of(region)->entries[count % RB_BYPASS_ENTRIES];
}

uint8_t *rb_bypass_claim(struct rb_bypass *bypass)
{
    if (!bypass->region || !layout_of(bypass->region)->watched)
        return NULL;
    if (bypass->entries - bypass->known_taken >= RB_BYPASS_ENTRIES)
        bypass->known_taken = layout_of(bypass->region)->taken;
    bool has_room = bypass->entries - bypass->known_taken < RB_BYPASS_ENTRIES;
    return has_room ? entry_after(bypass->region, bypass->entries)->bytes : NULL;
}

bool rb_bypass_commit(struct rb_bypass *bypass, size_t size, uint64_t after)
{
    struct entry *entry = entry_after(bypass->region, bypass->entries);
    atomic_store_explicit(&entry->after, after, memory_order_relaxed);
    atomic_store_explicit(&entry->size, size, memory_order_relaxed);
    entry->number = ++bypass->entries;
    return layout_of(bypass->region)->watched;
}

uint64_t rb_bypass_next(const struct rb_bypass *bypass)
{
    const struct entry *entry =
        bypass->region ? entry_after(bypass->region, bypass->entries) : NULL;
    return entry && entry->number == bypass->entries + 1 ? entry->after : UINT64_MAX;
}

size_t rb_bypass_take(struct rb_bypass *bypass, uint8_t bytes[RB_BYPASS_ENTRY])
{
    const struct entry *entry = entry_after(bypass->region, bypass->entries);
    size_t size = rb_min(entry->size, RB_BYPASS_ENTRY);
    memcpy(bytes, entry->bytes, size);
    /* Release: the sender may write there again as soon as it sees this. */
    atomic_store_explicit(&layout_of(bypass->region)->taken, ++bypass->entries,
                          memory_order_release);
    return size;
}

void rb_bypass_watch(const struct rb_region *region, bool watches)
{
    /* A store would take the line away from the sender, which reads it for every entry. */
    if (!watches || !layout_of(region)->watched)
        layout_of(region)->watched = watches;
}

bool rb_bypass_has_news(const struct rb_region *region)
{
    uint64_t taken = layout_of(region)->taken;
    return entry_after(region, taken)->number == taken + 1;
}
