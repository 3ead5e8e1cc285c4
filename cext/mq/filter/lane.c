#include "mq/filter/lane.h"

#include <stdlib.h>

#include "base/status.h"

enum {
    FULL_BLOCK = 128
};

static bool is_before(const struct rb_entry *entry, double low, const struct rb_rule *rule)
{
    return entry->low < low || (entry->low == low && (uintptr_t)entry->rule < (uintptr_t)rule);
}

struct rb_spot rb_lane_find(const struct rb_lane *lane, double low, const struct rb_rule *rule)
{
    struct rb_spot spot = {0};
    for (uint32_t end = lane->count - 1; spot.block < end;) {
        uint32_t middle = (spot.block + end) / 2;
        const struct rb_block *block = lane->blocks[middle];
        if (is_before(&block->entries[block->count - 1], low, rule))
            spot.block = middle + 1;
        else
            end = middle;
    }
    const struct rb_block *block = lane->blocks[spot.block];
    for (uint32_t end = block->count; spot.entry < end;) {
        uint32_t middle = (spot.entry + end) / 2;
        if (is_before(&block->entries[middle], low, rule))
            spot.entry = middle + 1;
        else
            end = middle;
    }
    return spot;
}

static struct rb_block *resize(struct rb_block *block, uint32_t count, uint32_t capacity)
{
    block = rb_realloc(block, sizeof *block + capacity * sizeof(struct rb_entry));
    block->count = count;
    block->capacity = capacity;
    return block;
}

static void insert_block(struct rb_lane *lane, uint32_t index, struct rb_block *block)
{
    if (lane->count == lane->capacity) {
        lane->capacity = 2 * lane->capacity + 1;
        lane->blocks = rb_realloc(lane->blocks, lane->capacity * sizeof block);
    }
    memmove(lane->blocks + index + 1, lane->blocks + index, (lane->count++ - index) * sizeof block);
    lane->blocks[index] = block;
}

static void split(struct rb_lane *lane, uint32_t index)
{
    uint32_t half = FULL_BLOCK / 2;
    struct rb_block *later = resize(NULL, half, half);
    memcpy(later->entries, lane->blocks[index]->entries + half, half * sizeof(struct rb_entry));
    lane->blocks[index] = resize(lane->blocks[index], half, half);
    insert_block(lane, index + 1, later);
}

void rb_lane_add(struct rb_lane *lane, const struct rb_entry *entry)
{
    if (!lane->count)
        insert_block(lane, 0, resize(NULL, 0, 1));
    struct rb_spot spot = rb_lane_find(lane, entry->low, entry->rule);
    struct rb_block *block = lane->blocks[spot.block];
    if (block->count == block->capacity)
        block = lane->blocks[spot.block] =
            resize(block, block->count, block->count + block->count / 4 + 1);
    memmove(block->entries + spot.entry + 1, block->entries + spot.entry,
            (block->count++ - spot.entry) * sizeof *entry);
    block->entries[spot.entry] = *entry;
    if (block->count == FULL_BLOCK)
        split(lane, spot.block);
}

void rb_lane_remove(struct rb_lane *lane, double low, const struct rb_rule *rule)
{
    struct rb_spot spot = rb_lane_find(lane, low, rule);
    struct rb_block *block = lane->blocks[spot.block];
    memmove(block->entries + spot.entry, block->entries + spot.entry + 1,
            (--block->count - spot.entry) * sizeof(struct rb_entry));
    if (block->count) {
        if (block->count < block->capacity / 4)
            lane->blocks[spot.block] = resize(block, block->count, 2 * block->count);
        return;
    }
    free(block);
    memmove(lane->blocks + spot.block, lane->blocks + spot.block + 1,
            (--lane->count - spot.block) * sizeof block);
    if (!lane->count) {
        free(lane->blocks);
        lane->blocks = NULL;
        lane->capacity = 0;
    }
}
