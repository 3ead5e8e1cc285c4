#include "mq/router.h"

/* A rate is kept in steps. Others would feel the bursts of long ones. */
#define SHARED_STEP RB_MILLISECOND
#define OWN_STEP (10 * RB_MILLISECOND)
#define MOST_SAVED (30 * RB_MILLISECOND)
/* Turns for filters and copies. A tenant that is alone only has to let others be heard. */
#define SHARED_TURN (20 * RB_MICROSECOND)
#define OWN_TURN RB_MILLISECOND
#define COMPANY_LASTS RB_SECOND

/* ---- Rates ---- */

void rb_rate_pay(struct rb_rate *rate, uint64_t bytes)
{
    rate->paid_at = rb_max(rate->paid_at, rb_now() - MOST_SAVED);
    rate->paid_at += (uint64_t)((double)bytes * rate->cost);
}

uint64_t rb_rate_allowance(const struct rb_rate *rate)
{
    if (!rate->cost)
        return UINT64_MAX;
    uint64_t now = rb_now(), saved = rb_min(now - rb_min(now, rate->paid_at), MOST_SAVED);
    return saved ? (uint64_t)((double)saved / rate->cost) + 1 : 0;
}

uint64_t rb_rate_due(const struct rb_rate *rate)
{
    if (!rate->cost)
        return 0;
    uint64_t due = rate->paid_at + (rb_turns_are_short() ? SHARED_STEP : OWN_STEP);
    return due > rb_now() ? due : 0;
}

/* ---- Turns ---- */

void rb_pace_note_change(struct rb_pace *pace, const struct rb_router *router)
{
    if (pace->activity->last) {
        pace->activity->changed_at = rb_now();
        rb_turns_shorten(pace->activity->changed_at + COMPANY_LASTS);
    }
    pace->activity->last = router;
}

static bool has_company(const struct rb_pace *pace)
{
    return rb_now() - pace->activity->changed_at < COMPANY_LASTS;
}

/* In company it leaves the processor for as long as it has had it. Alone it must still let other
 * threads have the lock, or no company could connect. */
uint64_t rb_pace_pause(const struct rb_pace *pace)
{
    if (has_company(pace))
        return SHARED_TURN + (uint64_t)(pace->effort < 0 ? -pace->effort : 0);
    return rb_lock_is_wanted() ? OWN_TURN / 4 : 0;
}

void rb_pace_begin_turn(struct rb_pace *pace)
{
    pace->effort = has_company(pace) ? SHARED_TURN : OWN_TURN;
}

/* Fresh pages take about a nanosecond for a byte. */
uint64_t rb_pace_copy(struct rb_pace *pace, uint64_t size, bool insists)
{
    if (!has_company(pace))
        return size;
    size = pace->effort > 0 || insists ? rb_min(size, RB_SHORT_TURN / 2) : 0;
    pace->effort -= (int64_t)size;
    return size;
}

uint64_t rb_pace_ask(struct rb_pace *pace, uint64_t *rests_until)
{
    if (pace->effort > 0) {
        *rests_until = 0;
    } else if (!*rests_until) {
        *rests_until = rb_now() + rb_pace_pause(pace);
    } else if (*rests_until <= rb_now()) {
        *rests_until = 0;
        rb_pace_begin_turn(pace);
    }
    return *rests_until;
}

/* ---- Inlets ---- */

/* What another broker or a stage brings has been paid for where it was published. */
static bool pays_to_publish(const struct rb_inlet *inlet)
{
    return !inlet->arrival.is_trunk && !inlet->cursor;
}

/* A broker that is stopping hands over all that it has. A router without timers has no clients. */
static uint64_t due_for(const struct rb_inlet *inlet)
{
    const struct rb_pace *pace = &inlet->router->pace;
    if (inlet->router->closing || !pace->alarm.worker)
        return 0;
    return rb_max(rb_rate_due(&pace->deliver),
                  pays_to_publish(inlet) ? rb_rate_due(&pace->publish) : 0);
}

uint64_t rb_inlet_allowance(const struct rb_inlet *inlet, size_t receivers)
{
    const struct rb_pace *pace = &inlet->router->pace;
    if (inlet->router->closing || !pace->alarm.worker)
        return UINT64_MAX;
    uint64_t most = !rb_turns_are_short()        ? UINT64_MAX
                    : pace->lead < RB_SHORT_TURN ? RB_SHORT_TURN
                                                 : 0;
    if (!pace->publish.cost && !pace->deliver.cost)
        return most;
    if (due_for(inlet))
        return 0;
    return rb_min(rb_min(most, rb_rate_allowance(&pace->deliver) / rb_max(receivers, 1)),
                  pays_to_publish(inlet) ? rb_rate_allowance(&pace->publish) : UINT64_MAX);
}

void rb_inlet_pay(struct rb_inlet *inlet, uint64_t payloads, uint64_t records)
{
    struct rb_pace *pace = &inlet->router->pace;
    if (rb_turns_are_short())
        pace->lead += records;
    if (pays_to_publish(inlet))
        rb_rate_spend(&pace->publish, rb_weight_of(payloads, records));
}

void rb_inlet_rest(struct rb_inlet *inlet)
{
    struct rb_pace *pace = &inlet->router->pace;
    uint64_t due = due_for(inlet);
    if (!pace->alarm.worker) {
        rb_pace_begin_turn(pace);
        rb_task_defer(&inlet->task);
        return;
    }
    if (!due && pace->effort <= 0)
        due = rb_now() + rb_pace_pause(pace);
    rb_list_append(&pace->resting, &inlet->waiting);
    if (!rb_timer_is_set(&pace->alarm) || due < pace->alarm.deadline)
        rb_timer_set(&pace->alarm, due);
}

void rb_pace_wake(struct rb_timer *alarm)
{
    struct rb_pace *pace = RB_CONTAINER(alarm, struct rb_pace, alarm);
    pace->lead -=
        rb_worker_is_behind(alarm->worker) ? rb_min(pace->lead, RB_SHORT_TURN) : pace->lead;
    rb_pace_begin_turn(pace);
    rb_inlets_wake(&pace->resting);
}
