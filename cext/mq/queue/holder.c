/* Deals jobs to workers, and takes back what they do not finish. */
#include <stdlib.h>

#include "mq/group.h"
#include "mq/queue/queue.h"

/* More than the fastest worker receives in a round trip. */
#define MOST_AHEAD 32768
#define MOST_RUN (128 << 10)
/* The suspects of one death are tried again in this many portions. */
#define PORTIONS 16
/* For so long, other jobs stand back so that one on trial can be alone in its hand. */
#define TRIAL_PATIENCE (10 * RB_SECOND)
#define NOTE_SIZE (sizeof(struct rb_prefix) + sizeof(struct rb_envelope))

static struct rb_bytes text(const char *words)
{
    return (struct rb_bytes){(const uint8_t *)words, strlen(words)};
}

/* ---- Dealing ---- */

static uint64_t hunger(const struct rb_holder *holder, uint64_t now)
{
    const struct rb_outlet *outlet = holder->outlet;
    if (!outlet || outlet->over || holder->is_claiming || outlet->hand.want.flags & RB_WANT_BUSY)
        return 0;
    /* It has its share of the memory, and must not keep the others from theirs. */
    if (holder->ahead.count && !rb_outlet_room_to_copy(outlet))
        return 0;
    return rb_min(rb_member_appetite(outlet, now), MOST_AHEAD - holder->ahead.count);
}

static size_t in_hand(const struct rb_holder *holder)
{
    return holder->ahead.count + holder->held.count;
}

/* The one that can take a job on trial soonest. With two of those in one hand, the death of its
 * worker could be blamed on neither. */
static struct rb_holder *emptiest(struct rb_queue *queue, uint64_t now)
{
    struct rb_holder *best = NULL;
    RB_EACH (node, &queue->holders) {
        struct rb_holder *holder = rb_holder_at(node);
        if (!holder->on_trial && holder->outlet && (in_hand(holder) || hunger(holder, now)) &&
            (!best || in_hand(holder) < in_hand(best)))
            best = holder;
    }
    return best;
}

static struct rb_holder *neediest(struct rb_queue *queue, const struct rb_holder *spared,
                                  bool for_trial, uint64_t now)
{
    struct rb_holder *best = NULL;
    RB_EACH (node, &queue->holders) {
        struct rb_holder *holder = rb_holder_at(node);
        bool is_alone = holder->on_trial && now < holder->alone_until;
        if (is_alone)
            rb_queue_wake_by(queue, holder->alone_until);
        if (holder != spared && !is_alone && !(for_trial && holder->on_trial) &&
            hunger(holder, now) && (!best || rb_member_is_needier(holder->outlet, best->outlet)))
            best = holder;
    }
    return best;
}

/* Whether one pair of notes can stand for both, and their records lie side by side. */
static bool follows(const struct rb_job *job, const struct rb_job *last, const struct rb_page *page,
                    const uint8_t *end)
{
    return job->offset == last->offset + 1 && job->offset < page->end && !job->is_redriven &&
           rb_page_line(page, job->offset).bytes == end && job->attempts == last->attempts &&
           job->portion == last->portion;
}

static uint8_t *write_note(uint8_t *bytes, enum rb_kind kind, struct rb_envelope envelope,
                           struct rb_bytes payload)
{
    struct rb_bytes nothing = {bytes, 0};
    rb_record_write_as(bytes, kind, envelope, nothing, nothing, payload);
    return bytes + NOTE_SIZE + payload.size;
}

/* Of a job that is redriven. The scan has judged the others. */
static enum rb_finding judge(struct rb_queue *queue, const struct rb_job *job)
{
    struct rb_record record;
    rb_record_read(job->record, job->size, &record);
    return rb_queue_judge(queue, RB_BY_REDRIVE, false, job->offset, &record);
}

/* If not, for its tenant's rate or memory, the queue works again in time. */
static bool may_deal(struct rb_queue *queue, struct rb_outlet *outlet, uint64_t size)
{
    const struct rb_rate *rate = &outlet->router->pace.deliver;
    if (!rb_rate_allowance(rate))
        rb_queue_wake_by(queue, rb_rate_due(rate));
    else if (size > rb_outlet_room_to_copy(outlet) && !rb_outlet_may_have_one(outlet))
        rb_queue_wake_by(queue, rb_now() + RB_PLEDGE_TIME);
    else
        return true;
    return false;
}

/* Deals the first job of `list`, and up to `most` in all. False if it has to wait. */
static bool deal_run(struct rb_holder *holder, struct rb_list *list, uint64_t most)
{
    struct rb_queue *queue = holder->queue;
    struct rb_outlet *outlet = holder->outlet;
    const struct rb_job *first = rb_job_at(list->first), *last = first;
    const uint8_t *records =
        may_deal(queue, outlet, first->size) ? rb_job_record(queue, first) : NULL;
    enum rb_finding finding = records && first->is_redriven ? judge(queue, first) : RB_WANTED;
    if (!records || finding == RB_UNDECIDED)
        return false;
    if (finding == RB_UNWANTED) {
        rb_job_fail(queue, rb_job_at(list->first), true,
                    text("it was redriven, and the group's patterns no longer match it"), 0);
        return true;
    }
    const struct rb_page *page = first->record ? NULL : rb_pages_find(queue->pages, first->offset);
    uint64_t count = 1, size = first->size, room = rb_min(rb_outlet_room_to_copy(outlet), MOST_RUN);
    for (; page && count < most && last->node.next; count++, size += last->size) {
        const struct rb_job *job = rb_job_at(last->node.next);
        if (size + job->size > room || !follows(job, last, page, records + size))
            break;
        last = job;
    }
    struct rb_deal_counts counts = {0};
    if (holder->pulls)
        counts = rb_holder_count(holder, first->is_started || first->is_redriven ? 0 : count);
    struct rb_bytes told = {(const uint8_t *)&counts, holder->pulls ? sizeof counts : 0};
    struct rb_range range = rb_stream_claim(outlet, 2 * NOTE_SIZE + told.size + size);
    if (!range.hold)
        return true;
    uint64_t portion = list == &queue->trials ? 1 : first->portion;
    uint32_t ticket = (uint32_t)first->life << RB_ATTEMPT_BITS | (first->attempts + 1);
    struct rb_envelope deal = {portion << 32 | ticket,
                               (uint64_t)outlet->hand.want.body.round << 32 | count};
    struct rb_envelope place = {first->offset, first->time};
    uint8_t *bytes = write_note(rb_range_bytes(range), RB_DEALT, deal, told);
    memcpy(write_note(bytes, RB_PLACE, place, (struct rb_bytes){0}), records, size);
    struct rb_traffic traffic = {count, 0};
    struct rb_record record;
    for (uint64_t at = 0; rb_record_read(records + at, size - at, &record); at += record.size)
        traffic.bytes += record.payload.size;
    rb_stream_append(outlet, (struct rb_load){.range = range}, false);
    rb_hold_unref(range.hold);
    for (uint64_t i = 0; i < count; i++)
        rb_job_give(rb_job_at(list->first), holder, false);
    rb_traffic_add(&outlet->traffic, traffic);
    rb_traffic_add(&outlet->router->stats.out, traffic);
    rb_rate_spend(&outlet->router->pace.deliver, rb_weight_of(traffic.bytes, size));
    rb_pace_note_work(&outlet->router->pace, outlet->router);
    outlet->hand.dealt += count;
    outlet->hand.served = ++outlet->router->stamp;
    outlet->hand.want.flags &= (uint8_t)~RB_WANT_IDLE;
    return true;
}

/* False if it has to wait for the disk. `*spared` is a holder that is to be left to run empty. */
static bool deal_trials(struct rb_queue *queue, struct rb_holder **spared, uint64_t now)
{
    for (struct rb_holder *holder; queue->trials.first && (holder = emptiest(queue, now));) {
        if (!in_hand(holder)) {
            queue->trials_wait_until = 0;
            holder->alone_until = now + TRIAL_PATIENCE;
        } else if (!queue->trials_wait_until || now < queue->trials_wait_until) {
            if (!queue->trials_wait_until)
                queue->trials_wait_until = now + TRIAL_PATIENCE;
            rb_queue_wake_by(queue, queue->trials_wait_until);
            *spared = holder;
            return true;
        } else if ((holder = neediest(queue, NULL, true, now))) {
            holder->alone_until = 0;
        } else {
            return true;
        }
        if (!deal_run(holder, &queue->trials, 1))
            return false;
    }
    if (!queue->trials.first)
        queue->trials_wait_until = 0;
    return true;
}

/* How many jobs of the list the group's terms let it deal. */
static uint64_t allowance(const struct rb_queue *queue, const struct rb_list *list)
{
    uint64_t most = queue->terms.most_started;
    return most && list == &queue->fresh ? most - rb_min(most, queue->started) : UINT64_MAX;
}

void rb_queue_deal(struct rb_queue *queue)
{
    struct rb_list *lists[] = {&queue->again, &queue->fresh};
    struct rb_holder *spared = NULL, *holder;
    uint64_t now = rb_now();
    /* A stranger may be of any topic, and in a worker's hand. */
    if (queue->is_restoring || (queue->terms.ordered && queue->strangers) ||
        !deal_trials(queue, &spared, now))
        return;
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        while (lists[i]->first && allowance(queue, lists[i]) &&
               (holder = neediest(queue, spared, false, now)))
            if (!deal_run(holder, lists[i],
                          rb_min(hunger(holder, now), allowance(queue, lists[i]))))
                return;
}

void rb_holder_receive(struct rb_holder *holder, struct rb_job *job, uint64_t now)
{
    struct rb_queue *queue = holder->queue;
    rb_job_give(job, holder, true);
    job->attempts++;
    job->due = now;
    rb_job_touch(queue, job);
    queue->received++;
    if (!job->first)
        job->first = queue->received;
    queue->received_to = rb_max(queue->received_to, job->offset + 1);
    if (rb_holder_timeout(holder))
        rb_queue_wake_by(queue, now + rb_holder_timeout(holder));
}

/* ---- Taking back ---- */

/* They were dealt before those that are ready now, and so go before them. */
void rb_holder_put_back(struct rb_holder *holder)
{
    struct rb_list *again = &holder->queue->again;
    while (holder->ahead.last) {
        size_t before = again->count;
        rb_job_put_back(holder->queue, rb_job_at(holder->ahead.last), 0);
        struct rb_node *node = again->last;
        if (again->count > before) {
            rb_list_remove(node);
            rb_list_insert_after(again, NULL, node);
        }
    }
}

static bool is_last_attempt(const struct rb_queue *queue, const struct rb_job *job)
{
    return job->attempts >= queue->terms.max_attempts;
}

/* Any job that the worker had may have killed it, or raised the exception that closed it. One is
 * dead for that only if no other can have, or if it was a suspect already, and so was on trial. */
void rb_holder_give_up(struct rb_holder *holder, bool has_died)
{
    struct rb_queue *queue = holder->queue;
    const char *why =
        has_died ? "its worker died, or stayed away" : "its worker closed without answering";
    uint64_t doubted = has_died ? rb_min(holder->leeway, holder->ahead.count) : 0;
    uint64_t suspects = doubted + holder->held.count;
    uint32_t portion = (uint32_t)rb_max(suspects / PORTIONS, 1);
    for (struct rb_node *node = holder->ahead.first; doubted--; node = node->next) {
        struct rb_job *job = rb_job_at(node);
        job->is_doubted = true;
        job->portion = job->portion ? job->portion : portion;
        rb_job_touch(queue, job);
    }
    while (holder->held.first) {
        struct rb_job *job = rb_job_at(holder->held.first);
        if (suspects == 1 && job->is_doubted && !is_last_attempt(queue, job)) {
            job->attempts++;
            job->is_doubted = false;
        }
        bool is_final = is_last_attempt(queue, job) && (suspects == 1 || job->portion);
        job->portion = portion;
        rb_job_fail(queue, job, is_final, text(why), 0);
    }
    rb_holder_put_back(holder);
}

uint64_t rb_holder_time_out(struct rb_holder *holder, uint64_t now)
{
    struct rb_queue *queue = holder->queue;
    uint64_t timeout = rb_holder_timeout(holder);
    while (timeout && holder->held.first) {
        struct rb_job *job = rb_job_at(holder->held.first);
        if (job->due + timeout > now)
            return job->due + timeout;
        rb_job_fail(queue, job, is_last_attempt(queue, job),
                    text(holder->pulls ? "its NATS client did not answer within ack_wait"
                                       : "its worker did not answer within ack_timeout"),
                    0);
    }
    return RB_NEVER;
}

/* ---- Connections ---- */

static void tell_fault(struct rb_holder *holder, const char *fault)
{
    if (!holder->outlet || holder->is_told)
        return;
    holder->is_told = true;
    rb_stream_note(holder->outlet, RB_LOG_FAULT, (struct rb_envelope){0}, text(fault), 0);
}

void rb_holders_tell_fault(struct rb_queue *queue, const char *fault)
{
    RB_EACH (node, &queue->holders)
        tell_fault(rb_holder_at(node), fault);
}

void rb_holder_lose_outlet(struct rb_holder *holder)
{
    if (holder->outlet)
        holder->outlet->holder = NULL;
    holder->outlet = NULL;
}

struct rb_holder *rb_holder_create(struct rb_queue *queue, bool is_restored)
{
    struct rb_holder *holder = rb_alloc(sizeof *holder);
    holder->queue = queue;
    holder->is_restored = is_restored;
    rb_lock();
    rb_list_append(&queue->holders, &holder->node);
    rb_unlock();
    return holder;
}

void rb_holder_attach(struct rb_holder *holder, struct rb_outlet *outlet, bool pulls)
{
    rb_lock();
    rb_holder_lose_outlet(holder);
    holder->outlet = outlet;
    holder->pulls = pulls;
    holder->is_claiming = true;
    holder->is_told = false;
    outlet->holder = holder;
    rb_pages_clear_fault(holder->queue->pages);
    rb_task_defer(&holder->queue->work);
    rb_leave(RB_OK);
}

void rb_holder_resume(struct rb_holder *holder)
{
    rb_lock();
    if (holder->is_claiming)
        rb_holder_put_back(holder);
    holder->is_claiming = holder->is_restored = false;
    rb_task_defer(&holder->queue->work);
    rb_leave(RB_OK);
}

bool rb_holder_is_empty(const struct rb_holder *holder)
{
    rb_lock();
    bool is_empty = !holder->ahead.first && !holder->held.first && !holder->is_restored;
    rb_unlock();
    return is_empty;
}

uint64_t rb_holder_take_stale(struct rb_holder *holder)
{
    rb_lock();
    uint64_t stale = holder->stale;
    holder->stale = 0;
    rb_unlock();
    return stale;
}

void rb_holder_dismiss(struct rb_holder *holder, bool has_died, const char *reason)
{
    rb_lock();
    if (reason)
        tell_fault(holder, reason);
    rb_holder_lose_outlet(holder);
    rb_holder_give_up(holder, has_died);
    rb_list_remove(&holder->node);
    rb_task_defer(&holder->queue->work);
    free(holder);
    rb_leave(RB_OK);
}
