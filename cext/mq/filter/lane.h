/* Entries in the order of `low`, in blocks of bounded size: adding or removing one moves little,
 * and those within some span of `low` lie side by side. */
#ifndef RB_FILTER_LANE_H
#define RB_FILTER_LANE_H

#include "base/list.h"
#include "mq/filter/rule.h"

/* What is left to check of a clause, once its keys have led here. */
struct rb_entry {
    double low, high;
    struct rb_rule *rule;
    const struct rb_name *second; /* NULL, or a header that must lie within the next two */
    double second_low, second_high;
    uint64_t id;            /* the rule's, so that a match need not fetch that */
    bool suffices, is_sole; /* the last: its rule has no other entry */
};

struct rb_block {
    uint32_t count, capacity;
    struct rb_entry entries[];
};

struct rb_lane {
    struct rb_block **blocks; /* none is empty */
    uint32_t count, capacity;
    /* The index's own. */
    struct rb_node node;
    struct rb_index_node *home;
    struct rb_branch *branch;
    double sign, reach;
};

/* The first entry that is not before some place, or the end of the last block. */
struct rb_spot {
    uint32_t block, entry;
};

void rb_lane_add(struct rb_lane *lane, const struct rb_entry *entry);
/* It has such an entry. */
void rb_lane_remove(struct rb_lane *lane, double low, const struct rb_rule *rule);
/* It is not empty. A `rule` of NULL is before all others. */
struct rb_spot rb_lane_find(const struct rb_lane *lane, double low, const struct rb_rule *rule);

#endif
