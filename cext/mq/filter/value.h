/* The values that filters compare. Needs no lock. */
#ifndef RB_FILTER_VALUE_H
#define RB_FILTER_VALUE_H

#include <math.h>

#include "mq/topic.h"

/* Values of one sort can be compared. */
enum rb_sort {
    RB_MISSING,
    RB_NUMBER,
    RB_TEXT,
    RB_BLOB,
    RB_TRUTH,
    RB_NOT_A_NUMBER, /* it is there, but no comparison with it holds */
};

/* Invariant: a number that 64 bits hold as an integer is one, so equal values have equal fields. */
struct rb_value {
    uint8_t sort;
    bool is_real;
    uint32_t size; /* of `data` */
    union {
        int64_t integer; /* a truth is 0 or 1 */
        double real;
        const uint8_t *data;
    };
};

static inline bool rb_value_has_data(const struct rb_value *value)
{
    return value->sort == RB_TEXT || value->sort == RB_BLOB;
}

static inline struct rb_value rb_value_of_real(double real)
{
    if (real >= -0x1p63 && real < 0x1p63 && real == (double)(int64_t)real)
        return (struct rb_value){RB_NUMBER, .integer = (int64_t)real};
    return (struct rb_value){isnan(real) ? RB_NOT_A_NUMBER : RB_NUMBER, true, .real = real};
}

/* `bytes` are as in a header. The value refers to them if they are a string, or bytes. */
static inline struct rb_value rb_value_of(enum rb_header_type type, struct rb_bytes bytes)
{
    struct rb_value value = {RB_NUMBER, .integer = 0};
    if (type == RB_HEADER_STRING || type == RB_HEADER_BYTES)
        return (struct rb_value){type == RB_HEADER_STRING ? RB_TEXT : RB_BLOB,
                                 .size = (uint32_t)bytes.size, .data = bytes.data};
    if (type == RB_HEADER_BOOL)
        return (struct rb_value){RB_TRUTH, .integer = bytes.data[0] != 0};
    memcpy(&value.integer, bytes.data, sizeof value.integer);
    return type == RB_HEADER_INT ? value : rb_value_of_real(value.real);
}

/* The nearest double, or NaN for what is no number. */
static inline double rb_value_number(const struct rb_value *value)
{
    return value->sort != RB_NUMBER ? NAN : value->is_real ? value->real : (double)value->integer;
}

/* Negative, 0 or positive, for two values of one sort. Text is in the order of its code points. */
static inline int rb_value_compare(const struct rb_value *a, const struct rb_value *b)
{
    if (rb_value_has_data(a)) {
        int order = memcmp(a->data, b->data, a->size < b->size ? a->size : b->size);
        return order ? order : (a->size > b->size) - (a->size < b->size);
    }
    if (!a->is_real && !b->is_real)
        return (a->integer > b->integer) - (a->integer < b->integer);
    double left = rb_value_number(a), right = rb_value_number(b);
    /* Rounding keeps the order, and only 2^63 is a real that an integer can round to. */
    return left == right ? a->is_real - b->is_real : (left > right) - (left < right);
}

static inline bool rb_value_equals(const struct rb_value *a, const struct rb_value *b)
{
    if (a->sort != b->sort)
        return false;
    if (rb_value_has_data(a))
        return rb_bytes_equal((struct rb_bytes){a->data, a->size},
                              (struct rb_bytes){b->data, b->size});
    return a->is_real == b->is_real && a->integer == b->integer;
}

static inline uint64_t rb_value_hash(const struct rb_value *value)
{
    if (rb_value_has_data(value))
        return rb_hash_bytes(value->sort, (struct rb_bytes){value->data, value->size});
    return (uint64_t)value->integer;
}

#endif
