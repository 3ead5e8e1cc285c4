#include "mq/log/walk.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"

#define CHUNK_SIZE (UINT64_C(320) << 10)

enum rb_status rb_walk_open(struct rb_walk *walk, const struct rb_folder *folder,
                            struct rb_file file)
{
    *walk = (struct rb_walk){
        .folder = folder,
        .file = file,
        .fd = rb_file_open(folder, file.first_offset, "log", O_RDONLY),
        .position = file.start,
        .offset = file.first_offset,
    };
    return walk->fd < 0 ? rb_file_cannot("open", folder, file.first_offset) : RB_OK;
}

void rb_walk_close(struct rb_walk *walk)
{
    if (walk->fd >= 0)
        close(walk->fd);
    walk->fd = -1;
}

static bool is_intact(const struct rb_walk *walk, const struct rb_batch_header *header,
                      uint64_t position)
{
    return header->checksum == rb_batch_checksum(header, walk->folder->log_id, position);
}

static bool is_true(const struct rb_walk *walk, const struct rb_index_entry *entry)
{
    struct rb_batch_header header;
    return entry->position >= walk->file.start && entry->position < walk->file.end &&
           rb_read_at(walk->fd, &header, sizeof header, entry->position) &&
           is_intact(walk, &header, entry->position) && header.offset == entry->offset &&
           header.time == entry->time;
}

void rb_walk_seek(struct rb_walk *walk, uint64_t time)
{
    struct stat facts;
    int index = rb_file_open(walk->folder, walk->file.first_offset, "index", O_RDONLY);
    if (index < 0)
        return;
    struct rb_index_entry entry, best = {0};
    uint64_t low = 0, high = fstat(index, &facts) ? 0 : (uint64_t)facts.st_size / sizeof entry;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (rb_read_at(index, &entry, sizeof entry, middle * sizeof entry) && entry.position &&
            entry.position < walk->file.end && (entry.offset <= walk->wanted || entry.time < time))
            best = entry, low = middle + 1;
        else
            high = middle;
    }
    close(index);
    if (is_true(walk, &best))
        walk->position = best.position, walk->offset = best.offset;
}

const char *rb_records_fault(const uint8_t *records, const struct rb_batch_header *header)
{
    if (rb_checksum(0, records, header->size) != header->records_checksum)
        return "the records of a batch do not match their checksum";
    struct rb_record record;
    uint64_t left = header->size, count = 0;
    for (; rb_record_read(records, left, &record) && record.kind == RB_PLAIN; count++)
        records += record.size, left -= record.size;
    return left || count != header->count ? "the records of a batch are malformed" : NULL;
}

/* The size of the batch at `bytes`, which is checked if it lies within `available`; or 0. */
static uint64_t examine(struct rb_walk *walk, const uint8_t *bytes, uint64_t available)
{
    struct rb_batch_header header;
    uint64_t left = walk->file.end - walk->position;
    if (left < sizeof header)
        walk->fault = "a batch is cut short";
    if (available < sizeof header)
        return walk->fault ? 0 : sizeof header;
    memcpy(&header, bytes, sizeof header);
    uint64_t size = rb_batch_size(&header);
    const uint8_t *records = bytes + sizeof header;
    bool is_due =
        size <= available && (!walk->wanted || header.offset + header.count > walk->wanted);
    if (!is_intact(walk, &header, walk->position))
        walk->fault = "the header of a batch does not match its checksum";
    else if (header.offset != walk->offset || header.flags > RB_BATCH_UNCOMMITTED)
        walk->fault = "a batch is out of place";
    else if (size > left)
        walk->fault = "a batch is cut short";
    else if (is_due)
        walk->fault = rb_records_fault(records, &header);
    if (walk->fault)
        return 0;
    if (size <= available)
        walk->position += size, walk->offset += header.count;
    return size;
}

enum rb_status rb_walk_read(struct rb_walk *walk, struct rb_fifo *chunk)
{
    uint64_t size = rb_min(CHUNK_SIZE, walk->file.end - walk->position), good = 0;
    while (!good) {
        /* Room that one large record needed is not kept. */
        if (chunk->capacity > 4 * rb_max(size, CHUNK_SIZE))
            rb_fifo_free(chunk);
        rb_fifo_clear(chunk);
        const uint8_t *bytes = rb_fifo_extend(chunk, size);
        bool whole = rb_read_at(walk->fd, (void *)bytes, size, walk->position);
        rb_fifo_clear(chunk);
        if (!whole && errno != ENODATA)
            return rb_file_cannot("read", walk->folder, walk->file.first_offset);
        walk->fault = whole ? NULL : "it has become shorter";
        uint64_t next = 0;
        while (whole && good < size && (next = examine(walk, bytes + good, size - good)) &&
               next <= size - good)
            good += next;
        if (!good && walk->fault)
            return rb_file_damaged(walk->folder, walk->file.first_offset, walk->position,
                                   walk->fault);
        size = next;
    }
    /* What is good before a fault is handed out first. */
    walk->fault = NULL;
    rb_fifo_extend(chunk, good);
    return RB_OK;
}
