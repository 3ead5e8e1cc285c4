/* When a link sends, and on which thread. A lone message leaves from its producer's thread at once.
 * One that follows closely starts a burst: the producer sends whenever a transport's burst has
 * piled up, and the worker sends the rest after a pause, which grows only while the producer
 * floods. */
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "base/clock.h"
#include "base/process.h"
#include "net/link.h"

#define BURST_GAP (50 * RB_MICROSECOND)
#define LEAST_PAUSE (50 * RB_MICROSECOND)
#define MOST_PAUSE (800 * RB_MICROSECOND)
/* A flood is a byte every 32 ns or more: about 30 MB/s. */
#define FLOOD_NS_PER_BYTE 32
/* Honest frames come to less than this, so past it the peer asks for answers and reads none. */
#define MOST_QUEUED_FRAMES (16 << 20)
/* Batches that a thread sends before it hands the link to the worker and sees to its own work. */
#define MOST_ROUNDS 4
#define SHORT_ROUNDS 2
#define BULKY_FROM (16 << 10)
#define MOST_FINISHING (200 * RB_MILLISECOND)

static struct {
    uint32_t generation;
    struct rb_list links;
    uint64_t waits;
} bursts;

static struct rb_list *bursting_links(void)
{
    if (bursts.generation != rb_generation) {
        bursts.generation = rb_generation;
        bursts.links = (struct rb_list){0};
    }
    return &bursts.links;
}

void rb_batch_begin(struct rb_batch *batch, uint32_t bid, struct rb_remote remote,
                    uint64_t position)
{
    rb_region_ref(remote.region);
    *RB_PUSH(&batch->transfers, struct rb_transfer) =
        (struct rb_transfer){{.type = RB_FRAME_DATA, .bid = bid}, {0}, 0, remote, position};
    batch->size += sizeof(struct rb_frame);
}

static struct rb_transfer *last_transfer(const struct rb_batch *batch)
{
    size_t last = RB_COUNT(&batch->transfers, struct rb_transfer) - 1;
    return RB_ITEMS(&batch->transfers, struct rb_transfer) + last;
}

void rb_batch_add(struct rb_batch *batch, struct rb_piece piece)
{
    struct rb_transfer *transfer = last_transfer(batch);
    transfer->frame.value += piece.size;
    transfer->pieces++;
    *RB_PUSH(&batch->pieces, struct rb_piece) = piece;
    batch->size += piece.size;
}

void rb_batch_lend(struct rb_batch *batch, struct rb_loan_body body, uint64_t size)
{
    struct rb_transfer *transfer = last_transfer(batch);
    transfer->frame = (struct rb_frame){RB_FRAME_LOAN, 0, sizeof body, transfer->frame.bid, size};
    transfer->body = body;
    batch->size += sizeof body;
    batch->loans++;
}

void rb_batch_put(struct rb_batch *batch, struct rb_frame frame, const void *body)
{
    rb_fifo_append(&batch->frames, &frame, sizeof frame);
    rb_fifo_append(&batch->frames, body, frame.body_size);
    batch->size += sizeof frame + frame.body_size;
}

void rb_link_drop_batch(struct rb_link *link)
{
    struct rb_batch *batch = &link->batch;
    link->ops->release(link, batch);
    link->in_clear = false;
    for (size_t i = 0; i < RB_COUNT(&batch->transfers, struct rb_transfer); i++)
        rb_region_unref(RB_ITEMS(&batch->transfers, struct rb_transfer)[i].remote.region);
    rb_fifo_clear(&batch->frames);
    rb_fifo_clear(&batch->transfers);
    rb_fifo_clear(&batch->pieces);
    batch->size = batch->loans = batch->done = 0;
}

static void build_batch(struct rb_link *link)
{
    struct rb_batch *batch = &link->batch;
    struct rb_fifo spare = batch->frames;
    batch->frames = link->frames;
    link->frames = spare;
    batch->size = rb_fifo_size(&batch->frames);
    link->send_again = false;
    /* A frame that `fill` queues belongs to the next batch, so it follows this one's data. */
    if (link->state == RB_LINK_OPEN && link->ops->fill(link, batch))
        link->send_again = true;
    link->paced_bytes += batch->size + batch->loans * RB_LEAST_LOAN;
    link->is_bulky = batch->size >= BULKY_FROM;
    rb_spin_note_traffic(batch->size);
}

static void send_batch(struct rb_link *link)
{
    link->owed = false;
    enum rb_status status =
        link->mute ? RB_LOST : link->endpoint.transport->send(link, &link->batch);
    link->last_spoke = rb_now();
    link->blocked = status == RB_AGAIN;
    link->owed |= link->blocked;
    /* What the peer sent before it went is still worth reading, and reading finds the end. */
    link->mute = status > RB_AGAIN;
    if (!link->blocked)
        rb_link_drop_batch(link);
}

/* In short turns, a link that has been sending much sends only from its timer. */
static bool waits_for_turn(const struct rb_link *link, bool is_its_turn)
{
    return link->is_bulky && !is_its_turn && !link->batch.size && link->state == RB_LINK_OPEN &&
           rb_turns_are_short();
}

static void send_batches(struct rb_link *link, bool is_its_turn)
{
    if (link->sending || link->blocked || link->state >= RB_LINK_ENDED)
        return;
    link->references++;
    link->sending = true;
    for (int round = 0; link->state < RB_LINK_ENDED && !link->blocked; round++) {
        if (!link->batch.size && !link->send_again && !link->owed)
            break;
        if (round == MOST_ROUNDS || waits_for_turn(link, is_its_turn && round < SHORT_ROUNDS)) {
            if (!rb_timer_is_set(&link->send_timer))
                rb_timer_set(&link->send_timer, 0);
            break;
        }
        if (!link->batch.size)
            build_batch(link);
        if (link->batch.size || link->owed)
            send_batch(link);
    }
    link->sending = false;
    rb_link_settle(link);
    rb_link_unref(link);
}

static void on_send_task(struct rb_task *task)
{
    send_batches(RB_CONTAINER(task, struct rb_link, send_task), false);
}

static void on_send_timer(struct rb_timer *timer)
{
    send_batches(RB_CONTAINER(timer, struct rb_link, send_timer), true);
}

void rb_link_send(struct rb_link *link)
{
    link->send_again = true;
    link->offered = false;
    if (link->state < RB_LINK_ENDED && !link->sending && !link->blocked)
        rb_task_defer(&link->send_task);
}

void rb_link_send_own(struct rb_link *link)
{
    link->owed = true;
    rb_link_send(link);
}

/* Closing a TCP socket that has unread bytes drops those that it has not sent. */
static bool has_unsent(const struct rb_link *link)
{
    int unsent = 0;
    if (link->state != RB_LINK_OPEN)
        return false;
    if (link->sending || link->blocked || rb_fifo_size(&link->frames))
        return true;
    return link->endpoint.transport->carries_data &&
           !ioctl(link->endpoint.fd, SIOCOUTQNSD, &unsent) && unsent;
}

void rb_link_finish_sending(struct rb_link *link)
{
    uint64_t deadline = rb_now() + (link->is_backed_up ? 0 : MOST_FINISHING);
    while ((link->is_backed_up = has_unsent(link)) && rb_now() < deadline) {
        struct timespec pause = rb_timespec(LEAST_PAUSE);
        rb_unlock();
        nanosleep(&pause, NULL);
        rb_lock();
    }
}

void rb_link_unblock(struct rb_link *link)
{
    if (!link->blocked)
        return;
    link->blocked = false;
    rb_link_send(link);
}

void rb_link_put(struct rb_link *link, struct rb_frame frame, const void *body)
{
    if (link->state != RB_LINK_OPEN)
        return;
    rb_fifo_append(&link->frames, &frame, sizeof frame);
    rb_fifo_append(&link->frames, body, frame.body_size);
    rb_link_send(link);
}

bool rb_link_is_clogged(const struct rb_link *link)
{
    return rb_fifo_size(&link->frames) > MOST_QUEUED_FRAMES;
}

static void on_pace_timer(struct rb_timer *timer)
{
    struct rb_link *link = RB_CONTAINER(timer, struct rb_link, pace_timer);
    bool flood = link->paced_bytes * FLOOD_NS_PER_BYTE >= link->pause;
    if (!link->paced.list || !(link->offered || flood)) {
        rb_list_remove(&link->paced);
        return;
    }
    link->pause = flood ? rb_min(2 * link->pause, MOST_PAUSE) : LEAST_PAUSE;
    link->paced_bytes = 0;
    rb_link_send(link);
    rb_timer_set(timer, rb_now() + link->pause);
}

void rb_link_offer(struct rb_link *link, uint64_t backlog)
{
    if (link->state != RB_LINK_OPEN)
        return;
    /* Timed from the end of the last send, or its duration would make every message look alone. */
    bool lone = !link->paced.list &&
                (link->waits_at_offer != bursts.waits || rb_now() - link->last_spoke > BURST_GAP);
    link->waits_at_offer = bursts.waits;
    if (lone || backlog >= rb_link_burst(link)) {
        rb_link_send(link);
        return;
    }
    link->offered = true;
    if (!link->paced.list) {
        rb_list_append(bursting_links(), &link->paced);
        link->pause = LEAST_PAUSE;
        link->paced_bytes = 0;
        rb_timer_set(&link->pace_timer, rb_now() + link->pause);
    }
}

void rb_links_end_bursts(void)
{
    bursts.waits++;
    for (struct rb_node *node; (node = rb_list_pop(bursting_links()));) {
        struct rb_link *link = RB_CONTAINER(node, struct rb_link, paced);
        rb_timer_cancel(&link->pace_timer);
        if (link->offered)
            rb_link_send(link);
    }
}

void rb_link_init_sending(struct rb_link *link)
{
    link->send_task.run = on_send_task;
    link->send_timer = (struct rb_timer){.worker = link->watch.worker, .expired = on_send_timer};
    link->pace_timer = (struct rb_timer){.worker = link->watch.worker, .expired = on_pace_timer};
}
