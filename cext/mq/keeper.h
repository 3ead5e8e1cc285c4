/* A log as the router sees it: it takes records, and gives each to the shard of its topic. */
#ifndef RB_KEEPER_H
#define RB_KEEPER_H

#include "mq/courier.h"

enum {
    RB_MOST_SHARDS = 64
};

/* A shard has one of the two: a log of this broker alone, or the way to its leader. */
struct rb_shard {
    struct rb_log *log;
    struct rb_courier *courier;
};

/* Its owner fills it in, and keeps the shards alive for as long as it is used. */
struct rb_keeper {
    const char *name; /* of its log */
    uint32_t count;
    struct rb_shard shards[RB_MOST_SHARDS];
};

/* Needs no lock. Stored logs depend on it, so it never changes. The multiplication spreads topics
 * that differ in a few bits, which a checksum alone can keep in the same few shards. */
static inline uint32_t rb_shard_of(struct rb_bytes topic, uint32_t count)
{
    uint32_t hash = rb_checksum(0, topic.data, topic.size) * UINT32_C(2654435761);
    return (uint32_t)((uint64_t)hash * count >> 32);
}

/* Keeps a hold until the records are committed. */
void rb_keeper_append(struct rb_keeper *keeper, struct rb_source *source, struct rb_run run);

#endif
