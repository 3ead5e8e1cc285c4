/* Copies a batch out of its stages into a new log, and checks it on the way. The same stages give
 * the same records in the same order, so a second broker can send them as the same stream. */
#ifndef RB_LOG_GATHER_H
#define RB_LOG_GATHER_H

#include "mq/log/log.h"

struct rb_gathering {
    struct rb_log **logs; /* retention spares the offsets that are read */
    size_t log_count;
    uint64_t from, until; /* the offsets that are read, in each of the logs */
    const uint64_t *keys; /* of the streams that are wanted, or NULL for all that is read */
    size_t key_count;
    const struct rb_bytes *patterns; /* every record must match one of these */
    size_t pattern_count;
    uint64_t count, max_payload;
    struct rb_mark mark;
};

/* Whether whole records may be committed to a log that keeps `topics`. It needs no lock. */
enum rb_status rb_check_staged(struct rb_bytes records, struct rb_trie *topics,
                               uint64_t max_payload);

/* An entry, which waits for the disk. Makes a log with the records and the mark in the empty folder
 * `path`, and syncs it. After a failure the folder is for the caller to remove. */
enum rb_status rb_gather(const char *path, const struct rb_gathering *gathering);

#endif
