/* The lines that a NATS client sends. Needs no lock. */
#ifndef RB_NATS_SYNTAX_H
#define RB_NATS_SYNTAX_H

#include "mq/foreign.h"

enum {
    RB_NATS_MOST_ARGUMENTS = 4096, /* bytes on a line, after its verb */
    RB_NATS_MOST_LINE = RB_NATS_MOST_ARGUMENTS + 16,
};

#define RB_NATS_UNKNOWN "Unknown Protocol Operation"
#define RB_NATS_TOO_LONG "maximum control line exceeded"

enum rb_verb {
    RB_NATS_PUB,
    RB_NATS_HPUB,
    RB_NATS_SUB,
    RB_NATS_UNSUB,
    RB_NATS_CONNECT,
    RB_NATS_PING,
    RB_NATS_PONG,
    RB_NATS_OK,
    RB_NATS_INFO,
    RB_NATS_ERR,
};

/* What a verb does not have is empty, or 0. */
struct rb_operation {
    enum rb_verb verb;
    /* The unions keep it small enough for the compiler to clear it with a few stores. */
    union {
        struct rb_bytes subject, options;
    };
    union {
        struct rb_bytes reply, group;
    };
    struct rb_bytes sid;
    uint64_t headers_size;
    union {
        uint64_t size;  /* of the message that follows, with its headers */
        uint64_t count; /* of UNSUB */
    };
};

/* `line` ends with its line feed. Returns NULL, or the text for -ERR. */
const char *rb_nats_read_line(struct rb_bytes line, struct rb_operation *operation);
/* Whether a line could start with these bytes. */
bool rb_nats_may_start(struct rb_bytes start);
/* Fails unless it is 1 to 18 digits. */
bool rb_nats_read_number(struct rb_bytes text, uint64_t *number);

#endif
