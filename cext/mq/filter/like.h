/* LIKE, in one pass over the text. Needs no lock. */
#ifndef RB_FILTER_LIKE_H
#define RB_FILTER_LIKE_H

#include "mq/record.h"

/* Bytes of a pattern. rbmq/_filter allows no more. */
#define RB_MOST_LIKE 1024

enum rb_likeness {
    RB_UNLIKE,
    RB_ALIKE,
    RB_UNFINISHED,
};

/* Where a LIKE has stopped. One that has not begun needs only a `taken` of 0. */
struct rb_like_place {
    size_t taken;                     /* bytes of the text, after the pattern's first stretch */
    size_t run;                       /* where in the pattern the stretch follows that is sought */
    uint64_t live[RB_MOST_LIKE / 64]; /* bit n: the text so far ends with its first n + 1 bytes */
};

/* Goes on from `place` while `*effort` lasts, and takes an estimate of its nanoseconds off that.
 * With a verdict, `place` is back at the start. */
enum rb_likeness rb_like(struct rb_bytes text, struct rb_bytes pattern, struct rb_like_place *place,
                         int64_t *effort);

#endif
