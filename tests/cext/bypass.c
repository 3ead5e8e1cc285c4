/* A bypass between two threads. The receiver keeps dozing off, and must miss no entry for that. */
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <string.h>
#include <time.h>

#include "check.h"
#include "net/bypass.h"

enum {
    ENTRIES = 5000
};

static struct rb_region *region;
static sem_t socket_bytes;

static size_t size_of(uint64_t number)
{
    return 1 + number * 37 % RB_BYPASS_ENTRY;
}

static void *send_all(void *unused)
{
    struct rb_bypass bypass = {.region = region};
    for (uint64_t number = 0; number < ENTRIES; number++) {
        uint8_t *place;
        while (!(place = rb_bypass_claim(&bypass))) {
            sem_post(&socket_bytes);
            sched_yield();
        }
        memset(place, (uint8_t)number, size_of(number));
        if (!rb_bypass_commit(&bypass, size_of(number), number))
            sem_post(&socket_bytes);
    }
    return unused;
}

static void doze(void)
{
    struct timespec limit = {time(NULL) + 30, 0};
    rb_bypass_watch(region, false);
    CHECK(rb_bypass_has_news(region) || sem_timedwait(&socket_bytes, &limit) == 0);
    rb_bypass_watch(region, true);
}

static void every_entry_arrives_in_order(void)
{
    struct rb_bypass bypass = {.region = region = rb_region_create(RB_BYPASS_SIZE, NULL)};
    pthread_t sender;
    CHECK(!rb_bypass_claim(&bypass) && rb_bypass_next(&bypass) == UINT64_MAX);
    CHECK(!sem_init(&socket_bytes, 0, 0) && !pthread_create(&sender, NULL, send_all, NULL));
    for (uint64_t number = 0; number < ENTRIES; number++) {
        uint8_t bytes[RB_BYPASS_ENTRY];
        while (rb_bypass_next(&bypass) == UINT64_MAX)
            any_bits() % 4 ? sched_yield() : (doze(), 0);
        CHECK(rb_bypass_next(&bypass) == number &&
              rb_bypass_take(&bypass, bytes) == size_of(number));
        CHECK(bytes[0] == (uint8_t)number && bytes[size_of(number) - 1] == (uint8_t)number);
    }
    pthread_join(sender, NULL);
    rb_region_unref(region);
}

static void whatever_a_peer_writes_stays_within_bounds(void)
{
    struct rb_bypass bypass = {.region = rb_region_create(RB_BYPASS_SIZE, NULL)};
    for (int round = 0; round < 100; round++) {
        uint8_t bytes[RB_BYPASS_ENTRY], *start = bypass.region->base;
        scramble(start, RB_BYPASS_SIZE);
        uint8_t *place = rb_bypass_claim(&bypass);
        CHECK(!place || (place > start && place + RB_BYPASS_ENTRY <= start + RB_BYPASS_SIZE));
        CHECK(!rb_bypass_has_news(bypass.region) &&
              rb_bypass_take(&bypass, bytes) <= RB_BYPASS_ENTRY);
    }
    rb_region_unref(bypass.region);
}

int main(int argc, char **argv)
{
    seed_from_arguments(argc, argv);
    every_entry_arrives_in_order();
    whatever_a_peer_writes_stays_within_bounds();
    return 0;
}
