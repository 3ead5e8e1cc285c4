/* How a call ended, and the text that says why. The text belongs to the calling thread. */
#ifndef RB_STATUS_H
#define RB_STATUS_H

#include <stddef.h>

enum rb_status {
    RB_OK,
    RB_AGAIN, /* not yet: the deadline passed or a signal came. Carries no text. */
    RB_CLOSED,
    RB_LOST,
    RB_FULL,
    RB_TOO_LARGE,
    RB_MISUSE,
    RB_SYSTEM,
    RB_UNAVAILABLE,
    RB_EVICTED, /* lost on purpose, so trying again is no cure */
    RB_STORAGE, /* what was sent cannot be stored, or read back */
};

enum {
    RB_TEXT_MAX = 400
};

/* Records the reason for this thread, and returns `status`. */
enum rb_status rb_fail(enum rb_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* RB_LOST, with what a peer has said made safe to print. */
enum rb_status rb_fail_quoting(const char *event, const unsigned char *words, size_t size);
const char *rb_failure(void);

/* Zeroed memory for bookkeeping. It aborts if there is none: all that a peer or a user can make
 * large is a region, which fails with an error. */
void *rb_alloc(size_t size);
void *rb_alloc_aligned(size_t alignment, size_t size);
void *rb_realloc(void *memory, size_t size);
char *rb_strdup(const char *text);

#endif
