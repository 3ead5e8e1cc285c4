#include "mq/log/times.h"

#include "base/clock.h"
#include "mq/log/copies.h"
#include "mq/log/walk.h"

/* A clock that is set back by less is only being kept right, and times wait for it. */
#define TOLERANCE UINT64_C(1000000)
#define BOOT_MOMENT (UINT64_C(1) << 62)

uint64_t rb_moment(void)
{
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return BOOT_MOMENT +
           ((uint64_t)now.tv_sec * RB_SECOND + (uint64_t)now.tv_nsec) / RB_MICROSECOND;
}

bool rb_log_is_ahead(const struct rb_log *log)
{
    /* A follower's times are its leader's. */
    return !log->copies.copier && log->last_time > rb_wall_time() + TOLERANCE;
}

uint64_t rb_log_next_time(const struct rb_log *log)
{
    const struct rb_file *file = rb_log_newest(log);
    if (file->synced == file->start && rb_log_is_ahead(log))
        return rb_wall_time();
    return rb_max(rb_wall_time(), log->last_time);
}

uint64_t rb_log_horizon(const struct rb_log *log)
{
    if (rb_fifo_size(&log->stops))
        return RB_ITEMS(&log->stops, struct rb_stop)->time;
    if (log->copies.copier)
        return rb_copier_horizon(log->copies.copier);
    return log->writing_time ? log->writing_time : rb_wall_time();
}

/* The first batch of the file that is not before `time`. If there is none, its time is RB_NEVER. */
static enum rb_status find_batch(const struct rb_folder *folder, struct rb_file file, uint64_t time,
                                 struct rb_batch_header *found)
{
    struct rb_walk walk;
    struct rb_fifo chunk = {0};
    struct rb_stored_batch batch;
    enum rb_status status = rb_walk_open(&walk, folder, file);
    if (!status)
        rb_walk_seek(&walk, time);
    found->time = RB_NEVER;
    while (!status && found->time == RB_NEVER) {
        if (rb_chunk_take(&chunk, &batch)) {
            if (batch.header.time >= time)
                *found = batch.header;
        } else if (walk.position < file.end) {
            status = rb_walk_read(&walk, &chunk);
        } else {
            found->offset = walk.offset;
            break;
        }
    }
    rb_walk_close(&walk);
    rb_fifo_free(&chunk);
    return status;
}

/* A time that has yet to come was wrong, and all that is known of it is that it is not `later`. */
static uint64_t moment_of(uint64_t time, uint64_t later)
{
    uint64_t now = rb_wall_time();
    return time <= now ? rb_moment() - (now - time) : later;
}

void rb_log_find_moments(struct rb_log *log)
{
    uint64_t later = log->last_moment = moment_of(log->last_time, rb_moment());
    for (size_t i = rb_log_file_count(log); i--;) {
        struct rb_file *file = rb_log_file(log, i);
        bool is_newest = i == rb_log_file_count(log) - 1;
        struct rb_batch_header first;
        if ((is_newest || file->previous_time > rb_wall_time()) &&
            !find_batch(&log->folder, *file, 0, &first))
            later = moment_of(first.time, later);
        if (is_newest)
            log->first_moment = later;
        later = file->previous_moment = moment_of(file->previous_time, later);
    }
}

/* Whether a batch with that time and moment was appended before `start`. A time that has yet to
 * come was wrong, unless `start` has too: then it may be this clock that is behind. */
static bool is_before(uint64_t time, uint64_t moment, uint64_t start)
{
    uint64_t now = rb_wall_time();
    if (time <= now + TOLERANCE || start > now + TOLERANCE)
        return time < start;
    return now < start + (rb_moment() - moment);
}

bool rb_log_has_lost(const struct rb_log *log, uint64_t time)
{
    const struct rb_file *oldest = rb_log_file(log, 0);
    return oldest->first_offset && !is_before(oldest->previous_time, oldest->previous_moment, time);
}

static bool ends_before(const struct rb_log *log, size_t index, uint64_t time)
{
    if (index == rb_log_file_count(log) - 1)
        return is_before(log->last_time, log->last_moment, time);
    const struct rb_file *next = rb_log_file(log, index + 1);
    return is_before(next->previous_time, next->previous_moment, time);
}

enum rb_status rb_log_find_time(struct rb_log *log, uint64_t *time, uint64_t *offset)
{
    rb_lock();
    *offset = RB_ANY_OFFSET;
    if (rb_log_has_lost(log, *time))
        return rb_leave(RB_OK);
    size_t index = 0, count = rb_log_file_count(log);
    while (index < count && ends_before(log, index, *time))
        index++;
    if (index == count || rb_log_file(log, index)->first_offset > log->next_offset) {
        *offset = log->next_offset;
        if (*time <= rb_log_horizon(log))
            *time = 0;
        return rb_leave(RB_OK);
    }
    struct rb_file file = *rb_log_file(log, index);
    struct rb_batch_header batch;
    rb_unlock();
    enum rb_status status = find_batch(&log->folder, file, *time, &batch);
    rb_lock();
    if (file.first_offset < rb_log_file(log, 0)->first_offset)
        return rb_leave(RB_OK);
    if (!status)
        *offset = batch.offset;
    /* Unless the batch is one that has yet to be committed, perhaps after some earlier ones. */
    if (!status && (batch.time != RB_NEVER || file.end == file.synced))
        *time = 0;
    return rb_leave(status);
}
