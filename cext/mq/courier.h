/* The way from a broker's publishers to the leader of a shard. A courier keeps each append until
 * the leader has committed it, and gives it to the next leader if that one has not. At a leader on
 * another broker an intake receives them, and its credit says what is committed. Receipts come
 * back before that credit, each after the fixed part of a WANT.
 *
 *     stream          label | records | label | records | ...
 *
 * Invariant: a stream's records reach each leader in order, from a position that is committed, so
 * the log's marks can leave out what it has. Python owns both, and parts them from a log before it
 * closes that, because a log that is closed lets go of its appends as if they were committed. */
#ifndef RB_COURIER_H
#define RB_COURIER_H

#include "buffer/input.h"
#include "buffer/writer.h"
#include "mq/log/log.h"

struct rb_label {
    uint64_t key, position, size;
};

struct rb_courier {
    struct rb_list waiting, sent; /* appends */
    uint64_t sent_size;           /* where the last of `sent` ends, for the present leader */
    uint64_t stirred_at;          /* when one was last committed, or came while it had none */
    char *fault;                  /* the leader has reached its quota; or NULL */
    bool closed;
    struct rb_task task;
    struct rb_log *log; /* if this broker leads */
    struct rb_source source;
    struct rb_writer writer; /* its `conn` is NULL unless another does */
};

struct rb_intake {
    struct rb_log *log;
    struct rb_input *input; /* NULL once it has ended */
    struct rb_ring *ring;
    uint64_t position;
    struct rb_source source;
    struct rb_task task;
    /* A run that is larger than the ring is put together in another. */
    struct rb_label label;
    struct rb_ring *large;
};

void rb_courier_append(struct rb_courier *courier, struct rb_source *source, struct rb_run run);

/* Entries. */
struct rb_courier *rb_courier_create(void);
/* These three begin again with all that is not committed. */
void rb_courier_detach(struct rb_courier *courier);
void rb_courier_attach_log(struct rb_courier *courier, struct rb_log *log);
enum rb_status rb_courier_attach(struct rb_courier *courier, struct rb_conn *conn, uint32_t bid);
/* For how long it has had appends, of which none was committed; or 0. */
uint64_t rb_courier_stalled_for(struct rb_courier *courier);
/* For one that is stalled. Appends the keys of the streams that wait, with repeats, and drops the
 * unsent records of sources that have gone, which were never acknowledged. */
void rb_courier_review(struct rb_courier *courier, struct rb_fifo *keys);
/* Its log is gone: it lets go of all that it has, and takes no more. */
void rb_courier_close(struct rb_courier *courier);
void rb_courier_destroy(struct rb_courier *courier);

enum rb_status rb_intake_create(struct rb_log *log, struct rb_conn *conn, uint32_t bid,
                                struct rb_intake **result);
void rb_intake_destroy(struct rb_intake *intake);

#endif
