/* The core lock, and the two ways in which work and news pass under it: tasks and signals.
 *
 * One lock guards all bookkeeping in the process. It is never held across a system call that
 * moves data or sleeps, and never while Python code runs. Unless its header says otherwise, a
 * function in the core is called with the lock held and keeps it. Those marked "Entry" take it
 * themselves; those marked "Yields" let go of it for a while, so what was read before is stale. */
#ifndef RB_LOCK_H
#define RB_LOCK_H

#include <stdatomic.h>
#include <stdint.h>

#include "base/list.h"
#include "base/status.h"

void rb_lock(void);
void rb_unlock(void);
/* Whether a thread waits for it. One that sleeps gets it only if it stays free for a while. */
bool rb_lock_is_wanted(void);
/* Ends an entry: runs this thread's tasks, unlocks, and passes `status` and its text through. */
enum rb_status rb_leave(enum rb_status status);

/* Work that the thread which defers it does before it sleeps or leaves the core. It lets one
 * object prod another without re-entering it, and merges many prods into one. `run` may yield. */
struct rb_task {
    struct rb_node node;
    void (*run)(struct rb_task *task);
};

void rb_task_defer(struct rb_task *task);
/* Yields. Returns whether there was any. */
bool rb_tasks_run(void);

static inline void rb_task_cancel(struct rb_task *task)
{
    rb_list_remove(&task->node);
}

/* A condition variable whose wait a POSIX signal interrupts. Zeroed memory is ready for use. */
struct rb_signal {
    _Atomic uint32_t sequence;
    bool awaited, parked;
};

/* Yields. RB_OK: look again. RB_AGAIN: the deadline passed, a signal handler ran, or it parked. */
enum rb_status rb_signal_wait(struct rb_signal *signal, uint64_t deadline);
void rb_signal_wake(struct rb_signal *signal);

#endif
