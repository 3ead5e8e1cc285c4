/* When a log starts a new file, and when its oldest one goes. The appender's thread does both. */
#include <stdlib.h>

#include "base/clock.h"
#include "mq/log/times.h"

#define RETRY_AFTER (5 * RB_SECOND)
/* A file that is due to go stays for a cursor that keeps up, unless the rest are this much over. */
#define MOST_SPARED (UINT64_C(16) << 20)
#define SPARED_FOR (10 * RB_MILLISECOND)
/* A new file costs two syncs, which less space than this is not worth. */
#define LEAST_DONE (UINT64_C(1) << 20)
/* A wait does not count a suspension, so none for an age is longer than this. */
#define LONGEST_WAIT_US UINT64_C(60000000)

/* When the newest file is due to be followed by another. */
static uint64_t roll_moment(const struct rb_log *log)
{
    const struct rb_file *file = rb_log_newest(log);
    if (file->first_offset == log->synced_offset)
        return RB_NEVER;
    uint64_t size = file->synced - file->start;
    if (size >= rb_log_file_size(log) || rb_log_is_ahead(log) ||
        (size >= LEAST_DONE && log->done_before >= log->synced_offset))
        return 0;
    uint64_t max_age = log->retention.max_age;
    return max_age ? log->first_moment + max_age / RB_FILES_PER_LIMIT : RB_NEVER;
}

static uint64_t expiry_moment(const struct rb_log *log)
{
    const struct rb_retention *retention = &log->retention;
    if (rb_log_file_count(log) == 1 || log->pins)
        return RB_NEVER;
    const struct rb_file *second = rb_log_file(log, 1);
    if (second->first_offset > log->next_offset)
        return RB_NEVER; /* another copy may yet need it */
    if (second->first_offset <= log->done_before)
        return 0;
    /* The newest messages stay, even if they alone are over the size. */
    if (retention->max_size && log->size > retention->max_size &&
        second->first_offset < log->next_offset)
        return 0;
    return retention->max_age ? second->previous_moment + retention->max_age : RB_NEVER;
}

enum rb_status rb_log_roll(struct rb_log *log)
{
    if (!log->rolling && roll_moment(log) > rb_moment())
        return RB_OK;
    /* A try that fails may leave the new file, and then the old one must not grow past it. */
    log->rolling = true;
    struct rb_file file = {.first_offset = log->synced_offset,
                           .previous_time = log->last_time,
                           .previous_moment = log->last_moment};
    rb_unlock();
    enum rb_status status = rb_draft_cut_remains(&log->draft);
    if (!status && !(status = rb_file_create(&log->folder, &file, &log->marks)))
        rb_draft_turn(&log->draft, file);
    rb_lock();
    if (!status) {
        *RB_PUSH(&log->files, struct rb_file) = file;
        log->rolling = false;
    }
    return status;
}

/* Forgets it first, so that a cursor which misses the file finds out why. */
static enum rb_status remove_oldest(struct rb_log *log)
{
    struct rb_file file = *rb_log_file(log, 0);
    rb_fifo_drop(&log->files, sizeof file);
    rb_unlock();
    enum rb_status status = rb_file_remove(&log->folder, file.first_offset);
    rb_lock();
    if (status)
        log->files.start -= sizeof file; /* no other thread adds files, so it is still there */
    else
        rb_log_resize(log, log->size - (file.end - file.start));
    rb_log_wake_errands(log);
    if (!status != !log->overgrown)
        rb_notice_post(&log->notice);
    free(log->overgrown);
    log->overgrown = status ? rb_strdup(rb_failure()) : NULL;
    return status;
}

/* One burst can be larger than max_size, and would be gone before any reader had had its turn. */
static bool is_spared(const struct rb_log *log)
{
    const struct rb_file *oldest = rb_log_file(log, 0);
    uint64_t rest = log->size - (oldest->end - oldest->start), most = log->retention.max_size;
    return (!most || rest <= most + MOST_SPARED) &&
           rb_log_is_being_read(log, rb_log_file(log, 1)->first_offset);
}

uint64_t rb_log_retain(struct rb_log *log)
{
    bool cannot_roll = rb_log_roll(log), cannot_remove = false;
    while (!cannot_remove && expiry_moment(log) <= rb_moment()) {
        if (is_spared(log))
            return rb_now() + SPARED_FOR;
        cannot_remove = remove_oldest(log);
    }
    uint64_t next = rb_min(cannot_roll ? RB_NEVER : roll_moment(log),
                           cannot_remove ? RB_NEVER : expiry_moment(log));
    uint64_t now = rb_moment(), due = RB_NEVER;
    if (next != RB_NEVER)
        due = rb_now() + rb_min(next - rb_min(next, now), LONGEST_WAIT_US) * RB_MICROSECOND;
    return cannot_roll || cannot_remove ? rb_min(due, rb_now() + RETRY_AFTER) : due;
}

/* ---- Entries ---- */

void rb_log_set_retention(struct rb_log *log, struct rb_retention retention)
{
    rb_lock();
    log->retention = retention;
    rb_signal_wake(&log->work);
    rb_unlock();
}

void rb_log_set_done(struct rb_log *log, uint64_t offset)
{
    rb_lock();
    if (offset > log->done_before)
        rb_signal_wake(&log->work);
    log->done_before = offset;
    rb_unlock();
}

void rb_log_pin(struct rb_log *log, bool pinned)
{
    rb_lock();
    if (pinned)
        log->pins++;
    else if (!--log->pins)
        rb_signal_wake(&log->work);
    rb_unlock();
}
