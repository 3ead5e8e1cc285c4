#include "base/region.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

static uint64_t whole_pages(uint64_t size)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    return (size + page - 1) / page * page;
}

static struct rb_region *refuse(uint64_t size)
{
    rb_fail(RB_SYSTEM,
            "cannot map a buffer of %" PRIu64 " bytes: %m; check `ulimit -n`, `ulimit -v` and "
            "vm.max_map_count",
            size);
    return NULL;
}

/* A process that is out of mappings cannot allocate or start a thread either. So regions, which
 * take two each, leave a sixteenth of the kernel's limit to the rest. */
static size_t most_regions = SIZE_MAX;
static _Atomic size_t regions;

__attribute__((constructor)) static void read_mapping_limit(void)
{
    FILE *setting = fopen("/proc/sys/vm/max_map_count", "re");
    size_t mappings;
    if (setting && fscanf(setting, "%zu", &mappings) == 1)
        most_regions = (mappings - mappings / 16) / 2;
    if (setting)
        fclose(setting);
}

/* The addresses for a region, with nothing behind them yet. */
static struct rb_region *reserve(uint64_t size)
{
    if (regions >= most_regions) {
        rb_fail(RB_SYSTEM,
                "cannot map a buffer: the process has %zu, and no mappings to spare; "
                "raise vm.max_map_count, and start it again",
                most_regions);
        return NULL;
    }
    uint8_t *base = mmap(NULL, 2 * size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (base == MAP_FAILED)
        return refuse(size);
    struct rb_region *region = rb_alloc(sizeof *region);
    regions++;
    *region = (struct rb_region){.base = base, .size = size, .references = 1};
    return region;
}

static struct rb_region *give_up(struct rb_region *region)
{
    refuse(region->size);
    rb_region_unref(region);
    return NULL;
}

static struct rb_region *map_twice(int fd, uint64_t size, int access)
{
    struct rb_region *region = reserve(size);
    if (!region)
        return NULL;
    for (uint64_t half = 0; half < 2; half++)
        if (mmap(region->base + half * size, size, access, MAP_SHARED | MAP_FIXED, fd, 0) ==
            MAP_FAILED)
            return give_up(region);
    region->is_read_only = !(access & PROT_WRITE);
    return region;
}

/* The seals come after the mapping, which they leave as it is. */
static struct rb_region *create(uint64_t least_size, int seals, int *fd)
{
    uint64_t size = whole_pages(least_size);
    int memory = memfd_create("rocketbufs", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (memory < 0)
        return refuse(size);
    struct rb_region *region = ftruncate(memory, (off_t)size) == 0
                                   ? map_twice(memory, size, PROT_READ | PROT_WRITE)
                                   : refuse(size);
    if (region && fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | seals) < 0)
        region = give_up(region);
    if (region && fd) {
        *fd = memory;
        region->is_shared = true;
    } else {
        close(memory);
    }
    return region;
}

struct rb_region *rb_region_create(uint64_t least_size, int *fd)
{
    return create(least_size, 0, fd);
}

struct rb_region *rb_region_create_to_show(uint64_t least_size, int *fd)
{
    return create(least_size, F_SEAL_FUTURE_WRITE, fd);
}

/* Memory that could shrink, or that needs huge pages, would let its owner crash this process with
 * SIGBUS. */
static bool is_sealed(int fd, uint64_t size, int seals)
{
    struct stat file;
    struct statfs system;
    int has = fcntl(fd, F_GET_SEALS);
    seals |= F_SEAL_SHRINK;
    return has >= 0 && (has & seals) == seals && fstat(fd, &file) == 0 &&
           (uint64_t)file.st_size == size && fstatfs(fd, &system) == 0 &&
           system.f_type == TMPFS_MAGIC;
}

struct rb_region *rb_region_map(int fd, uint64_t least_size)
{
    if (!is_sealed(fd, whole_pages(least_size), 0)) {
        rb_fail(RB_LOST, "a shared ring is not sealed memory of the size that it is said to have");
        return NULL;
    }
    struct rb_region *region = map_twice(fd, whole_pages(least_size), PROT_READ | PROT_WRITE);
    if (region)
        region->is_shared = true;
    return region;
}

struct rb_region *rb_region_map_shown(int fd, uint64_t least_size)
{
    if (is_sealed(fd, whole_pages(least_size), F_SEAL_FUTURE_WRITE))
        return map_twice(fd, whole_pages(least_size), PROT_READ);
    rb_fail(RB_LOST, "a pool is not sealed memory of the size that it is said to have");
    return NULL;
}

void rb_region_empty(struct rb_region *region)
{
    madvise(region->base, region->size, MADV_REMOVE);
}

void rb_region_trim(struct rb_region *region)
{
    if (region->is_shared)
        madvise(region->base, 2 * region->size, MADV_DONTNEED);
    else if (!region->is_pinned)
        rb_region_empty(region);
}

struct rb_region *rb_region_alias(const struct rb_region *region)
{
    uint64_t size = region->size;
    struct rb_region *alias = reserve(size);
    /* With an old size of 0, mremap maps shared pages once more. */
    for (uint64_t half = 0; alias && half < 2; half++)
        if (mremap(region->base, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED,
                   alias->base + half * size) == MAP_FAILED)
            return give_up(alias);
    return alias;
}

bool rb_region_secede(struct rb_region *alias, uint64_t position, uint64_t size)
{
    uint64_t whole = 2 * alias->size,
             offset = (uint64_t)(rb_region_at(alias, position) - alias->base);
    uint8_t *own = mmap(NULL, whole, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (own == MAP_FAILED)
        return refuse(whole);
    /* What lies past the end of the first mapping can be seen at its start too. */
    memcpy(own + offset, alias->base + offset, size);
    if (offset + size > alias->size)
        memcpy(own, alias->base, offset + size - alias->size);
    if (mremap(own, whole, whole, MREMAP_MAYMOVE | MREMAP_FIXED, alias->base) != MAP_FAILED)
        return true;
    refuse(whole);
    munmap(own, whole);
    return false;
}

struct rb_region *rb_region_ref(struct rb_region *region)
{
    if (region)
        atomic_fetch_add_explicit(&region->references, 1, memory_order_relaxed);
    return region;
}

void rb_region_unref(struct rb_region *region)
{
    /* Acquire and release: every user's last access comes before the unmapping. */
    if (!region || atomic_fetch_sub_explicit(&region->references, 1, memory_order_acq_rel) > 1)
        return;
    munmap(region->base, 2 * region->size);
    regions--;
    rb_region_unref(region->elder);
    free(region);
}
