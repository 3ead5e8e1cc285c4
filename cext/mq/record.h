/* The record: one message, the same bytes in every ring and on every link. Needs no lock.
 *
 *     prefix | envelope, unless plain | topic | headers | zeros to a multiple of 8 | payload |
 * zeros
 *
 * So every payload is aligned to 8 bytes, wherever its record is copied or spliced. A header is a
 * type byte, a byte with the length of the name, the name, and the value that rb_header_type says.
 * Integers are little-endian. */
#ifndef RB_RECORD_H
#define RB_RECORD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum {
    RB_MAX_TOPIC = 255,
    RB_MAX_HEADER_NAME = 255,
    RB_MAX_HEADERS = 65535, /* bytes, encoded, for all of a record's headers */
};

struct rb_prefix {
    uint32_t payload_size;
    uint16_t headers_size;
    uint8_t topic_size;
    uint8_t kind;
};

enum rb_kind {
    RB_PLAIN,
    RB_REQUEST,
    RB_REPLY,
    RB_NO_RESPONDERS, /* the broker's own reply */
    RB_PADDING,       /* stands in for records that a publisher gave up, so that positions hold */
    /* Notes to the reader of a log. `address` is an offset. */
    RB_PLACE,     /* the next record has that offset, and `token` is its time */
    RB_LOG_END,   /* the reader has had all that it asked for */
    RB_LOG_FAULT, /* nothing more will come, and the payload says why */
    /* To any subscriber that has the capability "gaps": `token` messages are missing here, and the
     * payload says why. In a log `address` is the first of them, or, if their number is not known,
     * the offset after the last. */
    RB_GAP,
    /* The rest are for the capability "resume". To a member: the next records are dealt to it by
     * the group `address`. `token` is the round, times 2^32, plus their number. */
    RB_DEALT,
    /* In a vault. The payload is records of the group `address`, and `token` is their ticket. */
    RB_DEPOSIT,
    /* In a vault. Of the deposit `token`, as many bytes as the payload says from `address` on. */
    RB_FORGET,
    /* From a client: a message for the group `address` alone. If `token` is RB_REQUEST, its payload
     * starts with the envelope of the request that it was. */
    RB_RETURNED,
    /* Notes between brokers, about all the records up to the next such note. They are for plain
     * subscribers, and with `token` 1 for the group `address` too; with 0, for no group again. */
    RB_FOR_GROUP,
    /* They are for the group `address` alone, and for its cohort `token` if that is still there. */
    RB_HANDED,
};

#define RB_UNKNOWN_COUNT UINT64_MAX

/* Where a reply goes, and which request it answers. The requester chooses both. */
struct rb_envelope {
    uint64_t address, token;
};

enum rb_header_type {
    RB_HEADER_STRING = 1, /* a 16-bit length, then UTF-8 */
    RB_HEADER_BYTES,      /* a 16-bit length, then the bytes */
    RB_HEADER_INT,        /* 64 bits, signed */
    RB_HEADER_FLOAT,      /* 64 bits, IEEE 754 */
    RB_HEADER_BOOL,       /* one byte, 0 or 1 */
};

struct rb_bytes {
    const uint8_t *data;
    size_t size;
};

struct rb_record {
    struct rb_bytes topic, headers, payload;
    uint8_t kind;
    struct rb_envelope envelope; /* unless it is plain */
    uint64_t size;               /* of the whole */
};

struct rb_header {
    enum rb_header_type type;
    struct rb_bytes name;
    struct rb_bytes value; /* as encoded, less the length; not aligned */
};

enum {
    RB_CACHE_LINE = 64,
    RB_LOOK_AHEAD = 2048,
    RB_FETCH_AHEAD = 4096,
};

/* Each record's place depends on the one before, so a walk would wait for every cache miss. Two
 * lines for each record cover those that are small enough for this to matter. */
static inline void rb_look_ahead(const uint8_t *record)
{
    __builtin_prefetch((const void *)((uintptr_t)record + RB_LOOK_AHEAD));
    __builtin_prefetch((const void *)((uintptr_t)record + RB_LOOK_AHEAD + RB_CACHE_LINE));
}

/* For one who copies records whole: as many lines as this one has, a page on, since the processor
 * does not look across pages. A longer copy keeps the memory busy by itself. */
static inline void rb_fetch_ahead(const uint8_t *record, size_t size, bool to_write)
{
    for (size_t at = 0; size <= RB_FETCH_AHEAD && at < size; at += RB_CACHE_LINE) {
        const void *line = (const void *)((uintptr_t)record + RB_FETCH_AHEAD + at);
        if (!to_write)
            __builtin_prefetch(line);
        else
#ifdef __x86_64__ /* where the builtin would only share the line, unless built for newer models */
            __asm__ volatile("prefetchw (%0)" : : "r"(line));
#else
            __builtin_prefetch(line, 1);
#endif
    }
}

static inline uint64_t rb_padded(uint64_t size)
{
    return (size + 7) & ~UINT64_C(7);
}

static inline uint64_t rb_record_size(size_t topic, size_t headers, size_t payload)
{
    return sizeof(struct rb_prefix) + rb_padded(topic + headers) + rb_padded(payload);
}

/* The size of the largest record, of any kind, whose payload has at most `payload` bytes. */
static inline uint64_t rb_largest_record(size_t payload)
{
    return rb_record_size(RB_MAX_TOPIC, RB_MAX_HEADERS, payload) + sizeof(struct rb_envelope);
}

/* Returns whether the record is whole within `available` bytes. If not, `size` is how many it
 * needs as far as can be told. The prefix is read once, so the result is sound even if a peer
 * changes the memory meanwhile. */
static inline bool rb_record_read(const uint8_t *bytes, uint64_t available,
                                  struct rb_record *record)
{
    struct rb_prefix prefix;
    record->size = sizeof prefix;
    if (available < sizeof prefix)
        return false;
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    __asm__("" : "+r"(word)); /* keeps the compiler from reading `bytes` again in its place */
    memcpy(&prefix, &word, sizeof prefix);
    rb_look_ahead(bytes);
    record->size = rb_record_size(prefix.topic_size, prefix.headers_size, prefix.payload_size);
    record->size += prefix.kind ? sizeof record->envelope : 0;
    if (available < record->size)
        return false;
    bytes += sizeof prefix;
    record->kind = prefix.kind;
    if (prefix.kind) {
        memcpy(&record->envelope, bytes, sizeof record->envelope);
        bytes += sizeof record->envelope;
    }
    record->topic = (struct rb_bytes){bytes, prefix.topic_size};
    record->headers = (struct rb_bytes){bytes + prefix.topic_size, prefix.headers_size};
    bytes += rb_padded((uint64_t)prefix.topic_size + prefix.headers_size);
    record->payload = (struct rb_bytes){bytes, prefix.payload_size};
    return true;
}

/* The smallest message leaves no room for an envelope, so padding of its size only lacks a topic.
 */
static inline bool rb_is_padding(const struct rb_record *record)
{
    return record->kind == RB_PADDING || (!record->topic.size && record->size == 16);
}

/* How many bytes at the start of its payload are not the message's. */
static inline size_t rb_record_wrapping(const struct rb_record *record)
{
    bool is_request = record->kind == RB_RETURNED && record->envelope.token == RB_REQUEST;
    return is_request ? sizeof record->envelope : 0;
}

/* Writes all of rb_record_size() bytes but the payload, and returns the place of that. Each part is
 * within its limit. */
static inline uint8_t *rb_record_write_label(uint8_t *bytes, struct rb_bytes topic,
                                             struct rb_bytes headers, size_t payload_size)
{
    struct rb_prefix prefix = {(uint32_t)payload_size, (uint16_t)headers.size, (uint8_t)topic.size,
                               0};
    uint8_t *body = bytes + sizeof prefix + rb_padded(topic.size + headers.size);
    rb_fetch_ahead(bytes, (size_t)(body - bytes) + payload_size, true);
    /* The padding first, as whole words; then the parts over it. */
    memset(body + rb_padded(payload_size) - 8, 0, 8);
    memset(body - 8, 0, 8);
    memcpy(bytes, &prefix, sizeof prefix);
    memcpy(bytes + sizeof prefix, topic.data, topic.size);
    if (headers.size)
        memcpy(bytes + sizeof prefix + topic.size, headers.data, headers.size);
    return body;
}

static inline void rb_record_write(uint8_t *bytes, struct rb_bytes topic, struct rb_bytes headers,
                                   struct rb_bytes payload)
{
    uint8_t *body = rb_record_write_label(bytes, topic, headers, payload.size);
    if (payload.size)
        memcpy(body, payload.data, payload.size);
}

/* Writes a record of any kind: unless it is plain, an envelope's worth more. */
static inline void rb_record_write_as(uint8_t *bytes, enum rb_kind kind,
                                      struct rb_envelope envelope, struct rb_bytes topic,
                                      struct rb_bytes headers, struct rb_bytes payload)
{
    rb_record_write(bytes + (kind ? sizeof envelope : 0), topic, headers, payload);
    if (!kind)
        return;
    memcpy(bytes, bytes + sizeof envelope, sizeof(struct rb_prefix));
    bytes[offsetof(struct rb_prefix, kind)] = (uint8_t)kind;
    memcpy(bytes + sizeof(struct rb_prefix), &envelope, sizeof envelope);
}

/* Compares the first and the last `width` bytes, which is all of up to twice as many. */
static inline bool rb_ends_equal(struct rb_bytes a, struct rb_bytes b, size_t width)
{
    return memcmp(a.data, b.data, width) == 0 &&
           memcmp(a.data + a.size - width, b.data + a.size - width, width) == 0;
}

/* Most topics and tokens are short, and a call would cost more than comparing them. */
static inline bool rb_bytes_equal(struct rb_bytes a, struct rb_bytes b)
{
    if (a.size != b.size)
        return false;
    if (a.size >= 8)
        return a.size <= 16 ? rb_ends_equal(a, b, 8) : memcmp(a.data, b.data, a.size) == 0;
    if (a.size >= 2)
        return a.size >= 4 ? rb_ends_equal(a, b, 4) : rb_ends_equal(a, b, 2);
    return !a.size || a.data[0] == b.data[0];
}

/* Appends a header to the `*size` bytes at `headers`. Fails if that would pass RB_MAX_HEADERS. */
bool rb_header_append(uint8_t *headers, size_t *size, const struct rb_header *header);

/* The size of a value of this type, or 0 if a length precedes it. */
static inline size_t rb_fixed_size(enum rb_header_type type)
{
    return type == RB_HEADER_BOOL ? 1 : type == RB_HEADER_INT || type == RB_HEADER_FLOAT ? 8 : 0;
}

/* Takes the first header off `rest`. Fails at the end, or leaves `rest` if it is malformed. */
static inline bool rb_header_next(struct rb_bytes *rest, struct rb_header *header)
{
    if (rest->size < 2)
        return false;
    /* Volatile: each length is read once, since a peer may be able to change it. */
    const volatile uint8_t *bytes = rest->data;
    header->type = bytes[0];
    header->name = (struct rb_bytes){rest->data + 2, bytes[1]};
    size_t used = 2 + header->name.size, size = rb_fixed_size(header->type);
    if (header->type < RB_HEADER_STRING || header->type > RB_HEADER_BOOL)
        return false;
    if (!size) {
        if (rest->size < used + 2)
            return false;
        size = bytes[used] | (size_t)bytes[used + 1] << 8;
        used += 2;
    }
    if (rest->size < used + size)
        return false;
    header->value = (struct rb_bytes){rest->data + used, size};
    rest->data += used + size;
    rest->size -= used + size;
    return true;
}

bool rb_headers_are_valid(struct rb_bytes headers);

#endif
