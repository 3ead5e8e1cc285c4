/* Work for a log's reading thread, and the one way in which that reads. */
#ifndef RB_LOG_ERRAND_H
#define RB_LOG_ERRAND_H

#include "mq/log/log.h"

/* It rests between runs, and is woken by its owner or when the log has changed. */
struct rb_errand {
    struct rb_node node;
    /* It may yield. `chunk` is the thread's scratch space. */
    void (*run)(struct rb_errand *errand, struct rb_fifo *chunk);
    /* Optional. Whether it has yet to reach `offset`, and waits for nothing but the thread. */
    bool (*is_before)(const struct rb_errand *errand, uint64_t offset);
};

/* Where the last read ended, in the file that starts at `file`, unless `position` is 0. */
struct rb_bookmark {
    uint64_t file, position, offset;
};

/* Starts the thread if need be. The errand has a reference to the log if this succeeds. */
enum rb_status rb_errand_start(struct rb_log *log, struct rb_errand *errand);
void rb_errand_wake(struct rb_log *log, struct rb_errand *errand);
/* On the reading thread. Has every errand woken at that time or before. */
void rb_log_set_alarm(struct rb_log *log, uint64_t deadline);
/* Yields. Reads on from the bookmark, or else from a little before the first batch that has
 * `offset` and is not before `time`. The log has that offset. */
enum rb_status rb_log_read_chunk(struct rb_log *log, struct rb_bookmark *bookmark, uint64_t offset,
                                 uint64_t time, struct rb_fifo *chunk);
/* The same, from the given part of the file that has `offset`. */
enum rb_status rb_log_read_file(struct rb_log *log, struct rb_file file,
                                struct rb_bookmark *bookmark, uint64_t offset, uint64_t time,
                                struct rb_fifo *chunk);

#endif
