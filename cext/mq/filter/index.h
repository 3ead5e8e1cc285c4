/* Finds the rules that hold for an event, at a cost that follows those and not all rules.
 *
 * Each clause of a rule is one entry in a tree. Its keys are the path, so an event only visits the
 * nodes whose keys it has. At a node, entries lie in lanes by the header and the width of their
 * first range, so an event only passes entries whose range it is in, or nearly. A rule is tried
 * only where its clause is not the whole of it. Adding and removing touch one path each.
 * Zeroed memory is an empty index, which holds no memory. */
#ifndef RB_FILTER_INDEX_H
#define RB_FILTER_INDEX_H

#include "mq/filter/lane.h"

struct rb_index_node {
    struct rb_list branches;
    struct rb_lane unbounded; /* entries without a range */
    struct rb_branch *parent;
    struct rb_index_node *twin; /* the next child with the same hash */
    struct rb_value key;
    bool is_prefix;
};

struct rb_index {
    struct rb_index_node root;
    size_t count;
};

/* All the rules of an index have the same `names`. */
struct rb_rule *rb_index_add(struct rb_index *index, struct rb_names *names,
                             const struct rb_filter *filter, uint64_t id);
/* The rule is then the caller's to destroy. */
void rb_index_remove(struct rb_index *index, struct rb_rule *rule);

struct rb_search {
    const struct rb_names *names;
    struct rb_fifo *ids;     /* gets that of each rule that holds, once */
    int64_t effort;          /* as for rb_rule_try */
    struct rb_fifo *untried; /* gets the rules for which that did not last. It may be NULL. */
    /* Optional. It leaves out the rules for which this is false. */
    bool (*cares)(const struct rb_rule *rule, const void *context);
    const void *context;
};

/* It is called once for an event. */
void rb_index_match(const struct rb_index *index, struct rb_search *search);

#endif
