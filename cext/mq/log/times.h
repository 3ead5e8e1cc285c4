/* A log's two clocks. A *time* is on the wall clock, which may be wrong and may be set: batches
 * carry it, and it never decreases within a file. A *moment* is on a clock that nobody sets: ages
 * are counted on it, and it is never stored. Both are in microseconds. */
#ifndef RB_LOG_TIMES_H
#define RB_LOG_TIMES_H

#include "mq/log/log.h"

/* It counts through a suspension, and from far enough back to hold any age. */
uint64_t rb_moment(void);
/* Whether the wall clock has gone back too far for the newest file to take another batch. */
bool rb_log_is_ahead(const struct rb_log *log);
/* The time for the batches that are written next. */
uint64_t rb_log_next_time(const struct rb_log *log);
/* No batch that has yet to be committed has a time before this. */
uint64_t rb_log_horizon(const struct rb_log *log);
/* Gives a log that has just been read its moments. It is called without the lock. */
void rb_log_find_moments(struct rb_log *log);
/* Whether retention has removed anything that was appended at or after `time`. */
bool rb_log_has_lost(const struct rb_log *log, uint64_t time);

#endif
