#include "mq/log/gather.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/clock.h"
#include "mq/log/walk.h"

struct gatherer {
    const struct rb_gathering *wanted;
    struct rb_map keys;
    struct rb_trie topics;
    struct rb_fifo chunk;
    struct rb_draft draft;
};

static enum rb_status check(struct rb_bytes records, struct rb_trie *topics, uint64_t max_payload,
                            struct rb_fifo *matches)
{
    struct rb_bytes last = {0};
    struct rb_record record;
    for (size_t done = 0; rb_record_read(records.data + done, records.size - done, &record);
         done += record.size) {
        /* It has come in under another limit, and the router would stop at it. */
        if (record.payload.size > max_payload)
            return rb_fail(RB_STORAGE,
                           "a staged row has %zu bytes, and max_message_size is %" PRIu64
                           "; raise that under [broker], on every broker",
                           record.payload.size, max_payload);
        if (last.size && rb_bytes_equal(last, record.topic))
            continue;
        rb_trie_match(topics, last = record.topic, matches);
        if (!rb_fifo_size(matches))
            return rb_fail(RB_STORAGE,
                           "the log does not keep the topic '%.*s', and exactly once needs one "
                           "log that keeps all the topics of a batch",
                           (int)last.size, (const char *)last.data);
    }
    return RB_OK;
}

enum rb_status rb_check_staged(struct rb_bytes records, struct rb_trie *topics,
                               uint64_t max_payload)
{
    struct rb_fifo matches = {0};
    enum rb_status status = check(records, topics, max_payload, &matches);
    rb_fifo_free(&matches);
    return status;
}

static bool is_wanted(const struct gatherer *gatherer, const struct rb_batch_header *header)
{
    const struct rb_gathering *wanted = gatherer->wanted;
    return header->count && header->offset >= wanted->from && header->offset < wanted->until &&
           (!wanted->keys || rb_map_get(&gatherer->keys, header->mark.key));
}

static enum rb_status add_file(struct gatherer *gatherer, const struct rb_folder *folder,
                               struct rb_file file)
{
    struct rb_walk walk;
    struct rb_stored_batch batch;
    enum rb_status status = rb_walk_open(&walk, folder, file);
    if (!status && gatherer->wanted->from > file.first_offset) {
        walk.wanted = gatherer->wanted->from;
        rb_walk_seek(&walk, 0);
    }
    while (!status && walk.position < file.end && walk.offset < gatherer->wanted->until) {
        status = rb_walk_read(&walk, &gatherer->chunk);
        while (!status && rb_chunk_take(&gatherer->chunk, &batch))
            if (is_wanted(gatherer, &batch.header) &&
                !(status = rb_check_staged(batch.records, &gatherer->topics,
                                           gatherer->wanted->max_payload)))
                status =
                    rb_draft_add_uncommitted(&gatherer->draft, batch.records, batch.header.count);
    }
    rb_walk_close(&walk);
    return status;
}

static enum rb_status add_log(struct gatherer *gatherer, struct rb_log *log)
{
    size_t count;
    struct rb_file *files = rb_log_copy_files(log, &count);
    enum rb_status status = RB_OK;
    for (size_t i = 0; !status && i < count && files[i].first_offset < gatherer->wanted->until; i++)
        if (i + 1 == count || files[i + 1].first_offset > gatherer->wanted->from)
            status = add_file(gatherer, &log->folder, files[i]);
    free(files);
    return status;
}

static enum rb_status write_log(struct gatherer *gatherer)
{
    const struct rb_gathering *wanted = gatherer->wanted;
    struct rb_draft *draft = &gatherer->draft;
    struct rb_file file = {0};
    enum rb_status status = rb_file_create(draft->folder, &file, &(struct rb_marks){0});
    if (status)
        return status;
    rb_draft_turn(draft, file);
    status = rb_draft_begin(draft, 0, rb_wall_time());
    for (size_t i = 0; !status && i < wanted->log_count; i++)
        status = add_log(gatherer, wanted->logs[i]);
    if (!status && draft->offset != wanted->count)
        status = rb_fail(RB_STORAGE, "%" PRIu64 " rows were staged, and the broker has %" PRIu64,
                         wanted->count, draft->offset);
    if (!status)
        status = rb_draft_commit(draft, wanted->mark);
    return rb_draft_end(draft, status);
}

enum rb_status rb_gather(const char *path, const struct rb_gathering *gathering)
{
    struct rb_folder folder = {.path = rb_strdup(path), .log_id = gathering->mark.attempt | 1};
    struct gatherer gatherer = {gathering, .draft = {.folder = &folder, .fd = -1, .index = -1}};
    struct rb_node *members = rb_alloc((gathering->pattern_count + 1) * sizeof *members);
    for (size_t i = 0; i < gathering->pattern_count; i++)
        rb_trie_add(&gatherer.topics, gathering->patterns[i], &members[i]);
    for (size_t i = 0; i < gathering->key_count; i++)
        rb_map_put(&gatherer.keys, gathering->keys[i], &gatherer);
    enum rb_status status = write_log(&gatherer);
    for (size_t i = 0; i < gathering->pattern_count; i++)
        rb_trie_remove(&gatherer.topics, &members[i]);
    free(members);
    rb_map_free(&gatherer.keys);
    rb_fifo_free(&gatherer.chunk);
    rb_draft_clear(&gatherer.draft);
    free(folder.path);
    return status;
}
