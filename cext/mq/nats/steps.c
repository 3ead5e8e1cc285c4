/* Keeps a client's messages and its other operations in order, and decides when it is read. */
#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "mq/nats/puller.h"

/* For so long a step waits for messages that are held back. Then it goes ahead of them, since they
 * are safe here, and a client that gets no PONG gives up its connection. */
#define PATIENCE (250 * RB_MILLISECOND)
/* Past each of these, the client is not read: bytes of steps, and of answers that it has not read.
 */
#define MOST_STEPS (256 << 10)
#define MOST_SAID (1 << 20)
#define MOST_IDLE_SPILL (1 << 20)

/* A client's PING lies behind all that it has queued: up to 4 MiB in its kernel, and 2 in itself.
 * It gives up after two or three of its intervals, which are not known, and are 2 minutes by
 * default. So the rounds come at times that triple, until one finds a PING. */
#define ROUND_SIZE (6 << 20)
#define FIRST_ROUND (350 * RB_MILLISECOND)
#define LONGEST_ROUND (120 * RB_SECOND)
#define AFTER_PING (16 << 10)

/* In `steps`, followed by its parts and by padding. */
struct step {
    uint64_t position, due, count;
    uint32_t kind, sizes[3];
};

static struct step *step_at(const struct rb_nats *nats, size_t offset)
{
    const struct rb_fifo *steps = &nats->order.steps;
    return offset < rb_fifo_size(steps) ? (void *)((uint8_t *)rb_fifo_front(steps) + offset) : NULL;
}

static size_t size_of(const struct step *step)
{
    return sizeof *step + rb_padded(step->sizes[0] + step->sizes[1] + step->sizes[2]);
}

void rb_nats_add_step(struct rb_nats *nats, uint64_t position, struct rb_call call)
{
    struct step step = {position, rb_nats_is_long_held(nats) ? 0 : rb_now() + PATIENCE, call.count,
                        .kind = call.kind};
    /* Its own messages must reach a subscription that it ends after sending them. */
    if (call.kind == RB_CALL_UNSUB && !call.count &&
        nats->reading.published & nats->reading.subscribed)
        step.due = RB_NEVER;
    for (size_t i = 0; i < 3; i++)
        step.sizes[i] = (uint32_t)call.parts[i].size;
    uint8_t *out = mempcpy(rb_fifo_extend(&nats->order.steps, size_of(&step)), &step, sizeof step);
    for (size_t i = 0; i < 3; i++)
        out = rb_put(out, call.parts[i]);
}

/* ---- Records ---- */

uint8_t *rb_nats_spill(struct rb_nats *nats, size_t size)
{
    return rb_fifo_extend(&nats->order.spill, size);
}

void rb_nats_drop_spill(struct rb_nats *nats)
{
    rb_fifo_free(&nats->order.spill);
}

static void feed(struct rb_nats *nats, const struct rb_ring *ring)
{
    struct rb_nats_order *order = &nats->order;
    size_t size =
        rb_min(rb_fifo_size(&order->spill), ring->capacity - (order->written - rb_ring_tail(ring)));
    if (!size)
        return;
    memcpy(rb_ring_at(ring, order->written), rb_fifo_front(&order->spill), size);
    rb_fifo_drop(&order->spill, size);
    order->written += size;
    if (!rb_fifo_size(&order->spill) && order->spill.capacity > MOST_IDLE_SPILL)
        rb_fifo_free(&order->spill);
}

/* Lets the inlet have the records up to the first step. */
static void supply(struct rb_nats *nats, struct rb_inlet *inlet)
{
    const struct step *step = step_at(nats, 0);
    feed(nats, inlet->ring);
    uint64_t head = rb_ring_head(inlet->ring);
    uint64_t end = rb_min(nats->order.written, nats->order.doubtful);
    end = rb_min(end, step ? step->position : UINT64_MAX);
    if (end > head) {
        rb_ring_advance(inlet->ring, end - head);
        rb_inlet_note_supply(inlet);
    }
    if (rb_link_is_over(&nats->link) && !rb_fifo_size(&nats->order.spill))
        rb_inlet_end_supply(&nats->supplier);
}

/* ---- Steps ---- */

static bool is_ready(struct rb_nats *nats, const struct step *step)
{
    const struct rb_inlet *inlet = nats->supplier.inlet;
    if (step->kind >= RB_CALL_CONNECT && nats->writing.kept > RB_NATS_MOST_KEPT)
        return false;
    if (!inlet)
        return !nats->router;
    /* So that what follows a flush, or a request to JetStream, finds the messages in their log. */
    bool awaits_logs = step->kind == RB_SAY_PONG || step->kind == RB_CALL_JETSTREAM;
    if ((awaits_logs ? rb_inlet_taken(inlet) : inlet->routed) >= step->position)
        return true;
    /* A broker that is starting soon routes them, and one that is stopping may never. */
    if (inlet->paused || step->position > inlet->limit || step->due == RB_NEVER)
        return false;
    if (step->due > rb_now() && !rb_timer_is_set(&nats->order.impatience))
        rb_timer_set(&nats->order.impatience, step->due);
    return step->due <= rb_now();
}

static void take_steps(struct rb_nats *nats)
{
    struct rb_nats_order *order = &nats->order;
    for (struct step *step;
         !order->has_call && (step = step_at(nats, 0)) && is_ready(nats, step);) {
        if (step->kind >= RB_CALL_CONNECT) {
            order->has_call = true;
            rb_notice_post(&nats->notice);
        } else if (step->kind == RB_SAY_LAST) {
            rb_nats_hang_up(nats, step->sizes[0] > 1 ? (const char *)(step + 1) : NULL);
            rb_fifo_clear(&order->steps);
        } else {
            rb_nats_say(nats, (struct rb_bytes){(const uint8_t *)(step + 1), step->sizes[0]});
            rb_fifo_drop(&order->steps, size_of(step));
        }
    }
    if (!rb_fifo_size(&order->steps) && order->steps.capacity > MOST_STEPS)
        rb_fifo_free(&order->steps);
}

/* ---- Holding the client back ---- */

void rb_nats_note_ping(struct rb_nats *nats)
{
    nats->order.has_pinged = true;
    nats->order.leeway = rb_min(nats->order.leeway, AFTER_PING);
}

static void wait_for_round(struct rb_nats *nats)
{
    struct rb_nats_order *order = &nats->order;
    order->has_pinged = false;
    order->received_at_round = nats->reading.received + order->leeway;
    rb_timer_set(&order->round, rb_now() + order->round_wait);
}

static void on_round(struct rb_timer *timer)
{
    struct rb_nats *nats = RB_CONTAINER(timer, struct rb_nats, order.round);
    struct rb_nats_order *order = &nats->order;
    int waiting = 0;
    ioctl(nats->link.endpoint.fd, SIOCINQ, &waiting);
    uint64_t wanted = order->received_at_round + ROUND_SIZE + (uint64_t)waiting;
    /* One that is read quickly enough has its PINGs heard anyway. */
    if (!rb_fifo_size(&order->spill) || nats->reading.received >= wanted) {
        order->leeway = 0;
    } else {
        order->leeway = rb_min(wanted - nats->reading.received, ROUND_SIZE + (uint64_t)waiting);
        order->is_in_round = true;
    }
    rb_nats_stir(nats);
}

/* The wait for the next depends on what the last one has found, so it is set when that is known. */
static void plan_round(struct rb_nats *nats)
{
    struct rb_nats_order *order = &nats->order;
    uint64_t now = rb_now();
    if (!order->is_in_round) {
        order->round_wait = FIRST_ROUND;
        order->unheard_since = now;
    } else if (order->has_pinged) {
        order->unheard_since = now;
    } else {
        order->round_wait = rb_min(2 * (now - order->unheard_since), LONGEST_ROUND);
    }
    order->is_in_round = false;
    wait_for_round(nats);
}

static bool is_held(struct rb_nats *nats)
{
    struct rb_nats_order *order = &nats->order;
    if (!rb_fifo_size(&order->spill))
        return false;
    /* One that cannot be sent to has gone, or is about to, and all that it has sent is wanted. */
    bool may_spill = (order->leeway || nats->link.mute) &&
                     rb_memory_room_to_copy(nats->router, rb_fifo_size(&order->spill));
    if (!may_spill && !rb_timer_is_set(&order->round))
        plan_round(nats);
    return !may_spill;
}

static bool is_clogged(const struct rb_nats *nats)
{
    size_t said = rb_fifo_size(&nats->writing.said);
    return said > MOST_SAID || (nats->router && !rb_memory_room_to_copy(nats->router, said));
}

/* It is not read during a call, so that its end is not seen before it has been answered. */
static void heed(struct rb_nats *nats)
{
    const struct rb_nats_order *order = &nats->order;
    bool is_deaf = !rb_link_is_over(&nats->link) && !nats->reading.is_refused &&
                   (is_held(nats) || order->has_call || nats->reading.is_paused ||
                    rb_fifo_size(&order->steps) > MOST_STEPS || is_clogged(nats));
    if (is_deaf != nats->link.deaf) {
        nats->link.deaf = is_deaf;
        rb_link_settle(&nats->link);
    }
}

static void go_on(struct rb_task *task)
{
    struct rb_nats *nats = RB_CONTAINER(task, struct rb_nats, order.task);
    nats->link.references++;
    take_steps(nats);
    if (nats->supplier.inlet)
        supply(nats, nats->supplier.inlet);
    rb_pullers_go_on(nats);
    if (nats->is_leaving)
        rb_nats_go_on_leaving(nats);
    rb_nats_charge(nats);
    heed(nats);
    rb_link_unref(&nats->link);
}

static void on_impatience(struct rb_timer *timer)
{
    rb_nats_stir(RB_CONTAINER(timer, struct rb_nats, order.impatience));
}

void rb_nats_init_order(struct rb_nats *nats)
{
    struct rb_nats_order *order = &nats->order;
    order->doubtful = UINT64_MAX;
    order->task.run = go_on;
    order->impatience.expired = on_impatience;
    order->round.expired = on_round;
}

void rb_nats_end_order(struct rb_nats *nats)
{
    rb_fifo_clear(&nats->order.steps);
    nats->order.has_call = false;
    rb_timer_cancel(&nats->order.impatience);
    rb_timer_cancel(&nats->order.round);
    rb_nats_stir(nats);
}

/* ---- Entries ---- */

bool rb_nats_read_call(struct rb_nats *nats, struct rb_call *call, struct rb_fifo *copy)
{
    rb_lock();
    const struct step *step = nats->order.has_call ? step_at(nats, 0) : NULL;
    if (step) {
        const struct step *next = step_at(nats, size_of(step));
        rb_fifo_append(copy, step, size_of(step));
        const uint8_t *part = (const uint8_t *)rb_fifo_front(copy) + sizeof *step;
        *call = (struct rb_call){step->kind, .count = step->count};
        call->is_followed = next && next->kind == step->kind && next->position == step->position;
        for (size_t i = 0; i < 3; part += step->sizes[i++])
            call->parts[i] = (struct rb_bytes){part, step->sizes[i]};
    }
    rb_unlock();
    return step;
}

void rb_nats_finish_call(struct rb_nats *nats)
{
    rb_lock();
    if (nats->order.has_call) {
        bool is_connect = step_at(nats, 0)->kind == RB_CALL_CONNECT;
        nats->order.has_call = false;
        rb_fifo_drop(&nats->order.steps, size_of(step_at(nats, 0)));
        if (is_connect)
            rb_nats_read_on(nats);
        rb_nats_stir(nats);
    }
    rb_leave(RB_OK);
}
