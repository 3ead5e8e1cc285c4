/* A ring of bytes, addressed by 64-bit positions that only grow.
 * Invariant: tail <= released <= head, and tail is the lesser of `released` and the start of the
 * oldest hold. Only a loan reaches past tail + capacity. One producer moves `head` and one consumer
 * `released`; they need no lock for that. Holds, loans and `tail` change under the core lock. */
#ifndef RB_RING_H
#define RB_RING_H

#include <stdatomic.h>

#include "base/clock.h"
#include "buffer/account.h"
#include "buffer/loan.h"

struct rb_ring {
    /* One who has no lock finds all that lies before a head in any region loaded after that. */
    struct rb_region *_Atomic region;
    uint64_t capacity;
    uint64_t growth;   /* how much of that it has not had from the start */
    uint64_t moved_at; /* the head when it last grew, until the tail has got there; else 0 */
    struct rb_account *account; /* with a reference, or NULL */
    uint64_t charged;
    _Atomic size_t references;
    struct rb_list holds;
    struct rb_list loans; /* those that are not released, in order, each with a reference */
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
    struct rb_loan *loan; /* in which the bytes of all its ranges lie, with a reference; or NULL */
    size_t references;
    /* Optional. Called when the last reference goes. It does not yield. */
    void (*ended)(struct rb_hold *hold);
    void *owner;
};

struct rb_range {
    struct rb_hold *hold;
    uint64_t start, size;
};

/* These four need no lock, unless the ring has loans. A new ring has one reference; NULL is a
 * failure. */
struct rb_ring *rb_ring_create(uint64_t capacity);
/* Takes over a reference to the region, unless that is NULL. */
struct rb_ring *rb_ring_over(struct rb_region *region, uint64_t capacity);
struct rb_ring *rb_ring_ref(struct rb_ring *ring);
void rb_ring_unref(struct rb_ring *ring);
/* Drops `*ring`, unless it is NULL, as its owner: `freed` is not called again. */
void rb_ring_disown(struct rb_ring **ring);

/* It counts for so many bytes from now on, and for what it grows by. It has one account at most. */
void rb_ring_charge(struct rb_ring *ring, struct rb_account *account, uint64_t size);

/* Whether it may grow to `capacity` now. What all rings grow by has a limit. */
bool rb_ring_may_grow(const struct rb_ring *ring, uint64_t capacity);
/* For the producer. Moves it into a larger region, whose reference it takes. Pointers into the old
 * one stay valid, and their bytes stay until the tail passes them. */
void rb_ring_grow(struct rb_ring *ring, struct rb_region *region);
/* For the producer. Adds the loan at the head, and takes its reference. */
void rb_ring_add_loan(struct rb_ring *ring, struct rb_loan *loan);
/* Lets go of the loans that end by `position`. Returns the next one, or NULL. */
struct rb_loan *rb_ring_pass_loans(struct rb_ring *ring, uint64_t position);
/* Copies the bytes from `start` to `end`, wherever they lie. None of them is released. */
void rb_ring_copy(const struct rb_ring *ring, uint8_t *to, uint64_t start, uint64_t end);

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

/* In `loan`, unless that is NULL. */
static inline uint8_t *rb_bytes_at(const struct rb_ring *ring, const struct rb_loan *loan,
                                   uint64_t position)
{
    return loan ? loan->bytes + (position - loan->start) : rb_ring_at(ring, position);
}

static inline uint8_t *rb_range_bytes(struct rb_range range)
{
    return rb_bytes_at(range.hold->ring, range.hold->loan, range.start);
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
    return ring->capacity - rb_min(ring->capacity, rb_ring_head(ring) - rb_ring_tail(ring));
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
