/* A client's requests for messages: which gets each job, and how each ends. */
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "mq/nats/puller.h"

#define MOST_SAID (256 << 10)
#define STALL_TIME RB_SECOND
/* Both names came on one line, and five numbers follow them. */
#define MOST_ACK_SUBJECT (RB_NATS_MOST_LINE + 6 * RB_NATS_MOST_NUMBER)

struct pull {
    struct rb_node node;
    struct rb_pull_terms terms; /* with what is left of `batch` and `max_bytes` */
    uint64_t ends_at, beats_at;
    uint64_t asked_in; /* the first WANT that counted it, or 0 */
    bool has_delivered;
    struct rb_bytes subject;
};

static struct pull *pull_at(struct rb_node *node)
{
    return node ? RB_CONTAINER(node, struct pull, node) : NULL;
}

static void tell(struct rb_puller *puller, const struct pull *pull, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

static void tell(struct rb_puller *puller, const struct pull *pull, const char *format, ...)
{
    char text[2 * RB_TEXT_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    struct rb_nats_message message = {pull->subject,
                                      .headers = {(const uint8_t *)text, strlen(text)}};
    rb_nats_answer(puller->nats, pull->subject, &message);
}

static void drop(struct rb_puller *puller, struct pull *pull)
{
    rb_list_remove(&pull->node);
    free(pull);
    puller->has_news = true;
}

/* A client that keeps several pulls going counts by these what it has to ask for again. */
static void end(struct rb_puller *puller, struct pull *pull, const char *status)
{
    tell(puller, pull,
         RB_NATS_VERSION " %.*s\r\nNats-Pending-Messages: %" PRIu64
                         "\r\nNats-Pending-Bytes: %" PRIu64 "\r\n\r\n",
         RB_TEXT_MAX, status, pull->terms.batch, pull->terms.max_bytes);
    drop(puller, pull);
}

void rb_pulls_end(struct rb_puller *puller, const char *status)
{
    RB_EACH (node, &puller->pulls) {
        if (status)
            tell(puller, pull_at(node), RB_NATS_VERSION " %.*s\r\n\r\n", RB_TEXT_MAX, status);
        drop(puller, pull_at(node));
    }
    rb_timer_cancel(&puller->timer);
    puller->stalls_at = 0;
}

static void wake_at(struct rb_puller *puller, uint64_t due)
{
    if (due != RB_NEVER && (!rb_timer_is_set(&puller->timer) || due < puller->timer.deadline))
        rb_timer_set(&puller->timer, due);
}

static bool has_room(const struct rb_puller *puller)
{
    return rb_fifo_size(&puller->nats->writing.said) < MOST_SAID;
}

/* ---- Jobs ---- */

void rb_pulls_note_room(struct rb_puller *puller)
{
    if (!has_room(puller))
        return;
    puller->has_news |= puller->is_stalled;
    puller->is_stalled = false;
    puller->stalls_at = 0;
}

static struct rb_bytes ack_subject(const struct rb_puller *puller, uint8_t *space)
{
    const struct rb_puller_session *session = &puller->session;
    uint32_t attempt = session->ticket & RB_ATTEMPT_MASK;
    uint64_t numbers[] = {attempt, session->offset + 1, session->counts.deliveries + 1,
                          session->time * RB_MICROSECOND,
                          session->counts.pending + (attempt == 1 ? session->left - 1 : 0)};
    uint8_t *out = rb_put(space, puller->start);
    for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) {
        out = rb_nats_put_number(out, numbers[i]);
        *out++ = '.';
    }
    return (struct rb_bytes){space, (size_t)(out - 1 - space)};
}

/* The first that takes a message of that size. It ends those before. */
static struct pull *taker_of(struct rb_puller *puller, uint64_t size)
{
    struct pull *pull;
    while ((pull = pull_at(puller->pulls.first))) {
        if (!rb_nats_listens(puller->nats, pull->subject))
            drop(puller, pull);
        else if (pull->terms.max_bytes && size > pull->terms.max_bytes)
            end(puller, pull, "409 Message Size Exceeds MaxBytes");
        else
            break;
    }
    return pull;
}

bool rb_puller_deliver(struct rb_puller *puller, const struct rb_record *job)
{
    struct rb_nats *nats = puller->nats;
    struct rb_puller_session *session = &puller->session;
    if (puller->pulls.first && !has_room(puller)) {
        if (!puller->stalls_at)
            wake_at(puller, puller->stalls_at = rb_now() + STALL_TIME);
        return false;
    }
    uint8_t space[MOST_ACK_SUBJECT];
    struct rb_nats_message message =
        rb_nats_message_of(job, nats->terms.has_headers, &nats->writing.scratch);
    message.reply = ack_subject(puller, space);
    uint64_t size =
        message.subject.size + message.reply.size + message.headers.size + message.payload.size;
    struct pull *pull = taker_of(puller, size);
    puller->has_news = true;
    if (!pull) {
        session->round++;
        return true;
    }
    rb_nats_answer(nats, pull->subject, &message);
    session->received++;
    puller->unanswered++;
    puller->last_delivery = ++session->counts.deliveries;
    puller->last_sequence = rb_max(puller->last_sequence, session->offset + 1);
    pull->has_delivered = true;
    if (pull->terms.heartbeat)
        pull->beats_at = rb_coarse_now() + pull->terms.heartbeat;
    if (!--pull->terms.batch || (pull->terms.max_bytes && !(pull->terms.max_bytes -= size)))
        drop(puller, pull);
    return true;
}

void rb_pulls_note_dry(struct rb_puller *puller, uint64_t wants)
{
    RB_EACH (node, &puller->pulls) {
        struct pull *pull = pull_at(node);
        if (!pull->terms.no_wait || !pull->asked_in || pull->asked_in > wants)
            continue;
        if (pull->has_delivered) {
            end(puller, pull, "408 Request Timeout");
        } else if (!pull->terms.expires) {
            tell(puller, pull, RB_NATS_VERSION " 404 No Messages\r\n\r\n");
            drop(puller, pull);
        }
    }
}

uint64_t rb_pulls_ask(struct rb_puller *puller, bool *is_to_hear)
{
    uint64_t jobs = 0, next = puller->session.wants + 1;
    *is_to_hear = false;
    RB_EACH (node, &puller->pulls) {
        struct pull *pull = pull_at(node);
        /* A new connection counts from 1 again. */
        pull->asked_in = pull->asked_in ? rb_min(pull->asked_in, next) : next;
        jobs += pull->terms.batch;
        *is_to_hear |= pull->terms.no_wait;
    }
    return puller->is_stalled ? 0 : jobs;
}

/* ---- Time ---- */

static void wake_for(struct rb_puller *puller, const struct pull *pull)
{
    wake_at(puller, rb_min(pull->ends_at, pull->beats_at));
}

/* No ack_wait runs for a job that has not been delivered, so those must not wait long. */
static void judge_stall(struct rb_puller *puller, uint64_t now)
{
    if (puller->stalls_at > now) {
        wake_at(puller, puller->stalls_at);
    } else if (puller->stalls_at) {
        puller->is_stalled = puller->has_news = true;
        puller->stalls_at = 0;
        puller->session.round++;
    }
}

void rb_pulls_on_timer(struct rb_timer *timer)
{
    struct rb_puller *puller = RB_CONTAINER(timer, struct rb_puller, timer);
    uint64_t now = rb_now();
    judge_stall(puller, now);
    RB_EACH (node, &puller->pulls) {
        struct pull *pull = pull_at(node);
        if (pull->ends_at <= now) {
            end(puller, pull, "408 Request Timeout");
            continue;
        }
        if (pull->beats_at <= now) {
            pull->beats_at = now + pull->terms.heartbeat;
            if (has_room(puller))
                tell(puller, pull,
                     RB_NATS_VERSION " 100 Idle Heartbeat\r\nNats-Last-Consumer: %" PRIu64
                                     "\r\nNats-Last-Stream: %" PRIu64 "\r\n\r\n",
                     puller->last_delivery, puller->last_sequence);
        }
        wake_for(puller, pull);
    }
    rb_nats_stir(puller->nats);
}

bool rb_puller_add(struct rb_puller *puller, struct rb_bytes subject, struct rb_pull_terms terms,
                   size_t most)
{
    rb_lock();
    if (puller->pulls.count >= most) {
        RB_EACH (node, &puller->pulls)
            if (!rb_nats_listens(puller->nats, pull_at(node)->subject))
                drop(puller, pull_at(node));
    }
    bool is_taken = puller->pulls.count < most;
    if (is_taken && !rb_link_is_over(&puller->nats->link)) {
        uint64_t now = rb_now();
        struct pull *pull = rb_alloc(sizeof *pull + subject.size);
        *pull = (struct pull){
            .terms = terms,
            .ends_at = terms.expires ? now + terms.expires : RB_NEVER,
            .beats_at = terms.heartbeat ? now + terms.heartbeat : RB_NEVER,
            .subject = {memcpy(pull + 1, subject.data, subject.size), subject.size},
        };
        rb_list_append(&puller->pulls, &pull->node);
        wake_for(puller, pull);
        puller->has_news = true;
        rb_nats_stir(puller->nats);
    }
    rb_leave(RB_OK);
    return is_taken;
}
