/* Headers, between NATS's lines of text and a record's typed values. */
#include "base/map.h"
#include "mq/filter/spelling.h"
#include "mq/nats/text.h"

#define TOO_LARGE "its headers are too large"

/* ---- Writing ---- */

static bool is_unfit_for_name(uint8_t byte)
{
    return byte <= ' ' || byte > '~' || byte == ':';
}

static bool is_unfit_for_value(uint8_t byte)
{
    return byte == '\r' || byte == '\n' || !byte;
}

static uint8_t *put_base64(uint8_t *out, struct rb_bytes bytes)
{
    static const uint8_t digits[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (size_t at = 0; at < bytes.size; at += 3) {
        uint32_t bits = 0;
        for (size_t i = 0; i < 3; i++)
            bits = bits << 8 | (at + i < bytes.size ? bytes.data[at + i] : 0);
        for (size_t i = 0; i < 4; i++)
            *out++ = at + i <= bytes.size ? digits[bits >> (18 - 6 * i) & 63] : '=';
    }
    return out;
}

static uint8_t *put_value(uint8_t *out, const struct rb_header *header)
{
    int64_t integer;
    double real;
    switch (header->type) {
    case RB_HEADER_STRING:
        return rb_nats_put_escaped(out, header->value, is_unfit_for_value);
    case RB_HEADER_BYTES:
        return put_base64(out, header->value);
    case RB_HEADER_BOOL:
        return rb_put(out, header->value.data[0] ? RB_TEXT("true") : RB_TEXT("false"));
    case RB_HEADER_INT:
        memcpy(&integer, header->value.data, sizeof integer);
        if (integer < 0)
            *out++ = '-';
        return rb_nats_put_number(out, integer < 0 ? -(uint64_t)integer : (uint64_t)integer);
    default:
        memcpy(&real, header->value.data, sizeof real);
        return (uint8_t *)rb_spell_real((char *)out, real);
    }
}

static void write_lines(struct rb_fifo *text, struct rb_bytes headers)
{
    rb_fifo_append(text, RB_NATS_VERSION "\r\n", sizeof RB_NATS_VERSION + 1);
    for (struct rb_header header; rb_header_next(&headers, &header);) {
        size_t most = 3 * (header.name.size + header.value.size) + RB_MOST_SPELT + 8;
        uint8_t *out = rb_fifo_extend(text, most);
        out = header.name.size ? rb_nats_put_escaped(out, header.name, is_unfit_for_name)
                               : rb_put(out, RB_TEXT("%"));
        out = put_value(rb_put(out, RB_TEXT(": ")), &header);
        rb_fifo_end_at(text, rb_put(out, RB_TEXT("\r\n")));
    }
    rb_fifo_append(text, "\r\n", 2);
}

void rb_nats_write_headers(struct rb_fifo *out, const struct rb_record *record)
{
    struct rb_record rest = *record;
    struct rb_bytes original = {0};
    rb_take_reply_subject(&rest);
    rb_take_mark(&rest.headers, &original);
    if (original.size)
        rb_fifo_append(out, original.data, original.size);
    else if (rest.headers.size)
        write_lines(out, rest.headers);
}

/* ---- Reading ---- */

struct field {
    struct rb_bytes name, value;
    struct field *next; /* of the same name */
};

static bool is_blank(uint8_t byte)
{
    return byte == ' ' || byte == '\t' || byte == '\r';
}

static struct rb_bytes trimmed(struct rb_bytes text)
{
    while (text.size && is_blank(text.data[text.size - 1]))
        text.size--;
    for (; text.size && is_blank(text.data[0]); text.size--)
        text.data++;
    return text;
}

/* Takes all up to the first `mark`, or the end, off `rest`, and that mark too. */
static struct rb_bytes take_until(struct rb_bytes *rest, uint8_t mark)
{
    const uint8_t *found = rest->size ? memchr(rest->data, mark, rest->size) : NULL;
    struct rb_bytes taken = {rest->data, found ? (size_t)(found - rest->data) : rest->size};
    size_t used = taken.size + (found != NULL);
    *rest = (struct rb_bytes){rest->data + used, rest->size - used};
    return taken;
}

/* NATS's clients show a status under these two names. */
static size_t read_status(struct rb_bytes line, struct field *fields)
{
    size_t count = 0;
    line = trimmed(line);
    if (line.size)
        fields[count++] = (struct field){RB_TEXT("Status"), take_until(&line, ' '), NULL};
    if (line.size)
        fields[count++] = (struct field){RB_TEXT("Description"), trimmed(line), NULL};
    return count;
}

static const char *read_fields(struct rb_bytes text, struct field *fields, size_t *count)
{
    struct rb_bytes line = take_until(&text, '\n'), version = RB_TEXT(RB_NATS_VERSION);
    if (!rb_starts_with(line, version))
        return "its headers do not start with " RB_NATS_VERSION;
    *count =
        read_status((struct rb_bytes){line.data + version.size, line.size - version.size}, fields);
    while (text.size) {
        if (!(line = trimmed(take_until(&text, '\n'))).size)
            continue;
        if (*count == RB_NATS_MOST_HEADERS)
            return "it has more than 1,000 headers";
        struct rb_bytes name = trimmed(take_until(&line, ':'));
        if (name.size > RB_MAX_HEADER_NAME)
            return "the name of a header is longer than 255 bytes";
        fields[(*count)++] = (struct field){name, trimmed(line), NULL};
    }
    return NULL;
}

static void link_namesakes(struct field *fields, size_t count)
{
    struct field *latest[2 * RB_NATS_MOST_HEADERS];
    size_t slots = 2 * count;
    memset(latest, 0, slots * sizeof *latest);
    for (struct field *field = fields; field < fields + count; field++) {
        size_t slot = rb_hash_bytes(0, field->name) % slots;
        while (latest[slot] && !rb_bytes_equal(latest[slot]->name, field->name))
            slot = (slot + 1) % slots;
        if (latest[slot])
            latest[slot]->next = field;
        latest[slot] = field;
    }
}

/* A record has one header of each name, so the values of a name are joined, as in HTTP. */
static bool append_fields(struct field *fields, size_t count, uint8_t *headers, size_t *size)
{
    struct rb_fifo joined = {0};
    bool fits = true;
    link_namesakes(fields, count);
    for (struct field *field = fields, *end = fields + count; fits && field < end; field++) {
        if (!field->name.data)
            continue;
        struct rb_header header = {RB_HEADER_STRING, field->name, field->value};
        rb_fifo_clear(&joined);
        for (struct field *later = field->next; later; later = later->next) {
            if (!rb_fifo_size(&joined))
                rb_fifo_append(&joined, field->value.data, field->value.size);
            rb_fifo_append(&joined, ", ", 2);
            rb_fifo_append(&joined, later->value.data, later->value.size);
            header.value = rb_fifo_bytes(&joined);
            later->name.data = NULL;
        }
        fits = rb_header_append(headers, size, &header);
    }
    rb_fifo_free(&joined);
    return fits;
}

static bool spell(struct rb_bytes headers, struct rb_bytes text)
{
    struct rb_fifo spelt = {0};
    write_lines(&spelt, headers);
    bool is_same = rb_bytes_equal(rb_fifo_bytes(&spelt), text);
    rb_fifo_free(&spelt);
    return is_same;
}

const char *rb_nats_read_headers(struct rb_bytes text, uint8_t *headers, size_t *size)
{
    struct field fields[RB_NATS_MOST_HEADERS];
    uint8_t own[RB_MAX_HEADERS];
    size_t count = 0, own_size = 0;
    if (text.size > RB_MAX_HEADERS)
        return TOO_LARGE;
    const char *fault = read_fields(text, fields, &count);
    if (fault || !count)
        return fault;
    if (!append_fields(fields, count, own, &own_size))
        return TOO_LARGE;
    struct rb_header mark = {RB_HEADER_BYTES, fields[0].name, text};
    if (spell((struct rb_bytes){own, own_size}, text))
        mark.value.size = 0;
    if (rb_bytes_equal(mark.name, RB_TEXT("\0"))) /* It could pass for a handling. */
        return "the name of its first header is NUL";
    if (!rb_header_append(headers, size, &mark) || own_size > RB_MAX_HEADERS - *size)
        return TOO_LARGE;
    memcpy(headers + *size, own, own_size);
    *size += own_size;
    return NULL;
}
