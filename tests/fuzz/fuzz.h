/* What the targets share: an assertion, and ways to take an input apart. Past its end, an input
 * reads as zeros. */
#ifndef RB_TESTS_FUZZ_H
#define RB_TESTS_FUZZ_H

#include <stdio.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/map.h"
#include "base/status.h"
#include "mq/record.h"

/* It aborts, so that the fuzzer keeps the input and prints the stack. */
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: %s: not true: %s\n", __FILE__, __LINE__, __func__,             \
                    #condition);                                                                   \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The seed decides the order of a map's entries, and an input has to take the same path again. */
static inline struct rb_bytes start_input(const uint8_t *data, size_t size)
{
    rb_hash_seed = 1;
    return (struct rb_bytes){data, size};
}

static inline struct rb_bytes take_bytes(struct rb_bytes *input, size_t most)
{
    struct rb_bytes taken = {input->data, rb_min(most, input->size)};
    input->data += taken.size;
    input->size -= taken.size;
    return taken;
}

static inline uint64_t take_number(struct rb_bytes *input, size_t width)
{
    uint64_t number = 0;
    struct rb_bytes bytes = take_bytes(input, width);
    memcpy(&number, bytes.data, bytes.size);
    return number;
}

/* A size of `width` bytes, and then that many. */
static inline struct rb_bytes take_sized(struct rb_bytes *input, size_t width)
{
    return take_bytes(input, take_number(input, width));
}

/* The sanitizer sees no overrun inside a ring or an input, but does see one past such a copy. */
static inline struct rb_bytes copy_exactly(struct rb_bytes bytes)
{
    uint8_t *copy = malloc(bytes.size);
    CHECK(copy);
    return (struct rb_bytes){bytes.size ? memcpy(copy, bytes.data, bytes.size) : copy, bytes.size};
}

static inline void free_copy(struct rb_bytes copy)
{
    free((void *)copy.data);
}

static inline bool are_same(struct rb_bytes a, struct rb_bytes b)
{
    return a.size == b.size && (!a.size || memcmp(a.data, b.data, a.size) == 0);
}

static inline struct rb_bytes text_of(const char *text)
{
    return (struct rb_bytes){(const uint8_t *)text, strlen(text)};
}

#endif
