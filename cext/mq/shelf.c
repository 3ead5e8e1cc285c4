#include "mq/shelf.h"

#include "base/clock.h"

#define LEAST_BLOCK (256 << 10)
#define MOST_BLOCK (16 << 20)
/* In a shortage. Each block takes mappings, so an account's limit fills only so many. */
#define LEAST_SCARCE_BLOCK (16 << 10)
#define MOST_SCARCE_BLOCKS 4096
#define PAGE 4096
/* Besides the one that is being filled: enough that a steady flow maps no new memory. */
#define MOST_IDLE 4

static bool is_idle(const struct rb_hold *block)
{
    return block->references == 1;
}

static struct rb_hold *make_block(uint64_t size)
{
    struct rb_ring *ring = rb_ring_create(size);
    struct rb_hold *block = ring ? rb_hold_create(ring, 0) : NULL;
    rb_ring_unref(ring);
    return block;
}

/* Takes an idle block of at least that size out of the list, and frees those that are too many. */
static struct rb_hold *take_idle(struct rb_shelf *shelf, uint64_t size, size_t most_idle)
{
    struct rb_hold **blocks = RB_ITEMS(&shelf->blocks, struct rb_hold *), *found = NULL;
    size_t count = RB_COUNT(&shelf->blocks, struct rb_hold *), staying = 0, idle = 0;
    for (size_t i = 0; i < count; i++) {
        if (!found && is_idle(blocks[i]) && blocks[i]->ring->capacity >= size)
            found = blocks[i];
        else if (!is_idle(blocks[i]) || ++idle <= most_idle)
            blocks[staying++] = blocks[i];
        else
            rb_hold_unref(blocks[i]);
    }
    shelf->blocks.end -= (count - staying) * sizeof *blocks;
    return found;
}

/* Small blocks are reused while they are in the cache, and lock little memory over RDMA. */
static uint64_t block_size_for(uint64_t size, uint64_t buffer_size)
{
    uint64_t whole = rb_min(rb_max(buffer_size, LEAST_BLOCK), MOST_BLOCK);
    return size > whole / 8 ? whole : rb_max(whole / 4, LEAST_BLOCK);
}

static uint64_t scarce_block_size(const struct rb_account *account)
{
    uint64_t size = rb_account_most(account) / MOST_SCARCE_BLOCKS / PAGE * PAGE;
    return rb_min(rb_max(size, LEAST_SCARCE_BLOCK), MOST_BLOCK);
}

static struct rb_range fill(struct rb_hold *block, struct rb_account *account, uint64_t start,
                            uint64_t size)
{
    if (block && start + size > block->ring->charged)
        rb_ring_charge(block->ring, account, (start + size + PAGE - 1) / PAGE * PAGE);
    return (struct rb_range){block, start, size};
}

struct rb_range rb_shelf_claim(struct rb_shelf *shelf, struct rb_account *account, uint64_t size,
                               uint64_t buffer_size)
{
    bool is_scarce = rb_account_room(account) < rb_account_most(account) / 3;
    uint64_t block_size =
        is_scarce ? scarce_block_size(account) : block_size_for(size, buffer_size);
    if (size > block_size)
        return fill(make_block(size), account, 0, size);
    size_t count = RB_COUNT(&shelf->blocks, struct rb_hold *);
    struct rb_hold *block = count ? RB_ITEMS(&shelf->blocks, struct rb_hold *)[count - 1] : NULL;
    if (block && is_idle(block))
        shelf->used = 0;
    if (!block || shelf->used + size > (is_scarce ? rb_max(block->ring->charged, block_size)
                                                  : block->ring->capacity)) {
        shelf->used = UINT32_MAX; /* in case there is no new one */
        if (!(block = take_idle(shelf, block_size, is_scarce ? 0 : MOST_IDLE)) &&
            !(block = make_block(block_size)))
            return (struct rb_range){0};
        *RB_PUSH(&shelf->blocks, struct rb_hold *) = block;
        shelf->used = 0;
    }
    shelf->used += size;
    return fill(rb_hold_ref(block), account, shelf->used - size, size);
}

void rb_shelf_trim(struct rb_shelf *shelf)
{
    take_idle(shelf, UINT64_MAX, 0);
    shelf->used = UINT32_MAX;
}

void rb_shelf_free(struct rb_shelf *shelf)
{
    for (size_t i = 0; i < RB_COUNT(&shelf->blocks, struct rb_hold *); i++)
        rb_hold_unref(RB_ITEMS(&shelf->blocks, struct rb_hold *)[i]);
    rb_fifo_free(&shelf->blocks);
}
