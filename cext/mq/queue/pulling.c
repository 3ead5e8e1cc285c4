/* What a puller needs that other workers do not. JetStream tells a client how far its consumer has
 * come with each message, and takes an answer from any connection, however late. */
#include "mq/group.h"
#include "mq/queue/queue.h"

uint64_t rb_queue_count_unfinished(const struct rb_queue *queue)
{
    uint64_t count = rb_ledger_count(&queue->ledger, queue->survey, queue->log->next_offset);
    for (size_t i = 0; i < RB_COUNT(&queue->tallies, struct rb_tally); i++)
        count += RB_ITEMS(&queue->tallies, struct rb_tally)[i].jobs;
    return count;
}

static uint64_t count_pending(const struct rb_queue *queue, uint64_t fresh)
{
    uint64_t unfinished = rb_queue_count_unfinished(queue);
    return unfinished - rb_min(unfinished, queue->started + fresh);
}

struct rb_deal_counts rb_holder_count(const struct rb_holder *holder, uint64_t fresh)
{
    const struct rb_queue *queue = holder->queue;
    struct rb_deal_counts counts = {queue->received, count_pending(queue, fresh),
                                    holder->outlet->hand.want.serial};
    RB_EACH (node, &queue->holders)
        counts.deliveries += rb_holder_at(node)->ahead.count;
    return counts;
}

void rb_pullers_tell_dry(struct rb_queue *queue)
{
    bool is_loading = queue->pages->wanted != RB_ANY_OFFSET &&
                      (queue->again.first || queue->fresh.first || queue->trials.first ||
                       queue->scan < queue->log->next_offset);
    if (queue->is_restoring || is_loading || queue->rests_until ||
        !rb_rate_allowance(&queue->terms.wanted->router->pace.deliver))
        return;
    RB_EACH (node, &queue->holders) {
        struct rb_holder *holder = rb_holder_at(node);
        struct rb_outlet *outlet = holder->outlet;
        if (!holder->pulls || !outlet || holder->is_claiming ||
            !(outlet->hand.want.flags & RB_WANT_TO_HEAR) || !rb_member_appetite(outlet, rb_now()))
            continue;
        struct rb_deal_counts counts = rb_holder_count(holder, 0);
        outlet->hand.want.flags &= (uint8_t)~RB_WANT_TO_HEAR;
        rb_stream_note(outlet, RB_DEALT, (struct rb_envelope){0},
                       (struct rb_bytes){(const uint8_t *)&counts, sizeof counts}, 0);
    }
}

/* After a crash, a client may know of attempts that were never saved. One that is on its way to a
 * worker stays there, since the worker counts what it receives. */
static bool may_end(const struct rb_queue *queue, const struct rb_job *job, uint32_t attempt)
{
    if (job->holder)
        return rb_job_is_held(job);
    return job->attempts >= attempt || job->node.list == &queue->fresh ||
           job->node.list == &queue->again;
}

/* An end counts for any attempt, and the other answers for the present one. The `delay` of an end
 * is the low bits of its job's time, since the log may be a new one under the same name. */
void rb_puller_answer(struct rb_holder *holder, uint64_t offset, const struct rb_answer *answer,
                      struct rb_bytes reason)
{
    struct rb_queue *queue = holder->queue;
    struct rb_job *job = rb_job_find(queue, offset);
    uint32_t attempt = answer->ticket & RB_ATTEMPT_MASK;
    bool is_end = answer->verdict == RB_ACK || answer->verdict == RB_REJECT;
    if (job && job->reason)
        return;
    if (!job || !job->is_known ||
        !(is_end ? (uint32_t)job->time == answer->delay && may_end(queue, job, attempt)
                 : rb_job_is_held(job) && job->attempts == attempt)) {
        holder->stale += is_end && (job || rb_ledger_is_open(&queue->ledger, offset));
        return;
    }
    rb_job_give(job, holder, true);
    job->due = rb_now();
    rb_queue_wake_by(queue, job->due + rb_holder_timeout(holder));
    rb_job_answer(queue, job, answer, reason);
}

static void note_unfinished(struct rb_pull_stats *stats, const struct rb_job *job)
{
    if (job->first)
        stats->before_floor = rb_min(stats->before_floor, job->first - 1);
}

static void count_jobs(struct rb_pull_stats *stats, const struct rb_list *jobs)
{
    RB_EACH (node, jobs) {
        stats->repeated += rb_job_at(node)->attempts > 1;
        note_unfinished(stats, rb_job_at(node));
    }
}

struct rb_pull_stats rb_queue_read_pull_stats(struct rb_queue *queue)
{
    rb_lock();
    struct rb_pull_stats stats = {.pending = count_pending(queue, 0),
                                  .started = queue->started,
                                  .received = queue->received,
                                  .received_to = queue->received_to,
                                  .floor = rb_ledger_floor(&queue->ledger),
                                  .before_floor = queue->received};
    count_jobs(&stats, &queue->again);
    RB_EACH (node, &queue->holders)
        count_jobs(&stats, &rb_holder_at(node)->held);
    for (size_t i = 0; i < RB_COUNT(&queue->delayed, struct rb_job *); i++)
        note_unfinished(&stats, RB_ITEMS(&queue->delayed, struct rb_job *)[i]);
    const struct rb_job *lowest = rb_job_find(queue, stats.floor);
    if (lowest)
        note_unfinished(&stats, lowest);
    rb_unlock();
    return stats;
}
