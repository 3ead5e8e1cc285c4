#include "net/spin.h"

#include <sched.h>
#include <stdatomic.h>

#include "base/clock.h"

/* Longer than the usual round trip through a broker over loopback TCP, which is 20 to 40 µs. */
#define SPIN_TIME (50 * RB_MICROSECOND)
#define SHORT_WAIT (100 * RB_MICROSECOND)
#define LOST_TURN (500 * RB_MICROSECOND)
#define LEAST_REST (2 * RB_MILLISECOND)
#define MOST_REST RB_SECOND
#define MOST_MISSES 4
#define BULK_BYTES (16 << 10)

/* Bytes that the process has sent and received. Relaxed: it only guides a guess. */
static _Atomic uint64_t traffic;

static uint64_t traffic_so_far(void)
{
    return atomic_load_explicit(&traffic, memory_order_relaxed);
}

void rb_spin_note_traffic(uint64_t bytes)
{
    atomic_store_explicit(&traffic, traffic_so_far() + bytes, memory_order_relaxed);
}

/* Stops spinning for a while, and for longer each time that the reason is still there. */
static void rest(struct rb_spin *spin, uint64_t now)
{
    bool again = now < spin->rests_until + spin->rest;
    spin->rest = again ? rb_min(4 * spin->rest, MOST_REST) : LEAST_REST;
    spin->rests_until = now + spin->rest;
    spin->misses = 0;
}

int rb_spin_then_sleep(struct rb_spin *spin, rb_look *look, void *subject)
{
    uint64_t start = rb_now(), now = start, before = spin->traffic;
    spin->traffic = traffic_so_far();
    if (spin->traffic - before > BULK_BYTES) {
        spin->promising = false;
        return look(subject, true);
    }
    int result = 0;
    if (spin->promising && start >= spin->rests_until) {
        while (!result && now - start < SPIN_TIME) {
            sched_yield();
            result = look(subject, false);
            now = rb_now();
        }
        spin->misses = result ? 0 : spin->misses + 1;
        /* A sleeper is woken ahead of a busy thread; one that has yielded waits out its turn. */
        if (now - start > LOST_TURN || spin->misses >= MOST_MISSES)
            rest(spin, now);
    }
    if (!result) {
        result = look(subject, true);
        now = rb_now();
    }
    spin->promising = now - start < SHORT_WAIT;
    return result;
}
