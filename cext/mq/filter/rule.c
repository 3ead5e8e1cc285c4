#include "mq/filter/rule.h"

#include <stdlib.h>

#include "base/status.h"

/* Estimates, in nanoseconds and in bytes for one. */
enum {
    TEST_COST = 10,
    COMPARED_AT_ONCE = 16
};

/* ---- Making ---- */

static void copy_values(struct rb_value *to, const struct rb_filter_test *test, uint8_t **data)
{
    for (size_t i = 0; i < test->value_count; i++) {
        to[i] = test->values[i];
        if (rb_value_has_data(&to[i])) {
            to[i].data = memcpy(*data, to[i].data, to[i].size);
            *data += to[i].size;
        }
    }
}

struct rb_rule *rb_rule_create(struct rb_names *names, const struct rb_filter *filter, uint64_t id)
{
    const struct rb_filter_test *first = filter->tests, *end = first + filter->test_count;
    size_t listed = 0, data_size = 0;
    for (const struct rb_filter_test *test = first; test < end; test++) {
        listed += test->value_count > 1 ? test->value_count : 0;
        for (size_t i = 0; i < test->value_count; i++)
            data_size += rb_value_has_data(&test->values[i]) ? test->values[i].size : 0;
    }
    struct rb_rule *rule = rb_alloc(sizeof *rule + filter->test_count * sizeof(struct rb_test) +
                                    filter->clause_count * sizeof(struct rb_placing) +
                                    listed * sizeof(struct rb_value) + data_size);
    rule->id = id;
    rule->start = filter->start;
    rule->placings = (struct rb_placing *)(rule->tests + filter->test_count);
    struct rb_value *list = (struct rb_value *)(rule->placings + filter->clause_count);
    uint8_t *data = (uint8_t *)(list + listed);
    for (const struct rb_filter_test *from = first; from < end; from++) {
        struct rb_test *test = &rule->tests[rule->test_count++];
        *test = (struct rb_test){rb_names_take(names, from->name), from->if_true,  from->if_false,
                                 (uint32_t)from->value_count,      from->operator, .other = NULL};
        if (from->value_count > 1) {
            copy_values(list, from, &data);
            test->list = list;
            list += from->value_count;
        } else if (from->value_count) {
            copy_values(&test->value, from, &data);
        } else if (from->operator < RB_IS_NULL) {
            test->other = rb_names_take(names, from->other);
        }
    }
    return rule;
}

void rb_rule_destroy(struct rb_names *names, struct rb_rule *rule)
{
    for (struct rb_test *test = rule->tests; test < rule->tests + rule->test_count; test++) {
        rb_names_drop(names, test->name);
        if (!test->value_count && test->other)
            rb_names_drop(names, test->other);
    }
    free(rule);
}

/* ---- Trying ---- */

static bool is_listed(const struct rb_value *value, const struct rb_value *list, size_t count)
{
    while (count) {
        const struct rb_value *middle = list + count / 2;
        int order = value->sort != middle->sort ? value->sort - middle->sort
                                                : rb_value_compare(value, middle);
        if (!order)
            return true;
        list = order > 0 ? middle + 1 : list;
        count = order > 0 ? count - count / 2 - 1 : count / 2;
    }
    return false;
}

static bool compares(const struct rb_value *a, const struct rb_value *b, uint8_t orders)
{
    if (a->sort != b->sort || a->sort == RB_MISSING || a->sort == RB_NOT_A_NUMBER)
        return false;
    if (orders == RB_EQUAL)
        return rb_value_equals(a, b);
    int order = rb_value_compare(a, b);
    return orders & (order < 0 ? RB_LESS : order ? RB_GREATER : RB_EQUAL);
}

static struct rb_bytes text_of(const struct rb_value *value)
{
    return (struct rb_bytes){value->data, value->size};
}

/* The result does not count if it leaves `like` under way. */
static inline bool passes(const struct rb_test *test, struct rb_like_place *like, int64_t *effort)
{
    const struct rb_name *name = test->name;
    const struct rb_value *value = &name->value;
    *effort -= TEST_COST + (rb_value_has_data(value) ? value->size / COMPARED_AT_ONCE : 0);
    if (test->operator < RB_IS_NULL) {
        const struct rb_value *other =
            test->value_count ? &test->value : rb_name_as(test->other, name->spelt.sort);
        return compares(rb_name_as(name, other->sort), other, test->operator);
    }
    const struct rb_value *list = test->value_count > 1 ? test->list : &test->value;
    switch (test->operator) {
    case RB_IN:
        return is_listed(value, list, test->value_count) ||
               (name->spelt.sort && is_listed(&name->spelt, list, test->value_count));
    case RB_NOT_IN:
        value = rb_name_as(name, list->sort);
        return value->sort == list->sort && !is_listed(value, list, test->value_count);
    case RB_LIKE:
    case RB_NOT_LIKE:
        if (value->sort != RB_TEXT)
            like->taken = 0; /* It may have been text in the last turn, in a client's memory. */
        return value->sort == RB_TEXT && (rb_like(text_of(value), text_of(list), like, effort) ==
                                          RB_ALIKE) == (test->operator == RB_LIKE);
    default:
        return (value->sort == RB_MISSING) == (test->operator == RB_IS_NULL);
    }
}

int32_t rb_rule_go_on(const struct rb_rule *rule, int32_t next, struct rb_like_place *like,
                      int64_t *effort)
{
    int64_t left = *effort;
    while (next >= 0 && left > 0) {
        const struct rb_test *test = &rule->tests[next];
        bool is_true = passes(test, like, &left);
        if (like->taken)
            left = left > 0 ? 0 : left;
        else
            next = is_true ? test->if_true : test->if_false;
    }
    *effort = left;
    return next;
}

int32_t rb_rule_try(const struct rb_rule *rule, int64_t *effort)
{
    struct rb_like_place like;
    like.taken = 0;
    return rb_rule_go_on(rule, rule->start, &like, effort);
}
