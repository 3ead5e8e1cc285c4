#include "mq/courier.h"

#include <stdlib.h>

#include "base/clock.h"

/* A shorter run is copied, since a range costs the kernel more than copying that much. */
#define SPLICE_FROM (16 << 10)
#define RING_SIZE (512 << 10)

static void tell_fault(struct rb_courier *courier)
{
    const struct rb_list *lists[] = {&courier->sent, &courier->waiting};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        RB_EACH (node, lists[i])
            rb_source_tell_fault(rb_append_at(node)->source, courier, courier->fault);
}

static void set_fault(struct rb_courier *courier, const char *fault)
{
    if (!fault == !courier->fault)
        return;
    free(courier->fault);
    courier->fault = fault ? rb_strdup(fault) : NULL;
    tell_fault(courier);
}

static void confirm(struct rb_courier *courier, uint64_t size)
{
    if (!courier->sent.first || rb_append_at(courier->sent.first)->end > size)
        return;
    courier->stirred_at = rb_now();
    while (courier->sent.first && rb_append_at(courier->sent.first)->end <= size) {
        struct rb_append *append = rb_append_at(courier->sent.first);
        rb_source_tell_fault(append->source, courier, NULL); /* It may have no other here. */
        rb_append_finish(append);
    }
    if (courier->fault)
        tell_fault(courier);
}

static void note_sent(struct rb_courier *courier, struct rb_append *append, uint64_t size)
{
    append->end = courier->sent_size += size;
    rb_list_remove(&append->in_queue);
    rb_list_append(&courier->sent, &append->in_queue);
}

/* What is beyond the credit waits here, where later runs can still be merged with it. */
static bool send_next(struct rb_courier *courier)
{
    struct rb_writer *writer = &courier->writer;
    const struct rb_credit *credit = &writer->subscription->credit;
    struct rb_append *append = rb_append_at(courier->waiting.first);
    struct rb_range range = append->run.range;
    struct rb_label label = {append->run.key, append->run.position, range.size};
    uint64_t copied = range.size < SPLICE_FROM ? range.size : 0;
    uint8_t *place = rb_writer_claim(writer, sizeof label + copied);
    if (!place || courier->sent_size >= credit->consumed + credit->capacity)
        return false;
    memcpy(place, &label, sizeof label);
    memcpy(place + sizeof label, rb_range_bytes(range), copied);
    rb_ring_advance(writer->ring, sizeof label + copied);
    if (!copied)
        rb_writer_splice(writer, range);
    note_sent(courier, append, sizeof label + range.size);
    return true;
}

static void on_task(struct rb_task *task)
{
    struct rb_courier *courier = RB_CONTAINER(task, struct rb_courier, task);
    while (courier->log && courier->waiting.first) {
        struct rb_append *append = rb_append_at(courier->waiting.first);
        rb_log_append(courier->log, &courier->source, append->run);
        note_sent(courier, append, append->run.range.size);
    }
    if (!courier->writer.subscription || !courier->waiting.first)
        return;
    while (courier->waiting.first && send_next(courier))
        continue;
    rb_subscription_mark_ready(courier->writer.subscription);
    rb_link_send(&courier->writer.conn->link);
}

static void on_freed(void *owner)
{
    struct rb_courier *courier = owner;
    if (courier->waiting.first)
        rb_task_defer(&courier->task);
}

/* Receipts come in order, so the appends before its own are committed. */
static void pass_on(struct rb_courier *courier, struct rb_receipt receipt)
{
    struct rb_node *node = courier->sent.first;
    while (node && !rb_append_has(rb_append_at(node), receipt))
        node = node->next;
    if (!node)
        return;
    if (node->previous)
        confirm(courier, rb_append_at(node->previous)->end);
    rb_append_tell(rb_append_at(node), receipt);
}

static void on_receipt(struct rb_source *source, struct rb_bytes bytes, struct rb_receipt receipt)
{
    (void)bytes;
    pass_on(RB_CONTAINER(source, struct rb_courier, source), receipt);
}

static void on_changed(struct rb_writer *writer)
{
    struct rb_courier *courier = RB_CONTAINER(writer, struct rb_courier, writer);
    const struct rb_subscription *subscription = writer->subscription;
    struct rb_receipt receipt;
    if (subscription && subscription->want.more && subscription->want.more_size == sizeof receipt) {
        memcpy(&receipt, subscription->want.more, sizeof receipt);
        pass_on(courier, receipt);
    }
    if (subscription) {
        const char *fault = subscription->fault;
        set_fault(courier, fault ? fault + strlen(RB_HELD_BACK ": ") : NULL);
        confirm(courier, subscription->credit.consumed);
    }
    on_freed(courier);
}

static void on_committed(struct rb_source *source)
{
    confirm(RB_CONTAINER(source, struct rb_courier, source), source->committed);
}

/* The next leader may yet commit the records, so their publishers hear only of a quota. */
static void on_fault(struct rb_source *source, const char *fault)
{
    struct rb_courier *courier = RB_CONTAINER(source, struct rb_courier, source);
    set_fault(courier, courier->log->is_over_quota ? fault : NULL);
}

void rb_courier_append(struct rb_courier *courier, struct rb_source *source, struct rb_run run)
{
    if (courier->closed)
        return;
    if (!courier->waiting.first && !courier->sent.first)
        courier->stirred_at = rb_now();
    rb_appends_add(&courier->waiting, source, run);
    rb_source_tell_fault(source, courier, courier->fault);
    rb_task_defer(&courier->task);
}

static void detach(struct rb_courier *courier)
{
    struct rb_writer *writer = &courier->writer;
    set_fault(courier, NULL);
    writer->changed = NULL;
    if (writer->subscription)
        rb_subscription_abandon(writer->subscription, RB_END_PRODUCER_CLOSED);
    if (writer->conn)
        rb_writer_clear(writer);
    *writer = (struct rb_writer){0};
    rb_source_leave(&courier->source, 0);
    courier->source = (struct rb_source){
        .on_fault = on_fault, .on_committed = on_committed, .on_receipt = on_receipt};
    courier->log = NULL;
    courier->sent_size = 0;
    for (struct rb_node *node; (node = courier->sent.last);) {
        rb_list_remove(node);
        rb_list_insert_after(&courier->waiting, NULL, node);
    }
}

/* ---- Entries ---- */

struct rb_courier *rb_courier_create(void)
{
    struct rb_courier *courier = rb_alloc(sizeof *courier);
    courier->task.run = on_task;
    return courier;
}

void rb_courier_detach(struct rb_courier *courier)
{
    rb_courier_attach_log(courier, NULL);
}

void rb_courier_attach_log(struct rb_courier *courier, struct rb_log *log)
{
    rb_lock();
    detach(courier);
    courier->log = log;
    rb_task_defer(&courier->task);
    rb_leave(RB_OK);
}

enum rb_status rb_courier_attach(struct rb_courier *courier, struct rb_conn *conn, uint32_t bid)
{
    rb_lock();
    detach(courier);
    enum rb_status status = rb_writer_open(&courier->writer, conn, bid, RING_SIZE, false);
    if (!status) {
        courier->writer.changed = on_changed;
        courier->writer.ring->freed = on_freed;
        courier->writer.ring->owner = courier;
        rb_task_defer(&courier->task);
    }
    return rb_leave(status);
}

uint64_t rb_courier_stalled_for(struct rb_courier *courier)
{
    rb_lock();
    bool has_any = courier->waiting.first || courier->sent.first;
    uint64_t time = has_any ? rb_max(rb_now() - courier->stirred_at, 1) : 0;
    rb_unlock();
    return time;
}

static void list_keys(const struct rb_list *appends, struct rb_fifo *keys)
{
    uint64_t last = 0;
    RB_EACH (node, appends)
        if (rb_append_at(node)->run.key != last)
            *RB_PUSH(keys, uint64_t) = last = rb_append_at(node)->run.key;
}

void rb_courier_review(struct rb_courier *courier, struct rb_fifo *keys)
{
    rb_lock();
    RB_EACH (node, &courier->waiting)
        if (!rb_append_at(node)->source)
            rb_append_finish(rb_append_at(node));
    list_keys(&courier->sent, keys);
    list_keys(&courier->waiting, keys);
    rb_leave(RB_OK);
}

void rb_courier_close(struct rb_courier *courier)
{
    rb_lock();
    courier->closed = true;
    detach(courier);
    rb_appends_finish(&courier->waiting);
    rb_task_cancel(&courier->task);
    rb_leave(RB_OK);
}

void rb_courier_destroy(struct rb_courier *courier)
{
    rb_courier_close(courier);
    free(courier);
}
