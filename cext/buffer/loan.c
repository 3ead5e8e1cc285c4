#include "buffer/loan.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/process.h"
#include "net/link.h"

#define MOST_MAPPED (UINT64_C(1) << 36)

static struct {
    uint32_t generation;
    uint64_t last_id;
    size_t descriptors;
    uint64_t mapped; /* bytes, of other processes' */
} pools;

static bool has_descriptor_to_spare(void)
{
    if (pools.generation != rb_generation) {
        pools.generation = rb_generation;
        pools.descriptors = 0;
    }
    return pools.descriptors < rb_link_spare_descriptors();
}

static struct rb_pool *pool_over(struct rb_region *region, int fd, const struct rb_pool_ops *ops,
                                 void *owner)
{
    struct rb_pool *pool = rb_alloc(sizeof *pool);
    *pool = (struct rb_pool){.references = 1,
                             .id = ++pools.last_id,
                             .region = region,
                             .fd = fd,
                             .ops = ops,
                             .owner = owner};
    pools.descriptors += fd >= 0;
    return pool;
}

struct rb_pool *rb_pool_create(uint64_t size, const struct rb_pool_ops *ops, void *owner)
{
    int fd;
    struct rb_region *region =
        has_descriptor_to_spare() ? rb_region_create_to_show(size, &fd) : NULL;
    return region ? pool_over(region, rb_fd_adopt(fd), ops, owner) : NULL;
}

struct rb_pool *rb_pool_map(int fd, uint64_t size, bool passes_on, const struct rb_pool_ops *ops,
                            void *owner)
{
    bool fits = fd >= 0 && size <= MOST_MAPPED - rb_min(pools.mapped, MOST_MAPPED);
    struct rb_region *region = fits ? rb_region_map_shown(fd, size) : NULL;
    pools.mapped += region ? region->size : 0;
    if (!region || !passes_on || !has_descriptor_to_spare())
        rb_fd_close(&fd);
    return region ? pool_over(region, fd, ops, owner) : NULL;
}

static void unref_pool(struct rb_pool *pool)
{
    if (--pool->references)
        return;
    for (struct rb_node *node; (node = rb_list_pop(&pool->showings));) {
        struct rb_showing *showing = RB_CONTAINER(node, struct rb_showing, node);
        showing->ended(showing);
    }
    pools.descriptors -= pool->fd >= 0;
    pools.mapped -= pool->region->is_read_only ? pool->region->size : 0;
    rb_fd_close(&pool->fd);
    pool->region->retired = true;
    rb_region_unref(pool->region);
    free(pool);
}

void rb_pool_recall(struct rb_pool *pool)
{
    if (!pool->ops || pool->is_recalled)
        return;
    pool->is_recalled = true;
    pool->ops->recalled(pool);
}

void rb_pool_disown(struct rb_pool *pool)
{
    pool->ops = NULL;
    unref_pool(pool);
}

struct rb_loan *rb_loan_create(struct rb_pool *pool, uint64_t offset, uint64_t size)
{
    struct rb_loan *loan = rb_realloc(NULL, sizeof *loan);
    *loan = (struct rb_loan){
        .references = 1, .pool = pool, .bytes = pool->region->base + offset, .size = size};
    pool->references++;
    return loan;
}

void rb_loan_unref(struct rb_loan *loan)
{
    if (!loan || --loan->references)
        return;
    if (loan->pool->ops)
        loan->pool->ops->returned(loan);
    unref_pool(loan->pool);
    free(loan);
}

void rb_loan_let_go(struct rb_loan *loan)
{
    rb_lock();
    rb_loan_unref(loan);
    rb_leave(RB_OK);
}
