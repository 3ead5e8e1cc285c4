/* Memory that is mapped twice, back to back, so that any range of up to `size` bytes is contiguous
 * wherever it starts. Pages cost nothing until they are touched. Needs no lock. */
#ifndef RB_REGION_H
#define RB_REGION_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/status.h"

struct rb_region {
    uint8_t *base;
    uint64_t size; /* of one mapping; whole pages */
    bool is_read_only;
    bool is_shared;          /* with another process */
    _Atomic bool is_pinned;  /* a device has been given its pages */
    struct rb_region *elder; /* one that it took over from, with a reference; or NULL */
    _Atomic size_t references;
    _Atomic bool retired; /* its ring is gone, so whoever caches it may let go */
};

/* A new region has one reference; NULL is a failure. If `fd` is not NULL it gets a descriptor of
 * the memory, sealed against changes of size, for another process to map. */
struct rb_region *rb_region_create(uint64_t least_size, int *fd);
/* One that no process can write through `*fd`. */
struct rb_region *rb_region_create_to_show(uint64_t least_size, int *fd);
/* Maps what rb_region_create made in another process, having checked that it is that. */
struct rb_region *rb_region_map(int fd, uint64_t least_size);
/* The same for rb_region_create_to_show. */
struct rb_region *rb_region_map_shown(int fd, uint64_t least_size);
/* Frees its pages. It reads as zeros from now on. */
void rb_region_empty(struct rb_region *region);
/* For one whose bytes no longer matter. Pages that another process may be writing are only unmapped
 * here, and those that a device knows stay. */
void rb_region_trim(struct rb_region *region);
/* The same memory at another address, to read. */
struct rb_region *rb_region_alias(const struct rb_region *region);
/* Gives an alias memory of its own, in one step, with a copy of `size` bytes from `position`. */
bool rb_region_secede(struct rb_region *alias, uint64_t position, uint64_t size);
struct rb_region *rb_region_ref(struct rb_region *region);
void rb_region_unref(struct rb_region *region);

static inline uint8_t *rb_region_at(const struct rb_region *region, uint64_t position)
{
    uint64_t mask = region->size - 1;
    return region->base + (region->size & mask ? position % region->size : position & mask);
}

#endif
