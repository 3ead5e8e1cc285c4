#include "peer.h"

#include "buffer/input.h"
#include "buffer/subscription.h"

static enum rb_status on_open(struct rb_link *link)
{
    strcpy(link->peer, "the peer");
    return RB_OK;
}

static void on_close(struct rb_endpoint *endpoint)
{
    (void)endpoint;
}

static void check_frames(struct peer *peer, struct rb_bytes frames)
{
    if (!peer->was_greeted)
        CHECK(take_bytes(&frames, sizeof(struct rb_greeting)).size == sizeof(struct rb_greeting));
    peer->was_greeted = true;
    while (frames.size) {
        struct rb_frame frame;
        CHECK(frames.size >= sizeof frame && !peer->was_told_bye);
        memcpy(&frame, take_bytes(&frames, sizeof frame).data, sizeof frame);
        CHECK(frame.type >= RB_FRAME_HEARTBEAT && frame.type <= RB_FRAME_ECHO);
        CHECK(frame.type != RB_FRAME_DATA && frame.body_size <= RB_MAX_BODY);
        CHECK(take_bytes(&frames, frame.body_size).size == frame.body_size);
        peer->was_told_bye = frame.type == RB_FRAME_BYE;
    }
}

static void check_piece(const struct rb_piece *piece)
{
    const struct rb_hold *hold = piece->owner;
    const struct rb_region *region = piece->region;
    CHECK(piece->size && piece->size <= hold->ring->capacity);
    CHECK(piece->data >= region->base && piece->data < region->base + region->size);
    CHECK(hold->start >= rb_ring_tail(hold->ring));
}

static enum rb_status on_send(struct rb_link *link, struct rb_batch *batch)
{
    struct peer *peer = link->endpoint.state;
    const struct rb_subscription *subscription;
    for (size_t cursor = 0;
         (subscription = rb_map_next(&rb_conn_of(link)->subscriptions, &cursor));)
        peer->widest_window = rb_max(peer->widest_window, subscription->credit.capacity);
    if (peer->sending)
        return peer->sending;
    size_t size = rb_fifo_size(&batch->frames);
    if (size)
        check_frames(peer, (struct rb_bytes){rb_fifo_front(&batch->frames), size});
    const struct rb_piece *piece = rb_fifo_front(&batch->pieces);
    for (size_t i = 0; i < RB_COUNT(&batch->transfers, struct rb_transfer); i++) {
        const struct rb_transfer *transfer = RB_ITEMS(&batch->transfers, struct rb_transfer) + i;
        CHECK(transfer->frame.value && !peer->was_told_bye);
        size += sizeof transfer->frame;
        for (size_t left = transfer->pieces; left--; size += piece++->size) {
            check_piece(piece);
            if (!transfer->frame.bid)
                rb_fifo_append(&peer->received, piece->data, piece->size);
        }
    }
    CHECK(size == batch->size);
    return RB_OK;
}

static enum rb_status on_receive(struct rb_link *link)
{
    struct peer *peer = link->endpoint.state;
    if (!peer->unread.size)
        return peer->hung_up ? rb_fail(RB_LOST, "it hung up") : RB_AGAIN;
    struct rb_bytes got = take_bytes(&peer->unread, peer->read_size ? peer->read_size : SIZE_MAX);
    if (peer->reads_in_place && link->landing.left) {
        struct rb_bytes direct = take_bytes(&got, link->landing.left);
        memcpy(link->landing.next, direct.data, direct.size);
        rb_link_landed(link, direct.size);
    }
    got = copy_exactly(got);
    rb_link_parse(link, got.data, got.size);
    free_copy(got);
    return RB_OK;
}

static enum rb_status on_share(struct rb_link *link, uint64_t size, struct rb_share *share)
{
    (void)link;
    return (share->region = rb_region_create(size, NULL)) ? RB_OK : RB_SYSTEM;
}

void peer_connect(struct peer *peer, bool carries_data)
{
    /* With a burst of 1, no send depends on the clock. */
    *peer = (struct peer){.transport = {.carries_data = carries_data,
                                        .burst = 1,
                                        .open = on_open,
                                        .close = on_close,
                                        .send = on_send,
                                        .receive = on_receive,
                                        .share = on_share}};
    struct rb_link_options options = {.peer_timeout = 3600 * RB_SECOND, .most_subscriptions = 8};
    peer->conn = rb_conn_create(&options, (struct rb_endpoint){&peer->transport, -1, peer});
}

static void read_once(struct peer *peer)
{
    rb_lock();
    rb_link_read(&peer->conn->link);
    rb_leave(RB_OK);
}

void peer_send(struct peer *peer, struct rb_bytes bytes)
{
    for (peer->unread = bytes; peer->unread.size && peer->conn->link.state < RB_LINK_ENDED;)
        read_once(peer);
    peer->unread.size = 0;
}

void peer_greet(struct peer *peer)
{
    struct rb_greeting greeting = {.newest_version = RB_VERSION,
                                   .oldest_version = RB_VERSION,
                                   .peer_timeout = UINT32_MAX,
                                   .max_buffers = RB_MAX_BUFFERS,
                                   .max_buffer_size = RB_MAX_BUFFER_SIZE};
    memcpy(greeting.magic, RB_MAGIC, sizeof greeting.magic);
    peer_send(peer, (struct rb_bytes){(const uint8_t *)&greeting, sizeof greeting});
}

void peer_send_frame(struct peer *peer, struct rb_frame frame)
{
    peer_send(peer, (struct rb_bytes){(const uint8_t *)&frame, sizeof frame});
}

void peer_reconnect(struct peer *peer)
{
    peer_destroy(peer);
    peer_connect(peer, peer->transport.carries_data);
    peer_greet(peer);
}

void peer_subscribe(struct peer *peer, uint32_t bid, uint64_t capacity)
{
    peer_send_frame(peer, (struct rb_frame){RB_FRAME_SUBSCRIBE, RB_SUBSCRIBE_STREAM, .bid = bid,
                                            .value = capacity});
}

void peer_write(struct peer *peer, uint32_t bid, uint64_t back, struct rb_bytes bytes)
{
    const struct rb_input *input = rb_map_get(&peer->conn->inputs, bid);
    if (input && !peer->transport.carries_data)
        memcpy(rb_ring_at(input->ring, input->credit.sent - back), bytes.data,
               rb_min(bytes.size, input->ring->capacity));
}

void peer_send_data(struct peer *peer, uint32_t bid, struct rb_bytes bytes)
{
    peer_write(peer, bid, 0, bytes);
    peer_send_frame(peer, (struct rb_frame){RB_FRAME_DATA, .bid = bid, .value = bytes.size});
    if (peer->transport.carries_data)
        peer_send(peer, bytes);
}

void peer_consume(struct peer *peer, uint32_t bid, uint64_t size)
{
    const struct rb_subscription *subscription = rb_map_get(&peer->conn->subscriptions, bid);
    if (!subscription)
        return;
    uint64_t position = rb_min(subscription->credit.consumed + size, subscription->credit.sent);
    peer_send_frame(peer, (struct rb_frame){RB_FRAME_CREDIT, .bid = bid, .value = position});
}

void peer_set_sending(struct peer *peer, enum rb_status sending)
{
    peer->sending = sending;
    rb_lock();
    rb_link_unblock(&peer->conn->link);
    rb_leave(RB_OK);
}

void peer_hang_up(struct peer *peer)
{
    peer->hung_up = true;
    read_once(peer);
}

static void check_credit(const struct rb_credit *credit, uint64_t capacity)
{
    CHECK(credit->consumed <= credit->sent && credit->sent - credit->consumed <= capacity);
}

void peer_check(struct peer *peer)
{
    const struct rb_conn *conn = peer->conn;
    const struct rb_input *input;
    for (size_t cursor = 0; (input = rb_map_next(&conn->inputs, &cursor));) {
        const struct rb_ring *ring = input->ring;
        check_credit(&input->credit, ring->capacity);
        CHECK(input->credit.capacity == ring->capacity);
        CHECK(input->credit.consumed <= rb_ring_tail(ring));
        CHECK(rb_ring_tail(ring) <= rb_ring_released(ring));
        CHECK(rb_ring_released(ring) <= rb_ring_head(ring));
        CHECK(rb_ring_head(ring) <= input->credit.sent);
    }
    const struct rb_subscription *subscription;
    size_t unflushed = 0;
    for (size_t cursor = 0; (subscription = rb_map_next(&conn->subscriptions, &cursor));) {
        /* What was sent within a window stays sent when that shrinks. */
        check_credit(&subscription->credit, peer->transport.carries_data
                                                ? peer->widest_window
                                                : subscription->size << subscription->lossy);
        CHECK(subscription->dequeued <= subscription->queued);
        unflushed += subscription->flush_to != 0;
    }
    CHECK(unflushed == conn->unflushed);
    CHECK(conn->subscriptions.count <= conn->link.options.most_subscriptions);
    CHECK(rb_fifo_size(&conn->link.partial) < sizeof(struct rb_frame) + RB_MAX_BODY);
    for (int end = 0; end < 2; end++)
        CHECK(conn->ends[end].peer_handled <= conn->ends[end].sent);
}

void peer_destroy(struct peer *peer)
{
    rb_conn_close(peer->conn, NULL);
    peer_hang_up(peer);
    CHECK(peer->conn->link.state == RB_LINK_GONE && peer->conn->link.references == 1);
    rb_conn_destroy(peer->conn);
    rb_fifo_free(&peer->received);
}
