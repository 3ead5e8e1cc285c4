/* Between a record and a NATS message. Needs no lock.
 *
 * A record may lie in memory that its publisher can still change. So each of its bytes is read
 * once, and whatever it holds, the text that is made of it has the sizes that it states. */
#ifndef RB_NATS_TEXT_H
#define RB_NATS_TEXT_H

#include "base/fifo.h"
#include "mq/foreign.h"

/* The subjects on which requesters of our own are answered start with this. */
#define RB_NATS_REQUESTER "_RBMQ."
#define RB_NATS_VERSION "NATS/1.0"

enum {
    RB_NATS_MOST_HEADERS = 1000, /* lines */
    RB_NATS_MOST_NUMBER = 20,    /* digits */
};

struct rb_nats_message {
    struct rb_bytes subject, reply;
    struct rb_bytes headers; /* as text, or empty */
    struct rb_bytes payload;
};

/* Appends to the `*size` bytes at `headers`. Returns NULL, or what is wrong with the text. */
const char *rb_nats_read_headers(struct rb_bytes text, uint8_t *headers, size_t *size);
/* Appends nothing for a record that has none. */
void rb_nats_write_headers(struct rb_fifo *out, const struct rb_record *record);

/* The result lies in the record, and in `scratch`, which this clears first. */
struct rb_nats_message rb_nats_message_of(const struct rb_record *record, bool with_headers,
                                          struct rb_fifo *scratch);
/* Appends all that comes before the payload. */
void rb_nats_write_head(struct rb_fifo *out, const struct rb_nats_message *message,
                        struct rb_bytes sid);
/* Fails unless `subject` is a requester's. `topic` gets the one that it asked on. */
bool rb_nats_read_requester(struct rb_bytes subject, struct rb_envelope *envelope,
                            uint8_t topic[RB_MAX_TOPIC], size_t *topic_size);

/* Each of these two returns the end of what it has written. */
uint8_t *rb_nats_put_number(uint8_t *out, uint64_t number);
/* Writes as %XX each byte for which `is_unfit` holds. */
static inline uint8_t *rb_nats_put_escaped(uint8_t *out, struct rb_bytes text,
                                           bool (*is_unfit)(uint8_t))
{
    for (size_t i = 0; i < text.size; i++) {
        uint8_t byte = ((const volatile uint8_t *)text.data)[i];
        if (is_unfit(byte)) {
            *out++ = '%';
            *out++ = (uint8_t)"0123456789ABCDEF"[byte >> 4];
            byte = (uint8_t)"0123456789ABCDEF"[byte & 15];
        }
        *out++ = byte;
    }
    return out;
}

static inline uint8_t *rb_put(uint8_t *out, struct rb_bytes text)
{
    return text.size ? mempcpy(out, text.data, text.size) : out;
}

/* After rb_fifo_extend: gives back what lies from `end` on. */
static inline void rb_fifo_end_at(struct rb_fifo *fifo, const uint8_t *end)
{
    fifo->end = (size_t)(end - fifo->bytes);
}

static inline struct rb_bytes rb_fifo_bytes(const struct rb_fifo *fifo)
{
    return (struct rb_bytes){rb_fifo_front(fifo), rb_fifo_size(fifo)};
}
/* From a record's headers. Returns NULL, or what is wrong with them. */
const char *rb_nats_read_handling(struct rb_bytes headers, struct rb_handling *handling);

#endif
