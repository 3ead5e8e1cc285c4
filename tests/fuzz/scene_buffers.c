/* An RIn on the first peer, and an ROut on both. Of the ROut's buffers, 0 has data queued, 1 has
 * flow control off, and 2 is a splice of the RIn's 2. */
#include "buffer/in.h"
#include "peer.h"

enum {
    SIZE = 4096,
    FILLER = 0x5a,
};

enum action {
    DELIVER,
    RECEIVE,
    CONSUME,
    SUBSCRIBE,
    UNSUBSCRIBE,
    CLOSE_BUFFER,
    CREATE_BUFFER,
    SET_GATED,
    ACTIONS,
};

static struct peer *peers;
static struct rb_in *in;
static struct rb_out *out;

static void deliver(uint32_t bid, uint64_t size)
{
    /* With nobody to shed from, a claim on a lossy buffer waits past its deadline. */
    const struct rb_out_buffer *buffer = rb_map_get(&out->buffers, bid);
    if (buffer && buffer->ring && !buffer->subscriptions.first && rb_ring_room(buffer->ring) < size)
        return;
    struct rb_ring *ring;
    if (rb_out_claim(out, bid, size, 0, 0, &ring))
        return;
    memset(rb_ring_at(ring, rb_ring_head(ring)), FILLER, size);
    CHECK(!rb_out_deliver(out, bid, ring, size));
    rb_ring_unref(ring);
}

static void start(struct peer both[2], uint8_t variant)
{
    peers = both;
    in = rb_in_create(peers[0].conn);
    out = rb_out_create();
    rb_conn_attach(peers[0].conn, RB_END_IN);
    rb_in_subscribe(in, 0, 256, false);
    rb_in_subscribe(in, 2, SIZE, true);
    rb_in_splice(in, 2, out, variant & 1);
    CHECK(!rb_out_create_buffer(out, 0, SIZE, false) && !rb_out_create_buffer(out, 1, SIZE, true));
    for (int i = 0; i < 2; i++) {
        rb_conn_attach(peers[i].conn, RB_END_OUT);
        CHECK(!rb_out_add_conn(out, peers[i].conn));
        peer_send_frame(&peers[i], (struct rb_frame){RB_FRAME_SUBSCRIBE, .bid = 0, .value = 64});
    }
    for (int i = 0; i < 3; i++)
        deliver(0, 48);
}

static void receive(void)
{
    struct rb_arrival arrival;
    if (rb_in_poll(in, in->gated, &arrival))
        return;
    CHECK(arrival.size <= arrival.ring->capacity);
    CHECK(arrival.start + arrival.size <= rb_ring_head(arrival.ring));
    rb_ring_unref(arrival.ring);
    rb_in_pass(in, arrival.bid);
}

static void act(uint8_t action, uint16_t amount)
{
    uint32_t bid = action >> 6;
    switch ((action & 63) % ACTIONS) {
    case DELIVER:
        deliver(bid, amount);
        break;
    case RECEIVE:
        receive();
        break;
    case CONSUME:
        rb_in_consume(in, bid, amount);
        break;
    case SUBSCRIBE:
        rb_in_subscribe(in, bid, amount, false);
        break;
    case UNSUBSCRIBE:
        rb_in_unsubscribe(in, bid);
        break;
    case CLOSE_BUFFER:
        rb_out_close_buffer(out, bid);
        break;
    case CREATE_BUFFER:
        rb_out_create_buffer(out, bid, SIZE, amount & 1);
        break;
    case SET_GATED:
        rb_in_set_gated(in, amount & 1);
    }
}

static void check(void)
{
    for (int i = 0; i < 2; i++) {
        const uint8_t *bytes = rb_fifo_front(&peers[i].received);
        size_t size = rb_fifo_size(&peers[i].received);
        CHECK(!size || (bytes[0] == FILLER && memcmp(bytes, bytes + 1, size - 1) == 0));
        rb_fifo_clear(&peers[i].received);
    }
}

static void finish(void)
{
    rb_in_destroy(in);
    rb_out_destroy(out);
    in = NULL, out = NULL;
}

const struct scene buffers_scene = {.start = start, .act = act, .check = check, .finish = finish};
