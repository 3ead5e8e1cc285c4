#include "mq/log/cursor.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "mq/log/times.h"
#include "mq/log/walk.h"

/* The bounds of a wait for the wall clock, which may be set meanwhile. In microseconds. */
#define SHORTEST_WAIT UINT64_C(10000)
#define LONGEST_WAIT UINT64_C(1000000)

/* Past this, records that do not fit are left in the file. In a shortage, any are. */
#define MOST_OVERFLOW (1 << 20)
/* The longest pause that it sits out with its chunk, and the longest that it keeps the thread. */
#define LONGEST_PAUSE RB_MILLISECOND
#define LONGEST_TURN (20 * RB_MILLISECOND)

/* ---- Into the ring ---- */

static bool is_backed_up(const struct rb_cursor *cursor)
{
    return cursor->stored.size || rb_fifo_size(&cursor->overflow);
}

static void emit(struct rb_cursor *cursor, const uint8_t *bytes, size_t size)
{
    struct rb_ring *ring = cursor->ring;
    size_t now = is_backed_up(cursor) ? 0 : rb_min(size, rb_ring_room(ring));
    memcpy(rb_ring_at(ring, rb_ring_head(ring)), bytes, now);
    rb_ring_advance(ring, now);
    rb_fifo_append(&cursor->overflow, bytes + now, size - now);
}

static void emit_note(struct rb_cursor *cursor, enum rb_kind kind, uint64_t offset, uint64_t token,
                      const char *text)
{
    if (!cursor->ops->wants)
        return;
    uint8_t note[sizeof(struct rb_prefix) + sizeof(struct rb_envelope) + RB_TEXT_MAX + 8];
    struct rb_bytes nothing = {note, 0};
    struct rb_bytes payload = {(const uint8_t *)text, strnlen(text, RB_TEXT_MAX)};
    rb_record_write_as(note, kind, (struct rb_envelope){offset, token}, nothing, nothing, payload);
    emit(cursor, note, rb_record_size(0, 0, payload.size) + sizeof(struct rb_envelope));
    cursor->told = offset;
}

/* Moves on as much of the overflow as fits, and tells the owner. */
static void flush(struct rb_cursor *cursor)
{
    struct rb_ring *ring = cursor->ring;
    size_t size =
        rb_min(cursor->stored.size ? cursor->stored.after : rb_fifo_size(&cursor->overflow),
               rb_ring_room(ring));
    if (size) {
        cursor->stored.after -= rb_min(cursor->stored.after, size);
        memcpy(rb_ring_at(ring, rb_ring_head(ring)), rb_fifo_front(&cursor->overflow), size);
        rb_ring_advance(ring, size);
        rb_fifo_drop(&cursor->overflow, size);
    }
    if (!rb_fifo_size(&cursor->overflow))
        rb_fifo_free(&cursor->overflow);
    rb_account_set(ring->account, &cursor->charged, cursor->overflow.end);
    cursor->ops->wrote(cursor->owner, cursor->over && !is_backed_up(cursor));
}

static uint64_t most_overflow(const struct rb_cursor *cursor)
{
    const struct rb_account *account = cursor->ring->account;
    return account && rb_account_room(account) < rb_account_most(account) / 2 ? 0 : MOST_OVERFLOW;
}

/* For bytes that lie at `position` in the bookmark's file. Returns whether more may follow now. */
static bool emit_stored(struct rb_cursor *cursor, struct rb_bytes bytes, uint64_t position)
{
    uint64_t room = is_backed_up(cursor) ? 0 : rb_ring_room(cursor->ring),
             most = most_overflow(cursor);
    int fd = cursor->ops->wants && bytes.size > room + most
                 ? rb_file_open(&cursor->log->folder, cursor->bookmark.file, "log", O_RDONLY)
                 : -1;
    emit(cursor, bytes.data, fd < 0 ? bytes.size : room);
    if (fd >= 0) {
        cursor->stored.fd = fd;
        cursor->stored.after = rb_fifo_size(&cursor->overflow);
        cursor->stored.position = position + room;
        cursor->stored.size = bytes.size - room;
    }
    return !cursor->ops->wants || (fd < 0 && rb_fifo_size(&cursor->overflow) <= most);
}

/* With `yields`, the cursor may have been let go when it returns. */
static void read_stored(struct rb_cursor *cursor, bool yields)
{
    struct rb_ring *ring = rb_ring_ref(cursor->ring);
    uint64_t size = cursor->stored.after ? 0 : rb_min(cursor->stored.size, rb_ring_room(ring));
    cursor->reading = true;
    if (yields)
        rb_unlock();
    bool is_read = rb_read_at(cursor->stored.fd, rb_ring_at(ring, rb_ring_head(ring)), size,
                              cursor->stored.position);
    if (yields)
        rb_lock();
    cursor->reading = cursor->is_stale = false;
    if (cursor->ops && !is_read) {
        rb_fail(RB_STORAGE, "cannot read the rest of a message: %m");
        cursor->ops->broken(cursor->owner);
    } else if (cursor->ops) {
        rb_ring_advance(ring, size);
        cursor->stored.position += size;
        if (!(cursor->stored.size -= size))
            close(cursor->stored.fd);
        flush(cursor);
    }
    rb_ring_unref(ring);
}

/* Before it sends `offset`. Only a skip into another file can save a place from retention. */
static void end_skip(struct rb_cursor *cursor, uint64_t offset)
{
    struct rb_fifo *skips = &cursor->skips;
    if (cursor->span.sent >= cursor->bookmark.file)
        return;
    while (rb_fifo_size(skips) &&
           RB_ITEMS(skips, struct rb_skip)->to < rb_log_file(cursor->log, 0)->first_offset)
        rb_fifo_drop(skips, sizeof(struct rb_skip));
    *RB_PUSH(skips, struct rb_skip) = (struct rb_skip){cursor->span.sent, offset};
}

/* Tells the reader how far it has passed over records, or that would resume from before what
 * retention keeps. Notes alone never fill a ring so far that they hold the cursor. */
static void emit_place(struct rb_cursor *cursor)
{
    if (cursor->told != cursor->span.offset &&
        rb_ring_room(cursor->ring) > cursor->ring->capacity / 4 * 3)
        emit_note(cursor, RB_PLACE, cursor->span.offset, 0, "");
}

/* Takes what it has dealt with off the batch, whose records end at `stored_end` in the file.
 * Returns whether that is all. */
static bool emit_batch(struct rb_cursor *cursor, struct rb_stored_batch *batch, uint64_t stored_end)
{
    struct rb_span *span = &cursor->span;
    if (span->until_time && batch->header.time >= span->until_time)
        span->until = rb_min(span->until, batch->header.offset);
    uint64_t offset = batch->header.offset, end = rb_min(offset + batch->header.count, span->until);
    if (end <= span->offset)
        return true;
    const uint8_t *next = batch->records.data, *limit = next + batch->records.size, *run = NULL;
    struct rb_record record;
    bool has_room = true;
    if (batch->header.time >= span->time)
        span->time = 0; /* so that a clock which is set back hides nothing */
    for (offset = span->time ? end : offset; offset < end && has_room;
         offset++, next += record.size) {
        rb_record_read(next, (uint64_t)(limit - next), &record);
        enum rb_finding finding = offset < span->offset ? RB_UNWANTED
                                  : cursor->ops->wants
                                      ? cursor->ops->wants(cursor->owner, &record, offset)
                                      : RB_WANTED;
        if (finding == RB_UNDECIDED)
            break;
        if (finding == RB_WANTED && !run) {
            end_skip(cursor, offset);
            emit_note(cursor, RB_PLACE, offset, batch->header.time, "");
            run = next;
        } else if (finding == RB_UNWANTED && run) {
            has_room = emit_stored(cursor, (struct rb_bytes){run, (size_t)(next - run)},
                                   stored_end - (uint64_t)(limit - run));
            run = NULL;
        }
        if (finding == RB_WANTED)
            cursor->told = span->sent = offset + 1;
    }
    if (run)
        emit_stored(cursor, (struct rb_bytes){run, (size_t)(next - run)},
                    stored_end - (uint64_t)(limit - run));
    span->offset = rb_max(span->offset, offset);
    batch->header.count -= (uint32_t)(offset - batch->header.offset);
    batch->header.offset = offset;
    batch->records = (struct rb_bytes){next, (size_t)(limit - next)};
    return offset == end;
}

void rb_cursor_fail(struct rb_cursor *cursor, const char *reason)
{
    if (cursor->over && !cursor->is_at_end)
        return;
    cursor->over = true;
    cursor->is_at_end = false;
    emit_note(cursor, RB_LOG_FAULT, cursor->told, 0, reason);
    flush(cursor);
}

/* ---- Out of the log ---- */

/* Whether retention has removed records that the span asks for. */
static bool is_overtaken(const struct rb_log *log, struct rb_span span)
{
    if (!span.until || (span.offset != RB_ANY_OFFSET && span.offset >= span.until))
        return false;
    if (span.time && !rb_log_has_lost(log, span.time))
        return false;
    return span.offset == RB_ANY_OFFSET ? span.time != 0
                                        : span.offset < rb_log_file(log, 0)->first_offset;
}

static enum rb_status check_kept(const struct rb_log *log, struct rb_span span)
{
    if (span.reads_on || !is_overtaken(log, span))
        return RB_OK;
    if (span.offset == RB_ANY_OFFSET)
        return rb_fail(RB_STORAGE, "retention has removed messages from that time on; "
                                   "start later or at \"earliest\", or pass on_gap to read on");
    return rb_fail(RB_STORAGE,
                   "retention has removed offset %" PRIu64 ", and the log now starts at %" PRIu64
                   "; read faster, raise max_age or max_size, or pass on_gap to read on",
                   span.offset, rb_log_file(log, 0)->first_offset);
}

/* Whether it has yet to come to a record that the log has, or will have. */
static bool is_outside(const struct rb_log *log, struct rb_span span)
{
    return span.offset == RB_ANY_OFFSET || span.offset < rb_log_file(log, 0)->first_offset;
}

/* Moves it to the oldest file, and tells of any gap before that. */
static void enter(struct rb_cursor *cursor)
{
    struct rb_span *span = &cursor->span;
    uint64_t first = rb_min(rb_log_file(cursor->log, 0)->first_offset, span->until);
    if (is_overtaken(cursor->log, *span)) {
        if (span->offset == RB_ANY_OFFSET)
            emit_note(cursor, RB_GAP, first, RB_UNKNOWN_COUNT, "retention");
        else
            emit_note(cursor, RB_GAP, span->offset, first - span->offset, "retention");
        cursor->told = span->sent = first;
        span->time = 0;
        flush(cursor);
    }
    span->offset = first;
}

static void free_cursor(struct rb_cursor *cursor)
{
    if (cursor->stored.size)
        close(cursor->stored.fd);
    rb_fifo_free(&cursor->overflow);
    rb_fifo_free(&cursor->skips);
    rb_log_unref(cursor->log);
    free(cursor);
}

static bool is_held(const struct rb_cursor *cursor)
{
    return cursor->over || is_backed_up(cursor) ||
           rb_ring_room(cursor->ring) < cursor->ring->capacity / 2 ||
           (cursor->ops->is_paused && cursor->ops->is_paused(cursor->owner));
}

/* Yields. Returns whether to go on with the same chunk. */
static bool sit_out(struct rb_cursor *cursor, uint64_t until)
{
    uint64_t now = rb_now(),
             due = is_backed_up(cursor) ? RB_NEVER : cursor->ops->due(cursor->owner);
    if (now >= until || due > now + LONGEST_PAUSE)
        return false;
    if (!due)
        return true;
    struct timespec pause = rb_timespec(due - rb_min(due, now));
    flush(cursor);
    cursor->reading = true;
    rb_tasks_run();
    rb_unlock();
    nanosleep(&pause, NULL);
    rb_lock();
    bool goes_on = cursor->ops && !cursor->is_stale && !cursor->log->closing && !is_held(cursor);
    cursor->reading = cursor->is_stale = false;
    return goes_on;
}

/* Yields. Reads one chunk, and has the cursor served again if there may be more. */
static void advance(struct rb_cursor *cursor, struct rb_fifo *chunk)
{
    struct rb_log *log = cursor->log;
    struct rb_span *span = &cursor->span;
    cursor->reading = true;
    enum rb_status status =
        rb_log_read_chunk(log, &cursor->bookmark, span->offset, span->time, chunk);
    cursor->reading = false;
    if (!cursor->ops) {
        free_cursor(cursor);
        return;
    }
    if (cursor->is_stale) {
        cursor->is_stale = false;
        cursor->bookmark.position = 0;
        return;
    }
    if (status && is_outside(log, *span)) {
        rb_cursor_wake(cursor); /* retention has just taken the file */
    } else if (status) {
        rb_fail(RB_STORAGE, "cannot read offset %" PRIu64 ": %s", span->offset, rb_failure());
        rb_cursor_fail(cursor, rb_failure());
    }
    if (status || is_held(cursor)) {
        cursor->bookmark.position = 0; /* so that the chunk is found again */
        return;
    }
    uint64_t until = rb_now() + LONGEST_TURN;
    for (struct rb_stored_batch batch; cursor->bookmark.position && rb_chunk_take(chunk, &batch);) {
        uint64_t end = cursor->bookmark.position - rb_fifo_size(chunk) - RB_BATCH_END_SIZE;
        bool is_done;
        while (!(is_done = emit_batch(cursor, &batch, end)) && sit_out(cursor, until))
            continue;
        if (!cursor->ops) {
            free_cursor(cursor);
            return;
        }
        bool is_full =
            cursor->ops->wants &&
            (cursor->stored.size || rb_fifo_size(&cursor->overflow) > most_overflow(cursor));
        if (!is_done || (is_full && rb_fifo_size(chunk)))
            cursor->bookmark.position = 0;
    }
    if (!cursor->over)
        emit_place(cursor);
    flush(cursor);
    rb_cursor_wake(cursor);
}

/* At the log's end: ends the span there, once no batch can be given a time before `until_time`. */
static void await_time(struct rb_cursor *cursor)
{
    struct rb_log *log = cursor->log;
    struct rb_span *span = &cursor->span;
    uint64_t now = rb_log_horizon(log);
    if (now >= span->until_time) {
        span->until = span->offset;
        rb_cursor_wake(cursor);
    } else {
        uint64_t wait = rb_max(SHORTEST_WAIT, rb_min(span->until_time - now, LONGEST_WAIT));
        rb_log_set_alarm(log, rb_now() + wait * RB_MICROSECOND);
    }
}

static void serve(struct rb_errand *errand, struct rb_fifo *chunk)
{
    struct rb_cursor *cursor = RB_CONTAINER(errand, struct rb_cursor, errand);
    struct rb_log *log = cursor->log;
    struct rb_span *span = &cursor->span;
    if (cursor->stored.size && rb_ring_room(cursor->ring) >= cursor->ring->capacity / 4) {
        read_stored(cursor, true);
        if (!cursor->ops) {
            free_cursor(cursor);
            return;
        }
    }
    if (rb_fifo_size(&cursor->overflow))
        flush(cursor);
    if (is_held(cursor))
        return;
    if (span->offset != RB_ANY_OFFSET && span->offset >= span->until) {
        cursor->over = cursor->is_at_end = true;
        emit_note(cursor, RB_LOG_END, span->offset, 0, "");
        flush(cursor);
    } else if (check_kept(log, *span)) {
        rb_cursor_fail(cursor, rb_failure());
    } else if (is_outside(log, *span)) {
        enter(cursor);
        rb_cursor_wake(cursor);
    } else if (span->offset < log->next_offset) {
        uint64_t due = cursor->ops->due ? cursor->ops->due(cursor->owner) : 0;
        if (due)
            rb_log_set_alarm(log, due);
        else
            advance(cursor, chunk);
    } else {
        if (span->until_time)
            await_time(cursor);
        if (cursor->told < span->offset) {
            emit_place(cursor);
            flush(cursor);
        }
    }
}

static bool is_before(const struct rb_errand *errand, uint64_t offset)
{
    const struct rb_cursor *cursor = RB_CONTAINER(errand, struct rb_cursor, errand);
    return cursor->span.offset < offset && !is_held(cursor);
}

/* ---- For its owner ---- */

void rb_cursor_wake(struct rb_cursor *cursor)
{
    rb_errand_wake(cursor->log, &cursor->errand);
}

uint64_t rb_cursor_follow(const struct rb_cursor *cursor, uint64_t offset)
{
    if (offset >= cursor->span.sent && cursor->span.offset != RB_ANY_OFFSET)
        return rb_max(offset, cursor->span.offset);
    for (size_t i = 0; i < RB_COUNT(&cursor->skips, struct rb_skip); i++) {
        struct rb_skip skip = RB_ITEMS(&cursor->skips, struct rb_skip)[i];
        if (offset < skip.to)
            return offset < skip.from ? offset : skip.to;
    }
    return offset;
}

static void on_freed(void *owner)
{
    struct rb_cursor *cursor = owner;
    /* Not by the reading thread, which is gone once the log is closed. */
    if (rb_fifo_size(&cursor->overflow))
        flush(cursor);
    if (cursor->stored.size && cursor->log->closing && !cursor->reading)
        read_stored(cursor, false);
    if (cursor->stored.size || cursor->told != cursor->log->next_offset ||
        cursor->span.until != RB_ANY_OFFSET || cursor->span.until_time)
        rb_cursor_wake(cursor);
}

enum rb_status rb_span_check(const struct rb_log *log, struct rb_span span)
{
    if (check_kept(log, span))
        return RB_STORAGE;
    if (span.offset != RB_ANY_OFFSET && span.offset > log->next_offset)
        return rb_fail(RB_STORAGE, "there is no offset %" PRIu64 ": the next one will be %" PRIu64,
                       span.offset, log->next_offset);
    return RB_OK;
}

enum rb_status rb_cursor_create(struct rb_log *log, struct rb_span span, struct rb_ring *ring,
                                const struct rb_cursor_ops *ops, void *owner,
                                struct rb_cursor **result)
{
    if (rb_span_check(log, span))
        return RB_STORAGE;
    struct rb_cursor *cursor = rb_alloc(sizeof *cursor);
    *cursor = (struct rb_cursor){
        .log = log, .span = span, .ring = ring, .told = span.offset, .ops = ops, .owner = owner};
    cursor->errand = (struct rb_errand){.run = serve, .is_before = is_before};
    if (rb_errand_start(log, &cursor->errand)) {
        free(cursor);
        return RB_STORAGE;
    }
    ring->freed = on_freed;
    ring->owner = *result = cursor;
    return RB_OK;
}

void rb_cursor_rewind(struct rb_cursor *cursor, struct rb_span span)
{
    if (cursor->over && !cursor->is_at_end)
        return;
    cursor->over = cursor->is_at_end = false;
    cursor->span = span;
    cursor->bookmark.position = 0;
    cursor->is_stale = cursor->reading;
    rb_fifo_clear(&cursor->skips);
    emit_note(cursor, RB_PLACE, span.offset, RB_REWOUND, "");
    flush(cursor);
    rb_cursor_wake(cursor);
}

void rb_cursor_destroy(struct rb_cursor *cursor)
{
    rb_account_set(cursor->ring->account, &cursor->charged, 0);
    cursor->ring->freed = NULL;
    cursor->ops = NULL;
    rb_list_remove(&cursor->errand.node);
    if (!cursor->reading)
        free_cursor(cursor);
}
