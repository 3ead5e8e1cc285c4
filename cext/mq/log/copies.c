/* How far the copies of a log agree, and what is wrong with this one. */
#include "mq/log/copies.h"

#include <inttypes.h>

#include "base/clock.h"
#include "mq/log/walk.h"

static void count_followers(struct rb_log *log)
{
    struct rb_copies *copies = &log->copies;
    uint64_t least = log->synced_offset;
    RB_EACH (node, &copies->feeds) {
        const struct rb_log_feed *feed = RB_CONTAINER(node, struct rb_log_feed, in_log);
        if (feed->counts && !feed->has_told)
            return;
        least = feed->counts ? rb_min(least, feed->synced) : least;
    }
    if (copies->is_agreed && least <= copies->agreed)
        return;
    copies->is_agreed = true;
    copies->agreed = least;
    rb_log_wake_feeds(log);
}

uint64_t rb_copies_agree(struct rb_log *log)
{
    struct rb_copies *copies = &log->copies;
    if (copies->is_quorate)
        count_followers(log);
    uint64_t end = rb_min(copies->agreed, log->synced_offset);
    if (copies->is_agreed && end >= copies->awaited) {
        copies->awaited = RB_ANY_OFFSET;
        rb_notice_post(&copies->notice);
    }
    return end;
}

void rb_copies_note_damage(struct rb_log *log, uint64_t file)
{
    if (file < rb_log_file(log, 0)->first_offset)
        return; /* retention has just taken it */
    char reason[RB_TEXT_MAX];
    strcpy(reason, rb_failure());
    log->copies.damaged = rb_min(log->copies.damaged, file);
    rb_notice_post(&log->copies.notice);
    while (log->copies.may_repair && !log->closing)
        rb_signal_wait(&log->signal, RB_NEVER);
    rb_fail(RB_STORAGE, "%s", reason);
}

/* ---- Entries ---- */

void rb_log_share(struct rb_log *log)
{
    rb_lock();
    log->copies.exist = log->copies.may_repair = true;
    log->copies.awaited = log->copies.damaged = RB_ANY_OFFSET;
    rb_unlock();
}

void rb_log_set_quorate(struct rb_log *log, bool is_quorate)
{
    rb_lock();
    log->copies.is_quorate = is_quorate;
    rb_log_advance(log);
    rb_leave(RB_OK);
}

void rb_log_await_commit(struct rb_log *log, uint64_t offset)
{
    rb_lock();
    log->copies.awaited = offset;
    rb_log_advance(log);
    rb_leave(RB_OK);
}

void rb_log_bear_damage(struct rb_log *log)
{
    rb_lock();
    log->copies.may_repair = false;
    rb_signal_wake(&log->signal);
    rb_unlock();
}

struct rb_copies_stats rb_log_read_copies(struct rb_log *log)
{
    rb_lock();
    const struct rb_copies *copies = &log->copies;
    const char *failure = rb_copier_failure(copies->copier);
    struct rb_copies_stats stats = {copies->is_agreed ? rb_min(copies->agreed, log->synced_offset)
                                                      : RB_ANY_OFFSET,
                                    copies->damaged, failure};
    if (failure)
        rb_fail(RB_STORAGE, "%s", failure);
    rb_unlock();
    return stats;
}

struct rb_bookmark rb_log_oldest_file(struct rb_log *log)
{
    rb_lock();
    struct rb_file file = *rb_log_file(log, 0);
    rb_unlock();
    return (struct rb_bookmark){file.first_offset, file.start, file.first_offset};
}

enum rb_status rb_log_locate(struct rb_log *log, uint64_t offset, struct rb_bookmark *place)
{
    struct rb_fifo chunk = {0};
    struct rb_stored_batch batch;
    struct rb_walk walk;
    rb_lock();
    struct rb_file file = *rb_log_find_file(log, offset);
    rb_unlock();
    enum rb_status status = rb_walk_open(&walk, &log->folder, file);
    walk.wanted = offset;
    if (!status)
        rb_walk_seek(&walk, 0);
    *place = (struct rb_bookmark){file.first_offset, walk.position, walk.offset};
    /* A batch without records ends the commit before it. */
    while (!status && place->position < file.end) {
        if (!rb_chunk_take(&chunk, &batch)) {
            status = rb_walk_read(&walk, &chunk);
        } else if (batch.header.offset + batch.header.count <= offset) {
            place->position += rb_batch_size(&batch.header);
            place->offset += batch.header.count;
        } else {
            break;
        }
    }
    rb_walk_close(&walk);
    rb_fifo_free(&chunk);
    if (!status && place->offset != offset)
        return rb_fail(RB_STORAGE, "no batch in %.200s starts at offset %" PRIu64, log->folder.path,
                       offset);
    return status;
}

enum rb_status rb_log_scrub(struct rb_log *log, struct rb_bookmark *place, uint64_t *size)
{
    struct rb_fifo chunk = {0};
    rb_lock();
    uint64_t offset = rb_max(place->offset, rb_log_file(log, 0)->first_offset);
    enum rb_status status = offset >= log->next_offset || log->closing
                                ? RB_AGAIN
                                : rb_log_read_chunk(log, place, offset, 0, &chunk);
    rb_leave(status);
    *size = rb_fifo_size(&chunk);
    rb_fifo_free(&chunk);
    return status;
}
