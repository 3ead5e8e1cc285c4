/* Time, as nanoseconds on the monotonic clock. A deadline of 0 has always passed. */
#ifndef RB_CLOCK_H
#define RB_CLOCK_H

#include <stdint.h>
#include <time.h>

#define RB_MICROSECOND UINT64_C(1000)
#define RB_MILLISECOND UINT64_C(1000000)
#define RB_SECOND UINT64_C(1000000000)
#define RB_NEVER UINT64_MAX
/* As a deadline: park, and do not sleep. See base/parking.h. */
#define RB_PARK UINT64_C(1)

static inline uint64_t rb_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * RB_SECOND + (uint64_t)now.tv_nsec;
}

/* Cheap enough to read for each message, and up to a tick of the kernel behind rb_now. */
static inline uint64_t rb_coarse_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint64_t)now.tv_sec * RB_SECOND + (uint64_t)now.tv_nsec;
}

/* Microseconds since 1970, on the clock that people set. */
static inline uint64_t rb_wall_time(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return ((uint64_t)now.tv_sec * RB_SECOND + (uint64_t)now.tv_nsec) / RB_MICROSECOND;
}

static inline struct timespec rb_timespec(uint64_t time)
{
    return (struct timespec){(time_t)(time / RB_SECOND), (long)(time % RB_SECOND)};
}

static inline uint64_t rb_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t rb_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

#endif
