/* The leader's end of a courier's stream. */
#include <stdlib.h>

#include "base/clock.h"
#include "mq/courier.h"

#define RING_SIZE (8 << 20)
/* Above any max_message_size. */
#define LARGEST_RUN (UINT64_C(2) << 30)
/* The end of a large run stays unacknowledged until all of it is committed. */
#define LAST_WORD 8

static void append(struct rb_intake *intake, struct rb_hold *hold, uint64_t start)
{
    struct rb_label label = intake->label;
    rb_log_append(intake->log, &intake->source,
                  (struct rb_run){{hold, start, label.size}, label.key, label.position});
}

static void on_large_committed(struct rb_hold *hold)
{
    rb_hold_unref(hold->owner);
}

/* Returns whether the run is whole. */
static bool assemble(struct rb_intake *intake)
{
    struct rb_ring *large = intake->large;
    uint64_t lacking = intake->label.size - rb_ring_head(large);
    uint64_t size = rb_min(lacking, rb_ring_head(intake->ring) - intake->position);
    if (size < lacking)
        size = rb_min(size, lacking - LAST_WORD);
    memcpy(rb_ring_at(large, rb_ring_head(large)), rb_ring_at(intake->ring, intake->position),
           size);
    rb_ring_advance(large, size);
    intake->position += size;
    if (size < lacking)
        return false;
    struct rb_hold *hold = rb_hold_create(large, 0);
    hold->owner = rb_hold_create(intake->ring, intake->position - LAST_WORD);
    hold->ended = on_large_committed;
    append(intake, hold, 0);
    rb_hold_unref(hold);
    rb_ring_disown(&intake->large);
    return true;
}

/* RB_AGAIN if more has to come first. */
static enum rb_status take_run(struct rb_intake *intake)
{
    struct rb_label *label = &intake->label;
    uint64_t start = intake->position, available = rb_ring_head(intake->ring) - start;
    if (intake->large)
        return assemble(intake) ? RB_OK : RB_AGAIN;
    if (available < sizeof *label)
        return RB_AGAIN;
    memcpy(label, rb_ring_at(intake->ring, start), sizeof *label);
    if (!label->size || label->size % 8 || label->size > LARGEST_RUN)
        return rb_fail(RB_LOST, "protocol error: a run of records has a size that cannot be");
    if (label->size > RING_SIZE / 2) {
        intake->position += sizeof *label;
        return (intake->large = rb_ring_create(label->size)) ? RB_OK : RB_SYSTEM;
    }
    if (available < sizeof *label + label->size)
        return RB_AGAIN;
    struct rb_hold *hold = rb_hold_create(intake->ring, start);
    append(intake, hold, start + sizeof *label);
    rb_hold_unref(hold);
    intake->position += sizeof *label + label->size;
    return RB_OK;
}

static void on_task(struct rb_task *task)
{
    struct rb_intake *intake = RB_CONTAINER(task, struct rb_intake, task);
    if (!intake->input)
        return;
    enum rb_status status;
    while (!(status = take_run(intake)))
        continue;
    if (status != RB_AGAIN) {
        rb_link_reject(&intake->input->conn->link);
        return;
    }
    rb_ring_release(intake->ring, intake->position);
    rb_input_report(intake->input);
}

static void on_arrived(void *owner)
{
    rb_task_defer(&((struct rb_intake *)owner)->task);
}

static void on_ended(void *owner, enum rb_status status)
{
    (void)status;
    ((struct rb_intake *)owner)->input = NULL;
}

static const struct rb_input_ops input_ops = {.arrived = on_arrived, .ended = on_ended};

/* A flush may be waiting, so the credit goes at once. */
static void on_committed(struct rb_source *source)
{
    on_arrived(RB_CONTAINER(source, struct rb_intake, source));
}

static void on_receipt(struct rb_source *source, struct rb_bytes bytes, struct rb_receipt receipt)
{
    (void)bytes;
    struct rb_input *input = RB_CONTAINER(source, struct rb_intake, source)->input;
    struct {
        struct rb_want_body fixed;
        struct rb_receipt receipt;
    } body = {.receipt = receipt};
    if (input)
        rb_link_put(&input->conn->link,
                    (struct rb_frame){RB_FRAME_WANT, 0, sizeof body, input->bid, 0}, &body);
}

/* For any other fault than its quota, the control plane has another copy lead. */
static void on_fault(struct rb_source *source, const char *fault)
{
    struct rb_intake *intake = RB_CONTAINER(source, struct rb_intake, source);
    if (intake->input)
        rb_input_tell_fault(intake->input, intake->log->is_over_quota ? fault : NULL);
}

enum rb_status rb_intake_create(struct rb_log *log, struct rb_conn *conn, uint32_t bid,
                                struct rb_intake **result)
{
    struct rb_intake *intake = rb_alloc(sizeof *intake);
    *intake = (struct rb_intake){
        .log = log,
        .source = {.on_fault = on_fault, .on_committed = on_committed, .on_receipt = on_receipt},
        .task.run = on_task};
    rb_lock();
    struct rb_input_terms terms = {.size = RING_SIZE, .mode = RB_INPUT_ACKNOWLEDGED};
    enum rb_status status = rb_input_open(conn, bid, terms, &input_ops, intake, &intake->input);
    if (status) {
        free(intake);
    } else {
        intake->ring = rb_ring_ref(intake->input->ring);
        *result = intake;
    }
    return rb_leave(status);
}

void rb_intake_destroy(struct rb_intake *intake)
{
    rb_lock();
    if (intake->input) {
        rb_input_report(intake->input);
        rb_input_cancel(intake->input);
    }
    rb_source_leave(&intake->source, 0);
    rb_task_cancel(&intake->task);
    rb_ring_disown(&intake->large);
    rb_ring_unref(intake->ring);
    free(intake);
    rb_leave(RB_OK);
}
