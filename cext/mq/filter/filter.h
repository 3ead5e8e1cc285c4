/* A compiled filter, as rbmq/_filter makes it: tests that say whether it holds, and clauses that
 * say where an index should keep it. */
#ifndef RB_FILTER_H
#define RB_FILTER_H

#include "mq/filter/value.h"

/* NOT has been pushed into the tests, so each either is TRUE or is not: NULL needs no third way. */
enum rb_operator {
    /* A comparison is the set of the orders for which it holds. */
    RB_LESS = 1,
    RB_EQUAL = 2,
    RB_GREATER = 4,
    RB_IS_NULL = 8,
    RB_IS_NOT_NULL,
    RB_IN,     /* its values are sorted: by sort, and then within it */
    RB_NOT_IN, /* likewise, and of one sort */
    RB_LIKE,
    RB_NOT_LIKE,
};

/* In the pattern of a LIKE. UTF-8 has neither byte. */
enum {
    RB_ANY_RUN = 0xff,
    RB_ANY_CHARACTER = 0xfe,
};

/* Where a test leads: to a later one, or to one of these. */
enum {
    RB_HOLDS = -1,
    RB_FAILS = -2,
};

struct rb_filter_test {
    uint8_t operator;
    int32_t if_true, if_false;
    struct rb_bytes name;
    struct rb_bytes other; /* the header that it is compared with, if there are no values */
    const struct rb_value *values;
    size_t value_count;
};

enum {
    RB_MOST_KEYS = 4,
    RB_MOST_RANGES = 2,
};

/* The header equals `value`, or with `is_prefix` is text that starts with it. */
struct rb_key {
    struct rb_bytes name;
    struct rb_value value;
    bool is_prefix;
};

/* The header is a number whose nearest double is from `low` to `high`. */
struct rb_bounds {
    struct rb_bytes name;
    double low, high;
};

/* The filter holds only if one of its clauses does. A clause names only headers that tests do. */
struct rb_clause {
    struct rb_key keys[RB_MOST_KEYS];
    struct rb_bounds ranges[RB_MOST_RANGES];
    size_t key_count, range_count;
    bool suffices; /* if it holds, so does the filter */
};

struct rb_filter {
    int32_t start;
    struct rb_filter_test *tests;
    struct rb_clause *clauses;
    size_t test_count, clause_count;
};

#endif
