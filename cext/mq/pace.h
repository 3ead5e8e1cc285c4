/* How fast a tenant may go: its rates, and its turns at the processor for filters and long copies.
 * An inlet that has run out of either *rests*, which withholds its credit and drops nothing. */
#ifndef RB_PACE_H
#define RB_PACE_H

#include "base/clock.h"
#include "net/reactor.h"

struct rb_router;
struct rb_inlet;

struct rb_rate {
    double cost;      /* nanoseconds for a byte, or 0 for no limit */
    uint64_t paid_at; /* when the bytes so far are paid for */
};

/* Who has lately had work, among the routers of one broker. */
struct rb_activity {
    size_t references;
    const struct rb_router *last; /* only to compare */
    uint64_t changed_at;
};

struct rb_pace {
    struct rb_rate publish, deliver;
    int64_t effort; /* what is left of its turn, in nanoseconds as estimated */
    /* In short turns, the bytes that it has routed and that links have had no turn for. Its alarm
     * queues behind those links, so it cannot outrun subscribers that would drop messages. */
    uint64_t lead;
    struct rb_activity *activity;
    struct rb_list resting;
    struct rb_timer alarm;
};

/* What messages count for. Their topics and headers do only where they outweigh the payloads. */
static inline uint64_t rb_weight_of(uint64_t payloads, uint64_t records)
{
    return rb_max(payloads, records / 2);
}

void rb_rate_pay(struct rb_rate *rate, uint64_t bytes);
/* How many bytes may go now. */
uint64_t rb_rate_allowance(const struct rb_rate *rate);
/* When it is worth going on, or 0 if that is now. */
uint64_t rb_rate_due(const struct rb_rate *rate);

static inline void rb_rate_spend(struct rb_rate *rate, uint64_t bytes)
{
    if (rate->cost)
        rb_rate_pay(rate, bytes);
}

void rb_pace_note_change(struct rb_pace *pace, const struct rb_router *router);

static inline void rb_pace_note_work(struct rb_pace *pace, const struct rb_router *router)
{
    if (pace->activity->last != router)
        rb_pace_note_change(pace, router);
}

/* For one that has found no effort left. Returns how long to pause before the next turn. */
uint64_t rb_pace_pause(const struct rb_pace *pace);
void rb_pace_begin_turn(struct rb_pace *pace);

/* How many of `size` bytes it may copy now: none if its turn is over, unless it `insists`. */
uint64_t rb_pace_copy(struct rb_pace *pace, uint64_t size, bool insists);

/* For one that has no inlet to rest, and looks again by itself. Returns when to, or 0 to go on now.
 * It keeps the end of its pause in `*rests_until`. */
uint64_t rb_pace_ask(struct rb_pace *pace, uint64_t *rests_until);

/* How many bytes of records it may route now, to that many. */
uint64_t rb_inlet_allowance(const struct rb_inlet *inlet, size_t receivers);
void rb_inlet_pay(struct rb_inlet *inlet, uint64_t payloads, uint64_t records);
void rb_inlet_rest(struct rb_inlet *inlet);
void rb_pace_wake(struct rb_timer *alarm);

#endif
