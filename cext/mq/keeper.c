#include "mq/keeper.h"

static void give(const struct rb_shard *shard, struct rb_source *source, struct rb_run run)
{
    if (shard->log)
        rb_log_append(shard->log, source, run);
    else
        rb_courier_append(shard->courier, source, run);
}

void rb_keeper_append(struct rb_keeper *keeper, struct rb_source *source, struct rb_run run)
{
    const uint8_t *next = rb_range_bytes(run.range);
    struct rb_record record;
    uint32_t shard = 0;
    for (uint64_t size = 0;
         keeper->count > 1 && rb_record_read(next, run.range.size - size, &record);
         next += record.size, size += record.size) {
        uint32_t its = rb_shard_of(record.topic, keeper->count);
        if (size && its != shard) {
            struct rb_run part = run;
            part.range.size = size;
            give(&keeper->shards[shard], source, part);
            run.range.start += size;
            run.range.size -= size;
            run.position += size;
            size = 0;
        }
        shard = its;
    }
    give(&keeper->shards[shard], source, run);
}
