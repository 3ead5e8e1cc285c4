/* An outlet's bytes: how they are sent, kept until they have arrived, and sent again. */
#include "mq/peer.h"

/* A shorter run is copied, since a range costs the kernel more than copying that much. The copy
 * leaves within the worker's turn, so its ring can be small, and stay in the cache. */
#define SPLICE_FROM (16 << 10)
#define COPY_RING_SIZE (256 << 10)
#define READING_RING_SIZE (1 << 20)
/* Unless an inlet needs the answer sooner. */
#define POLL_AFTER (10 * RB_MILLISECOND)

#define EACH_LOAD(load, fifo)                                                                      \
    for (struct rb_load *load = rb_fifo_front(fifo),                                               \
                        *load##_end = load ? load + RB_COUNT(fifo, struct rb_load) : NULL;         \
         load != load##_end; load++)

/* ---- Sending ---- */

/* Its own ring only saves time, so that is charged as it is used, and left alone in a shortage. */
static bool may_copy(struct rb_outlet *outlet, uint64_t size)
{
    struct rb_ring *ring = outlet->writer.ring;
    uint64_t used = rb_min(rb_ring_head(ring) + size - outlet->trimmed_at, ring->capacity);
    if (used <= ring->charged)
        return true;
    if (rb_account_room(outlet->router->memory) < rb_account_most(outlet->router->memory) / 2)
        return false;
    rb_ring_charge(ring, outlet->router->memory, rb_min(2 * used, ring->capacity));
    return true;
}

static void send(struct rb_outlet *outlet, struct rb_range range, bool pins)
{
    struct rb_writer *writer = &outlet->writer;
    bool copies = !pins && range.size < SPLICE_FROM && may_copy(outlet, range.size);
    uint8_t *copy = copies ? rb_writer_claim(writer, range.size) : NULL;
    if (copy) {
        memcpy(copy, rb_range_bytes(range), range.size);
        rb_ring_advance(writer->ring, range.size);
        rb_subscription_mark_ready(writer->subscription);
    } else {
        rb_writer_splice(writer, range);
    }
    rb_link_send(&writer->conn->link);
}

static void poll_soon(struct rb_outlet *outlet)
{
    struct rb_router *router = outlet->router;
    rb_list_append(&router->unpolled, &outlet->unpolled);
    if (!rb_timer_is_set(&router->poll))
        rb_timer_set(&router->poll, rb_now() + POLL_AFTER);
}

void rb_streams_poll(struct rb_router *router)
{
    for (struct rb_node *node; (node = rb_list_pop(&router->unpolled));) {
        struct rb_outlet *outlet = RB_CONTAINER(node, struct rb_outlet, unpolled);
        if (outlet->writer.subscription)
            rb_subscription_poll(outlet->writer.subscription, outlet->end - outlet->base);
        if (outlet->trunk)
            rb_trunk_press(outlet->trunk);
    }
}

static void keep(struct rb_outlet *outlet, struct rb_load load)
{
    size_t count = RB_COUNT(&outlet->kept, struct rb_load);
    struct rb_load *last = count ? RB_ITEMS(&outlet->kept, struct rb_load) + count - 1 : NULL;
    if (last && last->range.hold == load.range.hold && last->pledge == load.pledge &&
        last->range.start + last->range.size == load.range.start) {
        last->range.size += load.range.size;
        return;
    }
    if (!last)
        outlet->stirred_at = rb_now();
    rb_load_ref(&load);
    *RB_PUSH(&outlet->kept, struct rb_load) = load;
    rb_list_append(&outlet->router->keeping, &outlet->keeping);
}

void rb_stream_append(struct rb_outlet *outlet, struct rb_load load, bool pins)
{
    if (outlet->over)
        return;
    if (!outlet->writer.subscription && !outlet->sink && outlet->end == outlet->arrived)
        rb_notice_post(&outlet->notice);
    outlet->end += load.range.size;
    rb_idler_stir(outlet->router, &outlet->idler);
    if (rb_outlet_keeps_bytes(outlet))
        keep(outlet, load);
    if (outlet->sink)
        outlet->sink->ops->queued(outlet->sink, load.range.size);
    if (!outlet->writer.subscription)
        return;
    send(outlet, load.range, pins);
    if (outlet->terms.resumes)
        poll_soon(outlet);
}

struct rb_range rb_stream_claim(struct rb_outlet *outlet, uint64_t size)
{
    struct rb_range range =
        rb_shelf_claim(&outlet->shelf, outlet->router->memory, size, outlet->size);
    if (!range.hold)
        rb_outlet_cut_off(outlet, RB_END_TOO_SLOW);
    return range;
}

struct rb_range rb_stream_make_note(struct rb_outlet *outlet, enum rb_kind kind,
                                    struct rb_envelope envelope, struct rb_bytes text,
                                    uint64_t more)
{
    struct rb_range note =
        rb_stream_claim(outlet, rb_record_size(0, 0, text.size) + sizeof envelope);
    if (note.hold) {
        struct rb_bytes nothing = {(const uint8_t *)"", 0};
        uint32_t payload_size = (uint32_t)(text.size + more);
        rb_record_write_as(rb_range_bytes(note), kind, envelope, nothing, nothing, text);
        memcpy(rb_range_bytes(note) + offsetof(struct rb_prefix, payload_size), &payload_size,
               sizeof payload_size);
    }
    return note;
}

void rb_stream_note(struct rb_outlet *outlet, enum rb_kind kind, struct rb_envelope envelope,
                    struct rb_bytes text, uint64_t more)
{
    struct rb_range note = rb_stream_make_note(outlet, kind, envelope, text, more);
    if (note.hold)
        rb_stream_append(outlet, (struct rb_load){.range = note}, false);
    rb_hold_unref(note.hold);
}

/* ---- Arrival ---- */

static void note_arrived(struct rb_outlet *outlet, uint64_t position)
{
    if (position <= outlet->arrived)
        return;
    uint64_t size = position - outlet->arrived;
    outlet->arrived = position;
    rb_idler_stir(outlet->router, &outlet->idler);
    for (struct rb_load *load; size && rb_fifo_size(&outlet->kept);) {
        load = rb_fifo_front(&outlet->kept);
        uint64_t part = rb_min(size, load->range.size);
        size -= part;
        load->range.start += part;
        load->passed += part;
        if (!(load->range.size -= part)) {
            rb_load_drop(load);
            rb_fifo_drop(&outlet->kept, sizeof *load);
        }
    }
    if (rb_fifo_size(&outlet->kept)) {
        outlet->stirred_at = rb_now();
    } else {
        rb_list_remove(&outlet->keeping);
        outlet->laggard = false;
    }
}

/* A peer gives credit for a large record as it comes, and needs all of it again after a break. */
static uint64_t end_of_whole_loads(const struct rb_outlet *outlet)
{
    uint64_t end = outlet->arrived;
    EACH_LOAD (load, &outlet->kept) {
        if (end + load->range.size > outlet->consumed)
            break;
        end += load->range.size;
    }
    return end;
}

static void time_lap(struct rb_outlet *outlet)
{
    if (!outlet->round_trip || outlet->consumed - outlet->lap_start < outlet->size)
        return;
    uint64_t now = rb_now(), few_trips = 4 * outlet->round_trip;
    outlet->link_limits_until = now - outlet->lap_at <= few_trips ? now + few_trips : 0;
    outlet->lap_start = outlet->consumed;
    outlet->lap_at = now;
}

void rb_stream_hear(struct rb_outlet *outlet)
{
    const struct rb_subscription *subscription = outlet->writer.subscription;
    outlet->consumed = outlet->base + subscription->credit.consumed;
    time_lap(outlet);
    note_arrived(outlet,
                 outlet->trunk ? end_of_whole_loads(outlet) : outlet->base + subscription->taken);
}

void rb_stream_pass(struct rb_outlet *outlet, uint64_t size)
{
    note_arrived(outlet, outlet->consumed += size);
    rb_outlet_note_room(outlet);
}

void rb_stream_clear(struct rb_outlet *outlet)
{
    note_arrived(outlet, outlet->end);
    rb_list_remove(&outlet->unpolled);
    EACH_LOAD (load, &outlet->deferred)
        rb_load_drop(load);
    rb_fifo_clear(&outlet->deferred);
    outlet->deferred_size = 0;
    rb_list_remove(&outlet->deferring);
}

void rb_stream_trim(struct rb_idler *idler)
{
    struct rb_outlet *outlet = RB_CONTAINER(idler, struct rb_outlet, idler);
    struct rb_ring *ring = outlet->writer.ring;
    const struct rb_subscription *subscription = outlet->writer.subscription;
    rb_shelf_trim(&outlet->shelf);
    if (subscription && subscription->remote.region)
        rb_region_trim(subscription->remote.region);
    if (!ring || rb_ring_tail(ring) != rb_ring_head(ring) ||
        (outlet->cursor && outlet->cursor->reading))
        return;
    rb_region_trim(ring->region);
    if (outlet->terms.policy != RB_READS_LOG && !ring->region->is_pinned) {
        outlet->trimmed_at = rb_ring_head(ring);
        rb_ring_charge(ring, outlet->router->memory, 0);
    }
}

/* ---- Connections ---- */

enum rb_status rb_stream_attach(struct rb_outlet *outlet, struct rb_conn *conn, uint32_t bid,
                                uint64_t position)
{
    if (outlet->writer.conn)
        return rb_fail(RB_MISUSE, "the stream has a buffer already");
    if (!outlet->over && (position < outlet->arrived || position > outlet->end))
        return rb_fail(RB_LOST, "the client wants to resume at a position that is not kept");
    bool reads = outlet->terms.policy == RB_READS_LOG;
    uint64_t ring_size =
        reads ? rb_memory_grant(outlet->router, READING_RING_SIZE) : COPY_RING_SIZE;
    enum rb_status status =
        ring_size ? rb_writer_open(&outlet->writer, conn, bid, ring_size, false) : RB_LOST;
    if (status)
        return status;
    if (reads)
        rb_ring_charge(outlet->writer.ring, outlet->router->memory, ring_size);
    outlet->trimmed_at = 0;
    rb_router_start_timers(outlet->router, conn->link.watch.worker);
    outlet->writer.changed = rb_outlet_on_changed;
    outlet->size = outlet->writer.subscription->credit.capacity;
    note_arrived(outlet, rb_min(position, outlet->end));
    outlet->base = outlet->consumed = outlet->arrived;
    rb_subscription_skip(outlet->writer.subscription, outlet->dropped);
    EACH_LOAD (load, &outlet->kept)
        send(outlet, load->range, false);
    rb_subscription_poll(outlet->writer.subscription, outlet->end - outlet->base);
    return RB_OK;
}

void rb_stream_detach(struct rb_outlet *outlet, enum rb_end_reason reason)
{
    if (!outlet->writer.conn)
        return;
    outlet->writer.changed = NULL;
    if (outlet->writer.subscription && outlet->terms.resumes)
        rb_subscription_abandon(outlet->writer.subscription, reason);
    rb_writer_clear(&outlet->writer);
    outlet->writer = (struct rb_writer){0};
    outlet->hand.want.serial = 0;
}

/* ---- Letting go of inlets ---- */

static bool any_lies_in(const struct rb_fifo *loads, const struct rb_ring *ring)
{
    EACH_LOAD (load, loads)
        if (load->range.hold->ring == ring)
            return true;
    return false;
}

bool rb_stream_holds(const struct rb_outlet *outlet, const struct rb_ring *ring)
{
    return any_lies_in(&outlet->kept, ring) || any_lies_in(&outlet->deferred, ring);
}

static void drop_pledge(struct rb_load *load)
{
    rb_hold_unref(load->pledge);
    load->pledge = NULL;
}

static void copy_to_shelf(struct rb_outlet *outlet, struct rb_load *load)
{
    rb_load_move(load, rb_shelf_claim(&outlet->shelf, outlet->router->memory, load->range.size,
                                      outlet->size));
}

/* Returns whether it has copied any. */
static bool copy_lent(struct rb_outlet *outlet, struct rb_fifo *loads, rb_range_test *stays)
{
    bool copied = false;
    EACH_LOAD (load, loads) {
        struct rb_range whole = {load->range.hold, load->range.start - load->passed,
                                 load->range.size + load->passed};
        if (!stays)
            drop_pledge(load);
        if (!load->lent || (stays && stays(outlet, whole)))
            continue;
        copy_to_shelf(outlet, load);
        copied = true;
    }
    return copied;
}

void rb_stream_set_deferred_aside(struct rb_outlet *outlet)
{
    copy_lent(outlet, &outlet->deferred, NULL);
}

void rb_stream_set_aside(struct rb_outlet *outlet, rb_range_test *stays)
{
    if (!rb_outlet_may_copy_all(outlet))
        return;
    copy_lent(outlet, &outlet->deferred, stays);
    bool has_lent = copy_lent(outlet, &outlet->kept, stays) || !outlet->terms.resumes;
    if (has_lent && outlet->writer.subscription)
        rb_subscription_set_aside(outlet->writer.subscription, outlet->router->memory);
}

static bool has_pressed_pledge(const struct rb_outlet *outlet)
{
    EACH_LOAD (load, &outlet->kept)
        if (load->pledge && rb_hold_is_pressed(load->pledge))
            return true;
    return false;
}

static void let_pledges_lapse(struct rb_outlet *outlet)
{
    bool copied = false;
    EACH_LOAD (load, &outlet->kept) {
        if (load->pledge && load->lent) {
            copy_to_shelf(outlet, load);
            copied = true;
        }
        drop_pledge(load);
    }
    if (copied && outlet->writer.subscription)
        rb_subscription_set_aside(outlet->writer.subscription, outlet->router->memory);
}

bool rb_streams_review(struct rb_router *router)
{
    bool again = false;
    uint64_t now = rb_now();
    RB_EACH (node, &router->keeping) {
        struct rb_outlet *outlet = RB_CONTAINER(node, struct rb_outlet, keeping);
        if (outlet->terms.policy == RB_VAULT || !has_pressed_pledge(outlet))
            continue;
        /* One that has run out of credit is slow, however steadily it reads. */
        outlet->laggard = now - outlet->stirred_at >= RB_PLEDGE_TIME || !rb_outlet_room(outlet);
        again |= !outlet->laggard;
        if (outlet->laggard)
            let_pledges_lapse(outlet);
    }
    return again;
}
