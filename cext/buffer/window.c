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

static uint64_t grown(uint64_t capacity, uint64_t wanted)
{
    uint64_t size = RB_MOST_GROWN_WINDOW;
    while (size / 2 >= wanted)
        size /= 2;
    return rb_max(size, capacity);
}

uint64_t rb_window_review(struct rb_window *window, uint64_t now, uint64_t consumed,
                          uint64_t arrived, uint64_t capacity)
{
    uint64_t size = window->size, trip = rb_window_trip(window) + window->onward;
    uint64_t elapsed = now - window->epoch_at, bytes = consumed - window->epoch_consumed;
    window->was_full |= arrived - consumed >= size - size / 4;
    if (elapsed <= trip || (elapsed < LEAST_EPOCH && bytes < 2 * size))
        return size;
    bool was_full = window->was_full;
    window->epoch_at = now;
    window->epoch_consumed = consumed;
    window->onward /= 2;
    window->was_full = false;
    window->needed -= window->needed / 8;

    /* A window that is the limit passes once in a trip, so two trips' worth is more than it. */
    uint64_t on_the_way = bytes_within(2 * trip, bytes, elapsed);
    if (window->sizing & RB_GROWS && on_the_way > capacity)
        return grown(capacity, rb_min(on_the_way, MOST_CHANGE * capacity));
    if (!(window->sizing & RB_SHRINKS))
        return size;
    uint64_t wanted = on_the_way + bytes_within(ALLOWED_WAIT, bytes, elapsed);
    wanted = rb_max(rb_min(wanted, MOST_CHANGE * size), was_full ? size / MOST_CHANGE : size);
    return rb_min(rb_max(wanted, rb_max(window->needed, RB_LEAST_WINDOW)), capacity);
}

uint64_t rb_window_need(struct rb_window *window, uint64_t bytes, uint64_t capacity)
{
    window->needed = rb_max(window->needed, rb_min(bytes + bytes / 2, capacity));
    return rb_max(window->size, window->needed);
}
