#include "buffer/borrowing.h"

#include <inttypes.h>

#include "base/clock.h"
#include "base/process.h"
#include "buffer/input.h"

#define MOST_POOLS 256

static void put(struct rb_input *input, enum rb_frame_type type, uint8_t flags, uint64_t name)
{
    struct rb_frame frame = {.type = type, .flags = flags, .bid = input->bid, .value = name};
    if (input->ops)
        rb_link_put(&input->conn->link, frame, NULL);
}

static void on_returned(const struct rb_loan *loan)
{
    struct rb_input *input = loan->pool->owner;
    input->borrowing.open--;
    if (!input->ops)
        return;
    *RB_PUSH(&input->borrowing.returned, uint64_t) = loan->start;
    rb_input_report_soon(input);
}

static void on_recalled(struct rb_pool *pool)
{
    put(pool->owner, RB_FRAME_RECALL, 0, pool->name);
}

static const struct rb_pool_ops pool_ops = {on_returned, on_recalled};

static enum rb_status on_pool(struct rb_input *input, const struct rb_frame *frame,
                              const uint8_t *body)
{
    struct rb_borrowing *borrowing = &input->borrowing;
    struct rb_conn *conn = input->conn;
    uint64_t size;
    if (!borrowing->use || frame->body_size != sizeof size ||
        rb_map_get(&borrowing->pools, frame->value))
        return rb_fail(RB_LOST, "POOL is out of place on buffer %" PRIu32, input->bid);
    memcpy(&size, body, sizeof size);
    int fd;
    if (!conn->link.endpoint.transport->take_enclosed(&conn->link, &fd))
        return rb_fail(RB_LOST, "POOL came without its descriptor");
    if (conn->pools_borrowed == MOST_POOLS)
        rb_fd_close(&fd);
    struct rb_pool *pool =
        rb_pool_map(fd, size, borrowing->use == RB_PASSES_LOANS, &pool_ops, input);
    put(input, RB_FRAME_MAPPED, !pool, frame->value);
    if (pool) {
        rb_map_put(&borrowing->pools, pool->name = frame->value, pool);
        conn->pools_borrowed++;
    }
    return RB_OK;
}

static void drop_pool(struct rb_input *input, struct rb_pool *pool)
{
    input->conn->pools_borrowed--;
    rb_pool_disown(pool);
}

enum rb_status rb_borrowing_on_frame(struct rb_input *input, const struct rb_frame *frame,
                                     const uint8_t *body)
{
    if (frame->type == RB_FRAME_POOL)
        return on_pool(input, frame, body);
    struct rb_pool *pool = rb_map_get(&input->borrowing.pools, frame->value);
    if (!pool)
        return RB_OK; /* It was refused. */
    if (pool->references > 1)
        return rb_fail(RB_LOST, "FORGET names a pool that is still lent");
    rb_map_remove(&input->borrowing.pools, frame->value);
    drop_pool(input, pool);
    return RB_OK;
}

struct rb_loan *rb_borrowing_accept(struct rb_input *input, const struct rb_frame *frame,
                                    const uint8_t *body)
{
    struct rb_borrowing *borrowing = &input->borrowing;
    struct rb_loan_body place = {0};
    if (frame->body_size == sizeof place)
        memcpy(&place, body, sizeof place);
    struct rb_pool *pool = rb_map_get(&borrowing->pools, place.pool);
    if (frame->body_size != sizeof place || !pool || place.offset % 8 ||
        frame->value < RB_LEAST_LOAN || frame->value > pool->region->size ||
        place.offset > pool->region->size - frame->value) {
        rb_fail(RB_LOST, "a LOAN is malformed, or lies in no pool");
        return NULL;
    }
    if (!rb_credit_room(&input->credit) || borrowing->open == RB_MAX_LOANS) {
        rb_fail(RB_LOST, "a LOAN for buffer %" PRIu32 " has no credit, or is one too many",
                input->bid);
        return NULL;
    }
    borrowing->open++;
    input->credit.sent += frame->value;
    return rb_loan_create(pool, place.offset, frame->value);
}

void rb_borrowing_report(struct rb_input *input)
{
    struct rb_fifo *returned = &input->borrowing.returned;
    while (rb_fifo_size(returned)) {
        struct rb_frame frame = {.type = RB_FRAME_RETURN, .bid = input->bid};
        frame.body_size = (uint16_t)rb_min(rb_fifo_size(returned), RB_MAX_BODY);
        rb_link_put(&input->conn->link, frame, rb_fifo_front(returned));
        rb_fifo_drop(returned, frame.body_size);
    }
}

void rb_borrowing_end(struct rb_input *input)
{
    struct rb_pool *pool;
    for (size_t cursor = 0; (pool = rb_map_next(&input->borrowing.pools, &cursor));)
        drop_pool(input, pool);
    rb_map_free(&input->borrowing.pools);
    rb_fifo_free(&input->borrowing.returned);
}
