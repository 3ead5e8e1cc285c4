/* Reads the batches of one file in order, a chunk of them at a time, and checks each.
 * One thread uses a walk, and reads without the lock. */
#ifndef RB_LOG_WALK_H
#define RB_LOG_WALK_H

#include "mq/log/file.h"
#include "mq/record.h"

struct rb_walk {
    const struct rb_folder *folder;
    struct rb_file file;
    int fd;
    uint64_t position, offset; /* of the next batch */
    uint64_t wanted;           /* the records of batches before this offset are not checked */
    const char *fault;         /* what is wrong with the next batch, if that stopped it */
};

/* Its records are whole, and as many as the header says. */
struct rb_stored_batch {
    struct rb_batch_header header;
    struct rb_bytes records;
};

/* What is wrong with the records of a batch, or NULL. */
const char *rb_records_fault(const uint8_t *records, const struct rb_batch_header *header);

/* Starts at the file's first batch. */
enum rb_status rb_walk_open(struct rb_walk *walk, const struct rb_folder *folder,
                            struct rb_file file);
void rb_walk_close(struct rb_walk *walk);
/* Skips by the index to near the first batch that has `wanted` and is not before `time`. */
void rb_walk_seek(struct rb_walk *walk, uint64_t time);
/* Sets `chunk` to one batch or more, and moves past them. The walk is not at the file's end. */
enum rb_status rb_walk_read(struct rb_walk *walk, struct rb_fifo *chunk);

static inline bool rb_chunk_take(struct rb_fifo *chunk, struct rb_stored_batch *batch)
{
    if (!rb_fifo_size(chunk))
        return false;
    const uint8_t *bytes = rb_fifo_front(chunk);
    memcpy(&batch->header, bytes, sizeof batch->header);
    batch->records = (struct rb_bytes){bytes + sizeof batch->header, batch->header.size};
    rb_fifo_drop(chunk, rb_batch_size(&batch->header));
    return true;
}

#endif
