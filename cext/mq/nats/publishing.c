/* What becomes of a message that a client publishes: a record, a call, or an error. */
#include <stdio.h>

#include "mq/nats/puller.h"

/* More than any request to JetStream that can succeed. The rest is cut off. */
#define MOST_REQUEST (128 << 10)
#define MOST_QUOTED 256

/* Reasons for a refusal that nats-server has words of its own for. */
static const char forbidden[1], forbidden_reply[1];

/* All of a record but its payload, and room for its parts. */
struct label {
    enum rb_kind kind;
    struct rb_envelope envelope;
    struct rb_bytes topic, headers;
    uint8_t topic_space[RB_MAX_TOPIC], headers_space[RB_MAX_HEADERS];
};

static bool is_for_jetstream(struct rb_bytes subject)
{
    return subject.data[0] == '$' && (rb_starts_with(subject, RB_TEXT("$JS.API.")) ||
                                      rb_starts_with(subject, RB_TEXT(RB_NATS_ACK)));
}

static bool was_allowed(const struct rb_nats *nats, struct rb_bytes subject)
{
    return rb_bytes_equal(subject,
                          (struct rb_bytes){nats->reading.allowed, nats->reading.allowed_size});
}

/* ---- Labels. Each of these returns NULL, or why the message is refused. ---- */

/* As our own clients may, it may answer a request whether or not it may publish. */
static const char *address(struct rb_nats *nats, struct rb_bytes subject, struct label *label)
{
    size_t size;
    if (rb_nats_read_requester(subject, &label->envelope, label->topic_space, &size)) {
        label->kind = RB_REPLY;
        label->topic = (struct rb_bytes){label->topic_space, size};
        bool may_have_had = !rb_topic_fault(label->topic, false) &&
                            rb_permit_allows(nats->terms.subscribing, label->topic);
        return may_have_had ? NULL : forbidden;
    }
    const char *fault = rb_topic_fault(subject, false);
    if (fault) {
        rb_fail(RB_MISUSE, "the subject %s", fault);
        return rb_failure();
    }
    nats->reading.published |= rb_nats_bits_of(subject);
    if (rb_permit_allows(nats->terms.publishing, subject)) {
        memcpy(nats->reading.allowed, subject.data, nats->reading.allowed_size = subject.size);
        return NULL;
    }
    label->kind = RB_REPLY;
    label->envelope = (struct rb_envelope){RB_BY_SUBJECT, 0};
    return rb_is_inbox(subject) ? NULL : forbidden;
}

static const char *add_reply(struct rb_bytes reply, struct label *label)
{
    uint8_t topic[RB_MAX_TOPIC];
    size_t size;
    if (rb_starts_with(reply, RB_TEXT(RB_NATS_ACK)))
        return forbidden_reply;
    if (label->kind == RB_REPLY)
        return NULL;
    label->kind = RB_REQUEST;
    /* A request of one of our own clients is being passed on. */
    if (rb_nats_read_requester(reply, &label->envelope, topic, &size))
        return NULL;
    label->envelope = (struct rb_envelope){RB_BY_SUBJECT, 0};
    struct rb_header header = {RB_HEADER_STRING, RB_TEXT("Nats-Reply-To"), reply};
    rb_header_append(label->headers_space, &label->headers.size, &header);
    return NULL;
}

static const char *add_handling(struct label *label)
{
    struct rb_handling handling = {0};
    const char *refusal = rb_nats_read_handling(label->headers, &handling);
    if (refusal || !(handling.expiry || handling.is_urgent))
        return refusal;
    if (label->headers.size > RB_MAX_HEADERS - RB_HANDLING_SIZE)
        return "its headers are too large";
    memmove(label->headers_space + RB_HANDLING_SIZE, label->headers_space, label->headers.size);
    rb_handling_write(label->headers_space, handling);
    label->headers.size += RB_HANDLING_SIZE;
    return NULL;
}

static const char *make_label(struct rb_nats *nats, const struct rb_operation *operation,
                              const uint8_t *body, struct label *label)
{
    const char *refusal = NULL;
    label->kind = RB_PLAIN;
    label->envelope = (struct rb_envelope){0};
    label->topic = operation->subject;
    label->headers = (struct rb_bytes){label->headers_space, 0};
    if (!was_allowed(nats, operation->subject))
        refusal = address(nats, operation->subject, label);
    if (!refusal && operation->reply.size)
        refusal = add_reply(operation->reply, label);
    if (refusal || !operation->headers_size)
        return refusal;
    refusal = rb_nats_read_headers((struct rb_bytes){body, operation->headers_size},
                                   label->headers_space, &label->headers.size);
    return refusal ? refusal : add_handling(label);
}

/* ---- Answers ---- */

static void say(struct rb_nats *nats, uint64_t position, struct rb_bytes text)
{
    rb_nats_add_step(nats, position, (struct rb_call){RB_SAY, .parts[0] = text});
}

static bool is_unfit_for_error(uint8_t byte)
{
    return byte <= ' ' || byte > '~' || byte == '"';
}

/* Clients take any other kind of error for the end of the connection. */
static void write_refusal(struct rb_nats *nats, const struct rb_operation *operation,
                          const char *reason)
{
    struct rb_fifo *error = &nats->reading.error;
    struct rb_bytes quoted = reason == forbidden_reply ? operation->reply : operation->subject;
    quoted.size = rb_min(quoted.size, MOST_QUOTED);
    uint8_t *out = rb_fifo_extend(error, 3 * MOST_QUOTED + strlen(reason) + 80);
    if (nats->terms.is_pedantic && rb_topic_fault(operation->subject, false)) {
        out = rb_put(out, RB_TEXT("-ERR 'Invalid Publish Subject"));
    } else {
        out = rb_put(out, RB_TEXT("-ERR 'Permissions Violation for Publish "));
        out =
            rb_put(out, reason == forbidden_reply ? RB_TEXT("with Reply of \"") : RB_TEXT("to \""));
        out = rb_nats_put_escaped(out, quoted, is_unfit_for_error);
        out = rb_put(out, *reason ? RB_TEXT("\": ") : RB_TEXT("\""));
        out = mempcpy(out, reason, strlen(reason));
    }
    rb_fifo_end_at(error, rb_put(out, RB_TEXT("'\r\n")));
}

static void call_jetstream(struct rb_nats *nats, const struct rb_operation *operation,
                           struct rb_bytes body)
{
    size_t skipped = rb_min(operation->headers_size, body.size);
    struct rb_bytes payload = {skipped ? body.data + skipped : body.data, body.size - skipped};
    if (operation->reply.size || !rb_pullers_take_ack(nats, operation->subject, payload))
        rb_nats_add_step(nats, nats->order.end,
                         (struct rb_call){RB_CALL_JETSTREAM, .parts = {operation->subject,
                                                                       operation->reply, payload}});
}

/* ---- Messages ---- */

uint64_t rb_nats_needs(const struct rb_operation *operation)
{
    if (is_for_jetstream(operation->subject))
        return rb_min(operation->size, MOST_REQUEST);
    return operation->headers_size <= RB_MAX_HEADERS ? operation->headers_size : 0;
}

bool rb_nats_begin(struct rb_nats *nats, const struct rb_operation *operation, struct rb_bytes body)
{
    struct label label;
    if (is_for_jetstream(operation->subject))
        return false;
    const char *refusal = make_label(nats, operation, body.data, &label);
    if (refusal) {
        write_refusal(nats, operation, refusal);
        return false;
    }
    uint32_t size = (uint32_t)(operation->size - operation->headers_size);
    uint64_t envelope_size = label.kind ? sizeof label.envelope : 0;
    uint8_t *place = rb_nats_claim(nats, rb_record_size(label.topic.size, label.headers.size, 0) +
                                             envelope_size);
    rb_record_write_as(place, label.kind, label.envelope, label.topic, label.headers,
                       (struct rb_bytes){0});
    memcpy(place + offsetof(struct rb_prefix, payload_size), &size, sizeof size);
    nats->order.doubtful = nats->order.end + rb_padded(size) - sizeof(uint64_t);
    return true;
}

void rb_nats_end(struct rb_nats *nats, const struct rb_operation *operation, struct rb_bytes body)
{
    struct rb_nats_reading *reading = &nats->reading;
    size_t padding = rb_padded(nats->order.end) - nats->order.end;
    if (padding)
        memset(rb_nats_claim(nats, padding), 0, padding);
    nats->order.doubtful = UINT64_MAX;
    if (rb_fifo_size(&reading->error))
        say(nats, reading->start, rb_fifo_bytes(&reading->error));
    else if (nats->terms.is_verbose)
        say(nats, reading->start, RB_TEXT("+OK\r\n"));
    rb_fifo_clear(&reading->error);
    if (is_for_jetstream(operation->subject))
        call_jetstream(nats, operation, body);
}

void rb_nats_publish(struct rb_nats *nats, const struct rb_operation *operation,
                     const uint8_t *body)
{
    struct rb_bytes subject = operation->subject, nothing = {0};
    if (!operation->reply.size && !operation->headers_size && !nats->terms.is_verbose &&
        was_allowed(nats, subject)) {
        rb_record_write(rb_nats_claim(nats, rb_record_size(subject.size, 0, operation->size)),
                        subject, nothing, (struct rb_bytes){body, operation->size});
        return;
    }
    struct rb_bytes start = {body, rb_nats_needs(operation)};
    uint64_t rest = operation->size - start.size;
    nats->reading.start = nats->order.end;
    if (rb_nats_begin(nats, operation, start) && rest)
        memcpy(rb_nats_claim(nats, rest), body + start.size, rest);
    rb_nats_end(nats, operation, start);
}
