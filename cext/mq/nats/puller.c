/* A puller's life, and its side of a worker's protocol: docs/protocol-queues.md. */
#include "mq/nats/puller.h"

#include <stdlib.h>

/* Past this, answers that wait for a connection are dropped, and their jobs are done again. */
#define MOST_ANSWERS (4 << 20)
#define TERMINATED "its NATS client terminated it"
#define REFUSED "its NATS client asked for another attempt"

static struct rb_puller *puller_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_puller, node);
}

/* ---- Answers ---- */

static void add_answer(struct rb_puller *puller, struct rb_answer answer, struct rb_bytes reason)
{
    if (!reason.size && answer.verdict > RB_ACK)
        reason = answer.verdict == RB_REJECT ? RB_TEXT(TERMINATED) : RB_TEXT(REFUSED);
    answer.count = 1;
    answer.reason_size = (uint16_t)rb_min(reason.size, RB_MOST_REASON);
    puller->unanswered -= answer.verdict != RB_HOLD && puller->unanswered;
    if (rb_fifo_size(&puller->answers) > MOST_ANSWERS || answer.offset >> 62 || !answer.ticket ||
        answer.ticket > RB_ATTEMPT_MASK)
        return;
    rb_fifo_append(&puller->answers, &answer, sizeof answer);
    rb_fifo_append(&puller->answers, reason.data, answer.reason_size);
    puller->has_news = true;
    rb_nats_stir(puller->nats);
}

static enum rb_verdict verdict_of(struct rb_bytes payload)
{
    if (!payload.size || rb_bytes_equal(payload, RB_TEXT("+ACK")))
        return RB_ACK;
    return rb_bytes_equal(payload, RB_TEXT("-NAK"))    ? RB_RETRY
           : rb_bytes_equal(payload, RB_TEXT("+WPI"))  ? RB_HOLD
           : rb_bytes_equal(payload, RB_TEXT("+TERM")) ? RB_REJECT
                                                       : 0;
}

/* The low bits of the microseconds, from the nanoseconds as text. */
static uint32_t read_time(struct rb_bytes text)
{
    uint64_t time;
    text.size -= rb_min(text.size, strlen("000"));
    return rb_nats_read_number(text, &time) ? (uint32_t)time : 0;
}

bool rb_pullers_take_ack(struct rb_nats *nats, struct rb_bytes subject, struct rb_bytes payload)
{
    struct rb_node *node = nats->pullers.first;
    while (node && !rb_starts_with(subject, puller_at(node)->start))
        node = node->next;
    struct rb_answer answer = {.verdict = verdict_of(payload)};
    if (!node || !answer.verdict)
        return false;
    size_t known = puller_at(node)->start.size;
    struct rb_bytes rest = {subject.data + known, subject.size - known};
    uint64_t attempt, sequence;
    if (!rb_nats_read_number(rb_topic_next_token(&rest), &attempt) ||
        !rb_nats_read_number(rb_topic_next_token(&rest), &sequence))
        return false;
    rb_topic_next_token(&rest);
    if (answer.verdict == RB_ACK || answer.verdict == RB_REJECT)
        answer.delay = read_time(rb_topic_next_token(&rest));
    answer.offset = sequence - 1;
    answer.ticket = (uint32_t)rb_min(attempt, UINT32_MAX);
    add_answer(puller_at(node), answer, (struct rb_bytes){0});
    return true;
}

/* The size of as many whole answers as fit in `room`. */
static size_t measure_answers(const struct rb_puller *puller, size_t room)
{
    struct rb_bytes all = rb_fifo_bytes(&puller->answers), rest = all, reason;
    struct rb_answer answer;
    size_t size = 0;
    while (rest.size && !rb_answer_read(&rest, &answer, &reason) && all.size - rest.size <= room)
        size = all.size - rest.size;
    return size;
}

static void send_want(struct rb_puller *puller)
{
    struct rb_puller_session *session = &puller->session;
    bool is_to_hear;
    uint64_t jobs = rb_pulls_ask(puller, &is_to_hear);
    struct rb_want_body fixed = {(uint32_t)rb_min(jobs, UINT32_MAX), session->round};
    uint8_t body[RB_MAX_BODY];
    uint8_t *out = mempcpy(mempcpy(body, &fixed, sizeof fixed), &(rb_leeway){0}, sizeof(rb_leeway));
    size_t size = measure_answers(puller, sizeof body - (size_t)(out - body));
    out = rb_put(out, (struct rb_bytes){rb_fifo_front(&puller->answers), size});
    rb_fifo_drop(&puller->answers, size);
    uint8_t flags = jobs ? RB_WANT_LASTING | RB_WANT_IDLE : RB_WANT_BUSY;
    struct rb_frame frame = {RB_FRAME_WANT, flags | (is_to_hear ? RB_WANT_TO_HEAR : 0),
                             (uint16_t)(out - body), session->input->bid, session->received};
    rb_link_put(&session->input->conn->link, frame, body);
    session->wants++;
    puller->has_news = rb_fifo_size(&puller->answers);
}

/* ---- What the group sends ---- */

static void take_deal(struct rb_puller *puller, const struct rb_record *note)
{
    struct rb_puller_session *session = &puller->session;
    memcpy(&session->counts, note->payload.data,
           rb_min(note->payload.size, sizeof session->counts));
    session->ticket = (uint32_t)note->envelope.address;
    session->left = (uint32_t)note->envelope.token;
    session->run_round = (uint32_t)(note->envelope.token >> 32);
    if (!session->left)
        rb_pulls_note_dry(puller, session->counts.wants);
}

static void pass_expired(struct rb_puller *puller)
{
    struct rb_puller_session *session = &puller->session;
    session->received++;
    puller->unanswered++;
    puller->nats->router->stats.expired++;
    add_answer(puller,
               (struct rb_answer){session->offset, session->ticket & RB_ATTEMPT_MASK,
                                  (uint32_t)session->time, .verdict = RB_ACK},
               (struct rb_bytes){0});
}

/* Returns false if it has to wait. */
static bool take_record(struct rb_puller *puller, const struct rb_record *record)
{
    struct rb_puller_session *session = &puller->session;
    if (record->kind == RB_DEALT) {
        take_deal(puller, record);
    } else if (record->kind == RB_PLACE) {
        session->offset = record->envelope.address;
        session->time = record->envelope.token;
    } else if (record->kind == RB_LOG_FAULT && !puller->fault) {
        puller->fault = rb_alloc(record->payload.size + 1);
        rb_put((uint8_t *)puller->fault, record->payload);
        rb_notice_post(&puller->notice);
    } else if (record->kind == RB_PLAIN && session->left) {
        bool is_ours = session->run_round == session->round;
        if (is_ours && rb_has_expired(record, 0))
            pass_expired(puller);
        else if (is_ours && !rb_puller_deliver(puller, record))
            return false;
        session->left--;
        session->offset++;
    }
    return true;
}

/* Returns whether the next record is whole. If it lies in `large`, the ring is done with it. */
static bool find_record(struct rb_puller_session *session, struct rb_record *record)
{
    struct rb_fifo *large = &session->large;
    const uint8_t *next = rb_ring_at(session->ring, session->position);
    uint64_t available = rb_ring_head(session->ring) - session->position;
    bool is_whole = rb_fifo_size(large)
                        ? rb_record_read(rb_fifo_front(large), rb_fifo_size(large), record)
                        : rb_record_read(next, available, record);
    if (is_whole || record->size <= session->ring->capacity)
        return is_whole;
    uint64_t size = rb_min(available, record->size - rb_fifo_size(large));
    rb_fifo_append(large, next, size);
    session->position += size;
    return rb_record_read(rb_fifo_front(large), rb_fifo_size(large), record);
}

static void take_records(struct rb_puller *puller)
{
    struct rb_puller_session *session = &puller->session;
    for (struct rb_record record; find_record(session, &record) && take_record(puller, &record);) {
        if (rb_fifo_size(&session->large))
            rb_fifo_free(&session->large);
        else
            session->position += record.size;
    }
    rb_ring_release(session->ring, session->position);
}

void rb_pullers_go_on(struct rb_nats *nats)
{
    RB_EACH (node, &nats->pullers) {
        struct rb_puller *puller = puller_at(node);
        if (!puller->session.has_joined)
            continue;
        rb_pulls_note_room(puller);
        take_records(puller);
        while (puller->has_news && puller->session.input)
            send_want(puller);
    }
}

void rb_pullers_end(struct rb_nats *nats)
{
    RB_EACH (node, &nats->pullers)
        rb_pulls_end(puller_at(node), NULL);
}

static void on_arrived(void *owner)
{
    rb_nats_stir(((struct rb_puller *)owner)->nats);
}

/* The jobs that it has yet to deliver are the group's again. */
static void on_ended(void *owner, enum rb_status status)
{
    (void)status;
    struct rb_puller *puller = owner;
    puller->session.input = NULL;
    puller->session.round++;
    on_arrived(puller);
}

static const struct rb_input_ops input_ops = {.arrived = on_arrived, .ended = on_ended};

static void end_session(struct rb_puller *puller)
{
    struct rb_puller_session *session = &puller->session;
    if (session->input)
        rb_input_cancel(session->input);
    rb_ring_unref(session->ring);
    rb_fifo_free(&session->large);
    *session = (struct rb_puller_session){0};
}

/* ---- Entries ---- */

struct rb_puller *rb_puller_create(struct rb_nats *nats, struct rb_bytes name)
{
    struct rb_puller *puller = rb_alloc(sizeof *puller + sizeof RB_NATS_ACK + name.size);
    uint8_t *start = (uint8_t *)(puller + 1);
    uint8_t *end = rb_put(rb_put(rb_put(start, RB_TEXT(RB_NATS_ACK)), name), RB_TEXT("."));
    puller->start = (struct rb_bytes){start, (size_t)(end - start)};
    puller->nats = nats;
    rb_lock();
    puller->timer =
        (struct rb_timer){.worker = nats->link.watch.worker, .expired = rb_pulls_on_timer};
    rb_list_append(&nats->pullers, &puller->node);
    rb_unlock();
    return puller;
}

enum rb_status rb_puller_attach(struct rb_puller *puller, struct rb_conn *conn, uint32_t bid)
{
    struct rb_puller_session *session = &puller->session;
    struct rb_input_terms terms = {.size = RB_PULLER_RING_SIZE, .mode = RB_INPUT_STREAM};
    rb_lock();
    end_session(puller);
    free(puller->fault);
    puller->fault = NULL;
    enum rb_status status = rb_input_open(conn, bid, terms, &input_ops, puller, &session->input);
    if (!status)
        session->ring = rb_ring_ref(session->input->ring);
    return rb_leave(status);
}

void rb_puller_start(struct rb_puller *puller)
{
    rb_lock();
    puller->has_news = puller->session.has_joined = puller->session.ring;
    rb_pullers_go_on(puller->nats);
    rb_leave(RB_OK);
}

void rb_puller_send_answer(struct rb_puller *puller, uint64_t offset, uint32_t attempt,
                           enum rb_verdict verdict, uint32_t delay, struct rb_bytes reason)
{
    rb_lock();
    add_answer(puller, (struct rb_answer){offset, attempt, delay, .verdict = verdict}, reason);
    rb_pullers_go_on(puller->nats); /* now, since a request to flush may follow */
    rb_leave(RB_OK);
}

void rb_puller_refuse(struct rb_puller *puller, const char *status)
{
    rb_lock();
    rb_pulls_end(puller, status);
    rb_nats_stir(puller->nats);
    rb_leave(RB_OK);
}

struct rb_puller_state rb_puller_read_state(struct rb_puller *puller)
{
    rb_lock();
    struct rb_puller_state state = {puller->unanswered, puller->fault};
    if (puller->fault)
        rb_fail(RB_STORAGE, "%s", puller->fault);
    rb_unlock();
    return state;
}

void rb_puller_destroy(struct rb_puller *puller)
{
    rb_lock();
    rb_pulls_end(puller, NULL);
    rb_pullers_go_on(puller->nats); /* for its last answers */
    rb_list_remove(&puller->node);
    end_session(puller);
    rb_notice_unbind(&puller->notice);
    rb_fifo_free(&puller->answers);
    free(puller->fault);
    free(puller);
    rb_leave(RB_OK);
}
