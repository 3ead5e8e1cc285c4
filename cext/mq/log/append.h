/* Records on their way into a log. Each append is in two lists: that of whoever has it at present,
 * a log or a courier, and that of its source. */
#ifndef RB_LOG_APPEND_H
#define RB_LOG_APPEND_H

#include "buffer/ring.h"

/* Whole records of one publisher's stream. */
struct rb_run {
    struct rb_range range;
    uint64_t key, position; /* the stream, and where in it the records start */
};

/* Embedded in whatever appends. Neither function yields. */
struct rb_source {
    struct rb_list appends; /* those that are not yet committed, oldest first */
    uint64_t committed;     /* bytes */
    const struct rb_log *faulted_by;
    /* Why its records cannot be written, or NULL once they can. */
    void (*on_fault)(struct rb_source *source, const char *fault);
    /* `appends` has lost one. */
    void (*on_committed)(struct rb_source *source);
};

struct rb_append {
    struct rb_node in_queue, in_source;
    struct rb_source *source; /* NULL once that has gone */
    struct rb_run run;        /* with a reference to its hold */
    uint64_t end;             /* how far whoever has it must come, before it is committed */
};

static inline struct rb_append *rb_append_at(struct rb_node *in_queue)
{
    return RB_CONTAINER(in_queue, struct rb_append, in_queue);
}

/* The queue's last append is made to cover the run too, if it can be. */
void rb_appends_add(struct rb_list *queue, struct rb_source *source, struct rb_run run);
/* Frees it, which acknowledges it to its source. */
void rb_append_finish(struct rb_append *append);
void rb_appends_finish(struct rb_list *queue);
/* Lets go of the source. Returns the position of its first record that is not committed, or `end`.
 */
uint64_t rb_source_leave(struct rb_source *source, uint64_t end);

#endif
