/* Opening a log: only its newest file is read, and only a torn tail of that is ever cut off. */
#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "base/clock.h"
#include "mq/log/log.h"
#include "mq/log/times.h"
#include "mq/log/walk.h"

static bool has_header(const struct rb_walk *walk, const uint8_t *bytes, uint64_t at,
                       struct rb_batch_header *header)
{
    memcpy(header, bytes + at, sizeof *header);
    return header->synced && header->synced <= at &&
           header->checksum == rb_batch_checksum(header, walk->folder->log_id, at);
}

/* Whether a later batch says that the one at the walk's position was on disk. */
static bool is_vouched_for(const struct rb_walk *walk, const uint8_t *bytes)
{
    struct rb_batch_header header;
    for (uint64_t at = walk->position; at + sizeof header <= walk->file.end; at += 8)
        if (has_header(walk, bytes, at, &header) && header.synced > walk->position)
            return true;
    return false;
}

/* Whether some of the batch at the walk's position is missing, as a crash leaves it: past the last
 * byte of the file that is not zero, or in a sector that was never written. */
static bool lacks_bytes(const struct rb_walk *walk, const uint8_t *bytes)
{
    struct rb_batch_header header;
    uint64_t start = walk->position, end = walk->file.end, records = start + sizeof header;
    while (end > start && !bytes[end - 1])
        end--;
    if (end <= records)
        return true;
    if (!has_header(walk, bytes, start, &header)) {
        uint64_t next = rb_min(start - start % RB_SECTOR + RB_SECTOR, end);
        return rb_is_blank(bytes + start, next - start) ||
               (next < records && rb_is_blank(bytes + next, rb_min(RB_SECTOR, end - next)));
    }
    return rb_batch_size(&header) > end - start ||
           rb_count_blanks(bytes + records, header.size + RB_BATCH_END_SIZE, records) >
               header.blanks;
}

/* `end` and `offset` are those after the last batch that counts. */
static enum rb_status judge_fault(const struct rb_walk *walk, uint64_t end, uint64_t offset)
{
    uint8_t *bytes = mmap(NULL, walk->file.end, PROT_READ, MAP_PRIVATE, walk->fd, 0);
    if (bytes == MAP_FAILED)
        return rb_file_cannot("read", walk->folder, walk->file.first_offset);
    bool torn = lacks_bytes(walk, bytes) && !is_vouched_for(walk, bytes);
    munmap(bytes, walk->file.end);
    if (torn)
        return RB_OK;
    return rb_fail(RB_STORAGE,
                   "%s, or cut it to %" PRIu64 " bytes to give up the offsets from %" PRIu64 " on",
                   rb_failure(), end, offset);
}

/* Takes in the batches of the newest file, and moves its end to the last one that counts. */
static enum rb_status scan(struct rb_log *log, struct rb_file *file)
{
    struct rb_walk walk;
    struct rb_fifo chunk = {0};
    struct rb_stored_batch batch;
    size_t entries = 0;
    enum rb_status status = rb_walk_open(&walk, &log->folder, *file);
    uint64_t position = file->end = file->start;
    log->next_offset = file->first_offset;
    log->last_time = file->previous_time;
    while (!status && walk.position < walk.file.end && !(status = rb_walk_read(&walk, &chunk))) {
        while (rb_chunk_take(&chunk, &batch)) {
            rb_draft_index(&log->draft, &batch.header, position);
            position += rb_batch_size(&batch.header);
            if (batch.header.flags & RB_BATCH_UNCOMMITTED)
                continue;
            rb_marks_put(&log->marks, &batch.header.mark);
            log->next_offset = batch.header.offset + batch.header.count;
            log->last_time = batch.header.time;
            file->end = position;
            entries = rb_fifo_size(&log->draft.entries);
        }
    }
    log->draft.entries.end = log->draft.entries.start + entries;
    if (walk.fault)
        status = judge_fault(&walk, file->end, log->next_offset);
    rb_walk_close(&walk);
    rb_fifo_free(&chunk);
    return status;
}

static enum rb_status start_afresh(struct rb_log *log)
{
    uint64_t *id = &log->folder.log_id;
    if (!*id && getrandom(id, sizeof *id, 0) != sizeof *id)
        return rb_fail(RB_STORAGE, "cannot draw an id for %.200s: %m", log->folder.path);
    *id |= 1;
    struct rb_file *file = RB_PUSH(&log->files, struct rb_file);
    *file = (struct rb_file){0};
    return rb_file_create(&log->folder, file, &log->marks);
}

enum rb_status rb_log_recover(struct rb_log *log, bool create, uint64_t *cut)
{
    enum rb_status status = rb_files_list(&log->folder, &log->files);
    if (!status && !rb_log_file_count(log))
        status = create ? start_afresh(log)
                        : rb_fail(RB_STORAGE,
                                  "%.200s has lost all its .log files; restore them, or "
                                  "remove the folder to start the log again",
                                  log->folder.path);
    size_t count = rb_log_file_count(log);
    for (size_t i = 0; !status && i < count; i++)
        status =
            rb_file_inspect(&log->folder, rb_log_file(log, i), i == count - 1 ? &log->marks : NULL);
    if (status)
        return status;
    struct rb_file *file = rb_log_file(log, count - 1);
    uint64_t size = file->end;
    if ((status = scan(log, file)))
        return status;
    if (faccessat(AT_FDCWD, log->folder.path, W_OK, AT_EACCESS) < 0)
        return rb_file_cannot("write beside", &log->folder, file->first_offset);
    for (size_t i = 0; i < count; i++)
        log->size += rb_log_file(log, i)->end - rb_log_file(log, i)->start;
    *cut = size - file->end;
    file->synced = file->end;
    log->synced_offset = log->next_offset;
    rb_log_find_moments(log);
    rb_draft_turn(&log->draft, *file);
    /* This also syncs what a broker that was killed left in the page cache, before it is read. */
    log->draft.has_remains = true;
    if (!rb_folder_sync(&log->folder))
        return rb_file_cannot("sync", &log->folder, file->first_offset);
    return rb_draft_cut_remains(&log->draft);
}
