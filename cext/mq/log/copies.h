/* A log that has other copies. A leader has a feed for each follower, which is one more errand of
 * its reading thread. A follower has a copier, which its appender's thread serves.
 *
 *     feed            batch header | records | RB_BATCH_END, or a header alone with RB_FEED_NEWS
 *     the other way   WANT frames, whose value is the offset up to which the follower has synced
 *
 * A header's checksum is as if it lay at position 0. Each copy cuts its files where it likes.
 * Invariant: a feed sends only what the leader has synced, so a follower's log is a prefix of its
 * leader's. A log leads or follows once: another role takes a new opening. */
#ifndef RB_LOG_COPIES_H
#define RB_LOG_COPIES_H

#include "buffer/input.h"
#include "buffer/writer.h"
#include "mq/log/errand.h"

/* In a header's `flags`. Then `offset` is the commit point, `time` the leader's horizon there, and
 * `synced` the oldest offset that the leader keeps. */
#define RB_FEED_NEWS 2

struct rb_log_feed {
    struct rb_errand errand;
    struct rb_log *log;
    struct rb_node in_log;
    bool counts;     /* nothing is committed that this follower lacks */
    bool has_told;   /* `synced` is known */
    uint64_t synced; /* by the follower */
    uint64_t bytes;

    struct rb_writer writer; /* its `conn` is NULL if the follower has not come */
    uint64_t offset;         /* the next to send */
    bool has_begun;
    bool is_in_commit; /* the last batch that it sent does not count without the next */
    struct rb_bookmark bookmark;
    struct rb_fifo unsent;
    struct rb_batch_header news; /* as last told */
    uint64_t news_due;
    bool is_busy, is_destroyed;
};

struct rb_log_feed_stats {
    uint64_t synced, bytes;
};

struct rb_copies_stats {
    uint64_t committed, damaged; /* each RB_ANY_OFFSET if there is none */
    bool has_failed;             /* its copier has, and rb_failure() says why */
};

/* ---- Between the log's own files. A copier may be NULL. ---- */

/* The offset before which all is committed, or 0 if that is not known. */
uint64_t rb_copies_agree(struct rb_log *log);
/* Yields. It waits for the control plane, so that no reader is told of what a copy can mend. */
void rb_copies_note_damage(struct rb_log *log, uint64_t file);
void rb_log_wake_feeds(struct rb_log *log);
bool rb_copier_has_work(const struct rb_copier *copier);
/* Yields. Writes and syncs one group. */
void rb_copier_serve(struct rb_copier *copier);
uint64_t rb_copier_horizon(const struct rb_copier *copier);
const char *rb_copier_failure(const struct rb_copier *copier);
void rb_copier_stop(struct rb_copier *copier);
void rb_copier_free(struct rb_copier *copier);

/* ---- Entries ---- */

/* Before anything is appended. From now on, nothing is committed until the copies agree. */
void rb_log_share(struct rb_log *log);
/* Whether it has enough feeds that count for anything more to be committed. */
void rb_log_set_quorate(struct rb_log *log, bool is_quorate);
/* Has the copies' notice posted once all before `offset` is committed. */
void rb_log_await_commit(struct rb_log *log, uint64_t offset);
/* No other copy can take its place, so those who find damage are to be told. */
void rb_log_bear_damage(struct rb_log *log);
struct rb_copies_stats rb_log_read_copies(struct rb_log *log);
/* Where its first batch lies, or would. */
struct rb_bookmark rb_log_oldest_file(struct rb_log *log);
/* Subscribes to the leader's stream `bid`, which starts where this log ends. */
enum rb_status rb_log_follow(struct rb_log *log, struct rb_conn *conn, uint32_t bid);
/* These two wait for the disk. Where the batches from `offset` on lie, in a log that has some. */
enum rb_status rb_log_locate(struct rb_log *log, uint64_t offset, struct rb_bookmark *place);
/* Checks a chunk from `place->offset` on, and moves `place` past it. RB_AGAIN at the end. */
enum rb_status rb_log_scrub(struct rb_log *log, struct rb_bookmark *place, uint64_t *size);

/* Without a connection, it stands for a follower that has yet to come. */
enum rb_status rb_log_feed_create(struct rb_log *log, struct rb_conn *conn, uint32_t bid,
                                  uint64_t offset, bool counts, struct rb_log_feed **result);
void rb_log_feed_set_counts(struct rb_log_feed *feed, bool counts);
struct rb_log_feed_stats rb_log_feed_read_stats(struct rb_log_feed *feed);
void rb_log_feed_destroy(struct rb_log_feed *feed);

#endif
