/* Records on their way into a log. Each append is in two lists: that of whoever has it at present,
 * a log or a courier, and that of its source. */
#ifndef RB_LOG_APPEND_H
#define RB_LOG_APPEND_H

#include "base/fifo.h"
#include "buffer/ring.h"
#include "mq/record.h"

/* Whole records of one publisher's stream. */
struct rb_run {
    struct rb_range range;
    uint64_t key, position; /* the stream, and where in it the records start */
};

enum rb_outcome {
    RB_APPENDED,
    RB_DUPLICATE,       /* an earlier record, at `offset`, has its id */
    RB_APPENDED_BEFORE, /* by an earlier leader, at an offset that is not known */
    RB_TOO_MANY_IDS,    /* it is left out, since the log could not remember its id */
};

/* What has become of a request with a reply subject, which starts at `position` in the stream. */
struct rb_receipt {
    uint64_t key, position, offset, outcome;
};

/* Embedded in whatever appends. None of its functions yields. */
struct rb_source {
    struct rb_list appends; /* those that are not yet committed, oldest first */
    uint64_t committed;     /* bytes */
    const void *faulted_by; /* a log or a courier */
    /* Why its records cannot be written, or NULL once they can. */
    void (*on_fault)(struct rb_source *source, const char *fault);
    /* `appends` has lost one. */
    void (*on_committed)(struct rb_source *source);
    /* Before that, for each receipt in turn. `bytes` start with its record. */
    void (*on_receipt)(struct rb_source *source, struct rb_bytes bytes, struct rb_receipt receipt);
};

struct rb_append {
    struct rb_node in_queue, in_source;
    struct rb_source *source; /* NULL once that has gone */
    struct rb_run run;        /* with a reference to its hold */
    uint64_t end;             /* how far whoever has it must come, before it is committed */
    struct rb_fifo receipts;
};

static inline struct rb_append *rb_append_at(struct rb_node *in_queue)
{
    return RB_CONTAINER(in_queue, struct rb_append, in_queue);
}

/* The queue's last append is made to cover the run too, if it can be. */
void rb_appends_add(struct rb_list *queue, struct rb_source *source, struct rb_run run);
static inline bool rb_append_has(const struct rb_append *append, struct rb_receipt receipt)
{
    return receipt.key == append->run.key &&
           receipt.position - append->run.position < append->run.range.size;
}

/* Tells its source of a receipt that it has. */
void rb_append_tell(const struct rb_append *append, struct rb_receipt receipt);
/* Frees it, which acknowledges it to its source. */
void rb_append_finish(struct rb_append *append);
/* Unless it is NULL, or has been told that, or another's fault is in force. */
void rb_source_tell_fault(struct rb_source *source, const void *by, const char *fault);
void rb_appends_finish(struct rb_list *queue);
/* Lets go of the source. Returns the position of its first record that is not committed, or `end`.
 */
uint64_t rb_source_leave(struct rb_source *source, uint64_t end);

#endif
