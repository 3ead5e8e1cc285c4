/* A ring of bytes, addressed by 64-bit positions that only grow.
 * Invariant: tail <= released <= head <= tail + capacity, and tail is the lesser of `released` and
 * the start of the oldest hold. One producer moves `head` and one consumer `released`; they need no
 * lock for that. Holds and `tail` change under the core lock. */
#ifndef RB_RING_H
#define RB_RING_H

#include <stdatomic.h>

#include "base/list.h"
#include "base/region.h"

struct rb_ring {
    struct rb_region *region;
    uint64_t capacity;
    _Atomic size_t references;
    struct rb_list holds;
    /* Called when the tail moves. It does not yield. */
    void (*freed)(void *owner);
    void *owner;
    uint64_t wanted; /* holds that start before this keep the producer waiting, or soon will */

    _Alignas(64) _Atomic uint64_t head;
    _Alignas(64) _Atomic uint64_t released;
    _Alignas(64) _Atomic uint64_t tail;
    /* A consumer without the lock calls rb_ring_settle once `released` gets here. */
    _Atomic uint64_t watermark;
};

/* Keeps the ring's bytes from `start` on, and the ring itself, for as long as it has references. */
struct rb_hold {
    struct rb_node node;
    struct rb_ring *ring;
    uint64_t start;
    size_t references;
    /* Optional. Called when the last reference goes. It does not yield. */
    void (*ended)(struct rb_hold *hold);
    void *owner;
};

struct rb_range {
    struct rb_hold *hold;
    uint64_t start, size;
};

/* These four need no lock. A new ring has one reference; NULL is a failure. */
struct rb_ring *rb_ring_create(uint64_t capacity);
/* Takes over a reference to the region, unless that is NULL. */
struct rb_ring *rb_ring_over(struct rb_region *region, uint64_t capacity);
struct rb_ring *rb_ring_ref(struct rb_ring *ring);
void rb_ring_unref(struct rb_ring *ring);
/* Drops `*ring`, unless it is NULL, as its owner: `freed` is not called again. */
void rb_ring_disown(struct rb_ring **ring);

/* The consumer is done with all before `position`. */
void rb_ring_release(struct rb_ring *ring, uint64_t position);
/* Moves the tail as far as it can go. */
void rb_ring_settle(struct rb_ring *ring);

/* `start` is not before the tail, nor before the start of an earlier hold. */
struct rb_hold *rb_hold_create(struct rb_ring *ring, uint64_t start);
void rb_hold_unref(struct rb_hold *hold);

static inline struct rb_hold *rb_hold_ref(struct rb_hold *hold)
{
    hold->references++;
    return hold;
}

static inline uint8_t *rb_ring_at(const struct rb_ring *ring, uint64_t position)
{
    return rb_region_at(ring->region, position);
}

static inline uint8_t *rb_range_bytes(struct rb_range range)
{
    return rb_ring_at(range.hold->ring, range.start);
}

/* Acquire: the bytes before the head were written before it moved. */
static inline uint64_t rb_ring_head(const struct rb_ring *ring)
{
    return atomic_load_explicit(&ring->head, memory_order_acquire);
}

/* Acquire: the bytes before the tail were read before it moved. */
static inline uint64_t rb_ring_tail(const struct rb_ring *ring)
{
    return atomic_load_explicit(&ring->tail, memory_order_acquire);
}

static inline uint64_t rb_ring_released(const struct rb_ring *ring)
{
    return atomic_load(&ring->released);
}

static inline uint64_t rb_ring_room(const struct rb_ring *ring)
{
    return ring->capacity - (rb_ring_head(ring) - rb_ring_tail(ring));
}

/* Release: a reader must see the bytes before it sees the new head. */
static inline void rb_ring_advance(struct rb_ring *ring, uint64_t size)
{
    atomic_store_explicit(&ring->head, rb_ring_head(ring) + size, memory_order_release);
}

/* Whether the bytes from `start` on, which the caller has just read, were not yet given away. */
static inline bool rb_ring_is_intact(struct rb_ring *ring, uint64_t start)
{
    /* A read-modify-write, because a plain load could pass the caller's earlier reads. */
    return start >= atomic_fetch_add(&ring->tail, 0);
}

#endif
