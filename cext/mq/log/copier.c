/* A follower's side of a feed: its appender's thread checks the batches, and writes them. */
#include <stdlib.h>

#include "base/clock.h"
#include "mq/log/copies.h"

#define RING_SIZE (4 << 20)
/* Above any max_message_size. */
#define LARGEST_BATCH (UINT32_C(2) << 30)

struct rb_copier {
    struct rb_log *log;
    struct rb_input *input; /* NULL once it has ended */
    struct rb_ring *ring;
    char *failure;
    struct rb_batch_header news; /* the last that has been acted on */
    /* The appender's own. */
    uint64_t position;
    struct rb_batch_header latest;
};

static uint64_t available(const struct rb_copier *copier)
{
    return rb_ring_head(copier->ring) - copier->position;
}

/* ---- Without the lock ---- */

/* Gives credit for what it has taken, and waits for so many bytes. */
static enum rb_status await(struct rb_copier *copier, uint64_t size)
{
    struct rb_log *log = copier->log;
    if (available(copier) >= size &&
        copier->position - rb_ring_released(copier->ring) < RING_SIZE / 4)
        return RB_OK;
    rb_lock();
    rb_ring_release(copier->ring, copier->position);
    while (available(copier) < size && copier->input && !log->sealing)
        rb_signal_wait(&log->work, RB_NEVER);
    return rb_leave(available(copier) < size ? rb_fail(RB_LOST, "the feed has ended") : RB_OK);
}

static enum rb_status take(struct rb_copier *copier, uint8_t *place, uint64_t size)
{
    for (uint64_t part; size; size -= part, place += part) {
        if (await(copier, 1))
            return RB_LOST;
        part = rb_min(size, available(copier));
        memcpy(place, rb_ring_at(copier->ring, copier->position), part);
        copier->position += part;
    }
    return RB_OK;
}

/* Reads the next header, and stays before it. */
static enum rb_status peek(struct rb_copier *copier, struct rb_batch_header *header)
{
    if (await(copier, sizeof *header))
        return RB_LOST;
    memcpy(header, rb_ring_at(copier->ring, copier->position), sizeof *header);
    if (header->checksum != rb_batch_checksum(header, copier->log->folder.log_id, 0) ||
        header->flags > RB_FEED_NEWS || header->size > LARGEST_BATCH)
        return rb_fail(RB_LOST, "protocol error: the header of a batch is malformed");
    return RB_OK;
}

static enum rb_status copy_batch(struct rb_copier *copier, const struct rb_batch_header *header)
{
    struct rb_draft *draft = &copier->log->draft;
    uint8_t end[RB_BATCH_END_SIZE];
    if (header->offset != draft->offset)
        return rb_fail(RB_LOST, "protocol error: a batch is out of place");
    if (take(copier, rb_draft_open_copy(draft, header), header->size) ||
        take(copier, end, sizeof end))
        return RB_LOST;
    return rb_draft_keep_copy(draft);
}

/* Takes what has come, up to `most` bytes, and all of a commit. A file's times never decrease, so
 * it stops before a batch that is older than the last, and says so. */
static enum rb_status copy_group(struct rb_copier *copier, uint64_t most, bool *must_roll)
{
    struct rb_draft *draft = &copier->log->draft;
    struct rb_batch_header header;
    enum rb_status status = RB_OK;
    bool is_in_commit = false;
    for (uint64_t start = copier->position;
         !status && (is_in_commit ||
                     (available(copier) >= sizeof header && copier->position - start < most));) {
        if ((status = peek(copier, &header)))
            break;
        bool is_news = header.flags == RB_FEED_NEWS;
        if (!is_news && !is_in_commit && header.time < draft->time &&
            draft->offset > draft->file.first_offset) {
            *must_roll = true;
            break;
        }
        copier->position += sizeof header;
        if (is_news) {
            copier->latest = header;
        } else {
            status = copy_batch(copier, &header);
            is_in_commit = header.flags & RB_BATCH_UNCOMMITTED;
        }
    }
    return status;
}

/* ---- With it ---- */

static void fail(struct rb_copier *copier)
{
    if (!copier->failure)
        copier->failure = rb_strdup(rb_failure());
    rb_notice_post(&copier->log->copies.notice);
    rb_copier_stop(copier);
}

static void hear_news(struct rb_copier *copier)
{
    struct rb_log *log = copier->log;
    if (copier->latest.flags != RB_FEED_NEWS)
        return;
    copier->news = copier->latest;
    log->copies.is_agreed = true;
    log->copies.agreed = rb_max(log->copies.agreed, copier->news.offset);
    log->done_before = copier->news.synced;
    rb_log_advance(log);
}

void rb_copier_serve(struct rb_copier *copier)
{
    struct rb_log *log = copier->log;
    uint64_t before = log->synced_offset, most = rb_log_group_size(log);
    bool must_roll = false;
    enum rb_status status = rb_log_roll(log);
    if (!status) {
        rb_unlock();
        if (!(status = rb_draft_begin(&log->draft, before, log->last_time)))
            status = copy_group(copier, most, &must_roll);
        status = rb_draft_end(&log->draft, status);
        rb_lock();
    }
    if (status) {
        fail(copier);
        return;
    }
    rb_log_take_draft(log);
    log->rolling = must_roll;
    hear_news(copier);
    rb_ring_release(copier->ring, copier->position);
    if (copier->input && log->synced_offset > before) {
        struct rb_want_body nothing = {0};
        struct rb_frame frame = {RB_FRAME_WANT, 0, sizeof nothing, copier->input->bid,
                                 log->synced_offset};
        rb_link_put(&copier->input->conn->link, frame, &nothing);
    }
}

bool rb_copier_has_work(const struct rb_copier *copier)
{
    return copier && copier->input && available(copier) >= sizeof(struct rb_batch_header);
}

uint64_t rb_copier_horizon(const struct rb_copier *copier)
{
    const struct rb_log *log = copier->log;
    return log->next_offset >= copier->news.offset ? copier->news.time : log->last_time;
}

const char *rb_copier_failure(const struct rb_copier *copier)
{
    return copier ? copier->failure : NULL;
}

void rb_copier_stop(struct rb_copier *copier)
{
    if (copier && copier->input) {
        rb_input_cancel(copier->input);
        copier->input = NULL;
    }
}

void rb_copier_free(struct rb_copier *copier)
{
    if (!copier)
        return;
    rb_ring_unref(copier->ring);
    free(copier->failure);
    free(copier);
}

static void on_arrived(void *owner)
{
    rb_signal_wake(&((struct rb_copier *)owner)->log->work);
}

static void on_ended(void *owner, enum rb_status status)
{
    struct rb_copier *copier = owner;
    if (!status)
        rb_fail(RB_LOST, "the feed has ended");
    copier->input = NULL;
    fail(copier);
    on_arrived(copier);
}

static const struct rb_input_ops input_ops = {.arrived = on_arrived, .ended = on_ended};

enum rb_status rb_log_follow(struct rb_log *log, struct rb_conn *conn, uint32_t bid)
{
    struct rb_copier *copier = rb_alloc(sizeof *copier);
    copier->log = log;
    rb_lock();
    struct rb_input_terms terms = {.size = RING_SIZE, .mode = RB_INPUT_ACKNOWLEDGED};
    enum rb_status status =
        log->copies.copier || log->sealing
            ? rb_fail(RB_MISUSE, "this opening of the log cannot follow a leader")
            : rb_input_open(conn, bid, terms, &input_ops, copier, &copier->input);
    if (status) {
        free(copier);
    } else {
        copier->ring = rb_ring_ref(copier->input->ring);
        log->copies.copier = copier;
    }
    return rb_leave(status);
}
