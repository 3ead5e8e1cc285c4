/* Where a job is, and where it goes next. */
#include <stdlib.h>

#include "mq/queue/queue.h"

/* Jobs end in bursts, and are made in bursts. */
#define MOST_SPARE 32768

/* ---- Delays ---- */

static void put_at(struct rb_job **heap, size_t index, struct rb_job *job)
{
    heap[index] = job;
    job->rank = (uint32_t)index + 1;
}

/* Puts `job` in the heap, which has a hole at `index`. */
static void sift(struct rb_queue *queue, size_t index, struct rb_job *job)
{
    struct rb_job **heap = RB_ITEMS(&queue->delayed, struct rb_job *);
    size_t count = RB_COUNT(&queue->delayed, struct rb_job *);
    for (; index && heap[(index - 1) / 2]->due > job->due; index = (index - 1) / 2)
        put_at(heap, index, heap[(index - 1) / 2]);
    for (size_t child; (child = 2 * index + 1) < count; index = child) {
        child += child + 1 < count && heap[child + 1]->due < heap[child]->due;
        if (heap[child]->due >= job->due)
            break;
        put_at(heap, index, heap[child]);
    }
    put_at(heap, index, job);
}

static void delay(struct rb_queue *queue, struct rb_job *job)
{
    *RB_PUSH(&queue->delayed, struct rb_job *) = job;
    sift(queue, RB_COUNT(&queue->delayed, struct rb_job *) - 1, job);
    rb_queue_wake_by(queue, job->due);
}

static void end_delay(struct rb_queue *queue, struct rb_job *job)
{
    size_t count = RB_COUNT(&queue->delayed, struct rb_job *);
    struct rb_job *last = RB_ITEMS(&queue->delayed, struct rb_job *)[count - 1];
    queue->delayed.end -= sizeof last;
    if (last != job)
        sift(queue, job->rank - 1, last);
    job->rank = 0;
}

uint64_t rb_jobs_end_delays(struct rb_queue *queue, uint64_t now)
{
    while (rb_fifo_size(&queue->delayed)) {
        struct rb_job *job = *RB_ITEMS(&queue->delayed, struct rb_job *);
        if (job->due > now)
            return job->due;
        end_delay(queue, job);
        job->due = 0;
        rb_job_place(queue, job, false);
    }
    return RB_NEVER;
}

/* ---- Places ---- */

struct rb_job *rb_job_create(struct rb_queue *queue, uint64_t offset)
{
    struct rb_node *spare = rb_list_pop(&queue->spare);
    struct rb_job *job = spare ? rb_job_at(spare) : rb_realloc(NULL, sizeof *job);
    *job = (struct rb_job){.offset = offset, .sheet = rb_ledger_sheet(&queue->ledger, offset)};
    rb_sheet_put_job(job->sheet, offset, job);
    queue->job_count++;
    return job;
}

static uint64_t *size_of_copies(struct rb_queue *queue, const struct rb_job *job)
{
    return job->is_redriven ? &queue->redriven_size : &queue->copied_size;
}

void rb_job_keep_record(struct rb_queue *queue, struct rb_job *job, const uint8_t *bytes)
{
    job->record = memcpy(rb_alloc(job->size), bytes, job->size);
    *size_of_copies(queue, job) += job->size + sizeof *job;
}

void rb_job_withdraw(struct rb_queue *queue, struct rb_job *job)
{
    if (job->record) {
        *size_of_copies(queue, job) -= job->size + sizeof *job;
        free(job->record);
        job->record = NULL;
    }
    if (job->rank)
        end_delay(queue, job);
    if (job->node.list == &queue->fresh)
        queue->fresh_size -= job->size;
    rb_list_remove(&job->node);
    if (!job->holder)
        return;
    job->holder->on_trial -= job->is_on_trial;
    job->holder = NULL;
    job->is_on_trial = false;
    job->due = 0;
    /* It stays in its strand, so this makes no other job go ahead unless that is older. */
    if (job->strand && !--job->strand->busy && job->strand->jobs.first != &job->in_strand)
        rb_job_place(queue, RB_CONTAINER(job->strand->jobs.first, struct rb_job, in_strand), false);
}

static bool is_removed(const struct rb_queue *queue, const struct rb_job *job)
{
    return job->offset < queue->kept_from && !job->is_redriven;
}

void rb_job_place(struct rb_queue *queue, struct rb_job *job, bool is_fresh)
{
    const struct rb_strand *strand = job->strand;
    if (job->node.list || job->rank || !job->is_known)
        return;
    if (strand && (strand->busy || strand->jobs.first != &job->in_strand))
        return;
    if (job->due && job->due > rb_now()) {
        delay(queue, job);
        return;
    }
    job->due = 0;
    if (job->is_redriven && !job->record) {
        rb_list_append(&queue->lacking, &job->node);
        rb_queue_urge(queue, RB_AWAITED); /* Python brings records after each save. */
    } else if (job->portion && job->attempts + 1 >= queue->terms.max_attempts) {
        rb_list_append(&queue->trials, &job->node);
    } else if (is_fresh) {
        rb_list_append(&queue->fresh, &job->node);
        queue->fresh_size += job->size;
    } else {
        rb_list_append(&queue->again, &job->node);
    }
    rb_task_defer(&queue->work);
}

static void set_started(struct rb_queue *queue, struct rb_job *job, bool is_started)
{
    queue->started += (uint64_t)is_started - job->is_started;
    job->is_started = is_started;
}

void rb_job_give(struct rb_job *job, struct rb_holder *holder, bool is_received)
{
    struct rb_queue *queue = holder->queue;
    bool is_on_trial = job->is_on_trial || job->node.list == &queue->trials;
    if (job->strand)
        job->strand->busy++;
    rb_job_withdraw(queue, job);
    set_started(queue, job, !job->is_redriven);
    job->holder = holder;
    holder->on_trial += job->is_on_trial = is_on_trial;
    rb_list_append(is_received ? &holder->held : &holder->ahead, &job->node);
}

const uint8_t *rb_job_record(struct rb_queue *queue, const struct rb_job *job)
{
    if (job->record)
        return job->record;
    const struct rb_page *page = rb_pages_find(queue->pages, job->offset);
    return page ? rb_page_line(page, job->offset).bytes : NULL;
}

/* ---- Ends ---- */

void rb_job_free(struct rb_queue *queue, struct rb_job *job)
{
    rb_job_withdraw(queue, job);
    set_started(queue, job, false);
    rb_sheet_put_job(job->sheet, job->offset, NULL);
    queue->job_count--;
    queue->strangers -= job->is_redriven && !job->is_known;
    if (job->reason)
        free(job->reason);
    if (queue->spare.count < MOST_SPARE)
        rb_list_append(&queue->spare, &job->node);
    else
        free(job);
}

void rb_jobs_free_spare(struct rb_queue *queue)
{
    while (queue->spare.first)
        free(rb_job_at(rb_list_pop(&queue->spare)));
}

void rb_job_end(struct rb_queue *queue, struct rb_job *job)
{
    if (rb_bit(job->sheet->open, job->offset))
        rb_queue_untally(queue, job->offset);
    rb_bit_put(job->sheet->open, job->offset, false);
    rb_job_touch(queue, job);
    if (job->is_redriven)
        rb_map_put(&queue->ended_redriven, job->offset, queue);
    if (job->strand)
        rb_strand_leave(queue, job);
    rb_job_free(queue, job);
}

void rb_job_put_back(struct rb_queue *queue, struct rb_job *job, uint64_t due)
{
    rb_job_withdraw(queue, job);
    set_started(queue, job, job->is_started && job->attempts);
    job->due = due;
    if (is_removed(queue, job)) {
        queue->lost++;
        rb_notice_post(&queue->notice);
        rb_job_end(queue, job);
    } else {
        rb_job_place(queue, job, false);
    }
}

void rb_job_fail(struct rb_queue *queue, struct rb_job *job, bool is_final, struct rb_bytes reason,
                 uint64_t delay)
{
    rb_job_touch(queue, job);
    if (!is_final || is_removed(queue, job)) {
        queue->retries += !is_final;
        rb_job_put_back(queue, job, delay ? rb_now() + delay : 0);
        return;
    }
    rb_job_withdraw(queue, job);
    job->reason = rb_alloc(reason.size + 1);
    job->reason_size = (uint16_t)reason.size;
    if (reason.size)
        memcpy(job->reason, reason.data, reason.size);
    rb_list_append(&queue->dying, &job->node);
    queue->condemned++;
    rb_task_defer(&queue->work);
}
