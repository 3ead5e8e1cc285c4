#include "buffer/ring.h"

#include <stdlib.h>
#include <string.h>

#define MOST_GROWTH (UINT64_C(1) << 30)

/* Of all the rings in the process. */
static _Atomic uint64_t growth;

struct rb_ring *rb_ring_over(struct rb_region *region, uint64_t capacity)
{
    if (!region)
        return NULL;
    struct rb_ring *ring = rb_alloc_aligned(_Alignof(struct rb_ring), sizeof *ring);
    ring->region = region;
    ring->capacity = capacity;
    ring->references = 1;
    return ring;
}

struct rb_ring *rb_ring_create(uint64_t capacity)
{
    return rb_ring_over(rb_region_create(capacity, NULL), capacity);
}

struct rb_ring *rb_ring_ref(struct rb_ring *ring)
{
    atomic_fetch_add_explicit(&ring->references, 1, memory_order_relaxed);
    return ring;
}

void rb_ring_unref(struct rb_ring *ring)
{
    /* Acquire and release: every user's last access comes before it is freed. */
    if (!ring || atomic_fetch_sub_explicit(&ring->references, 1, memory_order_acq_rel) > 1)
        return;
    rb_ring_pass_loans(ring, UINT64_MAX);
    growth -= ring->growth;
    rb_account_set(ring->account, &ring->charged, 0);
    rb_account_unref(ring->account);
    for (struct rb_region *region = ring->region; region; region = region->elder)
        region->retired = true;
    rb_region_unref(ring->region);
    free(ring);
}

void rb_ring_disown(struct rb_ring **ring)
{
    if (*ring)
        (*ring)->freed = NULL;
    rb_ring_unref(*ring);
    *ring = NULL;
}

void rb_ring_charge(struct rb_ring *ring, struct rb_account *account, uint64_t size)
{
    if (!ring->account)
        ring->account = rb_account_ref(account);
    rb_account_set(ring->account, &ring->charged, size);
}

bool rb_ring_may_grow(const struct rb_ring *ring, uint64_t capacity)
{
    const struct rb_account *account = ring->account;
    return capacity > ring->capacity && !ring->moved_at &&
           (!account || rb_account_room(account) >= rb_account_most(account) / 2 + capacity) &&
           growth + (capacity - ring->capacity) <= MOST_GROWTH;
}

void rb_ring_grow(struct rb_ring *ring, struct rb_region *region)
{
    uint64_t tail = rb_ring_tail(ring), head = rb_ring_head(ring);
    memcpy(rb_region_at(region, tail), rb_ring_at(ring, tail), rb_min(head - tail, ring->capacity));
    region->elder = ring->region;
    ring->region = region;
    ring->moved_at = rb_max(head, 1);
    ring->growth += region->size - ring->capacity;
    growth += region->size - ring->capacity;
    rb_account_set(ring->account, &ring->charged, ring->charged + region->size - ring->capacity);
    ring->capacity = region->size;
}

void rb_ring_add_loan(struct rb_ring *ring, struct rb_loan *loan)
{
    loan->start = rb_ring_head(ring);
    rb_list_append(&ring->loans, &loan->node);
    rb_ring_advance(ring, loan->size);
}

struct rb_loan *rb_ring_pass_loans(struct rb_ring *ring, uint64_t position)
{
    struct rb_loan *loan;
    while ((loan = rb_loan_at(ring->loans.first)) && rb_loan_end(loan) <= position) {
        rb_list_remove(&loan->node);
        rb_loan_unref(loan);
    }
    return loan;
}

void rb_ring_copy(const struct rb_ring *ring, uint8_t *to, uint64_t start, uint64_t end)
{
    const struct rb_loan *loan = rb_loan_at(ring->loans.first);
    for (uint64_t size; start < end; start += size, to += size) {
        while (loan && rb_loan_end(loan) <= start)
            loan = rb_loan_at(loan->node.next);
        bool is_lent = loan && loan->start <= start;
        size = rb_min(end, is_lent ? rb_loan_end(loan) : loan ? loan->start : end) - start;
        memcpy(to, rb_bytes_at(ring, is_lent ? loan : NULL, start), size);
    }
}

void rb_ring_settle(struct rb_ring *ring)
{
    uint64_t tail = rb_ring_released(ring);
    rb_ring_pass_loans(ring, tail);
    if (ring->holds.first)
        tail = rb_min(tail, RB_CONTAINER(ring->holds.first, struct rb_hold, node)->start);
    if (tail == rb_ring_tail(ring))
        return;
    /* Release: the producer may overwrite the bytes as soon as it sees the new tail. */
    atomic_store_explicit(&ring->tail, tail, memory_order_release);
    if (ring->moved_at && tail >= ring->moved_at) {
        rb_region_empty(ring->region->elder);
        ring->region->elder->retired = true;
        ring->moved_at = 0;
    }
    if (ring->freed)
        ring->freed(ring->owner);
}

void rb_ring_release(struct rb_ring *ring, uint64_t position)
{
    /* Relaxed: whoever reads it holds the lock, as this thread does. */
    atomic_store_explicit(&ring->released, position, memory_order_relaxed);
    rb_ring_settle(ring);
}

struct rb_hold *rb_hold_create(struct rb_ring *ring, uint64_t start)
{
    struct rb_hold *hold = rb_realloc(NULL, sizeof *hold);
    *hold = (struct rb_hold){.ring = rb_ring_ref(ring), .start = start, .references = 1};
    rb_list_append(&ring->holds, &hold->node);
    return hold;
}

void rb_hold_unref(struct rb_hold *hold)
{
    if (!hold || --hold->references)
        return;
    rb_list_remove(&hold->node);
    rb_loan_unref(hold->loan);
    rb_ring_settle(hold->ring);
    if (hold->ended)
        hold->ended(hold);
    rb_ring_unref(hold->ring);
    free(hold);
}
