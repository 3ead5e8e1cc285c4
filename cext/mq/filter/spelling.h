/* Numbers and truths as text, whatever the process's locale. Needs no lock. */
#ifndef RB_FILTER_SPELLING_H
#define RB_FILTER_SPELLING_H

#include "mq/filter/value.h"

enum {
    RB_MOST_SPELT = 32 /* bytes that rb_spell_real writes */
};

/* A number as a filter would write it, or true or false in any case. Other text is missing. */
struct rb_value rb_value_spelt_by(struct rb_bytes text);
/* Writes the fewest digits, from 15 on, that read back as the same number. Returns their end. */
char *rb_spell_real(char *out, double real);

#endif
