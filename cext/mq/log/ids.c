#include "mq/log/ids.h"

#include "base/clock.h"
#include "mq/foreign.h"
#include "mq/log/log.h"
#include "mq/log/walk.h"

#define WINDOW (RB_ID_SECONDS * RB_SECOND / RB_MICROSECOND)

/* With 64 bits, a busy log would take a message for a duplicate about once a year. */
struct hash {
    uint64_t first, second;
};

struct entry {
    struct hash hash;
    uint64_t offset, time;
};

static bool find_id(const struct rb_record *record, struct hash *hash)
{
    bool is_text;
    struct rb_bytes rest = rb_own_headers(record, &is_text);
    for (struct rb_header header; is_text && rb_header_next(&rest, &header);)
        if (rb_bytes_equal(header.name, RB_TEXT("Nats-Msg-Id")) && header.value.size) {
            uint64_t first = rb_hash_bytes(0, header.value);
            *hash = (struct hash){first, rb_hash_bytes(~first, header.value)};
            return true;
        }
    return false;
}

static size_t count(const struct rb_ids *ids)
{
    return RB_COUNT(&ids->entries, struct entry);
}

static struct entry *entry_at(const struct rb_ids *ids, size_t index)
{
    return RB_ITEMS(&ids->entries, struct entry) + index;
}

static struct entry *find(const struct rb_ids *ids, uint64_t key)
{
    uintptr_t serial = (uintptr_t)rb_map_get(&ids->serials, key);
    return serial ? entry_at(ids, serial - 1 - ids->forgotten) : NULL;
}

static void add(struct rb_ids *ids, struct entry entry)
{
    *RB_PUSH(&ids->entries, struct entry) = entry;
    rb_map_put(&ids->serials, entry.hash.first, (void *)(uintptr_t)(ids->forgotten + count(ids)));
}

static void unlist(struct rb_ids *ids, const struct entry *entry)
{
    if (find(ids, entry->hash.first) == entry)
        rb_map_remove(&ids->serials, entry->hash.first);
}

static void forget_before(struct rb_ids *ids, uint64_t time)
{
    for (; count(ids) && entry_at(ids, 0)->time < time; ids->forgotten++) {
        unlist(ids, entry_at(ids, 0));
        rb_fifo_drop(&ids->entries, sizeof(struct entry));
    }
}

static void load_batch(struct rb_ids *ids, struct rb_stored_batch batch)
{
    struct entry entry = {.offset = batch.header.offset, .time = batch.header.time};
    struct rb_record record;
    for (size_t at = 0; rb_record_read(batch.records.data + at, batch.records.size - at, &record);
         at += record.size, entry.offset++)
        if (find_id(&record, &entry.hash) && count(ids) < RB_MOST_IDS)
            add(ids, entry);
}

/* What cannot be read is passed over: a duplicate is better than a log that takes nothing. */
static void load_file(struct rb_log *log, struct rb_file file, uint64_t since)
{
    struct rb_walk walk;
    struct rb_fifo chunk = {0};
    enum rb_status status = rb_walk_open(&walk, &log->folder, file);
    if (!status)
        rb_walk_seek(&walk, since);
    while (!status && walk.position < file.end && !(status = rb_walk_read(&walk, &chunk)))
        for (struct rb_stored_batch batch; rb_chunk_take(&chunk, &batch);)
            if (batch.header.time >= since)
                load_batch(&log->ids, batch);
    rb_walk_close(&walk);
    rb_fifo_free(&chunk);
}

static void load(struct rb_log *log, uint64_t since)
{
    for (size_t i = 0, files = rb_log_file_count(log); i < files; i++) {
        if ((i + 1 < files ? rb_log_file(log, i + 1)->previous_time : log->last_time) < since)
            continue;
        rb_lock(); /* Its `end` changes on any thread. */
        struct rb_file file = *rb_log_file(log, i);
        rb_unlock();
        file.end = file.synced;
        load_file(log, file, since);
    }
    log->ids.is_loaded = true;
}

enum rb_outcome rb_ids_judge(struct rb_log *log, const struct rb_record *record, bool is_resent,
                             uint64_t *offset)
{
    struct rb_ids *ids = &log->ids;
    struct entry entry = {.offset = *offset, .time = log->draft.time};
    if (!find_id(record, &entry.hash))
        return is_resent ? RB_APPENDED_BEFORE : RB_APPENDED;
    uint64_t since = entry.time - rb_min(entry.time, WINDOW);
    if (!ids->is_loaded)
        load(log, since);
    forget_before(ids, since);
    const struct entry *earlier = find(ids, entry.hash.first);
    if (earlier && earlier->hash.second == entry.hash.second) {
        *offset = earlier->offset;
        return RB_DUPLICATE;
    }
    if (is_resent)
        return RB_APPENDED_BEFORE;
    if (count(ids) < RB_MOST_IDS)
        add(ids, entry);
    else if (rb_has_reply_subject(record))
        return RB_TOO_MANY_IDS;
    return RB_APPENDED;
}

void rb_ids_take_back(struct rb_ids *ids, uint64_t offset)
{
    while (count(ids) && entry_at(ids, count(ids) - 1)->offset >= offset) {
        unlist(ids, entry_at(ids, count(ids) - 1));
        ids->entries.end -= sizeof(struct entry);
    }
}

uint64_t rb_ids_time_left(const struct rb_ids *ids)
{
    if (!count(ids))
        return RB_NEVER;
    uint64_t end = entry_at(ids, count(ids) - 1)->time + WINDOW;
    return (end - rb_min(end, rb_wall_time())) * RB_MICROSECOND;
}

void rb_ids_free(struct rb_ids *ids)
{
    rb_fifo_free(&ids->entries);
    rb_map_free(&ids->serials);
    *ids = (struct rb_ids){.is_loaded = ids->is_loaded};
}
