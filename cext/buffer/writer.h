/* The sending end of a stream: a ring that feeds one subscription, whose bytes describe themselves
 * and so need no bookkeeping per message.
 *
 * One producer at a time claims and commits, without the core lock. Whichever thread sends next
 * seals what was committed into a range. */
#ifndef RB_WRITER_H
#define RB_WRITER_H

#include "buffer/slots.h"
#include "buffer/subscription.h"

struct rb_writer {
    struct rb_conn *conn;
    struct rb_subscription *subscription; /* NULL once it has ended */
    struct rb_ring *ring;
    _Atomic uint64_t window; /* how much of the ring the producer may fill */
    uint64_t sealed;
    struct rb_loan *unsealed; /* the first of the ring's loans that is past that */
    struct rb_slots slots;
    bool lends;          /* the receiver reads a loan where it lies */
    bool retains;        /* bytes stay until the receiver has consumed them, not only until sent */
    bool polls;          /* the receiver takes bytes in before it consumes them, and can tell */
    uint64_t taken;      /* as far as it has told */
    bool stopped;        /* nobody is to wait for room any more */
    _Atomic bool barred; /* the producer must not write: it has ended, or is feeding a one-off */
    /* Bytes too many for the ring, which are fed through it as it drains and kept until they are
     * consumed. `start` is their position. */
    struct {
        uint8_t *bytes;
        uint64_t start, size;
    } one_off;
    /* Optional. The receiver has reported, or the subscription has ended. It does not yield. */
    void (*changed)(struct rb_writer *writer);
    _Atomic uint64_t offer_at; /* the head from which a commit must be followed by an offer */
};

/* Adopts the peer's subscription to the stream `bid`. `writer` is zeroed. */
enum rb_status rb_writer_open(struct rb_writer *writer, struct rb_conn *conn, uint32_t bid,
                              uint64_t size, bool retains);
/* Queues a range of another ring behind what was committed. Not for a writer that retains. */
void rb_writer_splice(struct rb_writer *writer, struct rb_range range);
/* Ends the subscription after what was committed, and frees the ring. */
void rb_writer_finish(struct rb_writer *writer, enum rb_end_reason reason, uint64_t value);
/* Also drops the connection. */
void rb_writer_clear(struct rb_writer *writer);

/* The position in the stream after all that was committed or spliced. */
static inline uint64_t rb_writer_end(const struct rb_writer *writer)
{
    return writer->subscription->queued + rb_ring_head(writer->ring) - writer->sealed;
}

/* Needs no lock. Bytes that are too many for the window can go alone. */
static inline bool rb_writer_has_room(const struct rb_writer *writer, uint64_t size)
{
    const struct rb_ring *ring = writer->ring;
    uint64_t used = rb_ring_head(ring) - rb_ring_tail(ring);
    return (used + size <= atomic_load_explicit(&writer->window, memory_order_relaxed) ||
            (!used && size <= ring->capacity));
}

/* Needs no lock. Where to write `size` bytes, or NULL if there is no room or no subscription. */
static inline uint8_t *rb_writer_claim(struct rb_writer *writer, uint64_t size)
{
    struct rb_ring *ring = writer->ring;
    /* Acquire: whoever fed a one-off moved the head before lifting the bar. */
    if (atomic_load_explicit(&writer->barred, memory_order_acquire) ||
        !rb_writer_has_room(writer, size))
        return NULL;
    return rb_ring_at(ring, rb_ring_head(ring));
}

/* Needs no lock. Returns whether rb_writer_offer must follow. */
static inline bool rb_writer_commit(struct rb_writer *writer, uint64_t size)
{
    uint64_t head = rb_ring_head(writer->ring) + size;
    /* Sequentially consistent, against a sender that clears `offer_at` and then loads the head:
     * either it sees these bytes, or this thread sees that it has to offer them. */
    atomic_store(&writer->ring->head, head);
    return head >= atomic_load(&writer->offer_at);
}

/* Entries, for a writer that retains. */
enum rb_status rb_writer_create(struct rb_conn *conn, uint32_t bid, uint64_t size, bool polls,
                                struct rb_writer **result);
void rb_writer_offer(struct rb_writer *writer);
/* A loan for the producer to fill, at its leisure; or NULL. */
struct rb_loan *rb_writer_take_slot(struct rb_writer *writer, struct rb_slot_request request);
/* In place of a commit, after a claim of any size. The loan may be another writer's. It takes
 * the caller's reference, unless that `keeps` it. */
void rb_writer_commit_loan(struct rb_writer *writer, struct rb_loan *loan, bool keeps);
/* Grows the ring if the receiver's window has outgrown it, and returns whether it did. The
 * producer calls it. */
bool rb_writer_follow_window(struct rb_writer *writer);
/* Waits until the receiver has taken in all before `position`. */
enum rb_status rb_writer_await(struct rb_writer *writer, uint64_t position, uint64_t deadline);
/* Asks the receiver to report as soon as it has consumed all that there is. */
void rb_writer_ask(struct rb_writer *writer);
/* For more than the ring holds, it waits until a one-off can be put. */
enum rb_status rb_writer_await_room(struct rb_writer *writer, uint64_t size, uint64_t deadline);
/* Ends every wait for room. What was committed still goes out. */
void rb_writer_stop(struct rb_writer *writer);
/* Takes `bytes`, from malloc, unless it has a one-off already or has ended. The producer calls it.
 */
bool rb_writer_put_one_off(struct rb_writer *writer, uint8_t *bytes, uint64_t size);

struct rb_writer_progress {
    uint64_t consumed, taken, end;
    bool has_one_off;
    bool is_within_loan; /* `taken` is, so no message starts there */
};

struct rb_writer_progress rb_writer_read_progress(struct rb_writer *writer);

/* All that is not consumed, and all of a one-off or a loan that is consumed in part. The caller
 * frees it. */
struct rb_leftover {
    uint8_t *bytes;
    uint64_t start, size, consumed;
};

/* Ends the subscription and frees the ring. The producer calls it, once at most. */
struct rb_leftover rb_writer_close(struct rb_writer *writer);
void rb_writer_destroy(struct rb_writer *writer);

#endif
