/* What a client is sent. Its subscriptions' records stay in their outlets until the socket has
 * room, and only then become text, so a client that does not read holds its publishers back. */
#include <stdlib.h>

#include "mq/nats/nats.h"

/* Each send costs a wake-up, and a client that does not read keeps one batch in memory. */
#define MOST_BATCH (512 << 10)
#define MOST_IDLE (64 << 10)
/* Answers cannot hold anybody back, so a client that has not read this many bytes of them, and one
 * message more, is cut off. */
#define MOST_ANSWERS (32 << 20)

/* It outlasts its outlet for as long as it has turns. */
struct subscription {
    struct rb_sink sink;
    struct rb_nats *nats;
    struct rb_node node, in_trie;
    uint64_t pending;       /* bytes in its turns */
    struct rb_fifo remains; /* those, once the outlet is gone */
    struct rb_bytes sid;
};

struct turn {
    struct subscription *subscription; /* or NULL for what is said */
    uint64_t size;
};

static void add_turn(struct rb_nats *nats, struct subscription *subscription, uint64_t size)
{
    struct rb_fifo *turns = &nats->writing.turns;
    size_t count = RB_COUNT(turns, struct turn);
    struct turn *last = count ? RB_ITEMS(turns, struct turn) + count - 1 : NULL;
    if (last && last->subscription == subscription)
        last->size += size;
    else
        *RB_PUSH(turns, struct turn) = (struct turn){subscription, size};
    nats->writing.pending += size;
    rb_link_send(&nats->link);
}

void rb_nats_say(struct rb_nats *nats, struct rb_bytes text)
{
    if (rb_link_is_over(&nats->link) || !text.size)
        return;
    rb_fifo_append(&nats->writing.said, text.data, text.size);
    add_turn(nats, NULL, text.size);
}

/* ---- Subscriptions ---- */

static void free_if_done(struct subscription *subscription)
{
    if (subscription->sink.outlet || subscription->pending)
        return;
    rb_list_remove(&subscription->node);
    rb_fifo_free(&subscription->remains);
    free(subscription);
}

static void leave_outlet(struct subscription *subscription)
{
    subscription->sink.outlet->sink = NULL;
    subscription->sink.outlet = NULL;
    if (subscription->in_trie.list)
        rb_trie_remove(&subscription->nats->writing.trie, &subscription->in_trie);
}

static void on_queued(struct rb_sink *sink, uint64_t size)
{
    struct subscription *subscription = RB_CONTAINER(sink, struct subscription, sink);
    subscription->pending += size;
    add_turn(subscription->nats, subscription, size);
}

/* What was routed before a subscription ended is still delivered, as a drain expects. */
static void on_ended(struct rb_sink *sink, bool is_evicted)
{
    struct subscription *subscription = RB_CONTAINER(sink, struct subscription, sink);
    struct rb_nats *nats = subscription->nats;
    if (is_evicted && nats->writing.kept > RB_NATS_MOST_KEPT) {
        rb_link_end(&nats->link, rb_fail(RB_LOST, "it has been stalled for max_stall"));
        return;
    }
    if (subscription->pending > rb_memory_room_to_copy(nats->router, 0) / 2) {
        rb_link_end(&nats->link, rb_memory_refuse(nats->router));
        return;
    }
    const struct rb_fifo *kept = &sink->outlet->kept;
    for (size_t i = 0; i < RB_COUNT(kept, struct rb_load); i++) {
        struct rb_range range = RB_ITEMS(kept, struct rb_load)[i].range;
        rb_fifo_append(&subscription->remains, rb_range_bytes(range), range.size);
    }
    nats->writing.kept += subscription->pending;
    rb_nats_charge(nats);
    leave_outlet(subscription);
    free_if_done(subscription);
    if (is_evicted)
        rb_nats_hang_up(nats, "Slow Consumer");
}

static uint64_t pending_of(const struct rb_sink *sink)
{
    return RB_CONTAINER(sink, struct subscription, sink)->nats->writing.pending;
}

static const struct rb_sink_ops sink_ops = {on_queued, on_ended, pending_of};

enum rb_status rb_nats_subscribe(struct rb_nats *nats, struct rb_outlet *outlet,
                                 struct rb_bytes sid, struct rb_bytes pattern)
{
    rb_lock();
    if (rb_link_is_over(&nats->link))
        return rb_leave(rb_link_check(&nats->link));
    struct subscription *subscription = rb_alloc(sizeof *subscription + sid.size);
    subscription->sink = (struct rb_sink){&sink_ops, outlet};
    subscription->nats = nats;
    subscription->sid = (struct rb_bytes){memcpy(subscription + 1, sid.data, sid.size), sid.size};
    outlet->sink = &subscription->sink;
    rb_list_append(&nats->writing.subscriptions, &subscription->node);
    if (pattern.size)
        rb_trie_add(&nats->writing.trie, pattern, &subscription->in_trie);
    return rb_leave(RB_OK);
}

void rb_nats_end_writing(struct rb_nats *nats)
{
    struct rb_nats_writing *writing = &nats->writing;
    RB_EACH (node, &writing->subscriptions) {
        struct subscription *subscription = RB_CONTAINER(node, struct subscription, node);
        struct rb_outlet *outlet = subscription->sink.outlet;
        if (outlet) {
            leave_outlet(subscription);
            rb_outlet_cut_off(outlet, RB_END_UNSUBSCRIBED);
        }
        writing->unsent += subscription->pending;
        subscription->pending = 0;
        free_if_done(subscription);
    }
    writing->pending = writing->kept = 0;
    rb_fifo_free(&writing->turns);
    rb_fifo_free(&writing->said);
}

/* ---- Answers ---- */

static bool has_too_many_answers(const struct rb_nats *nats)
{
    size_t said = rb_fifo_size(&nats->writing.said);
    return said > MOST_ANSWERS + nats->max_payload ||
           (said > MOST_IDLE && !rb_account_room(nats->account));
}

/* With no `message` it only looks. Returns whether there is any. */
static bool answer(struct rb_nats *nats, struct rb_bytes subject,
                   const struct rb_nats_message *message)
{
    struct rb_nats_writing *writing = &nats->writing;
    bool is_heard = false;
    if (rb_topic_fault(subject, false))
        return false;
    rb_trie_match(&writing->trie, subject, &writing->matches);
    for (size_t i = 0; i < RB_COUNT(&writing->matches, struct rb_list *); i++)
        RB_EACH (node, RB_ITEMS(&writing->matches, struct rb_list *)[i]) {
            struct subscription *subscription = RB_CONTAINER(node, struct subscription, in_trie);
            struct rb_outlet *outlet = subscription->sink.outlet;
            is_heard |= !outlet->over;
            if (message && has_too_many_answers(nats))
                rb_nats_hang_up(nats, "Slow Consumer");
            if (outlet->over || !message || nats->hangs_up)
                continue;
            size_t before = rb_fifo_size(&writing->said);
            rb_nats_write_head(&writing->said, message, subscription->sid);
            rb_fifo_append(&writing->said, message->payload.data, message->payload.size);
            rb_fifo_append(&writing->said, "\r\n", 2);
            add_turn(nats, NULL, rb_fifo_size(&writing->said) - before);
            rb_outlet_count(outlet, (struct rb_traffic){1, message->payload.size});
            nats->has_unread = true;
        }
    return is_heard;
}

bool rb_nats_listens(struct rb_nats *nats, struct rb_bytes subject)
{
    return answer(nats, subject, NULL);
}

void rb_nats_answer(struct rb_nats *nats, struct rb_bytes subject,
                    const struct rb_nats_message *message)
{
    if (nats->terms.has_headers || !message->headers.size)
        answer(nats, subject, message);
}

/* ---- Batches. Each function that writes returns how many of a turn's bytes it is done with. ----
 */

static uint64_t write_large(struct rb_nats_writing *writing, struct rb_bytes records,
                            struct rb_fifo *out)
{
    uint64_t size = rb_min(writing->large.left, writing->batch_size);
    rb_fifo_append(out, records.data + writing->large.next, size);
    writing->large.next += size;
    if ((writing->large.left -= size))
        return 0;
    rb_fifo_append(out, "\r\n", 2);
    return writing->large.size;
}

/* Whether the line before the payload is the same for both. */
static bool has_same_head(const struct rb_record *record, const struct rb_record *last)
{
    return !record->kind && !record->headers.size && !last->kind && !last->headers.size &&
           record->payload.size == last->payload.size && last->topic.size &&
           rb_bytes_equal(record->topic, last->topic);
}

static uint64_t write_records(struct subscription *subscription, struct rb_bytes records,
                              struct rb_fifo *out)
{
    struct rb_nats *nats = subscription->nats;
    const struct rb_nats_writing *writing = &nats->writing;
    struct rb_record record = {0}, last = {0};
    size_t at = 0, head_at = 0, head_size = 0;
    for (; at < records.size && rb_fifo_size(out) < writing->batch_size; at += record.size) {
        /* A publisher that shares its ring may have spoilt them. */
        if (!rb_record_read(records.data + at, records.size - at, &record))
            return records.size;
        if (record.kind > RB_REPLY)
            continue;
        if (rb_has_expired(&record, 0)) {
            nats->router->stats.expired++;
            continue;
        }
        if (record.payload.size > writing->batch_size && at)
            break;
        if (has_same_head(&record, &last)) {
            uint8_t *place = rb_fifo_extend(out, head_size);
            memcpy(place, (uint8_t *)rb_fifo_front(out) + head_at, head_size);
        } else {
            struct rb_nats_message message =
                rb_nats_message_of(&record, nats->terms.has_headers, &nats->writing.scratch);
            head_at = rb_fifo_size(out);
            rb_nats_write_head(out, &message, subscription->sid);
            head_size = rb_fifo_size(out) - head_at;
            last = record;
        }
        if (record.payload.size > writing->batch_size) {
            nats->writing.large.next = (uint64_t)(record.payload.data - records.data);
            nats->writing.large.left = record.payload.size;
            nats->writing.large.size = record.size;
            break;
        }
        memcpy(rb_put(rb_fifo_extend(out, record.payload.size + 2), record.payload), "\r\n", 2);
    }
    return at;
}

static uint64_t write_subscription(struct turn turn, struct rb_fifo *out)
{
    struct subscription *subscription = turn.subscription;
    struct rb_nats_writing *writing = &subscription->nats->writing;
    struct rb_outlet *outlet = subscription->sink.outlet;
    struct rb_bytes records =
        outlet ? rb_stream_front(outlet) : rb_fifo_bytes(&subscription->remains);
    records.size = rb_min(records.size, turn.size);
    uint64_t size = writing->large.left ? write_large(writing, records, out)
                                        : write_records(subscription, records, out);
    subscription->nats->has_unread = true;
    subscription->pending -= size;
    if (outlet) {
        rb_stream_pass(outlet, size);
        if (outlet->over && !subscription->pending)
            rb_notice_post(&outlet->notice);
    } else {
        rb_fifo_drop(&subscription->remains, size);
        writing->kept -= size;
        free_if_done(subscription);
    }
    return size;
}

static uint64_t write_said(struct rb_nats_writing *writing, uint64_t most, struct rb_fifo *out)
{
    struct rb_fifo *said = &writing->said;
    uint64_t size = rb_min(most, writing->batch_size);
    rb_fifo_append(out, rb_fifo_front(said), size);
    rb_fifo_drop(said, size);
    if (!rb_fifo_size(said) && said->capacity > MOST_IDLE)
        rb_fifo_free(said);
    return size;
}

bool rb_nats_fill(struct rb_link *link, struct rb_batch *batch)
{
    struct rb_nats *nats = rb_nats_of(link);
    struct rb_nats_writing *writing = &nats->writing;
    struct rb_fifo *out = &batch->frames;
    uint64_t share = nats->router ? rb_memory_spare(nats->router) / 64 : 0;
    writing->batch_size = rb_min(rb_max(share, RB_LEAST_COPIES), rb_turn_size(MOST_BATCH));
    if (writing->pending > out->capacity && !link->in_clear)
        rb_fifo_make_room(out, rb_min(writing->pending, writing->batch_size));
    while (writing->pending && rb_fifo_size(out) < writing->batch_size && !link->in_clear) {
        struct turn turn = *RB_ITEMS(&writing->turns, struct turn);
        uint64_t size =
            turn.subscription ? write_subscription(turn, out) : write_said(writing, turn.size, out);
        writing->pending -= size;
        if (!(RB_ITEMS(&writing->turns, struct turn)->size -= size))
            rb_fifo_drop(&writing->turns, sizeof turn);
    }
    batch->size = rb_fifo_size(out);
    rb_nats_charge(nats);
    return writing->pending;
}
