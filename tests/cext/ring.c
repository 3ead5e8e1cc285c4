/* A ring and its holds, against an array that is shifted as its oldest bytes go. */
#include <string.h>

#include "buffer/ring.h"
#include "check.h"

enum {
    MOST_BYTES = 13000,
    MOST_HOLDS = 5
};

struct model {
    struct rb_ring *ring;
    uint8_t bytes[MOST_BYTES]; /* from the tail to the head */
    uint64_t capacity, tail, released, head;
    struct {
        struct rb_hold *hold;
        uint64_t start, references;
    } holds[MOST_HOLDS];
    size_t hold_count;
    int notices;
};

static int loans_ended;

/* In place of the real one, which would bring pools and links with it. */
void rb_loan_unref(struct rb_loan *loan)
{
    loans_ended += loan && !--loan->references;
}

static void on_freed(void *owner)
{
    ((struct model *)owner)->notices++;
}

static void produce(struct model *model)
{
    uint64_t used = model->head - model->tail, size = between(0, model->capacity - used);
    scramble(model->bytes + used, size);
    memcpy(rb_ring_at(model->ring, model->head), model->bytes + used, size);
    rb_ring_advance(model->ring, size);
    model->head += size;
}

static void release(struct model *model)
{
    model->released = between(model->released, model->head);
    rb_ring_release(model->ring, model->released);
}

static void hold(struct model *model)
{
    size_t count = model->hold_count;
    if (count && any_bits() % 2) {
        size_t i = any_bits() % count;
        rb_hold_ref(model->holds[i].hold);
        model->holds[i].references++;
    } else if (count < MOST_HOLDS) {
        uint64_t start = between(count ? model->holds[count - 1].start : model->tail, model->head);
        model->holds[count].hold = rb_hold_create(model->ring, start);
        model->holds[count].start = start;
        model->holds[model->hold_count++].references = 1;
    }
}

static void let_go(struct model *model)
{
    if (!model->hold_count)
        return;
    size_t i = any_bits() % model->hold_count;
    rb_hold_unref(model->holds[i].hold);
    if (--model->holds[i].references)
        return;
    for (model->hold_count--; i < model->hold_count; i++)
        model->holds[i] = model->holds[i + 1];
}

static void compare(struct model *model)
{
    uint64_t tail = model->released;
    for (size_t i = 0; i < model->hold_count; i++)
        tail = model->holds[i].start < tail ? model->holds[i].start : tail;
    CHECK(model->notices == (tail != model->tail));
    model->notices = 0;
    uint64_t used = model->head - tail;
    memmove(model->bytes, model->bytes + (tail - model->tail), used);
    model->tail = tail;

    struct rb_ring *ring = model->ring;
    CHECK(rb_ring_head(ring) == model->head && rb_ring_tail(ring) == tail);
    CHECK(rb_ring_room(ring) == model->capacity - used);
    CHECK(memcmp(rb_ring_at(ring, tail), model->bytes, used) == 0);
    CHECK(rb_ring_is_intact(ring, tail) && (!tail || !rb_ring_is_intact(ring, tail - 1)));
}

static void a_ring_is_a_bounded_queue(uint64_t capacity, uint64_t origin)
{
    struct model model = {.capacity = capacity, .tail = origin, .released = origin, .head = origin};
    struct rb_ring *ring = model.ring = rb_ring_create(capacity);
    CHECK(ring);
    rb_ring_advance(ring, origin);
    rb_ring_release(ring, origin);
    ring->freed = on_freed;
    ring->owner = &model;

    void (*steps[])(struct model *) = {produce, produce, release, release, hold, let_go, let_go};
    int times_full = 0;
    for (int step = 0; step < 3000; step++) {
        steps[any_bits() % LENGTH(steps)](&model);
        compare(&model);
        times_full += !rb_ring_room(ring);
    }
    CHECK(times_full && model.tail > origin + 20 * capacity);
    while (model.hold_count)
        let_go(&model);
    rb_ring_unref(ring);
}

static void a_hold_keeps_a_ring_whose_owner_has_gone(void)
{
    struct model model = {.ring = rb_ring_create(100)};
    CHECK(model.ring);
    model.ring->freed = on_freed;
    model.ring->owner = &model;
    memcpy(rb_ring_at(model.ring, 0), "kept", 4);
    rb_ring_advance(model.ring, 4);
    struct rb_hold *kept = rb_hold_create(model.ring, 0);
    rb_ring_release(model.ring, 4);
    rb_ring_disown(&model.ring);
    CHECK(!model.ring && memcmp(rb_ring_at(kept->ring, 0), "kept", 4) == 0);
    rb_hold_unref(kept);
    CHECK(model.notices == 0);
}

static void a_ring_keeps_its_bytes_as_it_grows(void)
{
    uint8_t bytes[4096];
    uint64_t origin = between(0, 1 << 20), size = between(1, sizeof bytes);
    struct rb_ring *ring = rb_ring_create(sizeof bytes);
    rb_ring_advance(ring, origin);
    rb_ring_release(ring, origin);
    scramble(bytes, size);
    const uint8_t *before = memcpy(rb_ring_at(ring, origin), bytes, size);
    rb_ring_advance(ring, size);
    CHECK(rb_ring_may_grow(ring, 3 * 4096) && !rb_ring_may_grow(ring, UINT64_C(2) << 30));
    rb_ring_grow(ring, rb_region_create(3 * 4096, NULL));
    CHECK(rb_ring_room(ring) == 3 * 4096 - size && !rb_ring_may_grow(ring, 4 * 4096));
    rb_ring_release(ring, origin + size - 1);
    CHECK(!memcmp(rb_ring_at(ring, origin), bytes, size) && !memcmp(before, bytes, size));
    rb_ring_release(ring, origin + size);
    CHECK(rb_ring_may_grow(ring, 4 * 4096));
    rb_ring_unref(ring);
}

static void loans_are_read_in_their_places(void)
{
    enum {
        PARTS = 8,
        MOST_PART = 500
    };
    uint8_t stream[PARTS * MOST_PART], copy[sizeof stream];
    struct rb_loan loans[PARTS];
    struct rb_ring *ring = rb_ring_create(sizeof stream);
    int lent = loans_ended = 0;
    scramble(stream, sizeof stream);
    for (int part = 0; part < PARTS; part++) {
        uint64_t head = rb_ring_head(ring), size = between(1, MOST_PART);
        if (any_bits() % 2) {
            loans[lent] = (struct rb_loan){.references = 1, .bytes = stream + head, .size = size};
            rb_ring_add_loan(ring, &loans[lent++]);
        } else {
            memcpy(rb_ring_at(ring, head), stream + head, size);
            rb_ring_advance(ring, size);
        }
    }
    uint64_t start = between(0, rb_ring_head(ring)), end = between(start, rb_ring_head(ring));
    rb_ring_release(ring, start);
    for (int i = 0; i < lent; i++)
        CHECK(loans[i].references == (rb_loan_end(&loans[i]) > start));
    rb_ring_copy(ring, copy, start, end);
    CHECK(memcmp(copy, stream + start, end - start) == 0);
    rb_ring_unref(ring);
    CHECK(loans_ended == lent);
}

int main(int argc, char **argv)
{
    seed_from_arguments(argc, argv);
    /* Three pages are no power of two, so a position cut to 32 bits lands elsewhere in them. */
    uint64_t capacities[] = {1, 100, 4095, 4096, 4097, 3 * 4096, MOST_BYTES};
    for (size_t i = 0; i < LENGTH(capacities); i++) {
        uint64_t capacity = capacities[i];
        a_ring_is_a_bounded_queue(capacity, 0);
        a_ring_is_a_bounded_queue(capacity, (UINT64_C(1) << 32) - 5 * capacity);
        a_ring_is_a_bounded_queue(capacity, (UINT64_C(1) << 63) - 5 * capacity);
    }
    a_hold_keeps_a_ring_whose_owner_has_gone();
    for (int round = 0; round < 200; round++) {
        a_ring_keeps_its_bytes_as_it_grows();
        loans_are_read_in_their_places();
    }
    return 0;
}
