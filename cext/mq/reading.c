/* An outlet that a log feeds, in place of the router. */
#include "mq/outlet.h"

bool rb_outlet_matches(struct rb_outlet *outlet, const struct rb_record *record)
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
        return outlet->last_matched;
    rb_filter_sets_match(router, &outlet->last_filter_sets, record, &router->next_passed);
    return rb_fifo_size(&router->next_passed);
}

static bool wants(void *owner, const struct rb_record *record)
{
    struct rb_outlet *outlet = owner;
    if (!rb_outlet_matches(outlet, record))
        return false;
    struct rb_traffic traffic = {1, record->payload.size};
    rb_traffic_add(&outlet->traffic, traffic);
    rb_traffic_add(&outlet->router->stats.out, traffic);
    return true;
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
    struct rb_writer *writer = &((struct rb_outlet *)owner)->writer;
    if (!writer->subscription)
        return;
    rb_subscription_mark_ready(writer->subscription);
    rb_link_send(&writer->conn->link);
}

static const struct rb_cursor_ops cursor_ops = {wants, is_paused, on_wrote};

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
