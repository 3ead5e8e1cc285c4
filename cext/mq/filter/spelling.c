#include "mq/filter/spelling.h"

#include <errno.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

/* Room for every digit of the largest double. */
#define LONGEST_NUMBER 400

static locale_t plain_locale(void)
{
    return newlocale(LC_ALL_MASK, "C", (locale_t)0);
}

struct rb_value rb_value_spelt_by(struct rb_bytes text)
{
    struct rb_value value = {RB_MISSING, .integer = 0};
    char copy[LONGEST_NUMBER + 1], *end;
    if (!text.size || text.size > LONGEST_NUMBER)
        return value;
    *(char *)mempcpy(copy, text.data, text.size) = 0;
    locale_t locale = plain_locale();
    bool is_true = text.size == 4 && !strcasecmp_l(copy, "true", locale);
    if (is_true || (text.size == 5 && !strcasecmp_l(copy, "false", locale))) {
        value = (struct rb_value){RB_TRUTH, .integer = is_true};
    } else if (strspn(copy, "0123456789+-.eE") == text.size) {
        errno = 0;
        int64_t integer = strtoll_l(copy, &end, 10, locale);
        double real;
        if (!*end && !errno)
            value = (struct rb_value){RB_NUMBER, .integer = integer};
        else if (isfinite(real = strtod_l(copy, &end, locale)) && !*end)
            value = rb_value_of_real(real);
    }
    freelocale(locale);
    return value;
}

char *rb_spell_real(char *out, double real)
{
    locale_t locale = plain_locale(), before = uselocale(locale);
    int size, digits = 15;
    do
        size = snprintf(out, RB_MOST_SPELT, "%.*g", digits, isnan(real) ? NAN : real);
    while (++digits <= 17 && strtod(out, NULL) != real);
    freelocale(uselocale(before));
    /* As Python writes it, so that it does not pass for an integer. */
    return strpbrk(out, ".en") ? out + size : mempcpy(out + size, ".0", 2);
}
