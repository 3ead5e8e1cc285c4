#include "mq/log/errand.h"

#include <errno.h>

#include "base/clock.h"
#include "base/thread.h"
#include "mq/log/copies.h"
#include "mq/log/walk.h"

/* Room that one large record needed is not kept while there is nothing to read. */
#define MOST_IDLE_CHUNK (4 << 20)

enum rb_status rb_log_read_file(struct rb_log *log, struct rb_file file,
                                struct rb_bookmark *bookmark, uint64_t offset, uint64_t time,
                                struct rb_fifo *chunk)
{
    const struct rb_folder *folder = &log->folder;
    struct rb_bookmark start = *bookmark;
    struct rb_walk walk;
    rb_unlock();
    enum rb_status status = rb_walk_open(&walk, folder, file);
    walk.wanted = offset;
    if (start.position && start.file == file.first_offset)
        walk.position = start.position, walk.offset = start.offset;
    else if (!status)
        rb_walk_seek(&walk, time);
    if (!status && walk.position >= file.end)
        status = rb_file_damaged(folder, file.first_offset, file.end,
                                 walk.fault = "it ends early, or the file after it is missing");
    if (!status)
        status = rb_walk_read(&walk, chunk);
    bool is_damaged = status && (walk.fault || errno == ENOENT || errno == EIO);
    rb_walk_close(&walk);
    rb_lock();
    *bookmark = (struct rb_bookmark){file.first_offset, status ? 0 : walk.position, walk.offset};
    if (is_damaged && log->copies.exist)
        rb_copies_note_damage(log, file.first_offset);
    return status;
}

enum rb_status rb_log_read_chunk(struct rb_log *log, struct rb_bookmark *bookmark, uint64_t offset,
                                 uint64_t time, struct rb_fifo *chunk)
{
    return rb_log_read_file(log, *rb_log_find_file(log, offset), bookmark, offset, time, chunk);
}

static void *run_errands(void *argument)
{
    struct rb_log *log = argument;
    struct rb_fifo chunk = {0};
    pthread_setname_np(pthread_self(), "rb-log-read");
    rb_lock();
    while (!log->closing) {
        if (log->alarm && log->alarm <= rb_now()) {
            log->alarm = 0;
            rb_log_wake_errands(log);
        }
        struct rb_node *node = rb_list_pop(&log->due);
        if (node) {
            struct rb_errand *errand = RB_CONTAINER(node, struct rb_errand, node);
            rb_list_append(&log->resting, node);
            errand->run(errand, &chunk);
        } else if (chunk.capacity > MOST_IDLE_CHUNK) {
            rb_fifo_free(&chunk);
        } else {
            rb_signal_wait(&log->reading, log->alarm ? log->alarm : RB_NEVER);
        }
        rb_tasks_run();
    }
    rb_leave(RB_OK);
    rb_fifo_free(&chunk);
    return NULL;
}

enum rb_status rb_errand_start(struct rb_log *log, struct rb_errand *errand)
{
    if (log->closing)
        return rb_fail(RB_STORAGE, "the log has been closed");
    if (!log->has_reader &&
        !(log->has_reader = rb_thread_start(&log->reader, NULL, run_errands, log)))
        return rb_fail(RB_STORAGE, "cannot start a thread to read the log: %m; check `ulimit -u`");
    log->references++;
    rb_errand_wake(log, errand);
    return RB_OK;
}

void rb_errand_wake(struct rb_log *log, struct rb_errand *errand)
{
    if (errand->node.list == &log->due)
        return;
    rb_list_remove(&errand->node);
    rb_list_append(&log->due, &errand->node);
    rb_signal_wake(&log->reading);
}

void rb_log_set_alarm(struct rb_log *log, uint64_t deadline)
{
    log->alarm = log->alarm ? rb_min(log->alarm, deadline) : deadline;
}

void rb_log_wake_errands(struct rb_log *log)
{
    for (struct rb_node *node; (node = rb_list_pop(&log->resting));)
        rb_list_append(&log->due, node);
    if (log->due.first || log->closing)
        rb_signal_wake(&log->reading);
}

static bool any_is_before(const struct rb_list *errands, uint64_t offset)
{
    RB_EACH (node, errands) {
        const struct rb_errand *errand = RB_CONTAINER(node, struct rb_errand, node);
        if (errand->is_before && errand->is_before(errand, offset))
            return true;
    }
    return false;
}

bool rb_log_is_being_read(const struct rb_log *log, uint64_t offset)
{
    return any_is_before(&log->due, offset) || any_is_before(&log->resting, offset);
}
