#include "mq/log/draft.h"

#include <fcntl.h>
#include <unistd.h>

#include "mq/log/walk.h"

enum {
    BATCH_SIZE = 64 << 10, /* a batch ends with the record that takes it past this */
    INDEX_EVERY = 64 << 10,
    WRITE_SIZE = 256 << 10,
    MOST_KEPT_BUFFER = 4 << 20,
};

static void close_files(struct rb_draft *draft)
{
    if (draft->fd >= 0)
        close(draft->fd);
    if (draft->index >= 0)
        close(draft->index);
    draft->fd = draft->index = -1;
}

/* An index that cannot be written only makes a seek slower. */
static void write_entries(struct rb_draft *draft)
{
    size_t size = rb_fifo_size(&draft->entries);
    if (size && rb_write_at(draft->index, rb_fifo_front(&draft->entries), size, draft->index_size))
        draft->index_size += size;
    rb_fifo_clear(&draft->entries);
}

void rb_draft_turn(struct rb_draft *draft, struct rb_file file)
{
    close_files(draft);
    draft->file = file;
    draft->index =
        rb_file_open(draft->folder, file.first_offset, "index", O_WRONLY | O_CREAT | O_TRUNC);
    draft->index_size = 0;
    draft->indexed = file.end;
    write_entries(draft);
}

void rb_draft_clear(struct rb_draft *draft)
{
    close_files(draft);
    rb_fifo_free(&draft->buffer);
    rb_fifo_free(&draft->entries);
    rb_fifo_free(&draft->stops);
    rb_marks_free(&draft->marks);
}

void rb_draft_index(struct rb_draft *draft, const struct rb_batch_header *batch, uint64_t position)
{
    if (position < draft->indexed + INDEX_EVERY)
        return;
    draft->indexed = position;
    *RB_PUSH(&draft->entries, struct rb_index_entry) =
        (struct rb_index_entry){batch->offset, batch->time, position};
}

static enum rb_status cannot(const char *verb, const struct rb_draft *draft)
{
    return rb_file_cannot(verb, draft->folder, draft->file.first_offset);
}

enum rb_status rb_draft_cut_remains(struct rb_draft *draft)
{
    if (draft->fd < 0)
        draft->fd = rb_file_open(draft->folder, draft->file.first_offset, "log", O_WRONLY);
    if (draft->fd < 0 || (draft->has_remains && (ftruncate(draft->fd, (off_t)draft->file.end) < 0 ||
                                                 fdatasync(draft->fd) < 0)))
        return cannot("write", draft);
    draft->has_remains = false;
    return RB_OK;
}

enum rb_status rb_draft_begin(struct rb_draft *draft, uint64_t offset, uint64_t time)
{
    draft->offset = offset;
    draft->time = time;
    draft->position = draft->file.end;
    draft->batch.size = 0;
    rb_fifo_clear(&draft->buffer);
    rb_fifo_clear(&draft->stops);
    rb_marks_free(&draft->marks);
    return rb_draft_cut_remains(draft);
}

static enum rb_status write_out(struct rb_draft *draft)
{
    size_t size = rb_fifo_size(&draft->buffer);
    draft->has_remains |= size > 0;
    if (!rb_write_at(draft->fd, rb_fifo_front(&draft->buffer), size, draft->position))
        return cannot("write", draft);
    draft->position += size;
    rb_fifo_clear(&draft->buffer);
    return RB_OK;
}

static void open_batch(struct rb_draft *draft, uint32_t flags)
{
    draft->batch = (struct rb_batch_header){
        .offset = draft->offset, .time = draft->time, .synced = draft->file.end, .flags = flags};
    rb_fifo_extend(&draft->buffer, sizeof draft->batch);
}

/* Of the batch that is open. */
static uint8_t *records_of(const struct rb_draft *draft)
{
    return (uint8_t *)rb_fifo_front(&draft->buffer) + rb_fifo_size(&draft->buffer) -
           draft->batch.size;
}

/* The batch has the checksum of its records. */
static enum rb_status seal_batch(struct rb_draft *draft)
{
    struct rb_batch_header *batch = &draft->batch;
    size_t start = rb_fifo_size(&draft->buffer) - batch->size - sizeof *batch;
    rb_fifo_append(&draft->buffer, RB_BATCH_END, RB_BATCH_END_SIZE);
    uint8_t *bytes = (uint8_t *)rb_fifo_front(&draft->buffer) + start;
    batch->blanks = rb_count_blanks(bytes + sizeof *batch, batch->size + RB_BATCH_END_SIZE,
                                    draft->position + start + sizeof *batch);
    batch->checksum = rb_batch_checksum(batch, draft->folder->log_id, draft->position + start);
    memcpy(bytes, batch, sizeof *batch);
    rb_draft_index(draft, batch, draft->position + start);
    draft->offset += batch->count;
    if (!batch->flags) {
        rb_marks_put(&draft->marks, &batch->mark);
        *RB_PUSH(&draft->stops, struct rb_stop) =
            (struct rb_stop){draft->offset, batch->time, draft->file.first_offset,
                             draft->position + rb_fifo_size(&draft->buffer)};
    }
    batch->size = 0;
    if (rb_fifo_size(&draft->buffer) < WRITE_SIZE)
        return RB_OK;
    uint64_t from = draft->position;
    enum rb_status status = write_out(draft);
    /* The disk may as well start while the rest is being put together. */
    if (!status)
        sync_file_range(draft->fd, (off_t)from, (off_t)(draft->position - from),
                        SYNC_FILE_RANGE_WRITE);
    return status;
}

static enum rb_status close_batch(struct rb_draft *draft)
{
    draft->batch.records_checksum = rb_checksum(0, records_of(draft), draft->batch.size);
    return seal_batch(draft);
}

enum rb_status rb_draft_add_record(struct rb_draft *draft, const struct rb_record *record,
                                   uint64_t key, uint64_t position)
{
    struct rb_batch_header *batch = &draft->batch;
    if (batch->size && (batch->mark.key != key || batch->size >= BATCH_SIZE) && close_batch(draft))
        return RB_STORAGE;
    if (!batch->size)
        open_batch(draft, 0);
    /* Written anew, so that it is plain, and whole whatever its sender does to shared memory. */
    uint64_t size = rb_record_size(record->topic.size, record->headers.size, record->payload.size);
    rb_record_write(rb_fifo_extend(&draft->buffer, size), record->topic, record->headers,
                    record->payload);
    batch->size += (uint32_t)size;
    batch->count++;
    batch->mark.key = key;
    batch->mark.value = position;
    return RB_OK;
}

enum rb_status rb_draft_add_uncommitted(struct rb_draft *draft, struct rb_bytes records,
                                        uint32_t count)
{
    open_batch(draft, RB_BATCH_UNCOMMITTED);
    rb_fifo_append(&draft->buffer, records.data, records.size);
    draft->batch.size = (uint32_t)records.size;
    draft->batch.count = count;
    return close_batch(draft);
}

enum rb_status rb_draft_commit(struct rb_draft *draft, struct rb_mark mark)
{
    open_batch(draft, 0);
    draft->batch.mark = mark;
    return close_batch(draft);
}

uint8_t *rb_draft_open_copy(struct rb_draft *draft, const struct rb_batch_header *original)
{
    draft->batch = *original;
    draft->batch.synced = draft->file.end;
    draft->time = original->time;
    rb_fifo_extend(&draft->buffer, sizeof *original + original->size);
    return records_of(draft);
}

enum rb_status rb_draft_keep_copy(struct rb_draft *draft)
{
    const char *fault = rb_records_fault(records_of(draft), &draft->batch);
    return fault ? rb_fail(RB_LOST, "protocol error: %s", fault) : seal_batch(draft);
}

enum rb_status rb_draft_end(struct rb_draft *draft, enum rb_status status)
{
    if (!status && draft->batch.size)
        status = close_batch(draft);
    if (!status)
        status = write_out(draft);
    if (!status && draft->has_remains && fdatasync(draft->fd) < 0)
        status = cannot("sync", draft);
    if (draft->buffer.capacity > MOST_KEPT_BUFFER)
        rb_fifo_free(&draft->buffer);
    if (status) {
        /* After a failed sync the kernel may count the pages as written, so they all go. */
        char reason[RB_TEXT_MAX];
        strcpy(reason, rb_failure());
        rb_draft_cut_remains(draft);
        rb_fifo_clear(&draft->entries);
        draft->indexed = draft->file.end;
        return rb_fail(status, "%s", reason);
    }
    draft->has_remains = false;
    draft->file.end = draft->file.synced = draft->position;
    write_entries(draft);
    return RB_OK;
}
