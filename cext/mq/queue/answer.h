/* What a worker says about its jobs, after the fixed part of a WANT. Needs no lock.
 *
 *     rb_want_body | leeway | answer | reason | answer | reason | ...
 *
 * Integers are little-endian, and nothing is aligned. docs/protocol-queues.md is the full account.
 */
#ifndef RB_QUEUE_ANSWER_H
#define RB_QUEUE_ANSWER_H

#include "mq/record.h"

enum {
    RB_MOST_ANSWERED = 1024, /* jobs in one answer */
    RB_MOST_REASON = 1000,   /* bytes */
    /* A *ticket* names one attempt at a job: its number is in these low bits. The others tell a
     * redriven job, whose attempts count from 1 again, from its earlier lives. */
    RB_ATTEMPT_BITS = 20,
    RB_ATTEMPT_MASK = (1 << RB_ATTEMPT_BITS) - 1,
};

/* How many more jobs its program may receive before the broker is told. */
typedef uint32_t rb_leeway;

enum rb_verdict {
    RB_HOLD = 1, /* after a reconnect: its program has them, and has not answered. From a
                    puller: their time starts again. */
    RB_ACK,
    RB_RETRY,
    RB_REJECT,
};

/* The payload of an RB_DEALT note to a *puller*: a worker that stands for a NATS client. */
struct rb_deal_counts {
    uint64_t deliveries; /* in the group, before these */
    uint64_t pending;    /* jobs that have never been dealt, after these */
    uint64_t wants;      /* how many WANT frames the broker has had */
};

/* For consecutive offsets that were all given with the same ticket. */
struct rb_answer {
    uint64_t offset;
    uint32_t ticket;
    uint32_t delay; /* of a retry, in milliseconds; a puller's ends carry their job's time */
    uint16_t count;
    uint16_t reason_size;
    uint32_t verdict;
};

/* Takes the first answer off `rest`. Returns what is wrong with it, or NULL. */
static inline const char *rb_answer_read(struct rb_bytes *rest, struct rb_answer *answer,
                                         struct rb_bytes *reason)
{
    if (rest->size < sizeof *answer)
        return "is cut short";
    memcpy(answer, rest->data, sizeof *answer);
    if (answer->verdict < RB_HOLD || answer->verdict > RB_REJECT)
        return "has an unknown verdict";
    if (!answer->count || answer->count > RB_MOST_ANSWERED || answer->offset >> 62)
        return "is for no job, or for too many";
    if (!(answer->ticket & RB_ATTEMPT_MASK))
        return "names an attempt that cannot be";
    if (answer->reason_size > RB_MOST_REASON || answer->reason_size > rest->size - sizeof *answer)
        return "has a reason that is too long";
    *reason = (struct rb_bytes){rest->data + sizeof *answer, answer->reason_size};
    rest->data += sizeof *answer + reason->size;
    rest->size -= sizeof *answer + reason->size;
    return NULL;
}

#endif
