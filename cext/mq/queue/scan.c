/* Finds a group's jobs among the open offsets of its log, and counts them. */
#include "mq/queue/queue.h"

/* How much is kept ready, so that a worker need not wait for the disk. */
#define READY_JOBS 8192
#define READY_SIZE (1 << 20)
/* Topics move at different speeds, so an ordered group's ready jobs lie all over the log. Small
 * ones that have to wait are copied, since a page for each would be mostly wasted. */
#define LARGEST_COPY (16 << 10)
#define MOST_COPIED (32 << 20)

enum relevance {
    FOREIGN,
    SET_ASIDE,
    WANTED,
};

/* A record that has been judged. */
struct sight {
    const struct rb_page *page;
    struct rb_record record;
    enum relevance relevance;
};

enum rb_finding rb_queue_judge(struct rb_queue *queue, enum rb_asker asker, bool by_former,
                               uint64_t offset, const struct rb_record *record)
{
    struct rb_outlet *outlet = by_former ? queue->terms.former : queue->terms.wanted;
    enum rb_finding finding;
    uint64_t due = 0;
    while (!due && (finding = rb_outlet_judge(outlet, record, &queue->hearings[asker][by_former],
                                              offset)) == RB_UNDECIDED)
        due = rb_pace_ask(&outlet->router->pace, &queue->rests_until);
    if (due)
        rb_queue_wake_by(queue, due);
    return finding;
}

/* Moves `*offset` to the next one that is open, and looks at that. Fails at `end`, and if it has to
 * wait for the disk or for a turn. */
static bool turn_to(struct rb_queue *queue, enum rb_asker asker, uint64_t *offset, uint64_t end,
                    struct sight *sight)
{
    *offset = rb_min(rb_ledger_next_open(&queue->ledger, *offset), rb_max(*offset, end));
    if (*offset >= end || !(sight->page = rb_pages_find(queue->pages, *offset)))
        return false;
    rb_record_read(rb_page_line(sight->page, *offset).bytes, UINT64_MAX, &sight->record);
    enum rb_finding finding = rb_queue_judge(queue, asker, false, *offset, &sight->record);
    sight->relevance = finding == RB_WANTED ? WANTED : FOREIGN;
    if (finding == RB_UNWANTED && *offset < queue->terms.former_until &&
        (finding = rb_queue_judge(queue, asker, true, *offset, &sight->record)) == RB_WANTED)
        sight->relevance = SET_ASIDE;
    return finding != RB_UNDECIDED;
}

/* ---- Counting ---- */

static void tally(struct rb_queue *queue, uint64_t file, enum relevance relevance)
{
    struct rb_fifo *tallies = &queue->tallies;
    size_t count = RB_COUNT(tallies, struct rb_tally);
    if (relevance == FOREIGN)
        return;
    if (count && RB_ITEMS(tallies, struct rb_tally)[count - 1].file == file)
        RB_ITEMS(tallies, struct rb_tally)[count - 1].jobs++;
    else
        *RB_PUSH(tallies, struct rb_tally) = (struct rb_tally){file, 1};
    if (relevance == SET_ASIDE && !queue->set_aside++)
        rb_notice_post(&queue->notice);
}

void rb_queue_untally(struct rb_queue *queue, uint64_t offset)
{
    struct rb_tally *tallies = RB_ITEMS(&queue->tallies, struct rb_tally);
    size_t low = 0, high = RB_COUNT(&queue->tallies, struct rb_tally);
    if (offset >= queue->survey || !high)
        return;
    if (high > 1 && offset < tallies[1].file)
        high = 1;
    while (high - low > 1) {
        size_t middle = low + (high - low) / 2;
        *(tallies[middle].file <= offset ? &low : &high) = middle;
    }
    tallies[low].jobs -= tallies[low].jobs > 0;
    if (!tallies->jobs && RB_COUNT(&queue->tallies, struct rb_tally) > 1)
        rb_fifo_drop(&queue->tallies, sizeof *tallies);
}

void rb_queue_survey(struct rb_queue *queue)
{
    for (struct sight sight;
         turn_to(queue, RB_BY_SURVEY, &queue->survey, queue->log->next_offset, &sight);) {
        tally(queue, sight.page->file, sight.relevance);
        if (++queue->survey == sight.page->end && sight.page->first > queue->scan)
            rb_pages_pass(queue->pages);
    }
}

/* ---- Making jobs ---- */

static bool may_copy(const struct rb_queue *queue, uint64_t size)
{
    return size <= LARGEST_COPY && queue->copied_size < MOST_COPIED &&
           size <= rb_memory_room_to_copy(queue->terms.wanted->router, queue->copied_size);
}

static void admit(struct rb_queue *queue, const struct sight *sight, uint64_t offset, bool sweeping)
{
    struct rb_sheet *sheet = rb_ledger_find(&queue->ledger, offset);
    struct rb_job *job = sheet ? rb_sheet_job(sheet, offset) : NULL;
    if (job && job->is_known)
        return;
    const struct rb_page *page = sight->page;
    enum relevance relevance = sight->relevance;
    if (offset >= queue->survey) {
        tally(queue, page->file, relevance);
        queue->survey = offset + 1;
    }
    if (relevance != WANTED)
        sheet = rb_ledger_sheet(&queue->ledger, offset);
    if (relevance == FOREIGN) {
        rb_bit_put(sheet->open, offset, false);
        rb_ledger_touch(&queue->ledger, sheet);
        rb_queue_urge(queue, RB_SKIPPED);
        if (job)
            rb_job_end(queue, job);
        return;
    }
    uint64_t time = rb_page_line(page, offset).time;
    struct rb_strand *strand = relevance == WANTED && queue->terms.ordered
                                   ? rb_strand_of(queue, rb_hash_bytes(0, sight->record.topic))
                                   : NULL;
    if (relevance == SET_ASIDE || (strand && !rb_strand_admits(queue, strand, offset, sweeping))) {
        if (sheet && !sheet->left_at)
            sheet->left_at = time;
        return;
    }
    job = job ? job : rb_job_create(queue, offset);
    job->is_known = true;
    job->time = time;
    job->size = (uint32_t)sight->record.size;
    if (strand)
        rb_strand_enter(queue, strand, job);
    rb_job_place(queue, job, !job->attempts);
    if (strand && !job->node.list && may_copy(queue, job->size))
        rb_job_keep_record(queue, job, rb_page_line(page, offset).bytes);
}

static bool has_enough(const struct rb_queue *queue)
{
    size_t wanted = queue->holders.first ? READY_JOBS : 1;
    return queue->fresh.count >= wanted || queue->fresh_size >= READY_SIZE;
}

/* A job that a worker has claimed, or that was restored, is of no use until the scan has met it.
 * Nor are the redriven jobs of an ordered group, until it has come as far as it had been. */
static bool has_room_for(struct rb_queue *queue, uint64_t offset)
{
    return queue->job_count < RB_MOST_JOBS || rb_job_find(queue, offset) ||
           (queue->lacking.first && offset < queue->reach);
}

bool rb_queue_scan(struct rb_queue *queue)
{
    size_t before = queue->fresh.count + queue->again.count + queue->trials.count;
    bool were_redriven_held = !rb_redriven_may_go(queue);
    struct sight sight;
    while (rb_strands_need_sweep(queue)) {
        if (turn_to(queue, RB_BY_SWEEP, &queue->sweep.offset, queue->scan, &sight))
            admit(queue, &sight, queue->sweep.offset++, true);
        else if (queue->sweep.offset < queue->scan)
            break;
    }
    while (!has_enough(queue) &&
           turn_to(queue, RB_BY_SCAN, &queue->scan, queue->log->next_offset, &sight) &&
           has_room_for(queue, queue->scan))
        admit(queue, &sight, queue->scan++, false);
    queue->reach = rb_max(queue->reach, queue->scan);
    if (were_redriven_held && rb_redriven_may_go(queue) && queue->lacking.first)
        rb_queue_urge(queue, RB_AWAITED);
    return queue->fresh.count + queue->again.count + queue->trials.count > before;
}

/* ---- Starting over, and giving up ---- */

void rb_queue_scan_anew(struct rb_queue *queue)
{
    rb_strands_free(queue);
    RB_EACH (node, &queue->ledger.sheets) {
        rb_sheet_at(node)->left_at = 0;
        RB_EACH_BIT(offset, rb_sheet_at(node), active)
        {
            struct rb_job *job = rb_job_find(queue, offset);
            job->is_known &= job->is_redriven;
            if (!job->holder && !job->reason)
                rb_job_withdraw(queue, job);
            if (job->is_known && queue->terms.ordered)
                rb_strand_enter(queue, rb_strand_of(queue, job->topic), job);
            if (job->is_redriven)
                rb_job_place(queue, job, true);
            else if (!job->node.list && !job->attempts && !job->portion)
                rb_job_free(queue, job);
        }
    }
    rb_fifo_clear(&queue->tallies);
    queue->set_aside = 0;
    queue->scan = queue->survey = rb_ledger_floor(&queue->ledger);
}

/* A job that a worker has can still be done, so it is lost only if it comes back. */
static uint64_t expire_jobs(struct rb_queue *queue, uint64_t first)
{
    uint64_t in_hand = 0;
    RB_EACH (node, &queue->ledger.sheets) {
        struct rb_sheet *sheet = rb_sheet_at(node);
        RB_EACH_BIT(offset, sheet, active)
        {
            if (offset >= first)
                return in_hand;
            struct rb_job *job = rb_job_find(queue, offset);
            if (!rb_bit(sheet->open, offset))
                continue;
            if (job->holder) {
                in_hand++;
                continue;
            }
            if (job->strand)
                rb_strand_leave(queue, job);
            rb_job_free(queue, job);
        }
    }
    return in_hand;
}

void rb_queue_expire(struct rb_queue *queue)
{
    uint64_t first = rb_log_file(queue->log, 0)->first_offset;
    if (first <= queue->kept_from)
        return;
    queue->kept_from = first;
    if (queue->pages->fault_at < first)
        rb_pages_clear_fault(queue->pages);
    /* Nobody can tell any more whether what the survey had not reached was for this group. */
    uint64_t lost = rb_ledger_count(&queue->ledger, queue->survey, first);
    for (struct rb_fifo *tallies = &queue->tallies;
         rb_fifo_size(tallies) && RB_ITEMS(tallies, struct rb_tally)->file < first;
         rb_fifo_drop(tallies, sizeof(struct rb_tally)))
        lost += RB_ITEMS(tallies, struct rb_tally)->jobs;
    queue->scan = rb_max(queue->scan, first);
    queue->survey = rb_max(queue->survey, first);
    if (rb_ledger_floor(&queue->ledger) >= first)
        return;
    queue->lost += lost - rb_min(lost, expire_jobs(queue, first));
    rb_ledger_close_before(&queue->ledger, first);
    rb_queue_urge(queue, RB_SKIPPED);
    rb_notice_post(&queue->notice);
}
