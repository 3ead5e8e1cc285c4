/* Joins a client's subscription to a stream from another broker, which then serves the client as
 * if it were its own: bytes go down, and credit and WANT frames go up.
 *
 * Invariant: both streams have the same capacity and the same positions, and a byte is released
 * upstream only once the client has consumed it. The functions are entries. */
#ifndef RB_RELAY_H
#define RB_RELAY_H

#include "buffer/input.h"
#include "buffer/subscription.h"
#include "mq/log/cursor.h"

struct rb_relay {
    struct rb_conn *upstream;
    /* Both are NULL once either has ended. */
    struct rb_input *input;
    struct rb_subscription *subscription;
    uint64_t passed; /* bytes that are queued for the client, or were */
};

/* Subscribes to `bid` on `upstream`, and takes over the client's subscription to that `bid`, which
 * must have carried nothing. */
enum rb_status rb_relay_create(struct rb_conn *client, struct rb_conn *upstream, uint32_t bid,
                               struct rb_relay **result);
/* Unless `upstream` is closed already, its peer sees a failure, and so expects the client back. */
void rb_relay_destroy(struct rb_relay *relay);

/* As rb_span_check, for a reading that is served from another broker's copy of `log`. */
enum rb_status rb_log_check_span(const struct rb_log *log, struct rb_span span);

#endif
