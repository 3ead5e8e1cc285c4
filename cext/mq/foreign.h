/* What a record carries for the sake of NATS. Each is a header that comes first, after any
 * handling, so the record has the same form as any other. Needs no lock.
 *
 * A request whose address is RB_BY_SUBJECT starts with its *reply subject*. A reply with that
 * address is an *answer*: its topic is such a subject, and it reaches only those who subscribe to
 * that very inbox.
 *
 * Headers that came as text start with a *mark*: bytes, under the name of the header that follows.
 * Whoever keeps the last header of each name does not see it. Its value is the text as it came,
 * unless the headers themselves spell that. */
#ifndef RB_FOREIGN_H
#define RB_FOREIGN_H

#include "mq/handling.h"
#include "mq/topic.h"

enum {
    RB_BY_SUBJECT = 0, /* no outlet has that id */
    RB_LEAST_SECRET = 16,
};

#define RB_TEXT(literal) ((struct rb_bytes){(const uint8_t *)(literal), sizeof(literal) - 1})

static inline bool rb_starts_with(struct rb_bytes text, struct rb_bytes start)
{
    return text.size >= start.size && memcmp(text.data, start.data, start.size) == 0;
}

static inline bool rb_has_reply_subject(const struct rb_record *record)
{
    return record->kind == RB_REQUEST && record->envelope.address == RB_BY_SUBJECT;
}

static inline bool rb_is_answer(const struct rb_record *record)
{
    return record->kind == RB_REPLY && record->envelope.address == RB_BY_SUBJECT;
}

/* Takes it off the record's headers, with the handling. It is empty if the record has none. */
static inline struct rb_bytes rb_take_reply_subject(struct rb_record *record)
{
    struct rb_header header;
    record->headers = rb_after_handling(record->headers);
    bool has_one = rb_has_reply_subject(record) && rb_header_next(&record->headers, &header);
    return has_one ? header.value : (struct rb_bytes){0};
}

static inline struct rb_bytes rb_reply_subject_of(const struct rb_record *record)
{
    struct rb_record rest = *record;
    return rb_take_reply_subject(&rest);
}

/* Returns whether they came as text. If so, it takes the mark off, and sets `original`. */
static inline bool rb_take_mark(struct rb_bytes *headers, struct rb_bytes *original)
{
    struct rb_bytes rest = *headers;
    struct rb_header mark, first;
    if (!rest.size || rest.data[0] != RB_HEADER_BYTES || !rb_header_next(&rest, &mark))
        return false;
    struct rb_bytes after_mark = rest;
    if (!rb_header_next(&rest, &first) || !rb_bytes_equal(mark.name, first.name))
        return false;
    *headers = after_mark;
    *original = mark.value;
    return true;
}

/* Those that its sender gave it, behind their mark if they have one. */
static inline struct rb_bytes rb_marked_headers(const struct rb_record *record)
{
    struct rb_record rest = {.headers = record->headers, .kind = record->kind};
    if (record->kind)
        rest.envelope = record->envelope;
    rb_take_reply_subject(&rest);
    return rest.headers;
}

/* The same, without the mark. `is_text` may be NULL. */
static inline struct rb_bytes rb_own_headers(const struct rb_record *record, bool *is_text)
{
    struct rb_bytes original, headers = rb_marked_headers(record);
    bool is_marked = rb_take_mark(&headers, &original);
    if (is_text)
        *is_text = is_marked;
    return headers;
}

/* Whether a topic or a pattern is within one client's inbox: it starts with _INBOX, and has a token
 * that is too long to guess before any wildcard. */
static inline bool rb_is_inbox(struct rb_bytes text)
{
    if (!rb_starts_with(rb_topic_next_token(&text), RB_TEXT("_INBOX")))
        return false;
    while (text.size) {
        struct rb_bytes token = rb_topic_next_token(&text);
        if (token.size >= RB_LEAST_SECRET || rb_token_is(token, '*'))
            return token.size >= RB_LEAST_SECRET;
    }
    return false;
}

#endif
