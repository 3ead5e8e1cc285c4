/* Which memory the device may read, and which the peer may write. */
#include <dlfcn.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "net/rdma/rdma.h"

#define SWEEP_INTERVAL (100 * RB_MILLISECOND)

/* ---- Fork ----
 *
 * Before Linux 5.9, a parent that writes to a private page after a fork gets a new one, and the
 * device keeps the old. ibv_fork_init withholds all that a device uses from children. That is right
 * for the driver's queues. Rings are shared pages, which are safe, and a child may hold a view of
 * one, so they are given back. */

#define FORK_NEEDS_NO_CARE 2 /* IBV_FORK_UNNEEDED, which older headers lack */

/* Held while a ring is withheld and the core lock does not keep a fork out. */
static pthread_rwlock_t withheld = PTHREAD_RWLOCK_INITIALIZER;

static void await_rings(void)
{
    pthread_rwlock_wrlock(&withheld);
}

static void resume_parent(void)
{
    pthread_rwlock_unlock(&withheld);
}

static void start_child(void)
{
    withheld = (pthread_rwlock_t)PTHREAD_RWLOCK_INITIALIZER;
}

/* On loading, because ibv_fork_init must come before any device is opened. */
__attribute__((constructor)) static void prepare_for_forks(void)
{
    int (*fork_status)(void);
    *(void **)&fork_status = dlsym(RTLD_DEFAULT, "ibv_is_fork_initialized");
    if (!fork_status || fork_status() != FORK_NEEDS_NO_CARE)
        ibv_fork_init();
    pthread_atfork(await_rings, resume_parent, start_child);
}

/* ---- Registrations ---- */

enum rb_status rb_rdma_fail(const char *doing, uint64_t size)
{
    struct rlimit limit;
    int error = errno;
    bool limited = getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
    errno = error;
    if (!limited || (error != ENOMEM && error != EPERM))
        return rb_fail(RB_UNAVAILABLE, "RDMA cannot %s: %m; run `rbmq doctor`", doing);
    return rb_fail(RB_UNAVAILABLE,
                   "RDMA cannot %s: it needs %" PRIu64 " KiB more of locked memory, and the limit "
                   "(RLIMIT_MEMLOCK) is %" PRIu64 " KiB; raise it with `ulimit -l unlimited` or "
                   "LimitMEMLOCK=infinity, or lower buffer_size",
                   doing, (size + 1023) / 1024, (uint64_t)limit.rlim_cur / 1024);
}

struct rb_registration *rb_rdma_register(struct ibv_pd *domain, struct rb_region *region,
                                         uint64_t size, int access)
{
    region->is_pinned = true;
    struct ibv_mr *mr = ibv_reg_mr(domain, region->base, size, (unsigned)access);
    if (!mr) {
        rb_rdma_fail("register a buffer", size);
        return NULL;
    }
    madvise(region->base, size, MADV_DOFORK);
    struct rb_registration *registration = rb_alloc(sizeof *registration);
    *registration = (struct rb_registration){.region = rb_region_ref(region), .mr = mr};
    return registration;
}

static void deregister(struct rb_registration *registration)
{
    if (!registration)
        return;
    rb_list_remove(&registration->node);
    ibv_dereg_mr(registration->mr);
    rb_region_unref(registration->region);
    free(registration);
}

/* Lets go of sources whose rings are gone. Heartbeats see to it that this runs now and then. */
static void sweep(struct rb_rdma *rdma)
{
    struct rb_list retired = {0};
    struct rb_registration *source;
    for (size_t cursor = 0; (source = rb_map_next(&rdma->sources, &cursor));)
        if (source->region->retired)
            rb_list_append(&retired, &source->node);
    while (retired.first) {
        source = RB_CONTAINER(retired.first, struct rb_registration, node);
        rb_map_remove(&rdma->sources, (uintptr_t)source->region);
        deregister(source);
    }
    rdma->swept_at = rb_now();
}

void rb_rdma_register_sources(struct rb_rdma *rdma, const struct rb_batch *batch)
{
    uint64_t now = rb_now();
    if (now - rdma->swept_at > SWEEP_INTERVAL && rdma->completed >= rdma->reading_until)
        sweep(rdma);
    if (now < rdma->register_from)
        return;
    for (size_t i = rdma->piece; i < RB_COUNT(&batch->pieces, struct rb_piece); i++) {
        const struct rb_piece *piece = RB_ITEMS(&batch->pieces, struct rb_piece) + i;
        struct rb_region *region = piece->region;
        if (piece->size <= RB_RDMA_SHORT || rb_map_get(&rdma->sources, (uintptr_t)region))
            continue;
        if (rdma->completed >= rdma->reading_until)
            sweep(rdma);
        rb_unlock();
        pthread_rwlock_rdlock(&withheld);
        struct rb_registration *source =
            rb_rdma_register(rdma->domain, region, 2 * region->size,
                             region->is_read_only ? 0 : IBV_ACCESS_LOCAL_WRITE);
        pthread_rwlock_unlock(&withheld);
        rb_lock();
        if (!source) {
            rdma->register_from = rb_now() + SWEEP_INTERVAL;
            return;
        }
        rb_map_put(&rdma->sources, (uintptr_t)region, source);
    }
}

void rb_rdma_forget_memory(struct rb_rdma *rdma)
{
    struct rb_registration *source;
    for (size_t cursor = 0; (source = rb_map_next(&rdma->sources, &cursor));)
        deregister(source);
    rb_map_free(&rdma->sources);
    while (rdma->shared.first)
        deregister(RB_CONTAINER(rdma->shared.first, struct rb_registration, node));
    deregister(rdma->slots);
}

enum rb_status rb_rdma_share(struct rb_link *link, uint64_t size, struct rb_share *share)
{
    struct rb_rdma *rdma = link->endpoint.state;
    struct rb_region *region = rb_region_create(size, NULL);
    if (!region)
        return RB_SYSTEM;
    /* Both mappings, so that a write across the end of the ring is one request. */
    struct rb_registration *ring = rb_rdma_register(
        rdma->domain, region, 2 * region->size, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
    if (!ring) {
        rb_region_unref(region);
        return RB_UNAVAILABLE;
    }
    rb_list_append(&rdma->shared, &ring->node);
    struct rb_ring_key key = {(uintptr_t)region->base, region->size, ring->mr->rkey, 0};
    *share = (struct rb_share){region, key, sizeof key, ring};
    return RB_OK;
}

void rb_rdma_unshare(struct rb_link *link, struct rb_share *share)
{
    /* While a goodbye is on its way, a late write that failed would take it down with the queue.
     * Closing follows within a second, and takes every ring away. */
    if (!rb_link_is_over(link))
        deregister(share->state);
}

enum rb_status rb_rdma_attach(struct rb_link *link, uint64_t size, const uint8_t *body,
                              size_t body_size, struct rb_remote *remote)
{
    (void)link;
    if (body_size >= sizeof remote->key)
        memcpy(&remote->key, body, sizeof remote->key);
    if (body_size < sizeof remote->key || remote->key.period < size)
        return rb_fail(RB_LOST, "SUBSCRIBE does not say where its ring is");
    return RB_OK;
}
