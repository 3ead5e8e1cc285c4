/* The sending side of loans: the pools that a subscription's receiver has, and the loans that it
 * has not returned. */
#ifndef RB_LENDING_H
#define RB_LENDING_H

#include "base/map.h"
#include "buffer/ring.h"
#include "net/transport.h"

/* A receiver that keeps more than so many windows' worth, and more than a few, gets copies. */
enum {
    RB_WINDOWS_LENT = 4,
    RB_FEW_LOANS = 8,
};

struct rb_subscription;

struct rb_lending {
    bool is_welcome;
    struct rb_map showings; /* by the pool's id */
    struct rb_map loans;    /* by their positions in this stream */
    uint64_t bytes;
};

enum rb_lent {
    RB_NOT_LENT,
    RB_LENT,
    RB_LENT_SOON, /* the receiver has yet to answer for the pool */
};

/* Adds the range to the batch as a loan, and spends its credit, if it is a whole one that can be
 * lent now. */
enum rb_lent rb_lending_try(struct rb_subscription *subscription, struct rb_range range,
                            struct rb_batch *batch);
enum rb_status rb_lending_on_frame(struct rb_subscription *subscription,
                                   const struct rb_frame *frame, const uint8_t *body);
/* The receiver may still be reading, and may go on, so every pool that it has is recalled. */
void rb_lending_end(struct rb_subscription *subscription);

#endif
