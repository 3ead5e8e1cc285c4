/* When a message expires, and whether it is urgent. A record that says either starts its headers
 * with one of RB_HANDLING_SIZE bytes, which no program sees. Needs no lock.
 *
 *     bytes | 1 | NUL | 9 | expiry | flags */
#ifndef RB_HANDLING_H
#define RB_HANDLING_H

#include "base/clock.h"
#include "mq/record.h"

#define RB_HANDLING_START "\2\1\0\11\0"

enum {
    RB_EXPIRY_AT = sizeof RB_HANDLING_START - 1,
    RB_HANDLING_SIZE = RB_EXPIRY_AT + sizeof(int64_t) + 1,
    RB_URGENT = 1,
};

struct rb_handling {
    /* Microseconds since 1970, or 0 for never. A publisher gives its time to live as a negative
     * number, and the broker puts the time in its place. */
    int64_t expiry;
    bool is_urgent;
};

static inline bool rb_has_handling(struct rb_bytes headers)
{
    return headers.size >= RB_HANDLING_SIZE &&
           memcmp(headers.data, RB_HANDLING_START, RB_EXPIRY_AT) == 0;
}

static inline struct rb_handling rb_handling_of(struct rb_bytes headers)
{
    struct rb_handling handling = {0};
    if (rb_has_handling(headers)) {
        memcpy(&handling.expiry, headers.data + RB_EXPIRY_AT, sizeof handling.expiry);
        handling.is_urgent = headers.data[RB_HANDLING_SIZE - 1] & RB_URGENT;
    }
    return handling;
}

static inline struct rb_bytes rb_after_handling(struct rb_bytes headers)
{
    if (!rb_has_handling(headers))
        return headers;
    return (struct rb_bytes){headers.data + RB_HANDLING_SIZE, headers.size - RB_HANDLING_SIZE};
}

static inline void rb_handling_write(uint8_t *place, struct rb_handling handling)
{
    memcpy(place, RB_HANDLING_START, RB_EXPIRY_AT);
    memcpy(place + RB_EXPIRY_AT, &handling.expiry, sizeof handling.expiry);
    place[RB_HANDLING_SIZE - 1] = handling.is_urgent ? RB_URGENT : 0;
}

static inline bool rb_expires_by(const struct rb_record *record, int64_t time)
{
    int64_t expiry = rb_handling_of(record->headers).expiry;
    return expiry > 0 && expiry <= time;
}

/* The broker's clock is `skew` ahead of this machine's. */
static inline bool rb_has_expired(const struct rb_record *record, int64_t skew)
{
    return rb_has_handling(record->headers) &&
           rb_expires_by(record, (int64_t)rb_wall_time() + skew);
}

#endif
