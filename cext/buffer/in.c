#include "buffer/in.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "buffer/control.h"

/* It outlives its subscription for as long as it has bytes or news. */
struct buffer {
    struct rb_in *in;
    uint32_t bid;
    uint64_t size;
    struct rb_input *input; /* NULL once the subscription has ended */
    struct rb_ring *ring;
    bool lossy;
    struct rb_fifo ends; /* the end position of each segment that is not consumed */
    size_t handed;       /* how many of those were handed out */
    uint64_t evicted;    /* bytes handed out, and evicted before they were consumed */
    struct rb_node ready, stalled;
    struct rb_feed feed;
    enum rb_status ending;
    char *reason;
    bool ending_is_news; /* to be handed out after the last segment */
    bool broken;         /* it has ended, and not because the sender had finished */
};

static size_t segment_count(const struct buffer *buffer)
{
    return RB_COUNT(&buffer->ends, uint64_t);
}

/* Where the segment at `index` starts, or what is left of it. */
static uint64_t segment_start(const struct buffer *buffer, size_t index)
{
    return index ? RB_ITEMS(&buffer->ends, uint64_t)[index - 1] : rb_ring_released(buffer->ring);
}

static void release(struct buffer *buffer, uint64_t position)
{
    while (segment_count(buffer) && segment_start(buffer, 1) <= position) {
        rb_fifo_drop(&buffer->ends, sizeof(uint64_t));
        buffer->handed -= buffer->handed > 0;
    }
    rb_ring_release(buffer->ring, position);
}

static void forward(struct buffer *buffer, size_t count)
{
    while (count--) {
        uint64_t start = segment_start(buffer, 0), end = segment_start(buffer, 1);
        rb_out_forward(&buffer->feed, buffer->ring, start, end - start);
        release(buffer, end);
    }
}

static void destroy(struct buffer *buffer)
{
    if (buffer->input)
        rb_input_cancel(buffer->input);
    if (buffer->broken)
        rb_out_cut_feed(&buffer->feed);
    bool failed = buffer->ending != RB_OK && buffer->ending != RB_CLOSED;
    rb_out_remove_feed(&buffer->feed, failed ? buffer->reason : NULL);
    rb_list_remove(&buffer->ready);
    rb_list_remove(&buffer->stalled);
    rb_ring_unref(buffer->ring);
    rb_fifo_free(&buffer->ends);
    free(buffer->reason);
    free(buffer);
}

static void discard(struct buffer *buffer)
{
    rb_map_remove(&buffer->in->buffers, buffer->bid);
    destroy(buffer);
}

static bool has_news(const struct buffer *buffer)
{
    return buffer->handed < segment_count(buffer) || buffer->ending_is_news;
}

/* Follows up any change to a buffer, which may be its last. */
static void settle(struct buffer *buffer)
{
    struct rb_in *in = buffer->in;
    if (buffer->feed.buffer && !in->gated) {
        forward(buffer, segment_count(buffer));
        buffer->ending_is_news = false;
    }
    if (has_news(buffer)) {
        rb_list_append(&in->ready, &buffer->ready);
        if (in->gated)
            rb_notice_post(&in->notice);
        else
            rb_link_wake(&in->conn->link);
        return;
    }
    rb_list_remove(&buffer->ready);
    if (!buffer->input && !segment_count(buffer))
        discard(buffer);
}

/* ---- What the input reports ---- */

static void evict(struct buffer *buffer)
{
    uint64_t head = rb_ring_head(buffer->ring);
    while (segment_count(buffer) > 1 && head - segment_start(buffer, 0) > buffer->size) {
        if (buffer->handed)
            buffer->evicted += segment_start(buffer, 1) - segment_start(buffer, 0);
        release(buffer, segment_start(buffer, 1));
    }
}

static void on_arrived(void *owner)
{
    struct buffer *buffer = owner;
    *RB_PUSH(&buffer->ends, uint64_t) = rb_ring_head(buffer->ring);
    if (buffer->lossy)
        evict(buffer);
    settle(buffer);
}

static void on_changed(void *owner)
{
    struct buffer *buffer = owner;
    struct rb_input *input = buffer->input;
    if (buffer->ring != input->ring) {
        rb_ring_unref(buffer->ring);
        buffer->ring = rb_ring_ref(input->ring);
    }
    buffer->lossy = input->lossy;
    if (input->asked && !buffer->lossy)
        rb_list_append(&buffer->in->stalled, &buffer->stalled);
    if (buffer->feed.buffer)
        rb_out_relieve(&buffer->feed, buffer->ring, input->asked);
    rb_link_wake(&buffer->in->conn->link);
}

static void on_ended(void *owner, enum rb_status status)
{
    struct buffer *buffer = owner;
    buffer->input = NULL;
    buffer->ending = status;
    buffer->reason = status ? rb_strdup(rb_failure()) : NULL;
    bool closed_here = buffer->in->conn->link.state == RB_LINK_PARTING;
    buffer->broken = status == RB_CLOSED ? closed_here : status != RB_OK;
    /* The end of the whole connection is told once, after every buffer's last segment. */
    buffer->ending_is_news = status != RB_CLOSED && status != RB_LOST;
    settle(buffer);
}

static const struct rb_input_ops input_ops = {on_arrived, on_changed, on_ended};

/* ---- Subscribing ---- */

static enum rb_status check_open(const struct rb_in *in)
{
    return in->closed ? rb_fail(RB_CLOSED, "the RIn is closed") : RB_OK;
}

static enum rb_status check_live(const struct rb_in *in)
{
    return in->closed ? check_open(in) : rb_control_check(in->conn, RB_END_IN);
}

static enum rb_status find(struct rb_in *in, uint32_t bid, struct buffer **buffer)
{
    *buffer = rb_map_get(&in->buffers, bid);
    if (in->closed || *buffer)
        return check_open(in);
    enum rb_status status = check_live(in);
    if (status)
        return status;
    return rb_fail(RB_MISUSE, "buffer %" PRIu32 " is not subscribed, or has ended", bid);
}

enum rb_status rb_in_subscribe(struct rb_in *in, uint32_t bid, uint64_t size, bool grows)
{
    rb_lock();
    struct buffer *old = rb_map_get(&in->buffers, bid);
    enum rb_status status = check_live(in);
    if (!status && old && (old->input || has_news(old)))
        status = rb_fail(RB_MISUSE, "buffer %" PRIu32 " is subscribed already", bid);
    if (status)
        return rb_leave(status);
    struct buffer *buffer = rb_alloc(sizeof *buffer);
    *buffer = (struct buffer){.in = in, .bid = bid, .size = size};
    struct rb_input_terms terms = {size, RB_INPUT_SEGMENTS, .sizing = grows ? RB_GROWS : 0};
    status = rb_input_open(in->conn, bid, terms, &input_ops, buffer, &buffer->input);
    if (status) {
        free(buffer);
        return rb_leave(status);
    }
    if (old)
        discard(old);
    buffer->ring = rb_ring_ref(buffer->input->ring);
    rb_map_put(&in->buffers, bid, buffer);
    return rb_leave(RB_OK);
}

enum rb_status rb_in_await_confirmed(struct rb_in *in, uint32_t bid, uint64_t deadline)
{
    rb_lock();
    for (enum rb_status status = RB_OK;; status = rb_link_wait(&in->conn->link, deadline)) {
        struct buffer *buffer = rb_map_get(&in->buffers, bid);
        /* One that has ended already and left something to receive was confirmed. */
        if (buffer && (!buffer->input || buffer->input->confirmed))
            return rb_leave(RB_OK);
        if (status || (status = check_live(in)) || !buffer)
            return rb_leave(status);
    }
}

enum rb_status rb_in_unsubscribe(struct rb_in *in, uint32_t bid)
{
    rb_lock();
    struct buffer *buffer;
    enum rb_status status = find(in, bid, &buffer);
    if (!status)
        discard(buffer);
    return rb_leave(status);
}

enum rb_status rb_in_await_released(struct rb_in *in, uint32_t bid, uint64_t deadline)
{
    rb_lock();
    for (enum rb_status status = RB_OK;; status = rb_link_wait(&in->conn->link, deadline)) {
        struct rb_input *input = rb_map_get(&in->conn->inputs, bid);
        bool released = in->closed || !input || input->ops;
        if (released || status)
            return rb_leave(released ? RB_OK : status);
    }
}

uint32_t *rb_in_list(struct rb_in *in, size_t *count)
{
    rb_lock();
    uint32_t *bids = rb_alloc((in->buffers.count + 1) * sizeof *bids);
    struct buffer *buffer;
    for (size_t cursor = *count = 0; (buffer = rb_map_next(&in->buffers, &cursor));)
        if (buffer->input)
            bids[(*count)++] = buffer->bid;
    rb_unlock();
    return bids;
}

/* ---- Receiving ---- */

static enum rb_status hand_out(struct rb_in *in, struct rb_arrival *arrival)
{
    struct buffer *buffer = RB_CONTAINER(rb_list_pop(&in->ready), struct buffer, ready);
    uint64_t start = segment_start(buffer, buffer->handed);
    enum rb_status status = RB_OK;
    if (buffer->handed < segment_count(buffer)) {
        buffer->handed++;
    } else {
        buffer->ending_is_news = false;
        if (buffer->ending)
            status = rb_fail(buffer->ending, "%s", buffer->reason);
    }
    if (!status)
        *arrival = (struct rb_arrival){buffer->bid, rb_ring_ref(buffer->ring), start,
                                       segment_start(buffer, buffer->handed) - start};
    settle(buffer);
    return status;
}

static enum rb_status check_room(struct rb_in *in)
{
    RB_EACH (node, &in->stalled) {
        struct buffer *buffer = RB_CONTAINER(node, struct buffer, stalled);
        uint64_t released = rb_ring_released(buffer->ring);
        if (buffer->input && !buffer->feed.buffer && buffer->input->asked > released)
            return rb_fail(RB_FULL,
                           "buffer %" PRIu32 " has no room for its next segment; "
                           "call data_consumed for at least %" PRIu64 " bytes",
                           buffer->bid, buffer->input->asked - released);
        rb_list_remove(node);
    }
    return RB_OK;
}

enum rb_status rb_in_receive(struct rb_in *in, uint64_t deadline, struct rb_arrival *arrival)
{
    rb_lock();
    enum rb_status status = RB_OK;
    while (!status && (in->gated || !in->ready.first) && !(status = check_live(in))) {
        if (in->gated)
            return rb_leave(rb_fail(RB_MISUSE, "the data callback takes the place of receive"));
        /* Before it calls a buffer stuck, it takes what has come for the others. */
        status = rb_link_wait(&in->conn->link, check_room(in) ? 0 : deadline);
        if (status && !in->ready.first && check_room(in))
            status = RB_FULL;
    }
    return rb_leave(in->ready.first && !in->gated ? hand_out(in, arrival) : status);
}

enum rb_status rb_in_poll(struct rb_in *in, bool for_callback, struct rb_arrival *arrival)
{
    rb_lock();
    return rb_leave(in->gated == for_callback && in->ready.first ? hand_out(in, arrival)
                                                                 : RB_AGAIN);
}

enum rb_status rb_in_peek(struct rb_in *in, uint32_t bid, struct rb_arrival *arrival)
{
    rb_lock();
    struct buffer *buffer;
    enum rb_status status = find(in, bid, &buffer);
    if (status)
        return rb_leave(status);
    if (buffer->broken && !segment_count(buffer))
        return rb_leave(rb_fail(buffer->ending, "%s", buffer->reason));
    uint64_t start = segment_start(buffer, 0);
    *arrival = (struct rb_arrival){bid, rb_ring_ref(buffer->ring), start,
                                   rb_ring_head(buffer->ring) - start};
    buffer->evicted = 0;
    return rb_leave(RB_OK);
}

static enum rb_status consume(struct buffer *buffer, uint64_t size)
{
    uint64_t start = segment_start(buffer, 0), held = rb_ring_head(buffer->ring) - start;
    if (buffer->feed.buffer)
        return rb_fail(RB_MISUSE, "buffer %" PRIu32 " is spliced, and the splice consumes it",
                       buffer->bid);
    if (buffer->lossy) {
        /* Eviction may have got there first, which is no mistake of the caller's. */
        uint64_t gone = rb_min(size, buffer->evicted);
        buffer->evicted -= gone;
        if (size <= rb_ring_head(buffer->ring))
            size = rb_min(size - gone, held);
    }
    if (size > held)
        return rb_fail(RB_MISUSE,
                       "cannot consume %" PRIu64 " bytes of buffer %" PRIu32 ": only %" PRIu64
                       " have arrived and are not consumed",
                       size, buffer->bid, held);
    release(buffer, start + size);
    settle(buffer);
    return RB_OK;
}

enum rb_status rb_in_consume(struct rb_in *in, uint32_t bid, uint64_t size)
{
    rb_lock();
    struct buffer *buffer;
    enum rb_status status = size ? find(in, bid, &buffer) : check_open(in);
    return rb_leave(size && !status ? consume(buffer, size) : status);
}

/* ---- Splicing ---- */

void rb_in_set_gated(struct rb_in *in, bool gated)
{
    rb_lock();
    in->gated = gated;
    /* Each is settled once: those that stay ready go to the back. */
    for (size_t count = in->ready.count; count--;)
        settle(RB_CONTAINER(rb_list_pop(&in->ready), struct buffer, ready));
    rb_link_wake(&in->conn->link);
    rb_leave(RB_OK);
}

static void pass(struct buffer *buffer)
{
    forward(buffer, buffer->handed);
    settle(buffer);
}

void rb_in_pass(struct rb_in *in, uint32_t bid)
{
    rb_lock();
    struct buffer *buffer = rb_map_get(&in->buffers, bid);
    if (buffer && buffer->feed.buffer)
        pass(buffer);
    rb_leave(RB_OK);
}

enum rb_status rb_in_splice(struct rb_in *in, uint32_t bid, struct rb_out *out, bool lossy)
{
    rb_lock();
    struct buffer *buffer;
    enum rb_status status = find(in, bid, &buffer);
    if (!status && buffer->feed.buffer)
        status = rb_fail(RB_MISUSE, "buffer %" PRIu32 " of this RIn is spliced already", bid);
    if (!status && !(status = rb_out_add_feed(out, bid, lossy, &buffer->feed)))
        pass(buffer);
    return rb_leave(status);
}

/* ---- Life ---- */

struct rb_in *rb_in_create(struct rb_conn *conn)
{
    struct rb_in *in = rb_alloc(sizeof *in);
    in->conn = conn;
    rb_lock();
    conn->link.references++;
    rb_link_prepare_to_wait(&conn->link);
    rb_unlock();
    return in;
}

void rb_in_close(struct rb_in *in, const char *fault)
{
    rb_lock();
    in->closed = true;
    if (fault) {
        rb_fail(RB_LOST, "%s", fault);
        rb_link_reject(&in->conn->link);
    }
    struct buffer *buffer;
    for (size_t cursor = 0; (buffer = rb_map_next(&in->buffers, &cursor));) {
        buffer->broken |= buffer->input || segment_count(buffer);
        destroy(buffer);
    }
    rb_map_free(&in->buffers);
    rb_notice_unbind(&in->notice);
    rb_link_wake(&in->conn->link);
    rb_leave(RB_OK);
}

void rb_in_destroy(struct rb_in *in)
{
    rb_in_close(in, NULL);
    rb_lock();
    rb_link_unref(&in->conn->link);
    rb_unlock();
    free(in);
}
