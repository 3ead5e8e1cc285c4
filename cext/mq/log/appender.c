/* The thread that writes a log. What is queued while it syncs makes up its next group. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "mq/foreign.h"
#include "mq/log/copies.h"
#include "mq/log/gather.h"
#include "mq/log/times.h"
#include "mq/log/walk.h"

#define RETRY_AFTER (250 * RB_MILLISECOND)

/* Gives up the lock, until `end`. */
static enum rb_status begin(struct rb_log *log)
{
    log->writing_time = rb_log_next_time(log);
    rb_unlock();
    enum rb_status status = rb_draft_begin(&log->draft, log->synced_offset, log->writing_time);
    if (!status && log->new_epoch &&
        !(status = rb_file_create_epoch(&log->folder, log->synced_offset, log->new_epoch)))
        log->new_epoch = 0;
    return status;
}

static enum rb_status end(struct rb_log *log, enum rb_status status)
{
    if ((status = rb_draft_end(&log->draft, status)))
        rb_ids_take_back(&log->ids, log->synced_offset);
    rb_lock();
    log->writing_time = 0;
    return status;
}

void rb_log_take_draft(struct rb_log *log)
{
    struct rb_draft *draft = &log->draft;
    struct rb_file *file = rb_log_newest(log);
    uint64_t size = draft->file.end - file->synced;
    if (!size)
        return;
    log->last_moment = rb_moment();
    if (file->synced == file->start)
        log->first_moment = log->last_moment;
    rb_log_resize(log, log->size + size);
    file->synced = draft->file.end;
    log->synced_offset = draft->offset;
    log->last_time = draft->time;
    rb_fifo_append(&log->stops, rb_fifo_front(&draft->stops), rb_fifo_size(&draft->stops));
    struct rb_fifo marks = {0};
    rb_marks_list(&draft->marks, &marks);
    for (size_t i = 0; i < RB_COUNT(&marks, struct rb_mark); i++)
        rb_marks_put(&log->marks, RB_ITEMS(&marks, struct rb_mark) + i);
    rb_fifo_free(&marks);
    rb_log_wake_feeds(log);
    rb_log_advance(log);
}

void rb_log_advance(struct rb_log *log)
{
    uint64_t before = log->next_offset;
    uint64_t end = log->copies.exist ? rb_copies_agree(log) : log->synced_offset;
    for (const struct rb_stop *stop = rb_fifo_front(&log->stops);
         rb_fifo_size(&log->stops) && stop->offset <= end; stop = rb_fifo_front(&log->stops)) {
        rb_log_find_file(log, stop->file)->end = stop->position;
        log->next_offset = stop->offset;
        rb_fifo_drop(&log->stops, sizeof *stop);
    }
    RB_EACH (node, &log->written) {
        if (rb_append_at(node)->end > end)
            break;
        rb_append_finish(rb_append_at(node));
    }
    if (log->next_offset == before)
        return;
    rb_log_wake_errands(log);
    if (log->copies.exist && rb_log_file_count(log) > 1 &&
        before <= rb_log_file(log, 1)->first_offset)
        rb_signal_wake(&log->work); /* retention may have waited for this */
}

/* ---- Appends ---- */

/* How much of a stream the log and its draft have between them. */
static uint64_t kept_of(const struct rb_log *log, uint64_t key)
{
    const struct rb_draft *draft = &log->draft;
    const struct rb_mark *mark = rb_marks_get(&draft->marks, key);
    if (draft->batch.size && draft->batch.mark.key == key)
        mark = &draft->batch.mark;
    if (!mark)
        mark = rb_marks_get(&log->marks, key);
    return mark ? mark->value : 0;
}

/* Returns whether it had one. What is left of its headers may then lie in `space`. */
static bool drop_reply_subject(struct rb_record *record, uint8_t *space)
{
    struct rb_bytes before = record->headers;
    bool had_one = rb_take_reply_subject(record).size;
    if (rb_has_handling(before)) {
        memcpy(mempcpy(space, before.data, RB_HANDLING_SIZE), record->headers.data,
               record->headers.size);
        record->headers = (struct rb_bytes){space, RB_HANDLING_SIZE + record->headers.size};
    }
    return had_one;
}

/* For a record that may have an id, or want a receipt. Returns whether it is to be added. */
static bool judge(struct rb_log *log, struct rb_append *append, struct rb_record *record,
                  uint64_t position, bool is_resent, uint8_t *space)
{
    const struct rb_draft *draft = &log->draft;
    struct rb_receipt receipt = {append->run.key, position,
                                 .offset =
                                     draft->offset + (draft->batch.size ? draft->batch.count : 0)};
    receipt.outcome = rb_ids_judge(log, record, is_resent, &receipt.offset);
    if (rb_has_reply_subject(record) && drop_reply_subject(record, space))
        *RB_PUSH(&append->receipts, struct rb_receipt) = receipt;
    return receipt.outcome == RB_APPENDED;
}

static enum rb_status add_run(struct rb_log *log, struct rb_append *append)
{
    struct rb_run run = append->run;
    uint64_t kept = kept_of(log, run.key);
    const uint8_t *records = rb_range_bytes(run.range);
    struct rb_record record;
    uint8_t space[RB_MAX_HEADERS];
    for (uint64_t done = 0; rb_record_read(records + done, run.range.size - done, &record);) {
        uint64_t position = run.position + done;
        done += record.size;
        bool is_new = run.position + done > kept;
        if (record.headers.size)
            is_new = judge(log, append, &record, position, !is_new, space);
        if (is_new && rb_draft_add_record(&log->draft, &record, run.key, run.position + done))
            return RB_STORAGE;
    }
    return RB_OK;
}

static enum rb_status write_group(struct rb_log *log, const struct rb_list *group)
{
    enum rb_status status = begin(log);
    RB_EACH (node, group)
        if (!status)
            status = add_run(log, rb_append_at(node));
    return end(log, status);
}

static void set_fault(struct rb_log *log, const char *fault)
{
    if (!fault != !log->fault)
        rb_notice_post(&log->notice);
    free(log->fault);
    log->fault = fault ? rb_strdup(fault) : NULL;
}

/* A resent record has to wait too, since what the log has of it may not be committed. */
static void await_commit(struct rb_log *log, struct rb_list *group)
{
    for (struct rb_node *node; (node = rb_list_pop(group));) {
        rb_source_tell_fault(rb_append_at(node)->source, log, log->fault);
        rb_append_at(node)->end = log->synced_offset;
        rb_list_append(&log->written, node);
    }
    rb_log_advance(log);
}

/* Queues a group that failed again, ahead of the rest. What a source has left behind goes, all of
 * it at once: it was never acknowledged, and would keep its ring for as long as the fault lasts.
 */
static void put_back(struct rb_log *log, struct rb_list *group)
{
    for (struct rb_node *node; (node = rb_list_pop(&log->appends));)
        rb_list_append(group, node);
    for (struct rb_node *node; (node = rb_list_pop(group));) {
        struct rb_append *append = rb_append_at(node);
        rb_list_append(&log->appends, node);
        rb_fifo_clear(&append->receipts);
        if (append->source)
            rb_source_tell_fault(append->source, log, log->fault);
        else
            rb_append_finish(append);
    }
}

/* Retention frees nothing until a log is over its max_size, so the write that takes it there may
 * go past the quota too. */
static enum rb_status check_quota(const struct rb_log *log, uint64_t size)
{
    const struct rb_quota *quota = log->quota;
    bool makes_room = log->retention.max_size && log->size + size > log->retention.max_size;
    if (!quota || quota->used + (makes_room ? 0 : size) <= quota->limit)
        return RB_OK;
    return rb_fail(RB_STORAGE, "%s would take more than %" PRIu64 " bytes; %s under [%s]",
                   quota->what, quota->limit, quota->way_out, quota->table);
}

static enum rb_status serve_appends(struct rb_log *log)
{
    struct rb_list group = {0};
    uint64_t size = 0, most = rb_log_group_size(log);
    for (struct rb_node *node; size < most && (node = rb_list_pop(&log->appends));) {
        rb_list_append(&group, node);
        size += rb_append_at(node)->run.range.size;
    }
    enum rb_status status = rb_log_roll(log);
    log->is_over_quota = !status && (status = check_quota(log, size));
    if (!status)
        status = write_group(log, &group);
    set_fault(log, status ? rb_failure() : NULL);
    if (status) {
        put_back(log, &group);
    } else {
        rb_log_take_draft(log);
        await_commit(log, &group);
    }
    return status;
}

/* ---- Commits ---- */

static enum rb_status add_file(struct rb_log *log, struct rb_commit *commit,
                               const struct rb_folder *folder, struct rb_file file)
{
    struct rb_walk walk;
    struct rb_fifo chunk = {0};
    struct rb_stored_batch batch;
    enum rb_status status = rb_walk_open(&walk, folder, file);
    while (!status && walk.position < file.end) {
        status = rb_walk_read(&walk, &chunk);
        while (!status && rb_chunk_take(&chunk, &batch))
            if (!(status = rb_check_staged(batch.records, &commit->topics, UINT64_MAX)))
                status = rb_draft_add_uncommitted(&log->draft, batch.records, batch.header.count);
    }
    rb_walk_close(&walk);
    rb_fifo_free(&chunk);
    return status;
}

/* A file is never started within a commit, so recovery finds all of one in the newest file. */
static enum rb_status write_commit(struct rb_log *log, struct rb_commit *commit)
{
    struct part {
        const struct rb_folder *folder;
        struct rb_file file;
    };
    struct rb_fifo parts = {0};
    for (struct rb_log **stage = commit->stages; stage < commit->stages + commit->stage_count;
         stage++)
        for (size_t i = 0; i < rb_log_file_count(*stage); i++)
            *RB_PUSH(&parts, struct part) =
                (struct part){&(*stage)->folder, *rb_log_file(*stage, i)};
    enum rb_status status = begin(log);
    for (size_t i = 0; !status && i < RB_COUNT(&parts, struct part); i++) {
        struct part part = RB_ITEMS(&parts, struct part)[i];
        status = add_file(log, commit, part.folder, part.file);
    }
    if (!status && log->draft.offset - log->synced_offset != commit->count)
        status = rb_fail(RB_STORAGE, "%" PRIu64 " rows were staged, and the broker has %" PRIu64,
                         commit->count, log->draft.offset - log->synced_offset);
    if (!status)
        status = rb_draft_commit(&log->draft, commit->mark);
    rb_fifo_free(&parts);
    return end(log, status);
}

static void serve_commit(struct rb_log *log)
{
    struct rb_commit *commit = RB_CONTAINER(rb_list_pop(&log->commits), struct rb_commit, node);
    uint64_t size = 0;
    for (size_t i = 0; i < commit->stage_count; i++)
        size += commit->stages[i]->size;
    if (check_quota(log, size) || rb_log_roll(log) || write_commit(log, commit))
        commit->failure = rb_strdup(rb_failure());
    else
        rb_log_take_draft(log);
    commit->done = true;
    rb_signal_wake(&log->signal);
}

/* Yields. Frees the ids once none of them counts. Returns when to look again. */
static uint64_t review_ids(struct rb_log *log)
{
    uint64_t left = rb_ids_time_left(&log->ids);
    if (left)
        return left == RB_NEVER ? RB_NEVER : rb_now() + left;
    rb_unlock();
    rb_ids_free(&log->ids);
    rb_lock();
    return RB_NEVER;
}

void *rb_log_run_appender(void *argument)
{
    struct rb_log *log = argument;
    pthread_setname_np(pthread_self(), "rb-log-write");
    rb_lock();
    for (uint64_t retry_at = 0;;) {
        uint64_t due = review_ids(log);
        due = rb_min(due, rb_log_retain(log));
        bool has_commit = log->commits.first;
        if (has_commit)
            serve_commit(log);
        bool is_last_try = log->sealing;
        if (log->appends.first && (is_last_try || rb_now() >= retry_at))
            retry_at = serve_appends(log) ? rb_now() + RETRY_AFTER : 0;
        else if (!log->sealing && rb_copier_has_work(log->copies.copier))
            rb_copier_serve(log->copies.copier);
        else if (!log->sealing && !has_commit)
            rb_signal_wait(&log->work, log->appends.first ? rb_min(due, retry_at) : due);
        rb_tasks_run();
        if (is_last_try && !log->commits.first && (!log->appends.first || log->fault))
            break;
    }
    rb_copier_stop(log->copies.copier);
    rb_draft_clear(&log->draft);
    rb_ids_free(&log->ids);
    log->sealed = true;
    rb_signal_wake(&log->signal);
    /* Either the log is being deleted, or the sources have left and will send these again. */
    set_fault(log, NULL);
    await_commit(log, &log->appends);
    rb_appends_finish(&log->written);
    rb_leave(RB_OK);
    return NULL;
}
