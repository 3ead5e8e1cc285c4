#include "buffer/window.h"

/* A busy machine can make any one trip take this long, so a link is long only if several do. */
#define LONG_TRIP RB_MILLISECOND
#define TRIPS_TO_BE_SURE 3
/* What a window that shrinks lets bytes wait: enough to bridge a turn of the scheduler. */
#define ALLOWED_WAIT (10 * RB_MILLISECOND)
#define LEAST_EPOCH (20 * RB_MILLISECOND)
#define FIRST_SHRUNK_WINDOW (64 << 10)
#define MOST_CHANGE 4

struct rb_window rb_window_start(uint64_t size, unsigned sizing, uint64_t now)
{
    return (struct rb_window){
        .sizing = sizing,
        .size = sizing & RB_SHRINKS ? rb_min(size, FIRST_SHRUNK_WINDOW) : size,
        .asked_for = size,
        .shortest_trip = RB_NEVER,
        .epoch_at = now,
    };
}

bool rb_window_note_trip(struct rb_window *window, uint64_t trip)
{
    window->shortest_trip = rb_min(window->shortest_trip, trip);
    if (window->trips > TRIPS_TO_BE_SURE)
        return false;
    /* The last one is to tell the sender the result. */
    return ++window->trips <= TRIPS_TO_BE_SURE && window->shortest_trip >= LONG_TRIP;
}

uint64_t rb_window_trip(const struct rb_window *window)
{
    bool is_long = window->trips >= TRIPS_TO_BE_SURE && window->shortest_trip >= LONG_TRIP;
    return is_long ? window->shortest_trip : 0;
}

static uint64_t bytes_within(uint64_t time, uint64_t bytes, uint64_t elapsed)
{
    double result = (double)bytes * (double)time / (double)elapsed;
    return result < 0x1p40 ? (uint64_t)result : UINT64_C(1) << 40;
}

uint64_t rb_window_review(struct rb_window *window, uint64_t now, uint64_t consumed,
                          uint64_t arrived, uint64_t capacity)
{
    uint64_t size = window->size, trip = rb_window_trip(window) + window->onward;
    uint64_t elapsed = now - window->epoch_at, bytes = consumed - window->epoch_consumed;
    window->was_full |= arrived - consumed >= size - size / 4;
    if (elapsed <= trip || (elapsed < LEAST_EPOCH && bytes < 2 * size))
        return size;
    bool was_full = window->was_full, is_for_reader = !window->passes_on || window->was_held;
    window->epoch_at = now;
    window->epoch_consumed = consumed;
    window->onward /= 2;
    window->was_full = window->was_held = false;
    window->needed -= window->needed / 8;

    /* It grows only if it is nearly used up twice running, and then in few steps, because each step
     * needs a new ring, whose pages are slow to touch for the first time. */
    uint64_t on_the_way = bytes_within(trip, bytes, elapsed);
    bool was_tight = window->was_tight;
    window->was_tight = trip && on_the_way + on_the_way / 4 + 2 * rb_window_step(window) > capacity;
    if (window->sizing & RB_GROWS && was_tight && window->was_tight) {
        window->was_tight = false;
        return rb_max(rb_min(MOST_CHANGE * capacity, RB_MOST_GROWN_WINDOW), capacity);
    }
    if (!(window->sizing & RB_SHRINKS))
        return size;
    uint64_t wanted = 3 * on_the_way + bytes_within(ALLOWED_WAIT, bytes, elapsed);
    if (was_full && !is_for_reader)
        wanted = UINT64_MAX;
    wanted = rb_max(rb_min(wanted, MOST_CHANGE * size), was_full ? size / MOST_CHANGE : size);
    return rb_min(rb_max(wanted, rb_max(window->needed, RB_LEAST_WINDOW)), capacity);
}

uint64_t rb_window_need(struct rb_window *window, uint64_t bytes, uint64_t capacity)
{
    window->needed = rb_max(window->needed, rb_min(bytes + bytes / 2, capacity));
    return rb_max(window->size, window->needed);
}
