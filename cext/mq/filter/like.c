/* A pattern is *stretches*, with a run of any characters between each two. The first and the last
 * have their places. Each of the others is taken where it first fits, which leaves the most for the
 * rest, so nothing is tried twice. */
#include "mq/filter/like.h"

#include "mq/filter/filter.h"

#define MOST_WORDS (RB_MOST_LIKE / 64)

static bool continues_character(uint8_t byte)
{
    return (byte & 0xc0) == 0x80;
}

static void drop(struct rb_bytes *text, size_t size)
{
    text->data += size;
    text->size -= size;
}

static void finish_character(struct rb_bytes *text)
{
    while (text->size && continues_character(text->data[0]))
        drop(text, 1);
}

/* Each of these four returns whether the stretch is there, and takes it off the text. */

static bool take_start(struct rb_bytes *text, struct rb_bytes stretch)
{
    for (size_t i = 0; i < stretch.size; i++) {
        bool is_any = stretch.data[i] == RB_ANY_CHARACTER;
        if (!text->size || (!is_any && text->data[0] != stretch.data[i]))
            return false;
        drop(text, 1);
        if (is_any)
            finish_character(text);
    }
    return true;
}

static bool take_end(struct rb_bytes *text, struct rb_bytes stretch)
{
    while (stretch.size--) {
        bool is_any = stretch.data[stretch.size] == RB_ANY_CHARACTER;
        while (is_any && text->size && continues_character(text->data[text->size - 1]))
            text->size--;
        if (!text->size-- || (!is_any && text->data[text->size] != stretch.data[stretch.size]))
            return false;
    }
    return true;
}

static bool take_literal(struct rb_bytes *text, struct rb_bytes stretch)
{
    const uint8_t *found = memmem(text->data, text->size, stretch.data, stretch.size);
    if (found)
        drop(text, (size_t)(found - text->data) + stretch.size);
    return found;
}

/* Bit n of `live` says that the text so far ends with the stretch's first n + 1 bytes. */
static bool take_with_blanks(struct rb_bytes *text, struct rb_bytes stretch)
{
    uint16_t slots[256] = {0}, count = 0;
    uint64_t places[257][MOST_WORDS], live[MOST_WORDS];
    size_t words = (stretch.size + 63) / 64;
    if (words > MOST_WORDS)
        return false;
    memset(live, 0, words * sizeof *live);
    memset(places[0], 0, words * sizeof *live);
    for (size_t i = 0; i < stretch.size; i++) {
        if (!slots[stretch.data[i]])
            memset(places[slots[stretch.data[i]] = ++count], 0, words * sizeof *live);
        places[slots[stretch.data[i]]][i / 64] |= UINT64_C(1) << i % 64;
    }
    const uint64_t *blanks = places[slots[RB_ANY_CHARACTER]];
    uint64_t last = UINT64_C(1) << (stretch.size - 1) % 64;
    for (; text->size && !(live[words - 1] & last); drop(text, 1)) {
        const uint64_t *same = places[slots[text->data[0]]];
        bool stays = continues_character(text->data[0]);
        for (uint64_t i = 0, carry = 1; i < words; i++) {
            uint64_t next = live[i] << 1 | carry;
            carry = live[i] >> 63;
            live[i] = (next & same[i]) | (blanks[i] & (stays ? live[i] : next));
        }
    }
    finish_character(text);
    return live[words - 1] & last;
}

bool rb_is_like(struct rb_bytes text, struct rb_bytes pattern, int64_t *effort)
{
    const uint8_t *end = pattern.data + pattern.size;
    const uint8_t *run = memchr(pattern.data, RB_ANY_RUN, pattern.size);
    *effort -= (int64_t)pattern.size;
    if (!run)
        return take_start(&text, pattern) && !text.size;
    const uint8_t *last_run = memrchr(run, RB_ANY_RUN, (size_t)(end - run));
    if (!take_start(&text, (struct rb_bytes){pattern.data, (size_t)(run - pattern.data)}) ||
        !take_end(&text, (struct rb_bytes){last_run + 1, (size_t)(end - last_run - 1)}))
        return false;
    *effort -= run < last_run ? (int64_t)(text.size * (2 + pattern.size / 64)) : 0;
    for (const uint8_t *next; run < last_run; run = next) {
        next = memchr(run + 1, RB_ANY_RUN, (size_t)(last_run - run));
        struct rb_bytes stretch = {run + 1, (size_t)(next - run - 1)};
        bool has_blanks = memchr(stretch.data, RB_ANY_CHARACTER, stretch.size);
        if (stretch.size && !(has_blanks ? take_with_blanks : take_literal)(&text, stretch))
            return false;
    }
    return true;
}
