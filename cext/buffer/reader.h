/* The receiving end of a stream. One consumer at a time reads the ring and consumes from it,
 * without the core lock. The functions are entries. */
#ifndef RB_READER_H
#define RB_READER_H

#include "buffer/input.h"

/* What a reader's notice tells of, each with those before it. */
enum rb_alertness {
    RB_ON_SKIPS,
    RB_ON_REQUESTS, /* the sender has asked for credit */
    RB_ON_ARRIVALS,
    RB_NUDGING, /* and an arrival ends the waits of the connection's other readers */
};

struct rb_reader {
    struct rb_conn *conn;
    struct rb_input *input; /* NULL once it has ended */
    struct rb_ring *ring;   /* NULL once it is closed */
    bool borrows, shrinks;
    enum rb_status ending;
    char *reason;
    uint64_t skipped;
    _Atomic uint64_t skipped_at; /* as its input's */
    uint64_t asked;
    enum rb_alertness alertness;
    struct rb_notice notice;
};

enum rb_status rb_reader_create(struct rb_conn *conn, uint32_t bid, struct rb_input_terms terms,
                                enum rb_alertness alertness, struct rb_reader **result);
/* Waits until the head is past `position`, or the connection has had more `nudges`. */
enum rb_status rb_reader_await(struct rb_reader *reader, uint64_t position, uint64_t nudges,
                               uint64_t deadline);
/* How many messages the sender has left out, and in `*ending` why the stream has ended, if it has.
 */
uint64_t rb_reader_read_skipped(struct rb_reader *reader, enum rb_status *ending);
/* The loan of `size` bytes at `position`, or NULL. The consumer is done with those before. With
 * `keeps` it gets a reference; otherwise the loan lasts until it is consumed. */
struct rb_loan *rb_reader_find_loan(struct rb_reader *reader, uint64_t position, uint64_t size,
                                    bool keeps);
/* Lets go of the loans before `position` now, since the next report may be long in coming. */
void rb_reader_pass_loans(struct rb_reader *reader, uint64_t position);
/* As rb_ring_copy. */
void rb_reader_copy(struct rb_reader *reader, uint8_t *to, uint64_t start, uint64_t end);
/* As rb_input_need. */
void rb_reader_need(struct rb_reader *reader, uint64_t bytes);
void rb_reader_report(struct rb_reader *reader);
/* Sends WANT, unless the stream has ended. */
void rb_reader_want(struct rb_reader *reader, uint64_t received, uint8_t flags, const void *body,
                    uint16_t size);
void rb_reader_finish_sending(struct rb_reader *reader);
void rb_reader_close(struct rb_reader *reader);
void rb_reader_destroy(struct rb_reader *reader);

static inline void rb_reader_consume(struct rb_reader *reader, uint64_t position)
{
    /* Sequentially consistent, against a request for credit: see on_ask in input.c. */
    atomic_store(&reader->ring->released, position);
    if (position >= atomic_load(&reader->ring->watermark))
        rb_reader_report(reader);
}

#endif
