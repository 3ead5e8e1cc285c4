/* The newest mark of each writer, for the RB_MOST_MARKS of each kind that wrote last.
 * Zeroed memory is an empty table. */
#ifndef RB_LOG_MARKS_H
#define RB_LOG_MARKS_H

#include "base/fifo.h"
#include "base/list.h"
#include "base/map.h"
#include "mq/log/format.h"

struct rb_marks {
    struct rb_map by_key;
    struct rb_list by_age[2]; /* streams and commits */
};

const struct rb_mark *rb_marks_get(const struct rb_marks *marks, uint64_t key);
void rb_marks_put(struct rb_marks *marks, const struct rb_mark *mark);
/* Appends them all to `list`, in the order in which putting them makes the same table. */
void rb_marks_list(const struct rb_marks *marks, struct rb_fifo *list);
void rb_marks_free(struct rb_marks *marks);

#endif
