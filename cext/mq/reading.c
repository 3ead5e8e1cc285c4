/* An outlet that a log feeds, in place of the router. */
#include "mq/outlet.h"

enum rb_finding rb_outlet_judge(struct rb_outlet *outlet, const struct rb_record *record,
                                struct rb_trial *trial, uint64_t key)
{
    struct rb_router *router = outlet->router;
    struct rb_fifo *last = &outlet->last_topic;
    if (!rb_fifo_size(last) ||
        !rb_bytes_equal(record->topic,
                        (struct rb_bytes){rb_fifo_front(last), rb_fifo_size(last)})) {
        rb_fifo_clear(last);
        rb_fifo_append(last, record->topic.data, record->topic.size);
        rb_trie_match(&outlet->own_trie, record->topic, &router->next_matches);
        outlet->last_matched =
            rb_filter_sets_find(router, &router->next_matches, &outlet->last_filter_sets);
    }
    if (outlet->last_matched || !rb_fifo_size(&outlet->last_filter_sets))
        return outlet->last_matched ? RB_WANTED : RB_UNWANTED;
    if (!rb_filter_sets_match(router, &outlet->last_filter_sets, record, trial, key,
                              &router->next_passed))
        return RB_UNDECIDED;
    return rb_fifo_size(&router->next_passed) ? RB_WANTED : RB_UNWANTED;
}

static enum rb_finding wants(void *owner, const struct rb_record *record, uint64_t offset)
{
    struct rb_outlet *outlet = owner;
    struct rb_router *router = outlet->router;
    if (router->pace.deliver.cost && !rb_rate_allowance(&router->pace.deliver))
        return RB_UNDECIDED;
    enum rb_finding finding = rb_outlet_judge(outlet, record, &outlet->trial, offset);
    if (finding != RB_WANTED)
        return finding;
    if (!outlet->terms.drops_expired && rb_has_expired(record, 0)) {
        router->stats.expired++;
        return RB_UNWANTED;
    }
    struct rb_traffic traffic = {1, record->payload.size};
    rb_traffic_add(&outlet->traffic, traffic);
    rb_traffic_add(&router->stats.out, traffic);
    rb_rate_spend(&router->pace.deliver, rb_weight_of(traffic.bytes, record->size));
    return RB_WANTED;
}

static uint64_t due(void *owner)
{
    struct rb_outlet *outlet = owner;
    struct rb_pace *pace = &outlet->router->pace;
    rb_pace_note_work(pace, outlet->router);
    uint64_t time = rb_rate_due(&pace->deliver);
    return time || !rb_fifo_size(&outlet->last_filter_sets)
               ? time
               : rb_pace_ask(pace, &outlet->rests_until);
}

static void on_broken(void *owner)
{
    rb_link_end(&((struct rb_outlet *)owner)->writer.conn->link, RB_LOST);
}

/* Without a pattern it would skip the whole log, before its reader could subscribe. */
static bool is_paused(void *owner)
{
    const struct rb_outlet *outlet = owner;
    return !outlet->interests.first || !outlet->writer.subscription;
}

static void on_wrote(void *owner, bool last)
{
    (void)last;
    struct rb_outlet *outlet = owner;
    struct rb_writer *writer = &outlet->writer;
    if (!writer->subscription)
        return;
    rb_idler_stir(outlet->router, &outlet->idler);
    rb_subscription_mark_ready(writer->subscription);
    rb_link_send(&writer->conn->link);
}

static const struct rb_cursor_ops cursor_ops = {wants, due, on_broken, is_paused, on_wrote};

enum rb_status rb_outlet_read_log(struct rb_outlet *outlet, struct rb_log *log, struct rb_span span)
{
    rb_lock();
    if (outlet->terms.policy != RB_READS_LOG || !outlet->writer.ring || outlet->holder)
        return rb_leave(rb_fail(RB_MISUSE, "this subscriber cannot start to read a log"));
    if (outlet->cursor) {
        rb_cursor_rewind(outlet->cursor, span);
        return rb_leave(RB_OK);
    }
    return rb_leave(
        rb_cursor_create(log, span, outlet->writer.ring, &cursor_ops, outlet, &outlet->cursor));
}

uint64_t rb_outlet_follow(struct rb_outlet *outlet, uint64_t offset)
{
    rb_lock();
    if (outlet->cursor)
        offset = rb_cursor_follow(outlet->cursor, offset);
    rb_unlock();
    return offset;
}

void rb_outlet_stop_reading(struct rb_outlet *outlet, const char *reason)
{
    rb_lock();
    if (outlet->cursor)
        rb_cursor_fail(outlet->cursor, reason);
    rb_leave(RB_OK);
}
