/* Work requests and their completions. Posting and polling are no system calls on a card, so they
 * run under the core lock. */
#include <arpa/inet.h>
#include <errno.h>

#include "base/clock.h"
#include "net/rdma/rdma.h"

enum {
    POLL_COUNT = 32,
    /* A bare return of receives waits for this many, so that returns do not feed each other. */
    RETURN_FROM = RB_RDMA_RECEIVES / 4,
};

/* Marks the id of a receive; that of a send request is its sequence number. */
#define RECEIVE_ID (UINT64_C(1) << 63)

/* Requests for one call of ibv_post_send. */
struct post {
    struct rb_rdma *rdma;
    struct ibv_send_wr requests[RB_RDMA_SENDS];
    struct ibv_sge parts[RB_RDMA_SENDS];
    size_t count;
};

static uint8_t *slot_at(const struct rb_rdma *rdma, uint64_t index)
{
    return rdma->slots->region->base + index * RB_RDMA_SEND_SIZE;
}

static enum rb_status post_receive(struct rb_rdma *rdma, uint64_t index)
{
    struct ibv_sge part = {(uintptr_t)slot_at(rdma, index), RB_RDMA_SEND_SIZE,
                           rdma->slots->mr->lkey};
    struct ibv_recv_wr request = {.wr_id = RECEIVE_ID | index, .sg_list = &part, .num_sge = 1},
                       *bad;
    errno = ibv_post_recv(rdma->queues, &request, &bad);
    return errno ? rb_fail(RB_LOST, "cannot post a receive: %m") : RB_OK;
}

enum rb_status rb_rdma_post_receives(struct rb_rdma *rdma)
{
    enum rb_status status = RB_OK;
    for (uint64_t index = 0; index < RB_RDMA_RECEIVES && !status; index++)
        status = post_receive(rdma, index);
    return status;
}

/* ---- Sending ---- */

static bool has_room(const struct rb_rdma *rdma, uint32_t reserve)
{
    return rdma->receives > reserve && rdma->posted - rdma->completed + reserve < RB_RDMA_SENDS;
}

static struct ibv_send_wr *add(struct post *post, enum ibv_wr_opcode opcode, const void *data,
                               size_t size, uint32_t key)
{
    struct rb_rdma *rdma = post->rdma;
    struct ibv_send_wr *request = &post->requests[post->count];
    struct ibv_sge *part = &post->parts[post->count];
    *part = (struct ibv_sge){(uintptr_t)data, (uint32_t)size, key};
    *request = (struct ibv_send_wr){.wr_id = rdma->posted++,
                                    .sg_list = part,
                                    .num_sge = size > 0,
                                    .opcode = opcode,
                                    .send_flags = size <= rdma->inline_size ? IBV_SEND_INLINE : 0};
    if (post->count++)
        request[-1].next = request;
    rdma->receives -= opcode != IBV_WR_RDMA_WRITE;
    return request;
}

/* Some devices ignore IBV_SEND_INLINE, so even what may go inline lies in registered memory. */
static struct ibv_send_wr *add_copy(struct post *post, enum ibv_wr_opcode opcode, const void *data,
                                    size_t size)
{
    struct rb_rdma *rdma = post->rdma;
    uint8_t *slot = slot_at(rdma, RB_RDMA_RECEIVES + rdma->posted % RB_RDMA_SENDS);
    if (size)
        memcpy(slot, data, size);
    return add(post, opcode, slot, size, rdma->slots->mr->lkey);
}

static void add_send(struct post *post, const void *data, size_t size)
{
    add_copy(post, IBV_WR_SEND_WITH_IMM, data, size)->imm_data = htonl(post->rdma->owed);
    post->rdma->owed = 0;
}

/* Only the last request may be signalled: its completion stands for all before it. */
static enum rb_status submit(struct post *post)
{
    struct rb_rdma *rdma = post->rdma;
    if (!post->count)
        return RB_OK;
    if (rdma->reading_until > rdma->signalled ||
        rdma->posted - rdma->signalled >= RB_RDMA_SENDS / 4) {
        post->requests[post->count - 1].send_flags |= IBV_SEND_SIGNALED;
        rdma->signalled = rdma->posted;
    }
    struct ibv_send_wr *bad;
    errno = ibv_post_send(rdma->queues, post->requests, &bad);
    return errno ? rb_fail(RB_LOST, "cannot post a send: %m") : RB_OK;
}

/* Returns whether the write is the whole piece. */
static bool add_write(struct post *post, const struct rb_transfer *transfer,
                      const struct rb_piece *piece)
{
    struct rb_rdma *rdma = post->rdma;
    const struct rb_ring_key *ring = &transfer->remote.key;
    const struct rb_registration *source =
        piece->size > RB_RDMA_SHORT ? rb_map_get(&rdma->sources, (uintptr_t)piece->region) : NULL;
    uint64_t size = rb_min(piece->size - rdma->piece_offset, rdma->write_size);
    if (!source)
        size = rb_min(size, RB_RDMA_SEND_SIZE);
    enum ibv_wr_opcode opcode =
        size == piece->size ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
    const uint8_t *data = piece->data + rdma->piece_offset;
    struct ibv_send_wr *request;
    if (source) {
        request = add(post, opcode, data, size, source->mr->lkey);
        rdma->reading_until = rdma->posted;
    } else {
        request = add_copy(post, opcode, data, size);
    }
    request->imm_data = htonl(transfer->frame.bid);
    request->wr.rdma.remote_addr =
        ring->address + (transfer->position + rdma->transfer_offset) % ring->period;
    request->wr.rdma.rkey = ring->key;
    rdma->piece_offset += size;
    rdma->transfer_offset += size;
    return size == piece->size;
}

/* Adds the next request for the batch's transfers. Each piece announces itself: a segment is one
 * piece, and a stream may be cut anywhere. One too long for a single write is several plain ones,
 * and then a DATA frame. */
static void add_next(struct post *post, const struct rb_batch *batch)
{
    struct rb_rdma *rdma = post->rdma;
    const struct rb_transfer *transfer =
        RB_ITEMS(&batch->transfers, struct rb_transfer) + rdma->transfer;
    const struct rb_piece *piece = RB_ITEMS(&batch->pieces, struct rb_piece) + rdma->piece;
    if (rdma->piece_offset < piece->size) {
        if (!add_write(post, transfer, piece))
            return;
    } else {
        struct rb_frame frame = transfer->frame;
        frame.value = piece->size;
        add_send(post, &frame, sizeof frame);
    }
    rdma->piece++;
    rdma->piece_offset = 0;
    if (++rdma->piece_in_transfer == transfer->pieces) {
        rdma->transfer++;
        rdma->piece_in_transfer = rdma->transfer_offset = 0;
    }
}

/* Returns whether all of the batch is posted. */
static bool add_batch(struct post *post, struct rb_batch *batch)
{
    struct rb_rdma *rdma = post->rdma;
    size_t frames = rb_fifo_size(&batch->frames);
    while (batch->done < frames || rdma->piece < RB_COUNT(&batch->pieces, struct rb_piece)) {
        if (!has_room(rdma, RB_RDMA_RESERVE))
            return false;
        size_t size = rb_min(frames - batch->done, RB_RDMA_SEND_SIZE);
        if (size)
            add_send(post, (uint8_t *)rb_fifo_front(&batch->frames) + batch->done, size);
        else
            add_next(post, batch);
        batch->done += size;
    }
    return true;
}

enum rb_status rb_rdma_send(struct rb_link *link, struct rb_batch *batch)
{
    struct rb_rdma *rdma = link->endpoint.state;
    if (!rdma->established)
        return RB_AGAIN;
    rb_rdma_register_sources(rdma, batch);
    struct post post;
    post.rdma = rdma;
    post.count = 0;
    bool all_posted = add_batch(&post, batch);
    if (submit(&post)) {
        rb_link_end(link, RB_LOST);
        return RB_LOST;
    }
    batch->being_read = rdma->completed < rdma->reading_until;
    if (!all_posted || batch->being_read)
        return RB_AGAIN;
    rdma->transfer = rdma->piece = rdma->piece_in_transfer = 0;
    rdma->piece_offset = rdma->transfer_offset = 0;
    return RB_OK;
}

/* ---- Completions ---- */

static enum rb_status take_arrival(struct rb_link *link, const struct ibv_wc *completion)
{
    struct rb_rdma *rdma = link->endpoint.state;
    uint64_t index = completion->wr_id & ~RECEIVE_ID;
    uint32_t immediate = completion->wc_flags & IBV_WC_WITH_IMM ? ntohl(completion->imm_data) : 0;
    if (completion->opcode == IBV_WC_RECV_RDMA_WITH_IMM) {
        rb_link_placed(link, immediate, completion->byte_len);
    } else {
        if (immediate > RB_RDMA_RECEIVES - rdma->receives)
            return rb_fail(RB_LOST, "protocol error: it returns receives that were never used");
        rdma->receives += immediate;
        rb_link_parse(link, slot_at(rdma, index), completion->byte_len);
    }
    rdma->owed++;
    return post_receive(rdma, index);
}

static enum rb_status take_completion(struct rb_link *link, const struct ibv_wc *completion)
{
    struct rb_rdma *rdma = link->endpoint.state;
    if (completion->status != IBV_WC_SUCCESS)
        return rb_fail(RB_LOST, "RDMA reports \"%s\", so its process may have died",
                       ibv_wc_status_str(completion->status));
    if (completion->wr_id & RECEIVE_ID)
        return take_arrival(link, completion);
    rdma->completed = completion->wr_id + 1;
    return RB_OK;
}

static enum rb_status return_receives(struct rb_rdma *rdma)
{
    if (rdma->owed < RETURN_FROM || !has_room(rdma, 0))
        return RB_OK;
    struct post post;
    post.rdma = rdma;
    post.count = 0;
    add_send(&post, NULL, 0);
    return submit(&post);
}

enum rb_status rb_rdma_poll(struct rb_link *link)
{
    struct rb_rdma *rdma = link->endpoint.state;
    struct ibv_wc completions[POLL_COUNT];
    int count, total = 0;
    /* To the end, or the rest would wake nobody. The peer's receives bound how long that takes. */
    while ((count = ibv_poll_cq(rdma->completions, POLL_COUNT, completions)) > 0) {
        for (int i = 0; i < count; i++)
            if (take_completion(link, &completions[i]))
                return RB_LOST;
        total += count;
        if (rdma->owed > RB_RDMA_RECEIVES)
            return rb_fail(RB_LOST, "protocol error: it uses receives that it was not given");
    }
    if (count < 0)
        return rb_fail(RB_LOST, "cannot poll for completions");
    if (!total)
        return RB_AGAIN;
    /* The first arrival may overtake the news that the connection stands. */
    rdma->established = true;
    rb_link_unblock(link);
    return return_receives(rdma);
}

/* Armed before the poll, so that what completes after the poll raises an event. */
static enum rb_status arm(struct rb_rdma *rdma)
{
    struct ibv_cq *queue;
    void *context;
    if (ibv_get_cq_event(rdma->channel, &queue, &context) < 0)
        return RB_OK; /* no event, so it is armed still */
    ibv_ack_cq_events(queue, 1);
    errno = ibv_req_notify_cq(queue, 0);
    return errno ? rb_fail(RB_LOST, "cannot ask for completion events: %m") : RB_OK;
}

enum rb_status rb_rdma_receive(struct rb_link *link)
{
    struct rb_rdma *rdma = link->endpoint.state;
    enum rb_status status = RB_AGAIN;
    if (rdma->queues && (link->options.busy_poll || !(status = arm(rdma))))
        status = rb_rdma_poll(link);
    return status == RB_AGAIN ? rb_rdma_take_events(link) : status;
}
