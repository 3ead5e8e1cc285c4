/* The ids of a log's recent records, by which it knows a duplicate. An id is the header
 * Nats-Msg-Id, if that came as text. They are read back from the files when the first one comes, so
 * they outlast a restart and a change of leader. The appender uses them, without the lock. Zeroed
 * memory has none.
 */
#ifndef RB_LOG_IDS_H
#define RB_LOG_IDS_H

#include "base/map.h"
#include "mq/log/append.h"

enum {
    RB_ID_SECONDS = 120, /* for so long after its record, an id counts */
    RB_MOST_IDS = 8000000,
};

struct rb_log;

struct rb_ids {
    bool is_loaded;
    struct rb_fifo entries; /* oldest first */
    uint64_t forgotten;     /* how many have been before those */
    struct rb_map serials;  /* by the first half of its hash, which entry it is, from 1 */
};

/* For a record that is about to be added to the log's draft at `*offset`. Unless it is to be, this
 * sets that. With `is_resent` the log has it already. */
enum rb_outcome rb_ids_judge(struct rb_log *log, const struct rb_record *record, bool is_resent,
                             uint64_t *offset);
/* Forgets those of records from `offset` on, which have not been written after all. */
void rb_ids_take_back(struct rb_ids *ids, uint64_t offset);
/* In how many nanoseconds none of them will count, or RB_NEVER if there are none. */
uint64_t rb_ids_time_left(const struct rb_ids *ids);
void rb_ids_free(struct rb_ids *ids);

#endif
