/* A log: records on disk, in one order. One thread, its appender, writes and syncs whatever has
 * been queued since its last sync, and applies retention. Another reads it, on errands.
 *
 * A batch is *committed*, and so acknowledged and shown to readers, once it is synced. In a log
 * that has other copies (copies.h), they must have synced it too.
 *
 * Invariant: `marks`, `synced_offset` and the list of `files` tell of what is synced. They change
 * under the lock, and only on the appender's thread, which may therefore read them without it.
 * `next_offset` and each file's `end` tell of what is committed, and change on any thread. */
#ifndef RB_LOG_H
#define RB_LOG_H

#include <pthread.h>

#include "base/mailbox.h"
#include "mq/log/append.h"
#include "mq/log/draft.h"
#include "mq/log/ids.h"
#include "mq/trie.h"

#define RB_ANY_OFFSET UINT64_MAX

/* 0 is no limit. */
struct rb_retention {
    uint64_t max_age, max_size; /* microseconds and bytes */
};

/* Bytes that several logs may hold between them. It outlives them. */
struct rb_quota {
    uint64_t used, limit;
    const char *what, *way_out, *table; /* for the fault of one that would pass it */
};

/* What a log knows of its other copies. */
struct rb_copies {
    bool exist;
    bool is_agreed;   /* Until then, even what it was opened with may not be committed. */
    uint64_t agreed;  /* every copy that counts has synced all before this offset */
    uint64_t awaited; /* `notice` is posted when that much is committed */
    uint64_t damaged; /* the first offset of a file that cannot be read, or RB_ANY_OFFSET */
    bool may_repair;  /* whoever finds damage waits for the log to be closed */
    struct rb_notice notice;
    /* A leader's. */
    struct rb_list feeds;
    bool is_quorate;
    /* A follower's. */
    struct rb_copier *copier;
};

struct rb_log {
    size_t references;
    struct rb_folder folder;
    struct rb_retention retention;
    uint64_t done_before;   /* the records before this offset may go, whatever the limits say */
    size_t pins;            /* while there are any, no file goes */
    struct rb_quota *quota; /* or NULL */
    bool is_over_quota;     /* that is why it could not write, the last time that it tried */
    struct rb_fifo files;   /* never empty */
    uint64_t next_offset, synced_offset;
    struct rb_fifo stops; /* those between the two */
    struct rb_copies copies;
    uint64_t last_time, last_moment; /* of its last batch; see times.h */
    uint64_t writing_time;           /* of the batches that are being written, or 0 */
    uint64_t size;                   /* of the batches in all its files */
    struct rb_marks marks;
    char *fault;             /* why the appender cannot write, until it can again */
    char *overgrown;         /* likewise, why retention cannot remove a file */
    struct rb_notice notice; /* one of those has come or gone */
    bool sealing, sealed, closing;
    struct rb_signal signal; /* a commit is done, or the log is sealed */

    struct rb_list appends, commits;
    struct rb_list written; /* appends that are synced, and not yet committed */
    struct rb_signal work;
    pthread_t appender;
    /* The appender's own. */
    struct rb_draft draft;
    struct rb_ids ids;
    bool rolling;
    uint64_t first_moment; /* of the newest file's first batch */
    uint64_t new_epoch;    /* until it is on disk, and then 0 */

    struct rb_list due, resting; /* errands */
    uint64_t alarm;              /* or 0: when those that rest are next woken */
    struct rb_signal reading;
    pthread_t reader;
    bool has_reader;
};

/* Appends all that some other logs, its stages, hold, and a mark: all of that, or nothing. */
struct rb_commit {
    struct rb_log **stages; /* sealed */
    size_t stage_count;
    struct rb_trie topics; /* every record must match one of these */
    uint64_t count;        /* of the records that the stages should have */
    struct rb_mark mark;

    struct rb_node node;
    bool done;
    char *failure;
};

struct rb_log_stats {
    uint64_t first_offset, next_offset, synced_offset, size;
    bool has_fault; /* rb_failure() then says how */
    bool is_over_quota;
};

/* Keeps a hold until the records are committed. Those that the log has had before are left out. */
void rb_log_append(struct rb_log *log, struct rb_source *source, struct rb_run run);
void rb_log_unref(struct rb_log *log);

static inline void rb_log_resize(struct rb_log *log, uint64_t size)
{
    if (log->quota)
        log->quota->used += size - log->size;
    log->size = size;
}

static inline struct rb_file *rb_log_file(const struct rb_log *log, size_t index)
{
    return RB_ITEMS(&log->files, struct rb_file) + index;
}

static inline size_t rb_log_file_count(const struct rb_log *log)
{
    return RB_COUNT(&log->files, struct rb_file);
}

static inline struct rb_file *rb_log_newest(const struct rb_log *log)
{
    return rb_log_file(log, rb_log_file_count(log) - 1);
}

/* The last that starts at `offset` or before, or else the oldest. */
struct rb_file *rb_log_find_file(const struct rb_log *log, uint64_t offset);

/* Retention removes whole files, so each has about this share of what a limit allows. */
enum {
    RB_FILES_PER_LIMIT = 8
};

/* The size from which a file is followed by another. */
static inline uint64_t rb_log_file_size(const struct rb_log *log)
{
    uint64_t share = log->retention.max_size / RB_FILES_PER_LIMIT, most = UINT64_C(64) << 20;
    return share && share < most ? share : most;
}

/* Between the log's own files. The first two are called without the lock. */
enum rb_status rb_log_recover(struct rb_log *log, bool create, uint64_t *cut);
void *rb_log_run_appender(void *log);
/* Makes a draft that has been synced part of the log. */
void rb_log_take_draft(struct rb_log *log);
/* Commits what it can. */
void rb_log_advance(struct rb_log *log);
/* The most bytes that are written between two syncs, but for a commit or a large record. */
static inline uint64_t rb_log_group_size(const struct rb_log *log)
{
    uint64_t file = rb_log_file_size(log), most = UINT64_C(8) << 20;
    return file < most ? file : most;
}
/* Yields. Starts a new file if that is due. */
enum rb_status rb_log_roll(struct rb_log *log);
/* Yields. Applies retention, and returns when it is next due. */
uint64_t rb_log_retain(struct rb_log *log);
/* There are new records, or fewer, or the log is closing. */
void rb_log_wake_errands(struct rb_log *log);
/* Whether a cursor that has yet to reach `offset` waits for nothing but the reading thread. */
bool rb_log_is_being_read(const struct rb_log *log, uint64_t offset);

/* Entries. These five wait for the disk. */

/* `id` is the one that it must have, or 0 for any. `*cut` is how many bytes of a torn tail it has
 * removed. */
enum rb_status rb_log_open(const char *path, bool create, uint64_t id,
                           struct rb_retention retention, struct rb_quota *quota,
                           struct rb_log **result, uint64_t *cut);
enum rb_status rb_log_commit(struct rb_log *log, struct rb_commit *commit,
                             const struct rb_bytes *patterns, size_t pattern_count);
/* Turns a start at `*time` into the offset and the time of a span. The time becomes 0 unless what
 * comes next may still be before it. The offset is RB_ANY_OFFSET if retention has removed it. */
enum rb_status rb_log_find_time(struct rb_log *log, uint64_t *time, uint64_t *offset);
/* Writes what is queued if it can, and takes no more. It then has no file open, but can be read. */
void rb_log_seal(struct rb_log *log);
/* Seals it, and stops its cursors where they are. */
void rb_log_close(struct rb_log *log);

/* Before anything is appended. The epoch goes to disk ahead of its first batch, and not now, so
 * that a log opens on a full disk. */
void rb_log_begin_epoch(struct rb_log *log, uint64_t epoch);
/* Once one of these three has returned, no file goes that it would keep. */
void rb_log_set_retention(struct rb_log *log, struct rb_retention retention);
void rb_log_set_done(struct rb_log *log, uint64_t offset);
void rb_log_pin(struct rb_log *log, bool pinned);
/* Returns a list of its files, as far as they are committed, for the caller to free. */
struct rb_file *rb_log_copy_files(struct rb_log *log, size_t *count);
struct rb_log_stats rb_log_read_stats(struct rb_log *log);
bool rb_log_find_mark(struct rb_log *log, uint64_t key, struct rb_mark *mark);
/* Drops the owner's reference to a log that is closed. */
void rb_log_destroy(struct rb_log *log);

#endif
