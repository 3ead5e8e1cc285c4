/* LIKE, in one pass over the text. Needs no lock. */
#ifndef RB_FILTER_LIKE_H
#define RB_FILTER_LIKE_H

#include "mq/record.h"

/* Bytes of a pattern. rbmq/_filter allows no more. */
#define RB_MOST_LIKE 1024

/* Takes an estimate of its nanoseconds off `*effort`. */
bool rb_is_like(struct rb_bytes text, struct rb_bytes pattern, int64_t *effort);

#endif
