#include "mq/log/append.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/status.h"

#define MOST_MERGED (1 << 20)

static bool can_extend(const struct rb_append *last, const struct rb_source *source,
                       struct rb_run run)
{
    struct rb_range range = last->run.range;
    return last->source == source && last->run.key == run.key &&
           last->run.position + range.size == run.position &&
           range.hold->ring == run.range.hold->ring && range.hold->loan == run.range.hold->loan &&
           range.start + range.size == run.range.start && range.size <= MOST_MERGED;
}

void rb_appends_add(struct rb_list *queue, struct rb_source *source, struct rb_run run)
{
    if (queue->last && can_extend(rb_append_at(queue->last), source, run)) {
        rb_append_at(queue->last)->run.range.size += run.range.size;
        return;
    }
    struct rb_append *append = rb_alloc(sizeof *append);
    *append = (struct rb_append){.source = source, .run = run};
    rb_hold_ref(run.range.hold);
    rb_list_append(queue, &append->in_queue);
    rb_list_append(&source->appends, &append->in_source);
}

void rb_append_tell(const struct rb_append *append, struct rb_receipt receipt)
{
    uint64_t start = receipt.position - append->run.position;
    struct rb_bytes rest = {rb_range_bytes(append->run.range) + start,
                            append->run.range.size - start};
    if (append->source)
        append->source->on_receipt(append->source, rest, receipt);
}

void rb_append_finish(struct rb_append *append)
{
    for (size_t i = 0; i < RB_COUNT(&append->receipts, struct rb_receipt); i++)
        rb_append_tell(append, RB_ITEMS(&append->receipts, struct rb_receipt)[i]);
    rb_fifo_free(&append->receipts);
    rb_list_remove(&append->in_queue);
    rb_list_remove(&append->in_source);
    rb_hold_unref(append->run.range.hold);
    if (append->source) {
        append->source->committed += append->run.range.size;
        append->source->on_committed(append->source);
    }
    free(append);
}

void rb_appends_finish(struct rb_list *queue)
{
    while (queue->first)
        rb_append_finish(rb_append_at(queue->first));
}

void rb_source_tell_fault(struct rb_source *source, const void *by, const char *fault)
{
    if (!source || source->faulted_by != (fault ? NULL : by))
        return;
    source->faulted_by = fault ? by : NULL;
    source->on_fault(source, fault);
}

uint64_t rb_source_leave(struct rb_source *source, uint64_t end)
{
    for (struct rb_node *node; (node = rb_list_pop(&source->appends));) {
        struct rb_append *append = RB_CONTAINER(node, struct rb_append, in_source);
        append->source = NULL;
        end = rb_min(end, append->run.position);
    }
    return end;
}
