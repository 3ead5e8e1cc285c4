/* The bytes of a log on disk. Integers are little-endian, times are microseconds since 1970, and
 * checksums are CRC-32C. docs/disk-format.md is the full account.
 *
 *     OFFSET.log      file header | marks | batch | batch | ...
 *     batch           batch header | records | RB_BATCH_END
 *     OFFSET.index    entries, which only save time: each is checked against the batch it names
 *     OFFSET.ID.epoch nothing: its name says which opening of the log wrote from OFFSET on */
#ifndef RB_LOG_FORMAT_H
#define RB_LOG_FORMAT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "base/checksum.h"

#define RB_LOG_MAGIC "RBMQLOG\n"
/* It carries nothing, but tells a batch that was written to its end from one that was torn. */
#define RB_BATCH_END "BATCHEND"

enum {
    RB_LOG_VERSION = 1,
    RB_BATCH_END_SIZE = sizeof RB_BATCH_END - 1,
    RB_SECTOR = 512,       /* the least that a disk writes whole or not at all */
    RB_MOST_MARKS = 16384, /* of each kind */
};

/* How far the log has come with one writer. For a publisher's stream `value` is a position in it,
 * and the rest is 0. For commits it is the last batch id, and `run` is not 0. */
struct rb_mark {
    uint64_t key, value, run, attempt;
};

struct rb_file_header {
    char magic[8];
    uint32_t version;
    uint32_t checksum; /* of the fields that follow */
    uint64_t log_id, first_offset;
    uint64_t previous_time; /* of the last batch before this file, or 0 */
    uint32_t mark_count, marks_checksum;
};

enum rb_batch_flags {
    RB_BATCH_UNCOMMITTED = 1, /* it counts only once a batch without this flag follows */
};

struct rb_batch_header {
    uint32_t checksum; /* see rb_batch_checksum */
    uint32_t records_checksum;
    uint32_t size, count; /* of its records */
    uint64_t offset, time;
    uint64_t synced; /* how much of the file was on disk before this was written */
    uint32_t flags;
    uint32_t blanks;     /* rb_count_blanks of its records and its end */
    struct rb_mark mark; /* unless it is uncommitted */
};

struct rb_index_entry {
    uint64_t offset, time, position;
};

static inline uint32_t rb_file_checksum(const struct rb_file_header *header)
{
    size_t skip = offsetof(struct rb_file_header, log_id);
    return rb_checksum(0, (const char *)header + skip, sizeof *header - skip);
}

/* It covers the log's id and the batch's place, so a copy of a log in a payload passes for none. */
static inline uint32_t rb_batch_checksum(const struct rb_batch_header *header, uint64_t log_id,
                                         uint64_t position)
{
    uint64_t place[] = {log_id, position};
    size_t skip = sizeof header->checksum;
    return rb_checksum(rb_checksum(0, place, sizeof place), (const char *)header + skip,
                       sizeof *header - skip);
}

static inline bool rb_is_blank(const uint8_t *bytes, size_t size)
{
    return !size || (!bytes[0] && memcmp(bytes, bytes + 1, size - 1) == 0);
}

/* Cuts bytes that lie at `position` in a file where its sectors end, and counts the pieces that are
 * all zeros. A sector that was never written adds one. */
static inline uint32_t rb_count_blanks(const uint8_t *bytes, uint64_t size, uint64_t position)
{
    uint32_t count = 0;
    for (uint64_t at = 0, piece; at < size; at += piece) {
        piece = RB_SECTOR - (position + at) % RB_SECTOR;
        count += rb_is_blank(bytes + at, piece < size - at ? piece : size - at);
    }
    return count;
}

static inline uint64_t rb_batch_size(const struct rb_batch_header *header)
{
    return sizeof *header + header->size + RB_BATCH_END_SIZE;
}

#endif
