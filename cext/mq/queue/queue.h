/* A work queue: one group's progress through a log.
 *
 * The ledger says which offsets are left. Only the few that are in play have an rb_job: those that
 * are about to be dealt, in a worker's hand, delayed, or behind another of their topic. Payloads
 * stay in the log. Nothing here waits for the disk or a timer: Python saves and keeps the time.
 *
 * queue.c is its life, scan.c finds jobs in the log, job.c says where a job goes next, strand.c
 * keeps each topic's order, holder.c deals and takes back, answer.c applies answers, redrive.c
 * brings dead jobs back, pulling.c is what NATS clients need besides, and saving.c turns it all
 * into bytes and back. */
#ifndef RB_QUEUE_H
#define RB_QUEUE_H

#include "mq/log/pages.h"
#include "mq/outlet.h"
#include "mq/queue/answer.h"
#include "mq/queue/ledger.h"
#include "mq/topic.h"

enum {
    RB_MOST_JOBS = 1000000
};

struct rb_job {
    struct rb_node node; /* in a holder's list, or in one of the queue's */
    struct rb_node in_strand;
    struct rb_sheet *sheet;
    struct rb_holder *holder;
    struct rb_strand *strand;
    uint64_t offset, time;
    uint64_t topic;    /* its hash, if the job is redriven */
    uint64_t due;      /* when its delay ends or, while it is held, when it was received */
    uint64_t first;    /* the queue's `received` after its first attempt here, or 0 */
    uint32_t attempts; /* how often it has been received */
    /* Not 0 for a *suspect*, whose worker has died. Only so many are received at a time. */
    uint32_t portion;
    uint32_t size;    /* of its record, once it is known */
    uint32_t rank;    /* 1 more than its index in `delayed`, or 0 */
    bool is_known;    /* the scan has come to it, or Python has brought it */
    bool is_doubted;  /* a worker that died may have received it, which no attempt counts */
    bool is_redriven; /* it comes from the dead jobs, and its offset is not open */
    bool is_on_trial; /* it is a suspect, and was dealt for its last attempt */
    bool is_started;  /* it counts in the queue's `started` */
    uint16_t life;    /* the rest of its tickets. Not 0 once it is redriven. */
    uint16_t reason_size;
    char *reason;    /* not NULL once it is dying */
    uint8_t *record; /* a copy, which it has at most until it is dealt */
};

/* The jobs of one topic, in an ordered group. The first goes ahead while `busy` is 0. */
struct rb_strand {
    uint64_t key;
    struct rb_list jobs;
    size_t busy; /* those in a hand, and those whose end is not saved */
    /* It *lags* if it has had no room for a job, and then lacks those from this offset on. */
    struct rb_node lagging;
    uint64_t lacks_from;
    uint64_t refused_in; /* the last sweep for which it had no room */
};

/* A worker, whether or not it is connected. */
struct rb_holder {
    struct rb_node node;
    struct rb_queue *queue;
    struct rb_outlet *outlet;   /* NULL while it is away */
    struct rb_list ahead, held; /* dealt and not received; received and not answered */
    rb_leeway leeway;
    size_t on_trial;
    uint64_t alone_until; /* while it has a job on trial, it is dealt no other before this */
    bool is_told;         /* that it will get no more */
    bool is_claiming;     /* it has connected, and is saying what it has */
    bool is_restored;     /* it had its jobs from an earlier broker */
    bool pulls;           /* it stands for a NATS client, which may answer for any job */
    uint64_t stale;       /* answers that came too late */
};

static inline struct rb_holder *rb_holder_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_holder, node);
}

/* The outlets get nothing, and only stand for patterns and filters. */
struct rb_queue_terms {
    struct rb_outlet *wanted;
    /* Before `former_until`, what only this matches is set aside: it is not dealt, and stays open.
     */
    struct rb_outlet *former;
    uint64_t former_until;
    bool ordered;
    uint32_t max_attempts;
    uint64_t ack_timeout;  /* or 0 */
    uint64_t pull_timeout; /* the same, for pullers */
    uint64_t most_started; /* or 0 */
};

/* How soon a queue should be saved. */
enum rb_urgency {
    RB_SAVED,
    RB_SKIPPED,  /* it has only passed messages that are not its jobs */
    RB_ANSWERED, /* or received */
    RB_AWAITED,  /* a topic cannot go on until then, or a job is dying */
};

/* How many unfinished jobs the survey has found in one file of the log. */
struct rb_tally {
    uint64_t file, jobs;
};

enum rb_asker {
    RB_BY_SCAN,
    RB_BY_SURVEY,
    RB_BY_SWEEP,
    RB_BY_REDRIVE,
    RB_ASKERS,
};

struct rb_queue {
    struct rb_log *log;
    struct rb_pages *pages;
    struct rb_queue_terms terms;
    struct rb_ledger ledger;
    size_t job_count;
    struct rb_list spare; /* the memory of jobs that have ended */
    struct rb_task work;
    struct rb_notice notice; /* its urgency has risen, a delay is shorter, or there is bad news */
    enum rb_urgency urgency;
    bool was_full;
    uint64_t wakes_at; /* when Python is to call rb_queue_tick */

    /* The scan makes jobs as they are needed. The survey runs ahead, and only counts. */
    uint64_t kept_from, scan, survey;
    uint64_t reach; /* no offset from this on has been looked at, in any run of the broker */
    struct rb_fifo tallies;
    uint64_t lost, set_aside;
    /* For each who asks, of its present filters and of its former ones. */
    struct rb_trial hearings[RB_ASKERS][2];
    uint64_t rests_until;

    struct rb_list trials, again, fresh; /* ready, and dealt in this order */
    uint64_t fresh_size;
    uint64_t trials_wait_until; /* for an empty hand, or 0 */
    struct rb_list lacking;     /* redriven, and ready but for their records */
    struct rb_fifo delayed;     /* a heap of pointers */
    struct rb_list dying;
    uint64_t condemned;           /* how many have ever been put there */
    struct rb_fifo graves;        /* since the last save */
    struct rb_fifo released;      /* likewise, the offsets of redriven jobs that are done */
    uint64_t strangers;           /* redriven jobs from an earlier broker that are not known yet */
    struct rb_map ended_redriven; /* likewise, of those that are done or buried, as keys */
    uint64_t redriven_size, copied_size; /* of the jobs' records: the redriven, and the others */
    uint64_t charged;

    struct rb_map strands;
    struct rb_list lagging;
    size_t in_strands;
    struct rb_fifo ended,
        saving; /* a strand for each job that has ended: since, and in, this save */
    bool has_starved_strand;
    /* A second scan, behind the first, for the sake of a strand that lags and has run out of jobs.
     */
    struct {
        uint64_t number, start, offset;
        struct rb_strand *strand; /* NULL between sweeps */
    } sweep;

    struct rb_list holders;
    struct rb_holder unclaimed; /* has what an earlier broker's workers had received */
    bool is_restoring;          /* it deals nothing until they have had time to come back */
    uint64_t retries, done;
    uint64_t started;     /* unfinished jobs that have been dealt, and not given back unreceived */
    uint64_t received;    /* attempts, since the queue was made */
    uint64_t received_to; /* the offset after the last job among those */
};

/* ---- Between the queue's own files ---- */

/* By its present filters, or its former ones. If it is undecided, the queue works again in time. */
enum rb_finding rb_queue_judge(struct rb_queue *queue, enum rb_asker asker, bool by_former,
                               uint64_t offset, const struct rb_record *record);

static inline struct rb_job *rb_job_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_job, node);
}

static inline struct rb_job *rb_job_find(struct rb_queue *queue, uint64_t offset)
{
    const struct rb_sheet *sheet = rb_ledger_find(&queue->ledger, offset);
    return sheet ? rb_sheet_job(sheet, offset) : NULL;
}

static inline bool rb_job_is_held(const struct rb_job *job)
{
    return job->holder && job->node.list == &job->holder->held;
}

static inline uint64_t rb_holder_timeout(const struct rb_holder *holder)
{
    return holder->pulls ? holder->queue->terms.pull_timeout : holder->queue->terms.ack_timeout;
}

static inline void rb_queue_urge(struct rb_queue *queue, enum rb_urgency urgency)
{
    if (urgency > queue->urgency) {
        queue->urgency = urgency;
        rb_notice_post(&queue->notice);
    }
}

static inline void rb_job_touch(struct rb_queue *queue, struct rb_job *job)
{
    rb_ledger_touch(&queue->ledger, job->sheet);
    rb_queue_urge(queue, RB_ANSWERED);
}

static inline void rb_queue_wake_by(struct rb_queue *queue, uint64_t time)
{
    if (time < queue->wakes_at) {
        queue->wakes_at = time;
        rb_notice_post(&queue->notice);
    }
}

/* job.c */
struct rb_job *rb_job_create(struct rb_queue *queue, uint64_t offset);
void rb_job_keep_record(struct rb_queue *queue, struct rb_job *job, const uint8_t *bytes);
/* Takes it out of its list, its hand or its delay, and frees its record. */
void rb_job_withdraw(struct rb_queue *queue, struct rb_job *job);
/* Puts one that is withdrawn where it belongs now, which is nowhere if it has to wait for others.
 */
void rb_job_place(struct rb_queue *queue, struct rb_job *job, bool is_fresh);
/* Moves it to one of a holder's lists. */
void rb_job_give(struct rb_job *job, struct rb_holder *holder, bool is_received);
/* Takes it out of its hand, to be dealt again from the time `due`, or at once for 0. */
void rb_job_put_back(struct rb_queue *queue, struct rb_job *job, uint64_t due);
/* After an attempt that did not succeed. It is dead with `is_final`, and otherwise tried again. */
void rb_job_fail(struct rb_queue *queue, struct rb_job *job, bool is_final, struct rb_bytes reason,
                 uint64_t delay);
/* It is done, buried or lost. */
void rb_job_end(struct rb_queue *queue, struct rb_job *job);
void rb_job_free(struct rb_queue *queue, struct rb_job *job);
void rb_jobs_free_spare(struct rb_queue *queue);
/* NULL if its page has yet to be loaded. Valid until the lock is let go. */
const uint8_t *rb_job_record(struct rb_queue *queue, const struct rb_job *job);
/* Places those whose delay is over, and returns when the next one's is. */
uint64_t rb_jobs_end_delays(struct rb_queue *queue, uint64_t now);

/* strand.c */
struct rb_strand *rb_strand_of(struct rb_queue *queue, uint64_t key);
/* Whether a job that the scan or the sweep has come to may be made now. If not, the strand lags. */
bool rb_strand_admits(struct rb_queue *queue, struct rb_strand *strand, uint64_t offset,
                      bool sweeping);
void rb_strand_enter(struct rb_queue *queue, struct rb_strand *strand, struct rb_job *job);
void rb_strand_note_begun(struct rb_queue *queue, struct rb_job *job);
void rb_strand_leave(struct rb_queue *queue, struct rb_job *job);
/* One of what `busy` counts is over. */
void rb_strand_relieve(struct rb_queue *queue, struct rb_strand *strand);
/* Whether there is a sweep to go on with. It ends one that has done its work, and starts one. */
bool rb_strands_need_sweep(struct rb_queue *queue);
void rb_strands_free(struct rb_queue *queue);

/* scan.c */
/* Returns whether more jobs are ready than before. */
bool rb_queue_scan(struct rb_queue *queue);
void rb_queue_survey(struct rb_queue *queue);
/* Gives up what retention has removed. */
void rb_queue_expire(struct rb_queue *queue);
void rb_queue_untally(struct rb_queue *queue, uint64_t offset);
/* For new terms: it keeps only what the log cannot tell it again. */
void rb_queue_scan_anew(struct rb_queue *queue);

/* holder.c */
void rb_queue_deal(struct rb_queue *queue);
void rb_holder_receive(struct rb_holder *holder, struct rb_job *job, uint64_t now);
void rb_holder_put_back(struct rb_holder *holder);
void rb_holder_give_up(struct rb_holder *holder, bool has_died);
/* Fails the jobs that it has had for too long, and returns when the next one is due. */
uint64_t rb_holder_time_out(struct rb_holder *holder, uint64_t now);
void rb_holders_tell_fault(struct rb_queue *queue, const char *fault);

/* pulling.c */
/* How many jobs are unfinished, without the redriven. All that the survey has not reached counts.
 */
uint64_t rb_queue_count_unfinished(const struct rb_queue *queue);
/* For a run of jobs that is about to be dealt, of which `fresh` have not been started. */
struct rb_deal_counts rb_holder_count(const struct rb_holder *holder, uint64_t fresh);
/* Tells the pullers that have asked that no more jobs are ready. */
void rb_pullers_tell_dry(struct rb_queue *queue);
void rb_puller_answer(struct rb_holder *holder, uint64_t offset, const struct rb_answer *answer,
                      struct rb_bytes reason);

/* answer.c */
/* For one that is held. */
void rb_job_answer(struct rb_queue *queue, struct rb_job *job, const struct rb_answer *answer,
                   struct rb_bytes reason);

/* redrive.c */
/* For one that is not known. */
void rb_job_mark_redriven(struct rb_queue *queue, struct rb_job *job);
bool rb_redriven_may_go(const struct rb_queue *queue);

/* saving.c */
void rb_queue_bury(struct rb_queue *queue);

/* ---- For outlets ---- */

/* Takes in what the worker has said. */
void rb_holder_hear(struct rb_holder *holder);
void rb_holder_lose_outlet(struct rb_holder *holder);

/* ---- Entries ---- */

/* In `graves`, followed by the reason and the record. A redriven job has neither record nor time:
 * its last grave has them. */
struct rb_grave {
    uint64_t offset, time;
    uint32_t attempts, reason_size;
    uint64_t record_size;
};

/* In `sheets`, followed by the sheet as it is stored. A size of 0 removes it. */
struct rb_saved_sheet {
    uint64_t index, size;
};

/* All that has changed since the last save. It is stored whole or not at all. */
struct rb_changes {
    uint64_t floor, horizon, reach;
    uint64_t buried; /* how many of `condemned` are in this save or an earlier one */
    struct rb_fifo sheets, graves, released;
};

struct rb_queue_stats {
    uint64_t unfinished; /* without the redriven. All that the survey has not reached counts. */
    uint64_t in_hand, delayed;
    uint64_t oldest; /* the time of the oldest job that waits, or 0 */
    uint64_t retries, done;
};

/* A queue in the terms of JetStream. */
struct rb_pull_stats {
    uint64_t pending, started, repeated;
    uint64_t received, received_to, floor;
    uint64_t before_floor; /* attempts before the first at any unfinished job */
};

struct rb_queue_news {
    enum rb_urgency urgency;
    uint64_t wakes_at, condemned, lost, set_aside, reach;
    bool is_full;
    bool has_fault; /* rb_failure() then says how */
};

struct rb_redrive_room {
    uint64_t size, jobs; /* for records, and for jobs that it does not know yet */
    size_t lacking;
};

/* It does nothing until it has terms, and deals nothing until rb_queue_open. */
enum rb_status rb_queue_create(struct rb_log *log, uint64_t horizon, uint64_t reach,
                               struct rb_queue **result);
/* For a new group. */
void rb_queue_start_at(struct rb_queue *queue, uint64_t offset);
/* For a stored one, in the order of the indexes. */
enum rb_status rb_queue_restore(struct rb_queue *queue, uint64_t index, struct rb_bytes sheet);
/* Then for its redriven jobs, which workers may claim before their records have been read. */
void rb_queue_expect_redriven(struct rb_queue *queue, uint64_t offset, uint64_t serial);
/* The outlets last until it has others, or is destroyed. */
void rb_queue_set_terms(struct rb_queue *queue, struct rb_queue_terms terms);
/* Whoever has not claimed an earlier broker's jobs by now counts as dead. */
void rb_queue_open(struct rb_queue *queue);
/* Puts in `offsets` up to `most` redriven jobs that are waiting for their records. */
struct rb_redrive_room rb_queue_room_to_redrive(struct rb_queue *queue, uint64_t *offsets,
                                                size_t most);
/* Makes a job of a dead one, or brings its record. All that was collected has been stored. */
enum rb_status rb_queue_redrive(struct rb_queue *queue, uint64_t offset, uint64_t serial,
                                uint64_t time, struct rb_bytes record);
/* Its connected workers are told that they get no more. */
void rb_queue_tell_fault(struct rb_queue *queue, const char *fault);
/* Ends the delays and the timeouts that are due. */
struct rb_queue_news rb_queue_tick(struct rb_queue *queue);
/* `changes` is zeroed, and the caller frees its parts. rb_queue_note_saved comes before the next.
 */
void rb_queue_collect(struct rb_queue *queue, struct rb_changes *changes);
void rb_queue_note_saved(struct rb_queue *queue);
struct rb_queue_stats rb_queue_read_stats(struct rb_queue *queue);
struct rb_pull_stats rb_queue_read_pull_stats(struct rb_queue *queue);
/* With its holders, whose jobs it does not take back. */
void rb_queue_destroy(struct rb_queue *queue);

struct rb_holder *rb_holder_create(struct rb_queue *queue, bool is_restored);
/* `outlet` has the policy RB_READS_LOG, and has been used for nothing. The worker may now claim. */
void rb_holder_attach(struct rb_holder *holder, struct rb_outlet *outlet, bool pulls);
/* It has claimed all that it has, and can be dealt more. */
void rb_holder_resume(struct rb_holder *holder);
/* Whether it has been dealt nothing that it has yet to answer. */
bool rb_holder_is_empty(const struct rb_holder *holder);
/* How many of its answers have come too late since the last call. */
uint64_t rb_holder_take_stale(struct rb_holder *holder);
/* Frees it, and its jobs go to others. With a `reason`, the worker is told that it gets no more. */
void rb_holder_dismiss(struct rb_holder *holder, bool has_died, const char *reason);

#endif
