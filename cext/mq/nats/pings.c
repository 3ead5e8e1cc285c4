/* When a client's PING counts.
 *
 * nats-py writes a PING straight to its socket, ahead of the operations that it has queued. Its
 * flush would then return before those have taken effect, and a message that is published next
 * could miss a new subscription. It does queue a PONG behind them. So it is sent a PING, and its
 * own counts from its answer. */
#include "mq/nats/nats.h"

/* If it is busy or does not read, what it had queued has still come by then. */
#define MOST_WAIT (100 * RB_MILLISECOND)
/* Concurrent flushes. Any more are answered as they come. */
#define MOST_EARLY 1000

static void answer(struct rb_nats *nats)
{
    rb_nats_add_step(nats, rb_nats_whole_end(nats),
                     (struct rb_call){RB_SAY_PONG, .parts[0] = RB_TEXT("PONG\r\n")});
}

static void on_timer(struct rb_timer *timer)
{
    struct rb_nats *nats = RB_CONTAINER(timer, struct rb_nats, pings.timer);
    /* It is not read during a call. */
    if (nats->order.has_call) {
        rb_timer_set(timer, rb_now() + MOST_WAIT);
        return;
    }
    nats->pings.others += nats->pings.early;
    for (; nats->pings.early; nats->pings.early--)
        answer(nats);
    rb_nats_stir(nats);
}

void rb_nats_ping(struct rb_nats *nats)
{
    nats->pings.others++;
    rb_nats_say(nats, RB_TEXT("PING\r\n"));
}

void rb_nats_hear_ping(struct rb_nats *nats)
{
    struct rb_nats_pings *pings = &nats->pings;
    /* The first is part of its greeting, which takes nothing but a PONG. */
    if (nats->terms.pings_early && pings->is_greeted && pings->early < MOST_EARLY &&
        !rb_nats_is_long_held(nats)) {
        pings->early++;
        pings->timer.expired = on_timer;
        if (!rb_timer_is_set(&pings->timer))
            rb_timer_set(&pings->timer, rb_now() + MOST_WAIT);
        rb_nats_say(nats, RB_TEXT("PING\r\n"));
    } else {
        answer(nats);
    }
    pings->is_greeted = true;
    rb_nats_note_ping(nats);
}

void rb_nats_hear_pong(struct rb_nats *nats)
{
    struct rb_nats_pings *pings = &nats->pings;
    nats->has_unread = nats->writing.pending;
    if (pings->others) {
        pings->others--;
    } else if (pings->early) {
        answer(nats);
        pings->early--;
    }
    if (pings->early)
        rb_timer_set(&pings->timer, rb_now() + MOST_WAIT);
    else
        rb_timer_cancel(&pings->timer);
}
