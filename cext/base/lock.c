#include "base/lock.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/parking.h"

enum {
    MAX_WAKES = 16
};

static pthread_mutex_t mutex = PTHREAD_ADAPTIVE_MUTEX_INITIALIZER_NP;
static _Atomic unsigned waiters; /* Relaxed: it only guides a pause. */
/* Sleepers are woken after the unlock, so that they do not wake into a held lock. */
static void *wakes[MAX_WAKES];
static size_t wake_count;
static _Thread_local struct rb_list tasks;

static void wake(void *word)
{
    /* The word may have been freed since. A stray wake-up is harmless to any user of futexes. */
    syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

void rb_lock(void)
{
    int error = errno; /* callers lock between a system call and the look at its error */
    if (pthread_mutex_trylock(&mutex)) {
        atomic_fetch_add_explicit(&waiters, 1, memory_order_relaxed);
        pthread_mutex_lock(&mutex);
        atomic_fetch_sub_explicit(&waiters, 1, memory_order_relaxed);
    }
    errno = error;
}

bool rb_lock_is_wanted(void)
{
    return atomic_load_explicit(&waiters, memory_order_relaxed);
}

void rb_unlock(void)
{
    void *words[MAX_WAKES];
    size_t count = wake_count;
    for (size_t i = 0; i < count; i++)
        words[i] = wakes[i];
    wake_count = 0;
    pthread_mutex_unlock(&mutex);
    for (size_t i = 0; i < count; i++)
        wake(words[i]);
}

enum rb_status rb_leave(enum rb_status status)
{
    if (status > RB_AGAIN && tasks.first) {
        char text[RB_TEXT_MAX];
        strcpy(text, rb_failure());
        rb_tasks_run();
        rb_fail(status, "%s", text);
    }
    rb_tasks_run();
    rb_unlock();
    return status;
}

void rb_task_defer(struct rb_task *task)
{
    rb_list_append(&tasks, &task->node);
}

bool rb_tasks_run(void)
{
    struct rb_list *mine = &tasks;
    bool any = mine->first;
    for (struct rb_node *node; (node = rb_list_pop(mine));) {
        struct rb_task *task = RB_CONTAINER(node, struct rb_task, node);
        task->run(task);
    }
    return any;
}

enum rb_status rb_signal_wait(struct rb_signal *signal, uint64_t deadline)
{
    if (rb_tasks_run())
        return RB_OK;
    rb_parking_note(deadline == RB_PARK ? signal : NULL);
    if (deadline <= RB_PARK)
        return RB_AGAIN;
    uint32_t seen = atomic_load(&signal->sequence);
    struct timespec until = rb_timespec(deadline);
    signal->awaited = true;
    rb_unlock();
    long result = syscall(SYS_futex, &signal->sequence, FUTEX_WAIT_BITSET_PRIVATE, seen,
                          deadline == RB_NEVER ? NULL : &until, NULL, FUTEX_BITSET_MATCH_ANY);
    rb_lock();
    if (result < 0 && errno != EAGAIN)
        return RB_AGAIN;
    return deadline != RB_NEVER && rb_now() >= deadline ? RB_AGAIN : RB_OK;
}

void rb_signal_wake(struct rb_signal *signal)
{
    if (signal->parked)
        rb_parking_tell(signal);
    if (!signal->awaited)
        return;
    signal->awaited = false;
    atomic_fetch_add(&signal->sequence, 1);
    if (wake_count < MAX_WAKES)
        wakes[wake_count++] = &signal->sequence;
    else
        wake(&signal->sequence);
}
