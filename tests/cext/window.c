/* A window, on a model of a link with a sender that floods and a consumer of a fixed speed. */
#include "buffer/window.h"
#include "check.h"

#define TICK (100 * RB_MICROSECOND)
#define SIZE (UINT64_C(4) << 20)

enum {
    TICKS = 60000,
    MOST_DELAY = 500 /* in ticks, each way */
};

struct outcome {
    uint64_t capacity, size;
    uint64_t consumed; /* in the second half of the time */
};

static struct outcome run(unsigned sizing, size_t delay, uint64_t per_tick)
{
    struct rb_window window = rb_window_start(SIZE, sizing, 0);
    while (rb_window_note_trip(&window, 2 * delay * TICK + between(0, TICK)))
        continue;
    /* What each side has said, on its way to the other. */
    uint64_t sent[MOST_DELAY + 1] = {0}, limits[MOST_DELAY + 1] = {0};
    uint64_t capacity = SIZE, end = 0, arrived = 0, consumed = 0, told = 0, at_half = 0;
    for (size_t tick = 0; tick < TICKS; tick++) {
        size_t now = tick % (delay + 1), oldest = (tick + 1) % (delay + 1);
        if (consumed - told >= rb_window_step(&window))
            told = consumed;
        limits[now] = told + window.size;
        sent[now] = end = rb_max(end, rb_min(limits[oldest], end + 4 * per_tick));
        if (sent[oldest] > arrived) {
            arrived = sent[oldest];
            window.size = rb_window_review(&window, tick * TICK + 1, consumed, arrived, capacity);
            capacity = rb_max(capacity, window.size);
        }
        CHECK(window.size >= RB_LEAST_WINDOW && capacity <= RB_MOST_GROWN_WINDOW);
        consumed = rb_min(arrived, consumed + per_tick);
        at_half = tick == TICKS / 2 ? consumed : at_half;
    }
    return (struct outcome){capacity, window.size, consumed - at_half};
}

static bool keeps_busy(struct outcome outcome, uint64_t per_tick)
{
    return outcome.consumed >= per_tick * (TICKS / 2) / 100 * 95;
}

static void it_grows_until_it_is_not_the_limit(unsigned sizing)
{
    size_t delay = between(10, MOST_DELAY);
    uint64_t per_tick = between(1000, 150000), on_the_way = 2 * delay * per_tick;
    struct outcome outcome = run(sizing, delay, per_tick);
    CHECK(keeps_busy(outcome, per_tick));
    CHECK(outcome.capacity <= rb_max(SIZE, 16 * on_the_way));
}

static void it_shrinks_behind_a_slow_consumer(void)
{
    size_t delay = between(0, 50);
    uint64_t per_tick = between(1, 3000);
    struct outcome outcome = run(RB_GROWS | RB_SHRINKS, delay, per_tick);
    CHECK(keeps_busy(outcome, per_tick));
    CHECK(outcome.size <= rb_max(RB_LEAST_WINDOW, (8 * delay + 150) * per_tick));
}

static void it_changes_only_as_it_may(void)
{
    CHECK(run(RB_GROWS, 0, between(1, 1000000)).size == SIZE);
    CHECK(run(RB_SHRINKS, MOST_DELAY, 100000).capacity == SIZE);
    CHECK(run(0, MOST_DELAY, 100000).size == SIZE);
}

static void a_consumer_gets_what_it_needs(void)
{
    struct rb_window window = rb_window_start(SIZE, RB_SHRINKS, 0);
    uint64_t bytes = between(0, 2 * SIZE), size = rb_window_need(&window, bytes, SIZE);
    CHECK(size >= rb_min(bytes, SIZE) && size >= window.size && size <= SIZE);
}

int main(int argc, char **argv)
{
    seed_from_arguments(argc, argv);
    for (int round = 0; round < 20; round++) {
        it_grows_until_it_is_not_the_limit(RB_GROWS);
        it_grows_until_it_is_not_the_limit(RB_GROWS | RB_SHRINKS);
        it_shrinks_behind_a_slow_consumer();
        it_changes_only_as_it_may();
        a_consumer_gets_what_it_needs();
    }
    return 0;
}
