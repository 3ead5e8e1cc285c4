/* Applies what a worker says. An answer counts only for a job that is in its hand, as that very
 * attempt, so one that is late or repeated does nothing. */
#include "mq/queue/queue.h"

/* After a restart, a worker may know of attempts that were never saved. */
static struct rb_job *claim(struct rb_holder *holder, uint64_t offset, uint32_t attempt,
                            uint32_t life)
{
    struct rb_queue *queue = holder->queue;
    struct rb_job *job = rb_job_find(queue, offset);
    if (!job && !life && offset < queue->log->next_offset && queue->job_count < 2 * RB_MOST_JOBS &&
        rb_ledger_is_open(&queue->ledger, offset))
        job = rb_job_create(queue, offset);
    if (!job || job->life != life || job->reason || job->attempts > attempt ||
        (job->attempts == attempt && job->holder != &queue->unclaimed))
        return job;
    job->attempts = attempt - 1;
    rb_job_give(job, holder, false);
    if (job->strand)
        rb_strand_note_begun(queue, job);
    queue->reach = rb_max(queue->reach, offset + 1);
    return job;
}

static struct rb_job *find_held(struct rb_holder *holder, uint64_t offset, uint32_t ticket)
{
    struct rb_queue *queue = holder->queue;
    uint32_t attempt = ticket & RB_ATTEMPT_MASK, life = ticket >> RB_ATTEMPT_BITS;
    struct rb_job *job = holder->is_restored && queue->is_restoring
                             ? claim(holder, offset, attempt, life)
                             : rb_job_find(queue, offset);
    if (!job || job->holder != holder || job->life != life)
        return NULL;
    if (holder->is_claiming && !rb_job_is_held(job) && job->attempts + 1 == attempt)
        rb_holder_receive(holder, job, rb_now());
    return rb_job_is_held(job) && job->attempts == attempt ? job : NULL;
}

void rb_job_answer(struct rb_queue *queue, struct rb_job *job, const struct rb_answer *answer,
                   struct rb_bytes reason)
{
    if (answer->verdict == RB_ACK) {
        queue->done++;
        if (job->is_redriven)
            *RB_PUSH(&queue->released, uint64_t) = job->offset;
        rb_job_end(queue, job);
    } else if (answer->verdict != RB_HOLD) {
        bool is_final = answer->verdict == RB_REJECT || job->attempts >= queue->terms.max_attempts;
        job->portion = job->is_doubted = 0;
        rb_job_fail(queue, job, is_final, reason, answer->delay * RB_MILLISECOND);
    }
}

static void apply(struct rb_holder *holder, uint64_t offset, const struct rb_answer *answer,
                  struct rb_bytes reason)
{
    struct rb_queue *queue = holder->queue;
    struct rb_job *job = find_held(holder, offset, answer->ticket);
    if (job) {
        rb_job_answer(queue, job, answer, reason);
    } else {
        /* What it says again after a reconnect has mostly been heard before. */
        holder->stale += !holder->is_claiming ||
                         (answer->verdict == RB_ACK && rb_ledger_is_open(&queue->ledger, offset));
    }
}

/* Returns what is wrong with the first answer that is malformed, or NULL. */
static const char *apply_all(struct rb_holder *holder, struct rb_bytes rest)
{
    struct rb_answer answer;
    struct rb_bytes reason;
    if (rest.size < sizeof holder->leeway)
        return "is cut short";
    memcpy(&holder->leeway, rest.data, sizeof holder->leeway);
    rest = (struct rb_bytes){rest.data + sizeof holder->leeway, rest.size - sizeof holder->leeway};
    while (rest.size) {
        const char *fault = rb_answer_read(&rest, &answer, &reason);
        if (fault)
            return fault;
        for (uint64_t i = 0; i < answer.count; i++)
            (holder->pulls ? rb_puller_answer : apply)(holder, answer.offset + i, &answer, reason);
    }
    return NULL;
}

static const char *take_in(struct rb_holder *holder, struct rb_want want)
{
    struct rb_hand *hand = &holder->outlet->hand;
    bool gives_back = want.body.round != hand->want.body.round && !holder->is_claiming;
    hand->want = want;
    hand->wanted_at = rb_now();
    for (; hand->received < rb_min(want.received, hand->dealt) && holder->ahead.first;
         hand->received++)
        rb_holder_receive(holder, rb_job_at(holder->ahead.first), hand->wanted_at);
    hand->settled = hand->received;
    if (gives_back) {
        rb_holder_put_back(holder);
        hand->dealt = hand->received;
    }
    if (hand->dealt > hand->received)
        hand->want.flags &= (uint8_t)~RB_WANT_IDLE;
    return apply_all(holder, (struct rb_bytes){want.more, want.more_size});
}

void rb_holder_hear(struct rb_holder *holder)
{
    struct rb_outlet *outlet = holder->outlet;
    struct rb_want *want = &outlet->writer.subscription->want;
    rb_stream_hear(outlet);
    rb_task_defer(&holder->queue->work);
    if (want->more)
        want->fault = take_in(holder, *want);
}
