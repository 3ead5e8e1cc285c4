#include "buffer/lending.h"

#include <inttypes.h>
#include <stdlib.h>

#include "buffer/subscription.h"

/* On one connection. Each may be a descriptor that waits in the socket of a frozen peer. */
#define MOST_SHOWN 128

static void drop_showing(struct rb_showing *showing)
{
    ((struct rb_subscription *)showing->owner)->conn->pools_shown--;
    rb_list_remove(&showing->node);
    free(showing);
}

static void on_pool_gone(struct rb_showing *showing)
{
    struct rb_subscription *subscription = showing->owner;
    rb_subscription_put(subscription, RB_FRAME_FORGET, showing->pool->id);
    rb_map_remove(&subscription->lending.showings, showing->pool->id);
    drop_showing(showing);
}

/* Sends the pool unless the receiver has been shown it. NULL if it cannot be. */
static struct rb_showing *show(struct rb_subscription *subscription, struct rb_pool *pool,
                               struct rb_batch *batch)
{
    struct rb_conn *conn = subscription->conn;
    struct rb_showing *showing = rb_map_get(&subscription->lending.showings, pool->id);
    if (showing)
        return showing;
    if (pool->fd < 0 || conn->pools_shown == MOST_SHOWN ||
        !conn->link.endpoint.transport->enclose(&conn->link, pool->fd))
        return NULL;
    uint64_t size = pool->region->size;
    struct rb_frame frame = {RB_FRAME_POOL, 0, sizeof size, subscription->bid, pool->id};
    rb_batch_put(batch, frame, &size);
    showing = rb_alloc(sizeof *showing);
    *showing = (struct rb_showing){.pool = pool, .ended = on_pool_gone, .owner = subscription};
    rb_list_append(&pool->showings, &showing->node);
    rb_map_put(&subscription->lending.showings, pool->id, showing);
    conn->pools_shown++;
    return showing;
}

static bool may_have(const struct rb_subscription *subscription, const struct rb_loan *loan)
{
    const struct rb_lending *lending = &subscription->lending;
    if (!lending->is_welcome || rb_credit_room(&subscription->credit) < rb_max(loan->front, 1))
        return false;
    return lending->loans.count < RB_FEW_LOANS ||
           (lending->loans.count < RB_MAX_LOANS &&
            lending->bytes + loan->size <= RB_WINDOWS_LENT * subscription->size);
}

enum rb_lent rb_lending_try(struct rb_subscription *subscription, struct rb_range range,
                            struct rb_batch *batch)
{
    struct rb_loan *loan = range.hold->loan;
    if (!loan || !loan->passes || range.size != loan->size || loan->size < RB_LEAST_LOAN ||
        !may_have(subscription, loan))
        return RB_NOT_LENT;
    const struct rb_showing *showing = show(subscription, loan->pool, batch);
    if (!showing || showing->answer != RB_MAPPED)
        return showing && showing->answer == RB_UNANSWERED ? RB_LENT_SOON : RB_NOT_LENT;
    uint64_t position = subscription->credit.sent;
    rb_batch_begin(batch, subscription->bid, subscription->remote, position);
    if (loan->front)
        rb_batch_add(batch, rb_piece_of(range, loan->front));
    rb_batch_lend(batch, (struct rb_loan_body){loan->pool->id, rb_loan_offset(loan)}, loan->size);
    rb_map_put(&subscription->lending.loans, position, rb_loan_ref(loan));
    subscription->lending.bytes += loan->size;
    subscription->credit.sent += loan->size;
    return RB_LENT;
}

static enum rb_status on_return(struct rb_lending *lending, const uint8_t *body, size_t size)
{
    uint64_t position;
    if (size % sizeof position)
        return rb_fail(RB_LOST, "RETURN has a body of %zu bytes", size);
    for (size_t at = 0; at < size; at += sizeof position) {
        memcpy(&position, body + at, sizeof position);
        struct rb_loan *loan = rb_map_get(&lending->loans, position);
        if (!loan)
            return rb_fail(RB_LOST, "RETURN names %" PRIu64 ", where no loan is open", position);
        rb_map_remove(&lending->loans, position);
        lending->bytes -= loan->size;
        rb_loan_unref(loan);
    }
    return RB_OK;
}

enum rb_status rb_lending_on_frame(struct rb_subscription *subscription,
                                   const struct rb_frame *frame, const uint8_t *body)
{
    if (frame->type == RB_FRAME_RETURN)
        return on_return(&subscription->lending, body, frame->body_size);
    /* Either of the others may have crossed the FORGET. */
    struct rb_showing *showing = rb_map_get(&subscription->lending.showings, frame->value);
    if (showing && frame->type == RB_FRAME_MAPPED)
        showing->answer = frame->flags ? RB_REFUSED : RB_MAPPED;
    else if (showing)
        rb_pool_recall(showing->pool);
    return RB_OK;
}

void rb_lending_end(struct rb_subscription *subscription)
{
    struct rb_lending *lending = &subscription->lending;
    struct rb_showing *showing;
    for (size_t cursor = 0; (showing = rb_map_next(&lending->showings, &cursor));) {
        struct rb_pool *pool = showing->pool;
        drop_showing(showing);
        rb_pool_recall(pool);
    }
    struct rb_loan *loan;
    for (size_t cursor = 0; (loan = rb_map_next(&lending->loans, &cursor));)
        rb_loan_unref(loan);
    rb_map_free(&lending->showings);
    rb_map_free(&lending->loans);
}
