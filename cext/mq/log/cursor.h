/* A place in a log, from which the log's reading thread copies records into a ring for as long as
 * that has room. It holds no file open and no write back, so it slows no publisher. */
#ifndef RB_LOG_CURSOR_H
#define RB_LOG_CURSOR_H

#include "mq/log/errand.h"
#include "mq/trial.h"

/* As the time in an RB_PLACE note: what came before this note is to be thrown away. */
#define RB_REWOUND UINT64_MAX

struct rb_span {
    uint64_t offset; /* the first one, or RB_ANY_OFFSET for the oldest */
    uint64_t time;   /* records are left out up to the first that is not before this */
    uint64_t until;  /* the offset at which it ends, or RB_ANY_OFFSET */
    bool reads_on;   /* what retention has removed is a gap, and not a fault */
    uint64_t sent;   /* its reader has been sent nothing from this offset on, not even as a gap */
    uint64_t until_time; /* or 0: it ends at the first record that is not before this, or when that
                            time has come and there is none */
};

/* Offsets that a cursor has passed without sending any. */
struct rb_skip {
    uint64_t from, to;
};

/* The owner's. None yields. */
struct rb_cursor_ops {
    /* Optional. With it, notes go between the records, and say their offsets and how it ends. */
    enum rb_finding (*wants)(void *owner, const struct rb_record *record, uint64_t offset);
    /* These two come with `wants`. The first is when that is worth asking, or 0 for now. */
    uint64_t (*due)(void *owner);
    /* The ring has part of a record whose rest cannot be read, for rb_failure(). */
    void (*broken)(void *owner);
    /* Optional. While it is true the cursor stays where it is, until it is woken. */
    bool (*is_paused)(void *owner);
    /* The ring's head has moved. With `last`, nothing more will come. */
    void (*wrote)(void *owner, bool last);
};

struct rb_cursor {
    struct rb_errand errand;
    struct rb_log *log;
    struct rb_span span; /* what is left of it */
    struct rb_ring *ring;
    /* What the ring has had no room for. A long run is left in the file, and comes `after` so many
     * bytes of the overflow. */
    struct {
        int fd;
        uint64_t position, size, after;
    } stored;
    struct rb_fifo overflow;
    uint64_t charged;     /* for that, to the ring's account */
    uint64_t told;        /* the offset that the ring's reader takes to be the next */
    struct rb_fifo skips; /* those before `span.sent` that reach from one file into another */
    const struct rb_cursor_ops *ops; /* NULL once its owner has let go */
    void *owner;
    bool reading, over;
    bool is_at_end; /* it is over because it has reached `until`, which a rewind undoes */
    bool is_stale;  /* it was rewound while it was reading */
    struct rb_bookmark bookmark;
};

/* RB_OK, or why no cursor can start on `span`. */
enum rb_status rb_span_check(const struct rb_log *log, struct rb_span span);
/* Becomes the ring's only producer, and takes over its `freed`. */
enum rb_status rb_cursor_create(struct rb_log *log, struct rb_span span, struct rb_ring *ring,
                                const struct rb_cursor_ops *ops, void *owner,
                                struct rb_cursor **result);
/* Says so in a note, and goes on with `span`. If that cannot be read, a later note says why. */
void rb_cursor_rewind(struct rb_cursor *cursor, struct rb_span span);
void rb_cursor_wake(struct rb_cursor *cursor);
/* How far a reader that has dealt with all before `offset` has nothing else to deal with. */
uint64_t rb_cursor_follow(const struct rb_cursor *cursor, uint64_t offset);
/* Ends it, after what it has read, with this as the reason. */
void rb_cursor_fail(struct rb_cursor *cursor, const char *reason);
void rb_cursor_destroy(struct rb_cursor *cursor);

#endif
