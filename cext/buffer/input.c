#include "buffer/input.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"

#define ACKNOWLEDGE_WITHIN (20 * RB_MILLISECOND)

static void put(struct rb_input *input, enum rb_frame_type type, uint8_t flags, uint64_t value)
{
    struct rb_frame frame = {.type = type, .flags = flags, .bid = input->bid, .value = value};
    rb_link_put(&input->conn->link, frame, NULL);
}

/* Credit is due after a step of the window, or at the position that the sender asked about. */
static uint64_t due_at(const struct rb_input *input)
{
    uint64_t reported = input->credit.consumed;
    uint64_t step = reported + rb_window_step(&input->window);
    return input->asked > reported ? rb_min(step, input->asked) : step;
}

static void tell_taken(struct rb_input *input)
{
    input->taken_told = input->taken;
    put(input, RB_FRAME_TAKEN, 0, input->taken);
}

void rb_input_report(struct rb_input *input)
{
    uint64_t tail = rb_ring_tail(input->ring);
    rb_borrowing_report(input);
    if (input->mode == RB_INPUT_TAKEN_FIRST && input->taken > rb_max(input->taken_told, tail))
        tell_taken(input);
    if (tail == input->credit.consumed)
        return;
    rb_credit_grant(&input->credit, tail);
    atomic_store(&input->ring->watermark, due_at(input));
    put(input, RB_FRAME_CREDIT, 0, tail);
}

void rb_input_report_soon(struct rb_input *input)
{
    if (!rb_timer_is_set(&input->acknowledge))
        rb_timer_set(&input->acknowledge, rb_now() + ACKNOWLEDGE_WITHIN);
}

static void acknowledge_soon(struct rb_input *input)
{
    if (input->mode >= RB_INPUT_ACKNOWLEDGED)
        rb_input_report_soon(input);
}

void rb_input_take(struct rb_input *input, uint64_t position)
{
    bool is_news = position > input->taken;
    input->taken = rb_max(input->taken, position);
    if (input->polled > input->taken_told && input->taken >= input->polled) {
        tell_taken(input);
        if (input->mode == RB_INPUT_TAKEN_FIRST)
            rb_input_report(input);
    } else if (is_news) {
        acknowledge_soon(input);
    }
}

void rb_input_tell_fault(struct rb_input *input, const char *fault)
{
    struct rb_frame frame = {.type = RB_FRAME_FAULT, .bid = input->bid};
    frame.body_size = fault ? (uint16_t)strlen(fault) : 0;
    rb_link_put(&input->conn->link, frame, fault);
}

static void on_freed(void *owner)
{
    struct rb_input *input = owner;
    if (rb_ring_tail(input->ring) >= due_at(input))
        rb_input_report(input);
    else
        acknowledge_soon(input);
}

static void on_acknowledge(struct rb_timer *timer)
{
    rb_input_report(RB_CONTAINER(timer, struct rb_input, acknowledge));
}

/* ---- The window ---- */

/* Its echo times the round trip, which the kernel would know only as far as the next proxy. */
static void tell_window(struct rb_input *input)
{
    struct rb_window_body body = {rb_now() - input->opened_at, rb_window_trip(&input->window)};
    struct rb_frame frame = {RB_FRAME_WINDOW, 0, sizeof body, input->bid, input->window.size};
    rb_link_put(&input->conn->link, frame, &body);
}

static void on_echo(struct rb_input *input, uint64_t stamp)
{
    uint64_t age = rb_now() - input->opened_at;
    if (rb_window_note_trip(&input->window, age - rb_min(age, stamp)) && !input->lossy)
        tell_window(input);
}

static void resize_window(struct rb_input *input, uint64_t size)
{
    if (size == input->window.size)
        return;
    input->window.size = size;
    tell_window(input);
    atomic_store(&input->ring->watermark, due_at(input)); /* as in on_ask */
    rb_ring_settle(input->ring);
    rb_input_report(input);
}

/* Only between two frames, when nothing is being read into the ring. */
static void review_window(struct rb_input *input, uint64_t coming)
{
    struct rb_ring *ring = input->ring;
    if (!input->window.sizing || !input->ops)
        return;
    uint64_t size = rb_window_review(&input->window, rb_now(), rb_ring_tail(ring),
                                     rb_ring_head(ring) + coming, ring->capacity);
    struct rb_region *region = rb_ring_may_grow(ring, size) ? rb_region_create(size, NULL) : NULL;
    if (region) {
        rb_ring_grow(ring, region);
        input->credit.capacity = ring->capacity;
    }
    resize_window(input, rb_min(size, ring->capacity));
}

void rb_input_need(struct rb_input *input, uint64_t bytes)
{
    if (input->window.sizing & RB_SHRINKS)
        resize_window(input, rb_window_need(&input->window, bytes, input->ring->capacity));
}

/* ---- Life ---- */

static void drop_ring(struct rb_input *input)
{
    struct rb_link *link = &input->conn->link;
    if (input->ring && link->endpoint.transport->unshare)
        link->endpoint.transport->unshare(link, &input->share);
    if (input->ring && input->is_guarded)
        rb_region_unref(input->share.region);
    /* The consumer may have taken it over. */
    if (input->ring && input->ring->owner == input)
        input->ring->freed = NULL;
    rb_ring_unref(input->ring);
}

/* Gives the input a new, empty ring, and tells the sender. */
static enum rb_status offer_ring(struct rb_input *input, uint64_t capacity, uint8_t flags)
{
    struct rb_link *link = &input->conn->link;
    struct rb_share share = {0};
    struct rb_ring *own = input->is_guarded ? rb_ring_create(capacity) : NULL;
    enum rb_status status = input->is_guarded && !own
                                ? RB_SYSTEM
                                : link->endpoint.transport->share(link, capacity, &share);
    if (status) {
        rb_ring_unref(own);
        return status;
    }
    struct rb_ring *ring = input->is_guarded ? own : rb_ring_over(share.region, capacity);
    drop_ring(input);
    input->share = share;
    input->ring = ring;
    input->credit.capacity = capacity;
    ring->freed = on_freed;
    ring->owner = input;
    atomic_store(&ring->watermark, due_at(input));
    struct rb_frame frame = {RB_FRAME_SUBSCRIBE, flags, share.key_size, input->bid, capacity};
    rb_link_put(link, frame, &share.key);
    return RB_OK;
}

static struct rb_input_terms fit_to_link(struct rb_input_terms terms, const struct rb_link *link)
{
    const struct rb_transport *transport = link->endpoint.transport;
    if (link->version < 2)
        terms.sizing = 0;
    /* Elsewhere the sender has the ring too. */
    if (!transport->carries_data)
        terms.sizing &= ~(unsigned)RB_GROWS;
    terms.is_guarded &= !transport->carries_data;
    if (link->version < 2 || !transport->take_enclosed || terms.is_guarded)
        terms.loans = RB_NO_LOANS;
    return terms;
}

enum rb_status rb_input_open(struct rb_conn *conn, uint32_t bid, struct rb_input_terms terms,
                             const struct rb_input_ops *ops, void *owner, struct rb_input **result)
{
    terms = fit_to_link(terms, &conn->link);
    const struct rb_greeting *limits = &conn->link.peer_greeting;
    enum rb_status status = rb_link_check(&conn->link);
    if (status)
        return status;
    if (rb_map_get(&conn->inputs, bid))
        return rb_fail(RB_MISUSE, "buffer %" PRIu32 " is subscribed already", bid);
    if (conn->inputs.count >= limits->max_buffers)
        return rb_fail(RB_MISUSE, "the peer takes %" PRIu32 " subscriptions on one connection",
                       limits->max_buffers);
    if (!terms.size || terms.size > limits->max_buffer_size)
        return rb_fail(RB_MISUSE, "the peer takes buffers of 1 to %" PRIu32 " bytes",
                       limits->max_buffer_size);
    struct rb_input *input = rb_alloc(sizeof *input);
    uint64_t now = rb_now();
    *input = (struct rb_input){
        .conn = conn,
        .bid = bid,
        .mode = terms.mode,
        .is_guarded = terms.is_guarded,
        .window = rb_window_start(terms.size, terms.sizing, now),
        .opened_at = now,
        .borrowing.use = terms.loans,
        .acknowledge = {.worker = conn->link.watch.worker, .expired = on_acknowledge},
        .ops = ops,
        .owner = owner,
    };
    uint8_t flags = (terms.mode == RB_INPUT_SEGMENTS ? 0 : RB_SUBSCRIBE_STREAM) |
                    (terms.loans ? RB_SUBSCRIBE_BORROWS : 0);
    if ((status = offer_ring(input, terms.size, flags))) {
        free(input);
        return status;
    }
    /* Even a fixed one is timed, since a broker's other clients wait for its round trip too. */
    if (terms.sizing || (conn->link.version >= 2 && conn->link.endpoint.transport->carries_data &&
                         terms.mode == RB_INPUT_STREAM))
        tell_window(input);
    rb_map_put(&conn->inputs, bid, *result = input);
    return RB_OK;
}

void rb_input_trim(struct rb_input *input)
{
    if (rb_ring_tail(input->ring) != input->credit.sent)
        return;
    rb_region_trim(input->ring->region);
    if (input->is_guarded)
        rb_region_trim(input->share.region);
}

void rb_input_cancel(struct rb_input *input)
{
    if (!input->ops)
        return;
    input->ops = NULL;
    input->ring->freed = NULL;
    rb_timer_cancel(&input->acknowledge);
    put(input, RB_FRAME_UNSUBSCRIBE, 0, 0);
}

static void end(struct rb_input *input, enum rb_status status)
{
    const struct rb_input_ops *ops = input->ops;
    rb_input_cancel(input);
    if (ops)
        ops->ended(input->owner, status);
}

static void destroy(struct rb_input *input, enum rb_status status)
{
    end(input, status);
    rb_borrowing_end(input);
    drop_ring(input);
    free(input);
}

/* ---- Frames ---- */

static enum rb_status explain_end(const struct rb_input *input, const struct rb_frame *frame)
{
    if (frame->flags == RB_END_BUFFER_CLOSED)
        return RB_OK;
    if (frame->flags == RB_END_TOO_SLOW)
        return rb_fail(RB_EVICTED, "the broker cut this subscriber off because its buffer was full "
                                   "(on_slow=\"disconnect\"); read faster, or raise buffer_size");
    if (frame->flags == RB_END_STALLED && frame->value == RB_END_CUT_OFF)
        return rb_fail(RB_EVICTED,
                       "buffer %" PRIu32 " from %s was cut off before its end: a relay on the way "
                       "lost its source, or was closed before the source had finished",
                       input->bid, input->conn->link.peer);
    if (frame->flags == RB_END_STALLED)
        return rb_fail(RB_EVICTED, "the broker cut this subscriber off because it held publishers "
                                   "back and took nothing for max_stall; make a new one");
    if (frame->flags != RB_END_TOO_LARGE)
        return rb_fail(RB_CLOSED, "%s closed its ROut", input->conn->link.peer);
    return rb_fail(RB_TOO_LARGE,
                   "%" PRIu64 " bytes do not fit the %" PRIu64 " of buffer %" PRIu32
                   ", so its subscription has ended; subscribe with a larger size or buffer_size",
                   frame->value, input->window.asked_for >> input->lossy, input->bid);
}

static void on_ask(struct rb_input *input, uint64_t position)
{
    input->asked = position;
    /* Sequentially consistent, against a consumer without the lock that stores `released` and then
     * loads the watermark: one of the two sees the other. */
    atomic_store(&input->ring->watermark, due_at(input));
    rb_ring_settle(input->ring);
    on_freed(input);
}

static void on_poll(struct rb_input *input, uint64_t position)
{
    input->polled = position;
    rb_input_take(input, input->taken);
}

static void on_skipped(struct rb_input *input, uint64_t count)
{
    if (count > input->skipped)
        input->skipped_at = rb_ring_head(input->ring);
    input->skipped = count;
}

static enum rb_status on_lossy(struct rb_input *input)
{
    if (input->mode != RB_INPUT_SEGMENTS || input->lossy || input->credit.sent)
        return rb_fail(RB_LOST, "LOSSY is out of place on buffer %" PRIu32, input->bid);
    input->lossy = true;
    input->window = rb_window_start(2 * input->credit.capacity, 0, rb_now());
    enum rb_status status = offer_ring(input, 2 * input->credit.capacity, RB_SUBSCRIBE_WIDENED);
    if (status)
        end(input, status);
    return RB_OK;
}

static void tell_arrival(struct rb_input *input)
{
    if (!input->ops)
        return;
    if (input->mode == RB_INPUT_STREAM)
        rb_input_take(input, rb_ring_head(input->ring));
    input->ops->arrived(input->owner);
}

static enum rb_status on_loan(struct rb_input *input, const struct rb_frame *frame,
                              const uint8_t *body)
{
    struct rb_loan *loan = rb_borrowing_accept(input, frame, body);
    if (!loan)
        return RB_LOST;
    review_window(input, loan->size);
    rb_ring_add_loan(input->ring, loan);
    tell_arrival(input);
    return RB_OK;
}

static struct rb_input *find(struct rb_conn *conn, uint32_t bid)
{
    struct rb_input *input = rb_map_get(&conn->inputs, bid);
    if (!input)
        rb_fail(RB_LOST, "a frame names the unknown buffer %" PRIu32, bid);
    return input;
}

enum rb_status rb_inputs_on_frame(struct rb_conn *conn, const struct rb_frame *frame,
                                  const uint8_t *body)
{
    struct rb_input *input = find(conn, frame->bid);
    if (!input)
        return RB_LOST;
    if (frame->type == RB_FRAME_END) {
        rb_map_remove(&conn->inputs, frame->bid);
        destroy(input, explain_end(input, frame));
        rb_link_wake(&conn->link);
        return RB_OK;
    }
    if (frame->type == RB_FRAME_LOAN)
        return on_loan(input, frame, body);
    if (frame->type == RB_FRAME_POOL || frame->type == RB_FRAME_FORGET)
        return rb_borrowing_on_frame(input, frame, body);
    if (!input->ops)
        return RB_OK;
    if (frame->type == RB_FRAME_ECHO) {
        on_echo(input, frame->value);
        return RB_OK;
    }
    enum rb_status status = RB_OK;
    if (frame->type == RB_FRAME_SUBSCRIBED)
        input->confirmed = true;
    else if (frame->type == RB_FRAME_ASK)
        on_ask(input, frame->value);
    else if (frame->type == RB_FRAME_POLL)
        on_poll(input, frame->value);
    else if (frame->type == RB_FRAME_SKIPPED)
        on_skipped(input, frame->value);
    else
        status = on_lossy(input);
    if (input->ops && input->ops->changed)
        input->ops->changed(input->owner);
    return status;
}

enum rb_status rb_inputs_land(struct rb_link *link, uint32_t bid, uint64_t size, uint8_t **where)
{
    struct rb_conn *conn = rb_conn_of(link);
    struct rb_input *input = find(conn, bid);
    if (!input)
        return RB_LOST;
    if (!rb_credit_spend(&input->credit, size))
        return rb_fail(RB_LOST, "%" PRIu64 " bytes for buffer %" PRIu32 " exceed its credit", size,
                       bid);
    review_window(input, size);
    *where = rb_ring_at(input->ring, input->credit.sent - size);
    conn->landing = input;
    /* A read in progress writes to the ring even if the connection is closed meanwhile. */
    conn->landing_ring = rb_ring_ref(input->ring);
    return RB_OK;
}

void rb_inputs_landed(struct rb_link *link, uint64_t size, bool whole)
{
    struct rb_conn *conn = rb_conn_of(link);
    struct rb_input *input = conn->landing;
    if (whole) {
        size = input->credit.sent - rb_ring_head(input->ring);
        rb_ring_unref(conn->landing_ring);
        conn->landing_ring = NULL;
    } else if (input->mode == RB_INPUT_SEGMENTS) {
        return;
    }
    uint64_t head = rb_ring_head(input->ring);
    if (input->is_guarded)
        memcpy(rb_ring_at(input->ring, head), rb_region_at(input->share.region, head), size);
    rb_ring_advance(input->ring, size);
    tell_arrival(input);
}

void rb_inputs_close(struct rb_conn *conn)
{
    struct rb_input *input;
    for (size_t cursor = 0; (input = rb_map_next(&conn->inputs, &cursor));)
        destroy(input, rb_link_check(&conn->link));
    rb_map_free(&conn->inputs);
}
