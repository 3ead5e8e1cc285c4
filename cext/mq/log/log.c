/* A log's life, and how work reaches its appender. */
#include "mq/log/log.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/thread.h"
#include "mq/log/copies.h"

void rb_log_unref(struct rb_log *log)
{
    if (--log->references)
        return;
    rb_marks_free(&log->marks);
    rb_fifo_free(&log->files);
    rb_fifo_free(&log->stops);
    rb_copier_free(log->copies.copier);
    free(log->folder.path);
    free(log->fault);
    free(log->overgrown);
    free(log);
}

enum rb_status rb_log_open(const char *path, bool create, uint64_t id,
                           struct rb_retention retention, struct rb_quota *quota,
                           struct rb_log **result, uint64_t *cut)
{
    struct rb_log *log = rb_alloc(sizeof *log);
    log->references = 1;
    log->retention = retention;
    log->draft = (struct rb_draft){.folder = &log->folder, .fd = -1, .index = -1};
    log->folder = (struct rb_folder){rb_strdup(path), id};
    enum rb_status status = rb_log_recover(log, create, cut);
    rb_lock();
    if (!status && !rb_thread_start(&log->appender, NULL, rb_log_run_appender, log))
        status =
            rb_fail(RB_STORAGE, "cannot start a thread for %.200s: %m; check `ulimit -u`", path);
    if (status) {
        rb_draft_clear(&log->draft);
        rb_log_unref(log);
        return rb_leave(status);
    }
    if ((log->quota = quota))
        quota->used += log->size;
    *result = log;
    return rb_leave(RB_OK);
}

struct rb_file *rb_log_find_file(const struct rb_log *log, uint64_t offset)
{
    size_t low = 0, high = rb_log_file_count(log);
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(rb_log_file(log, middle)->first_offset <= offset ? &low : &high) = middle;
    }
    return rb_log_file(log, low);
}

void rb_log_append(struct rb_log *log, struct rb_source *source, struct rb_run run)
{
    if (log->sealed)
        return;
    rb_appends_add(&log->appends, source, run);
    rb_signal_wake(&log->work);
}

enum rb_status rb_log_commit(struct rb_log *log, struct rb_commit *commit,
                             const struct rb_bytes *patterns, size_t pattern_count)
{
    struct rb_node *members = rb_alloc((pattern_count + 1) * sizeof *members);
    for (size_t i = 0; i < pattern_count; i++)
        rb_trie_add(&commit->topics, patterns[i], &members[i]);
    rb_lock();
    enum rb_status status = log->sealing ? rb_fail(RB_STORAGE, "the log has been closed") : RB_OK;
    if (!status) {
        rb_list_append(&log->commits, &commit->node);
        rb_signal_wake(&log->work);
        while (!commit->done)
            rb_signal_wait(&log->signal, RB_NEVER);
        if (commit->failure)
            status = rb_fail(RB_STORAGE, "%s", commit->failure);
    }
    rb_leave(status);
    for (size_t i = 0; i < pattern_count; i++)
        rb_trie_remove(&commit->topics, &members[i]);
    free(members);
    free(commit->failure);
    return status;
}

void rb_log_seal(struct rb_log *log)
{
    rb_lock();
    bool is_first = !log->sealing;
    log->sealing = true;
    rb_signal_wake(&log->work);
    while (!log->sealed)
        rb_signal_wait(&log->signal, RB_NEVER);
    rb_unlock();
    if (is_first)
        pthread_join(log->appender, NULL);
}

void rb_log_close(struct rb_log *log)
{
    rb_log_seal(log);
    rb_lock();
    bool has_reader = log->has_reader;
    log->closing = true;
    log->has_reader = false;
    rb_log_wake_errands(log);
    if (log->quota)
        log->quota->used -= log->size;
    log->quota = NULL;
    rb_notice_unbind(&log->notice);
    rb_notice_unbind(&log->copies.notice);
    rb_signal_wake(&log->signal);
    rb_unlock();
    if (has_reader)
        pthread_join(log->reader, NULL);
}

void rb_log_begin_epoch(struct rb_log *log, uint64_t epoch)
{
    rb_lock();
    log->new_epoch = epoch;
    rb_unlock();
}

struct rb_file *rb_log_copy_files(struct rb_log *log, size_t *count)
{
    rb_lock();
    size_t size = rb_fifo_size(&log->files);
    struct rb_file *files = memcpy(rb_alloc(size), rb_fifo_front(&log->files), size);
    *count = (size_t)(rb_log_find_file(log, log->next_offset) - rb_log_file(log, 0)) + 1;
    rb_unlock();
    return files;
}

struct rb_log_stats rb_log_read_stats(struct rb_log *log)
{
    rb_lock();
    const char *fault = log->fault ? log->fault : log->overgrown;
    struct rb_log_stats stats = {
        rb_log_file(log, 0)->first_offset, log->next_offset, log->synced_offset, log->size, fault,
        log->fault && log->is_over_quota};
    if (fault)
        rb_fail(RB_STORAGE, "%s", fault);
    rb_unlock();
    return stats;
}

bool rb_log_find_mark(struct rb_log *log, uint64_t key, struct rb_mark *mark)
{
    rb_lock();
    const struct rb_mark *found = rb_marks_get(&log->marks, key);
    if (found)
        *mark = *found;
    rb_unlock();
    return found;
}

void rb_log_destroy(struct rb_log *log)
{
    rb_lock();
    rb_log_unref(log);
    rb_unlock();
}
