#include "mq/nats/syntax.h"

#define MALFORMED "Parser Error"

enum {
    MOST_WORDS = 4
};

static const struct {
    const char *name;
    size_t size;
    bool needs_space;
} verbs[] = {
    [RB_NATS_PUB] = {"pub", 3, true},          [RB_NATS_HPUB] = {"hpub", 4, true},
    [RB_NATS_SUB] = {"sub", 3, true},          [RB_NATS_UNSUB] = {"unsub", 5, true},
    [RB_NATS_CONNECT] = {"connect", 7, false}, [RB_NATS_PING] = {"ping", 4, false},
    [RB_NATS_PONG] = {"pong", 4, false},       [RB_NATS_OK] = {"+ok", 3, false},
    [RB_NATS_INFO] = {"info", 4, false},       [RB_NATS_ERR] = {"-err", 4, true},
};

static bool is_space(uint8_t byte)
{
    return byte == ' ' || byte == '\t';
}

/* The first verb that agrees with the text, as far as that goes; or -1. */
static int find_verb(struct rb_bytes text)
{
    for (size_t verb = 0; verb < sizeof verbs / sizeof *verbs; verb++) {
        size_t at = 0, size = verbs[verb].size;
        for (; at < size && at < text.size; at++) {
            uint8_t byte = text.data[at];
            if ((byte >= 'A' && byte <= 'Z' ? byte + 'a' - 'A' : byte) != verbs[verb].name[at])
                break;
        }
        if (at == text.size ||
            (at == size && (!verbs[verb].needs_space || is_space(text.data[at]))))
            return (int)verb;
    }
    return -1;
}

bool rb_nats_may_start(struct rb_bytes start)
{
    return find_verb(start) >= 0;
}

bool rb_nats_read_number(struct rb_bytes text, uint64_t *number)
{
    *number = 0;
    for (size_t i = 0; i < text.size; i++) {
        if (text.data[i] < '0' || text.data[i] > '9')
            return false;
        *number = *number * 10 + text.data[i] - '0';
    }
    return text.size && text.size <= 18;
}

static bool parts_words(uint8_t byte)
{
    return byte <= ' ' && (is_space(byte) || byte == '\r');
}

/* Returns how many there are, or one more than `words` holds. */
static size_t split(struct rb_bytes text, struct rb_bytes words[MOST_WORDS])
{
    const uint8_t *next = text.data, *end = next + text.size;
    for (size_t count = 0;; count++) {
        while (next < end && parts_words(*next))
            next++;
        if (next == end || count == MOST_WORDS)
            return count + (next != end);
        const uint8_t *start = next;
        while (next < end && !parts_words(*next))
            next++;
        words[count] = (struct rb_bytes){start, (size_t)(next - start)};
    }
}

static bool read_publication(struct rb_bytes arguments, struct rb_operation *operation)
{
    struct rb_bytes words[MOST_WORDS];
    size_t count = split(arguments, words), sizes = operation->verb == RB_NATS_HPUB ? 2 : 1;
    if (count != sizes + 1 && count != sizes + 2)
        return false;
    operation->subject = words[0];
    if (count == sizes + 2)
        operation->reply = words[1];
    return rb_nats_read_number(words[count - 1], &operation->size) &&
           (sizes == 1 || (rb_nats_read_number(words[count - 2], &operation->headers_size) &&
                           operation->headers_size <= operation->size));
}

static bool read_subscription(struct rb_bytes arguments, struct rb_operation *operation)
{
    struct rb_bytes words[MOST_WORDS];
    size_t count = split(arguments, words);
    if (count != 2 && count != 3)
        return false;
    operation->subject = words[0];
    if (count == 3)
        operation->group = words[1];
    operation->sid = words[count - 1];
    return true;
}

static bool read_unsubscription(struct rb_bytes arguments, struct rb_operation *operation)
{
    struct rb_bytes words[MOST_WORDS];
    size_t count = split(arguments, words);
    if (count != 1 && count != 2)
        return false;
    operation->sid = words[0];
    /* As in nats-server, what is no count ends it at once. */
    if (count == 2 && !rb_nats_read_number(words[1], &operation->count))
        operation->count = 0;
    return true;
}

const char *rb_nats_read_line(struct rb_bytes line, struct rb_operation *operation)
{
    int verb = find_verb(line);
    if (verb < 0)
        return RB_NATS_UNKNOWN;
    *operation = (struct rb_operation){.verb = (enum rb_verb)verb};
    struct rb_bytes rest = {line.data + verbs[verb].size, line.size - verbs[verb].size - 1};
    rest.size -= rest.size && rest.data[rest.size - 1] == '\r';
    for (; rest.size && is_space(rest.data[0]); rest.size--)
        rest.data++;
    if (rest.size > RB_NATS_MOST_ARGUMENTS)
        return RB_NATS_TOO_LONG;
    switch (operation->verb) {
    case RB_NATS_PUB:
    case RB_NATS_HPUB:
        return read_publication(rest, operation) ? NULL : MALFORMED;
    case RB_NATS_SUB:
        return read_subscription(rest, operation) ? NULL : MALFORMED;
    case RB_NATS_UNSUB:
        return read_unsubscription(rest, operation) ? NULL : MALFORMED;
    case RB_NATS_CONNECT:
        operation->options = rest;
        return rest.size ? NULL : MALFORMED;
    default:
        return NULL;
    }
}
