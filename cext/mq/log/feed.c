/* A leader's side of one follower: it sends the log's batches, and hears how far they are synced.
 */
#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "mq/log/copies.h"
#include "mq/log/times.h"
#include "mq/log/walk.h"

#define RING_SIZE (2 << 20)
/* A reader on the follower that is to end at some time waits for the leader's horizon. */
#define NEWS_EVERY (500 * RB_MILLISECOND)

static void free_feed(struct rb_log_feed *feed)
{
    if (feed->writer.conn) {
        rb_writer_clear(&feed->writer);
        rb_log_unref(feed->log);
    }
    rb_fifo_free(&feed->unsent);
    free(feed);
}

static void put_header(const struct rb_log_feed *feed, uint8_t *place,
                       struct rb_batch_header header)
{
    header.checksum = rb_batch_checksum(&header, feed->log->folder.log_id, 0);
    memcpy(place, &header, sizeof header);
}

static void add_news(struct rb_log_feed *feed)
{
    const struct rb_log *log = feed->log;
    struct rb_batch_header news = {.flags = RB_FEED_NEWS,
                                   .offset = log->copies.agreed,
                                   .time = rb_log_horizon(log),
                                   .synced = rb_log_file(log, 0)->first_offset};
    uint64_t now = rb_now();
    /* For a follower that takes nothing in, they would pile up. */
    if (!rb_ring_room(feed->writer.ring))
        return;
    if (!log->copies.is_agreed || (now < feed->news_due && news.offset == feed->news.offset))
        return;
    feed->news_due = now + NEWS_EVERY;
    put_header(feed, rb_fifo_extend(&feed->unsent, sizeof news), feed->news = news);
}

/* Leaves out the batches that the follower has, and gives the others their checksum in a feed. */
static void prepare(struct rb_log_feed *feed)
{
    struct rb_fifo *unsent = &feed->unsent;
    struct rb_batch_header header;
    for (size_t at = 0; at < rb_fifo_size(unsent);) {
        uint8_t *place = (uint8_t *)rb_fifo_front(unsent) + at;
        memcpy(&header, place, sizeof header);
        if (!feed->has_begun && header.offset + header.count <= feed->offset) {
            rb_fifo_drop(unsent, rb_batch_size(&header));
            continue;
        }
        put_header(feed, place, header);
        feed->has_begun = true;
        feed->offset = header.offset + header.count;
        feed->is_in_commit = header.flags & RB_BATCH_UNCOMMITTED;
        at += rb_batch_size(&header);
    }
}

/* Yields. */
static enum rb_status read_more(struct rb_log_feed *feed)
{
    struct rb_log *log = feed->log;
    uint64_t offset = feed->offset - feed->is_in_commit;
    struct rb_file file = *rb_log_find_file(log, offset);
    if (offset < file.first_offset)
        return rb_fail(RB_STORAGE, "retention has removed offset %" PRIu64, offset);
    file.end = file.synced;
    enum rb_status status = rb_log_read_file(log, file, &feed->bookmark, offset, 0, &feed->unsent);
    if (!status)
        prepare(feed);
    return status;
}

/* Yields. The ring stays, since only `free_feed` clears the writer. */
static void send_some(struct rb_log_feed *feed)
{
    struct rb_writer *writer = &feed->writer;
    uint64_t size = rb_min(rb_fifo_size(&feed->unsent), rb_ring_room(writer->ring));
    if (!size)
        return;
    rb_unlock();
    memcpy(rb_ring_at(writer->ring, rb_ring_head(writer->ring)), rb_fifo_front(&feed->unsent),
           size);
    rb_lock();
    rb_ring_advance(writer->ring, size);
    rb_fifo_drop(&feed->unsent, size);
    feed->bytes += size;
    if (writer->subscription) {
        rb_subscription_mark_ready(writer->subscription);
        rb_link_send(&writer->conn->link);
    }
}

static bool lacks_batches(const struct rb_log_feed *feed)
{
    return feed->offset < feed->log->synced_offset || feed->is_in_commit;
}

static void serve(struct rb_errand *errand, struct rb_fifo *chunk)
{
    (void)chunk;
    struct rb_log_feed *feed = RB_CONTAINER(errand, struct rb_log_feed, errand);
    struct rb_log *log = feed->log;
    if (!feed->writer.subscription)
        return;
    feed->is_busy = true;
    enum rb_status status = RB_OK;
    if (!rb_fifo_size(&feed->unsent) && lacks_batches(feed))
        status = read_more(feed);
    if (!status) {
        add_news(feed);
        send_some(feed);
    } else if (feed->writer.subscription) {
        rb_link_reject(&feed->writer.conn->link);
    }
    feed->is_busy = false;
    if (feed->is_destroyed)
        free_feed(feed);
    else if (!status && rb_ring_room(feed->writer.ring) &&
             (rb_fifo_size(&feed->unsent) || lacks_batches(feed)))
        rb_errand_wake(log, errand);
    else if (log->copies.is_agreed && rb_ring_room(feed->writer.ring))
        rb_log_set_alarm(log, rb_max(feed->news_due, rb_now() + RB_MILLISECOND));
}

static bool is_before(const struct rb_errand *errand, uint64_t offset)
{
    const struct rb_log_feed *feed = RB_CONTAINER(errand, struct rb_log_feed, errand);
    return feed->writer.subscription && feed->offset < offset && rb_ring_room(feed->writer.ring);
}

static void on_freed(void *owner)
{
    struct rb_log_feed *feed = owner;
    /* While it is busy, `unsent` is the reading thread's. */
    if (!feed->is_busy && (rb_fifo_size(&feed->unsent) || lacks_batches(feed) ||
                           feed->news.offset != feed->log->copies.agreed))
        rb_errand_wake(feed->log, &feed->errand);
}

static void on_changed(struct rb_writer *writer)
{
    struct rb_log_feed *feed = RB_CONTAINER(writer, struct rb_log_feed, writer);
    struct rb_want *want = writer->subscription ? &writer->subscription->want : NULL;
    if (want && want->received > feed->offset) {
        want->fault = "is for batches that were never sent";
    } else if (want && want->received > feed->synced) {
        feed->synced = want->received;
        rb_log_advance(feed->log);
    }
}

void rb_log_wake_feeds(struct rb_log *log)
{
    RB_EACH (node, &log->copies.feeds) {
        struct rb_log_feed *feed = RB_CONTAINER(node, struct rb_log_feed, in_log);
        if (feed->writer.subscription)
            rb_errand_wake(log, &feed->errand);
    }
}

/* ---- Entries ---- */

static enum rb_status connect_feed(struct rb_log_feed *feed, struct rb_conn *conn, uint32_t bid)
{
    if (feed->offset > feed->log->synced_offset)
        return rb_fail(RB_LOST, "protocol error: a follower has more than its leader");
    enum rb_status status = rb_writer_open(&feed->writer, conn, bid, RING_SIZE, false);
    if (status)
        return status;
    if ((status = rb_errand_start(feed->log, &feed->errand))) {
        rb_writer_clear(&feed->writer);
        return status;
    }
    feed->writer.changed = on_changed;
    feed->writer.ring->freed = on_freed;
    feed->writer.ring->owner = feed;
    feed->has_told = true;
    return RB_OK;
}

enum rb_status rb_log_feed_create(struct rb_log *log, struct rb_conn *conn, uint32_t bid,
                                  uint64_t offset, bool counts, struct rb_log_feed **result)
{
    struct rb_log_feed *feed = rb_alloc(sizeof *feed);
    *feed = (struct rb_log_feed){.errand = {.run = serve, .is_before = is_before},
                                 .log = log,
                                 .counts = counts,
                                 .synced = offset,
                                 .offset = offset};
    rb_lock();
    enum rb_status status = conn ? connect_feed(feed, conn, bid) : RB_OK;
    if (status) {
        free(feed);
    } else {
        rb_list_append(&log->copies.feeds, &feed->in_log);
        rb_log_advance(log);
        *result = feed;
    }
    return rb_leave(status);
}

void rb_log_feed_set_counts(struct rb_log_feed *feed, bool counts)
{
    rb_lock();
    feed->counts = counts;
    rb_log_advance(feed->log);
    rb_leave(RB_OK);
}

struct rb_log_feed_stats rb_log_feed_read_stats(struct rb_log_feed *feed)
{
    rb_lock();
    struct rb_log_feed_stats stats = {feed->synced, feed->bytes};
    rb_unlock();
    return stats;
}

void rb_log_feed_destroy(struct rb_log_feed *feed)
{
    rb_lock();
    struct rb_log *log = feed->log;
    rb_list_remove(&feed->in_log);
    rb_list_remove(&feed->errand.node);
    feed->writer.changed = NULL;
    if (feed->writer.ring)
        feed->writer.ring->freed = NULL;
    feed->is_destroyed = true;
    if (!feed->is_busy)
        free_feed(feed);
    rb_log_advance(log);
    rb_leave(RB_OK);
}
