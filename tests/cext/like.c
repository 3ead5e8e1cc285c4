/* LIKE in steps of any size, against a table of which prefixes match which. */
#include <string.h>

#include "check.h"
#include "mq/filter/filter.h"
#include "mq/filter/like.h"

enum {
    MOST_TEXT = 1500,
    MOST_PATTERN = 200,
    ANY_RUN = 3,
    ANY_CHARACTER,
};

/* Texts and patterns are lists of these. */
static const char *const SPELLINGS[] = {"a", "b", "\U0001f680", "\xff", "\xfe"};
_Static_assert(RB_ANY_RUN == 0xff && RB_ANY_CHARACTER == 0xfe, "as spelt above");

static struct rb_bytes spell(uint8_t *to, const int *characters, size_t count)
{
    char *end = (char *)to;
    for (size_t i = 0; i < count; i++)
        end = stpcpy(end, SPELLINGS[characters[i]]);
    return (struct rb_bytes){to, (size_t)(end - (char *)to)};
}

static bool is_like(const int *text, size_t size, const int *pattern, size_t length)
{
    bool matches[MOST_TEXT + 1] = {true};
    for (const int *sign = pattern; sign < pattern + length; sign++) {
        for (size_t i = 1; i <= size && *sign == ANY_RUN; i++)
            matches[i] |= matches[i - 1];
        for (size_t i = size + 1; i-- && *sign != ANY_RUN;)
            matches[i] = i && matches[i - 1] && (*sign == ANY_CHARACTER || *sign == text[i - 1]);
    }
    return matches[size];
}

/* Pieces of the text in their order, so that it often matches, and late. */
static size_t cut_pattern(int *pattern, const int *text, size_t size)
{
    size_t length = 0, blanks = between(0, 3);
    for (size_t at = 0; at < size && length < MOST_PATTERN - 1; length++) {
        if (!(any_bits() % (length ? 30 : 1))) {
            pattern[length] = ANY_RUN;
            at += between(0, size / 2);
        } else {
            pattern[length] = any_bits() % 8 < blanks ? ANY_CHARACTER : text[at];
            at++;
        }
    }
    if (length && any_bits() % 2)
        pattern[between(0, length - 1)] = (int)between(0, 2);
    pattern[length] = ANY_RUN;
    return length + (any_bits() % 4 > 0);
}

int main(int argc, char **argv)
{
    seed_from_arguments(argc, argv);
    size_t verdicts_after_a_stop[2] = {0};
    struct rb_like_place place = {0};
    for (int round = 0; round < 500; round++) {
        int text[MOST_TEXT], pattern[MOST_PATTERN];
        uint8_t text_bytes[4 * MOST_TEXT + 1], pattern_bytes[4 * MOST_PATTERN + 1];
        size_t size = between(0, MOST_TEXT);
        for (size_t i = 0; i < size; i++)
            text[i] = (int)between(0, 2);
        size_t length = cut_pattern(pattern, text, size), steps = 0;
        struct rb_bytes haystack = spell(text_bytes, text, size);
        struct rb_bytes needle = spell(pattern_bytes, pattern, length);
        enum rb_likeness verdict;
        do {
            int64_t effort = (int64_t)between(1, 8000);
            verdict = rb_like(haystack, needle, &place, &effort);
            CHECK(++steps < 100 && (verdict == RB_UNFINISHED) == (place.taken > 0));
        } while (verdict == RB_UNFINISHED);
        CHECK((verdict == RB_ALIKE) == is_like(text, size, pattern, length));
        verdicts_after_a_stop[verdict] += steps > 1;
    }
    CHECK(verdicts_after_a_stop[RB_UNLIKE] > 20 && verdicts_after_a_stop[RB_ALIKE] > 20);
    return 0;
}
