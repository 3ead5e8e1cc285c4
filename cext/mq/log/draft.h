/* The end of a log's newest file, where batches are added: all of a draft is kept, or none.
 * One thread uses it, without the lock. */
#ifndef RB_LOG_DRAFT_H
#define RB_LOG_DRAFT_H

#include "mq/log/file.h"
#include "mq/record.h"

/* The end of a batch up to which a log can be committed. */
struct rb_stop {
    uint64_t offset, time;
    uint64_t file, position; /* the file by its first offset */
};

struct rb_draft {
    const struct rb_folder *folder;
    struct rb_file file; /* as far as it is on disk */
    int fd, index;       /* -1 until the file is opened */
    uint64_t index_size; /* in bytes */
    uint64_t indexed;    /* the position of the last batch that has an entry */
    bool has_remains;    /* the file may have bytes past its `end` */
    uint64_t offset, time;
    uint64_t position;     /* in the file, of `buffer` */
    struct rb_fifo buffer; /* batches not yet written; the last one is open if `batch.size` is */
    struct rb_batch_header batch;
    struct rb_fifo entries, stops;
    struct rb_marks marks; /* those that it adds */
};

/* Turns to another file, and makes its index anew from `entries`. */
void rb_draft_turn(struct rb_draft *draft, struct rb_file file);
/* Closes and frees all that it has. */
void rb_draft_clear(struct rb_draft *draft);
/* Adds an entry for this batch, if the last one is far enough back. */
void rb_draft_index(struct rb_draft *draft, const struct rb_batch_header *batch, uint64_t position);

/* Sees to it that the file ends with what was synced. */
enum rb_status rb_draft_cut_remains(struct rb_draft *draft);

enum rb_status rb_draft_begin(struct rb_draft *draft, uint64_t offset, uint64_t time);
/* `position` is where the record ends in the stream `key`. */
enum rb_status rb_draft_add_record(struct rb_draft *draft, const struct rb_record *record,
                                   uint64_t key, uint64_t position);
/* Whole records, which count once `rb_draft_commit` has followed. */
enum rb_status rb_draft_add_uncommitted(struct rb_draft *draft, struct rb_bytes records,
                                        uint32_t count);
enum rb_status rb_draft_commit(struct rb_draft *draft, struct rb_mark mark);
/* Adds a batch of another copy of the log. The caller fills in the records, and then keeps it. */
uint8_t *rb_draft_open_copy(struct rb_draft *draft, const struct rb_batch_header *original);
enum rb_status rb_draft_keep_copy(struct rb_draft *draft);
/* Syncs the draft, if `status` is RB_OK and that works. Otherwise takes it back off the file. */
enum rb_status rb_draft_end(struct rb_draft *draft, enum rb_status status);

#endif
