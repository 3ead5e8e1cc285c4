/* A filter in one block of memory, bound to names, ready to be tried on their event. */
#ifndef RB_FILTER_RULE_H
#define RB_FILTER_RULE_H

#include "mq/filter/filter.h"
#include "mq/filter/like.h"
#include "mq/filter/names.h"

struct rb_test {
    struct rb_name *name;
    int32_t if_true, if_false;
    uint32_t value_count;
    uint8_t operator;
    union {
        struct rb_value value;       /* if it has one */
        const struct rb_value *list; /* if it has more */
        struct rb_name *other; /* if it has none: NULL, or the header that it is compared with */
    };
};

/* Where an index keeps one of its clauses. */
struct rb_placing {
    struct rb_lane *lane;
    double low;
};

struct rb_rule {
    uint64_t id, serial; /* its owner's */
    uint64_t event;      /* the last one that it was tried on */
    struct rb_placing *placings;
    uint32_t placing_count, test_count;
    int32_t start;
    struct rb_test tests[];
};

/* It has room for a placing for each clause. */
struct rb_rule *rb_rule_create(struct rb_names *names, const struct rb_filter *filter, uint64_t id);
void rb_rule_destroy(struct rb_names *names, struct rb_rule *rule);
/* Makes its tests while `*effort` lasts, and takes an estimate of their nanoseconds off that.
 * Returns the verdict, or the test that is due. It makes each test once at most. */
int32_t rb_rule_try(const struct rb_rule *rule, int64_t *effort);
/* The same from the test `next`, and from `like` within that. */
int32_t rb_rule_go_on(const struct rb_rule *rule, int32_t next, struct rb_like_place *like,
                      int64_t *effort);

#endif
