/* A queue's life, and what the control plane asks of it. */
#include "mq/queue/queue.h"

#include <stdlib.h>

/* Whether a job that waits behind another of its topic is about to be ready. */
static bool strands_move(const struct rb_queue *queue)
{
    bool moves = rb_fifo_size(&queue->ended) || rb_fifo_size(&queue->saving) ||
                 (queue->lacking.first && rb_redriven_may_go(queue));
    RB_EACH (node, &queue->holders) {
        const struct rb_holder *holder = rb_holder_at(node);
        moves |= holder->ahead.first || holder->held.first;
    }
    return moves && queue->in_strands;
}

/* Whether it has come to a part of the log that cannot be read. The survey gets there first. */
static bool is_stuck(const struct rb_queue *queue)
{
    const struct rb_list *lists[] = {&queue->trials, &queue->again, &queue->fresh, &queue->dying};
    if (!queue->pages->fault || queue->pages->wanted != RB_ANY_OFFSET)
        return false;
    bool has_jobs = strands_move(queue);
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        const struct rb_job *job = lists[i]->first ? rb_job_at(lists[i]->first) : NULL;
        if (job && !job->is_redriven && job->offset >= queue->pages->fault_at)
            return true;
        has_jobs |= job != NULL;
    }
    return !has_jobs;
}

/* In the order of urgency, since the first to miss a page gets the next load. */
static void work(struct rb_task *task)
{
    struct rb_queue *queue = RB_CONTAINER(task, struct rb_queue, work);
    struct rb_pages *pages = queue->pages;
    if (!queue->terms.wanted)
        return;
    struct rb_router *router = queue->terms.wanted->router;
    if (queue->rests_until)
        rb_pace_ask(&router->pace, &queue->rests_until);
    rb_queue_expire(queue);
    rb_queue_bury(queue);
    do
        rb_queue_deal(queue);
    while (rb_queue_scan(queue));
    rb_queue_survey(queue);
    rb_pullers_tell_dry(queue);
    rb_task_cancel(task);
    bool is_full = queue->job_count >= RB_MOST_JOBS;
    if (is_stuck(queue) || (is_full && !queue->was_full))
        rb_notice_post(&queue->notice);
    queue->was_full = is_full;
    if (is_stuck(queue))
        rb_holders_tell_fault(queue, pages->fault);
    bool is_needed = queue->holders.first && queue->fresh.first && !rb_memory_is_short(router);
    if (pages->wanted == RB_ANY_OFFSET && !is_needed && !queue->rests_until)
        rb_pages_drop(pages, queue->holders.first);
    if (!queue->holders.first)
        rb_jobs_free_spare(queue);
    uint64_t copies = queue->copied_size + queue->redriven_size;
    if (pages->account)
        rb_account_set(pages->account, &queue->charged,
                       copies + queue->job_count * sizeof(struct rb_job));
}

static void end_hearings(struct rb_queue *queue)
{
    for (size_t i = 0; i < 2 * RB_ASKERS; i++)
        rb_trial_end(&queue->hearings[i / 2][i % 2]);
}

enum rb_status rb_queue_create(struct rb_log *log, uint64_t horizon, uint64_t reach,
                               struct rb_queue **result)
{
    struct rb_queue *queue = rb_alloc(sizeof *queue);
    queue->log = log;
    queue->ledger.horizon = horizon;
    queue->reach = reach;
    queue->work.run = work;
    queue->wakes_at = RB_NEVER;
    queue->unclaimed.queue = queue;
    queue->is_restoring = true;
    rb_lock();
    if (!(queue->pages = rb_pages_create(log, &queue->work))) {
        free(queue);
        return rb_leave(RB_STORAGE);
    }
    *result = queue;
    return rb_leave(RB_OK);
}

void rb_queue_start_at(struct rb_queue *queue, uint64_t offset)
{
    rb_lock();
    rb_ledger_close_before(&queue->ledger, queue->reach = offset);
    rb_unlock();
}

void rb_queue_set_terms(struct rb_queue *queue, struct rb_queue_terms terms)
{
    rb_lock();
    bool is_same = terms.wanted == queue->terms.wanted && terms.ordered == queue->terms.ordered;
    if (terms.wanted != queue->terms.wanted || terms.former != queue->terms.former)
        end_hearings(queue);
    queue->terms = terms;
    if (terms.wanted && !queue->pages->account)
        queue->pages->account = rb_account_ref(terms.wanted->router->memory);
    if (!is_same)
        rb_queue_scan_anew(queue);
    rb_queue_wake_by(queue, 0);
    rb_task_defer(&queue->work);
    rb_leave(RB_OK);
}

void rb_queue_open(struct rb_queue *queue)
{
    rb_lock();
    queue->is_restoring = false;
    rb_holder_give_up(&queue->unclaimed, true);
    rb_task_defer(&queue->work);
    rb_leave(RB_OK);
}

void rb_queue_tell_fault(struct rb_queue *queue, const char *fault)
{
    rb_lock();
    rb_holders_tell_fault(queue, fault);
    rb_leave(RB_OK);
}

struct rb_queue_news rb_queue_tick(struct rb_queue *queue)
{
    rb_lock();
    uint64_t now = rb_now();
    if (queue->wakes_at <= now) {
        queue->wakes_at = RB_NEVER;
        rb_task_defer(&queue->work);
        RB_EACH (node, &queue->holders)
            rb_queue_wake_by(queue, rb_holder_time_out(rb_holder_at(node), now));
        rb_queue_wake_by(queue, rb_jobs_end_delays(queue, now));
    }
    rb_tasks_run();
    struct rb_queue_news news = {
        .urgency = queue->urgency,
        .wakes_at = queue->wakes_at,
        .condemned = queue->condemned,
        .lost = queue->lost,
        .set_aside = queue->set_aside,
        .reach = queue->reach,
        .is_full = queue->was_full,
        .has_fault = is_stuck(queue),
    };
    if (news.has_fault)
        rb_fail(RB_STORAGE, "%s", queue->pages->fault);
    rb_unlock();
    return news;
}

static uint64_t oldest_waiting(const struct rb_queue *queue)
{
    RB_EACH (node, &queue->ledger.sheets) {
        struct rb_sheet sheet = *rb_sheet_at(node);
        for (size_t i = 0; i < RB_SHEET_WORDS; i++)
            sheet.open[i] |= sheet.active[i]; /* which adds the redriven */
        RB_EACH_BIT(offset, &sheet, open)
        {
            if (offset >= queue->scan)
                return 0;
            const struct rb_job *job = rb_sheet_job(&sheet, offset);
            if (!job || !(rb_job_is_held(job) || job->reason))
                return job && job->is_known ? job->time : sheet.left_at;
        }
    }
    return 0;
}

struct rb_queue_stats rb_queue_read_stats(struct rb_queue *queue)
{
    rb_lock();
    struct rb_queue_stats stats = {
        .unfinished = rb_queue_count_unfinished(queue),
        .in_hand = queue->unclaimed.held.count,
        .delayed = RB_COUNT(&queue->delayed, struct rb_job *),
        .oldest = oldest_waiting(queue),
        .retries = queue->retries,
        .done = queue->done,
    };
    RB_EACH (node, &queue->holders)
        stats.in_hand += rb_holder_at(node)->held.count;
    rb_unlock();
    return stats;
}

void rb_queue_destroy(struct rb_queue *queue)
{
    rb_lock();
    rb_strands_free(queue);
    RB_EACH (node, &queue->ledger.sheets)
        RB_EACH_BIT(offset, rb_sheet_at(node), active)
    rb_job_free(queue, rb_job_find(queue, offset));
    RB_EACH (node, &queue->holders) {
        struct rb_holder *holder = rb_holder_at(node);
        rb_holder_lose_outlet(holder);
        free(holder);
    }
    end_hearings(queue);
    rb_account_set(queue->pages->account, &queue->charged, 0);
    rb_task_cancel(&queue->work);
    rb_notice_unbind(&queue->notice);
    rb_pages_destroy(queue->pages);
    rb_ledger_free(&queue->ledger);
    rb_jobs_free_spare(queue);
    rb_map_free(&queue->ended_redriven);
    rb_fifo_free(&queue->tallies);
    rb_fifo_free(&queue->delayed);
    rb_fifo_free(&queue->graves);
    rb_fifo_free(&queue->released);
    free(queue);
    rb_leave(RB_OK);
}
