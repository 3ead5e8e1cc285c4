/* A pattern is *stretches*, with a run of any characters between each two. The first and the last
 * have their places. Each of the others is taken where it first fits, which leaves the most for the
 * rest, so nothing is tried twice. */
#include "mq/filter/like.h"

#include "base/clock.h"
#include "mq/filter/filter.h"

#define MOST_WORDS (RB_MOST_LIKE / 64)
/* Bytes of text that are read however little effort is left. */
#define LEAST_STEP 256

static size_t words_for(struct rb_bytes stretch)
{
    return (stretch.size + 63) / 64;
}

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

/* Each of these four returns whether the stretch is there, and takes what it has read off the text.
 */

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
    drop(text, found ? (size_t)(found - text->data) + stretch.size : text->size);
    return found;
}

/* It goes on from `live`, so the text may come in parts. */
static bool take_bit_by_bit(struct rb_bytes *text, struct rb_bytes stretch, uint64_t *restrict live)
{
    uint16_t slots[256] = {0}, count = 0;
    uint64_t places[257][MOST_WORDS];
    size_t words = words_for(stretch);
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
    return live[words - 1] & last;
}

/* Takes the text up to the end of the stretch, or as far as it has looked. */
static enum rb_likeness seek(struct rb_bytes *text, struct rb_bytes stretch, uint64_t *live,
                             bool has_begun, int64_t *effort)
{
    size_t cost = 1 + words_for(stretch), most = LEAST_STEP;
    if (*effort > (int64_t)(LEAST_STEP * cost))
        most = (size_t)*effort / cost;
    struct rb_bytes part = {text->data, rb_min(text->size, most)};
    bool is_whole = part.size == text->size, is_there;
    if (!has_begun && is_whole && !memchr(stretch.data, RB_ANY_CHARACTER, stretch.size)) {
        is_there = take_literal(&part, stretch);
    } else {
        if (!has_begun)
            memset(live, 0, words_for(stretch) * sizeof *live);
        is_there = take_bit_by_bit(&part, stretch, live);
    }
    *effort -= (int64_t)((size_t)(part.data - text->data) * cost);
    drop(text, (size_t)(part.data - text->data));
    if (is_there)
        finish_character(text);
    return is_there ? RB_ALIKE : is_whole ? RB_UNLIKE : RB_UNFINISHED;
}

enum rb_likeness rb_like(struct rb_bytes text, struct rb_bytes pattern, struct rb_like_place *place,
                         int64_t *effort)
{
    const uint8_t *end = pattern.data + pattern.size;
    const uint8_t *run = memchr(pattern.data, RB_ANY_RUN, pattern.size);
    size_t taken = place->taken;
    place->taken = 0;
    *effort -= (int64_t)pattern.size;
    if (!run)
        return take_start(&text, pattern) && !text.size ? RB_ALIKE : RB_UNLIKE;
    const uint8_t *last_run = memrchr(run, RB_ANY_RUN, (size_t)(end - run));
    if (pattern.size > RB_MOST_LIKE ||
        !take_start(&text, (struct rb_bytes){pattern.data, (size_t)(run - pattern.data)}) ||
        !take_end(&text, (struct rb_bytes){last_run + 1, (size_t)(end - last_run - 1)}))
        return RB_UNLIKE;
    const uint8_t *start = text.data;
    if (taken) {
        drop(&text, rb_min(taken, text.size)); /* A client may have changed it meanwhile. */
        run = pattern.data + place->run;
    }
    for (const uint8_t *next; run < last_run; run = next, taken = 0) {
        next = memchr(run + 1, RB_ANY_RUN, (size_t)(last_run - run));
        struct rb_bytes stretch = {run + 1, (size_t)(next - run - 1)};
        enum rb_likeness found =
            stretch.size ? seek(&text, stretch, place->live, taken, effort) : RB_ALIKE;
        if (found == RB_UNFINISHED) {
            place->taken = (size_t)(text.data - start);
            place->run = (size_t)(run - pattern.data);
        }
        if (found != RB_ALIKE)
            return found;
    }
    return RB_ALIKE;
}
