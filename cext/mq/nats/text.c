/* The line that starts a message, and the subjects on which our own requesters are answered. */
#include "mq/nats/text.h"

static const uint8_t hex_digits[] = "0123456789abcdef";

uint8_t *rb_nats_put_number(uint8_t *out, uint64_t number)
{
    uint8_t *end = out + 1;
    for (uint64_t rest = number; rest >= 10; rest /= 10)
        end++;
    for (uint8_t *digit = end; digit > out; number /= 10)
        *--digit = (uint8_t)('0' + number % 10);
    return end;
}

static uint8_t *put_hex(uint8_t *out, const void *bytes, size_t size)
{
    for (const uint8_t *next = bytes; size--; next++) {
        *out++ = hex_digits[*next >> 4];
        *out++ = hex_digits[*next & 15];
    }
    return out;
}

static bool read_hex(const uint8_t *text, void *bytes, size_t size)
{
    for (uint8_t *next = bytes; size--; text += 2) {
        const uint8_t *high = memchr(hex_digits, text[0], 16),
                      *low = memchr(hex_digits, text[1], 16);
        if (!high || !low)
            return false;
        *next++ = (uint8_t)((high - hex_digits) << 4 | (low - hex_digits));
    }
    return true;
}

static void write_requester(struct rb_fifo *subject, const struct rb_record *record)
{
    struct rb_bytes start = RB_TEXT(RB_NATS_REQUESTER);
    uint8_t *out =
        rb_fifo_extend(subject, start.size + 2 * (sizeof record->envelope + record->topic.size));
    out = put_hex(rb_put(out, start), &record->envelope, sizeof record->envelope);
    put_hex(out, record->topic.data, record->topic.size);
}

bool rb_nats_read_requester(struct rb_bytes subject, struct rb_envelope *envelope,
                            uint8_t topic[RB_MAX_TOPIC], size_t *topic_size)
{
    struct rb_bytes start = RB_TEXT(RB_NATS_REQUESTER);
    size_t before_topic = start.size + 2 * sizeof *envelope;
    if (subject.size <= before_topic || !rb_starts_with(subject, start))
        return false;
    *topic_size = (subject.size - before_topic) / 2;
    return *topic_size <= RB_MAX_TOPIC && before_topic + 2 * *topic_size == subject.size &&
           read_hex(subject.data + start.size, envelope, sizeof *envelope) &&
           envelope->address != RB_BY_SUBJECT &&
           read_hex(subject.data + before_topic, topic, *topic_size);
}

struct rb_nats_message rb_nats_message_of(const struct rb_record *record, bool with_headers,
                                          struct rb_fifo *scratch)
{
    struct rb_nats_message message = {record->topic, .payload = record->payload};
    rb_fifo_clear(scratch);
    if (with_headers)
        rb_nats_write_headers(scratch, record);
    size_t headers_size = rb_fifo_size(scratch);
    if (rb_has_reply_subject(record)) {
        message.reply = rb_reply_subject_of(record);
    } else if (record->kind == RB_REQUEST) {
        write_requester(scratch, record);
        message.reply = (struct rb_bytes){rb_fifo_bytes(scratch).data + headers_size,
                                          rb_fifo_size(scratch) - headers_size};
    }
    message.headers = (struct rb_bytes){rb_fifo_front(scratch), headers_size};
    return message;
}

static bool is_unfit_for_subject(uint8_t byte)
{
    return byte <= ' ';
}

static uint8_t *put_subject(uint8_t *out, struct rb_bytes subject)
{
    out = subject.size ? rb_nats_put_escaped(out, subject, is_unfit_for_subject)
                       : rb_put(out, RB_TEXT("%"));
    *out++ = ' ';
    return out;
}

void rb_nats_write_head(struct rb_fifo *head, const struct rb_nats_message *message,
                        struct rb_bytes sid)
{
    size_t headers_size = message->headers.size;
    uint8_t *out = rb_fifo_extend(head, 3 * (message->subject.size + message->reply.size) +
                                            sid.size + 2 * RB_NATS_MOST_NUMBER + 16 + headers_size);
    out = rb_put(out, headers_size ? RB_TEXT("HMSG ") : RB_TEXT("MSG "));
    out = rb_put(put_subject(out, message->subject), sid);
    *out++ = ' ';
    if (message->reply.size)
        out = put_subject(out, message->reply);
    if (headers_size) {
        out = rb_nats_put_number(out, headers_size);
        *out++ = ' ';
    }
    out = rb_nats_put_number(out, headers_size + message->payload.size);
    rb_fifo_end_at(head, rb_put(rb_put(out, RB_TEXT("\r\n")), message->headers));
}
