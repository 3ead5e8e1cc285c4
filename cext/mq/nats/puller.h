/* One NATS client's use of one pull consumer. To the group of workers, it is a worker like another,
 * on a connection of ours that Python makes and joins with. So it finds a log's leader as they do.
 *
 * It asks for as many jobs as the client's *pulls* still want, and gives back any that come when
 * those have ended. puller.c is its life and its answers, and pulls.c what the client is sent. */
#ifndef RB_NATS_PULLER_H
#define RB_NATS_PULLER_H

#include "mq/nats/nats.h"
#include "mq/queue/answer.h"

#define RB_NATS_ACK "$JS.ACK."

/* A client's request for messages. Times are in nanoseconds, and 0 is no limit. */
struct rb_pull_terms {
    uint64_t batch, max_bytes, expires, heartbeat;
    bool no_wait;
};

#define RB_PULLER_RING_SIZE (1 << 20)

struct rb_puller {
    struct rb_nats *nats;
    struct rb_node node;
    struct rb_notice notice; /* it has a fault */
    struct rb_bytes start;   /* of the subjects on which its jobs are acknowledged */
    struct rb_list pulls;
    struct rb_timer timer;
    struct rb_fifo answers; /* that have yet to be sent */
    bool has_news;          /* a WANT is due */
    uint64_t unanswered;    /* jobs delivered, less answers that end an attempt */
    uint64_t last_delivery, last_sequence;
    uint64_t stalls_at; /* while a job waits for the client to read; otherwise 0 */
    bool is_stalled;    /* it has given its jobs back, and wants none until the client has read */
    char *fault;        /* why the group gives it no more */

    /* All the rest is of its present connection. */
    struct rb_puller_session {
        struct rb_input *input; /* NULL while it has none */
        struct rb_ring *ring;
        bool has_joined;
        uint64_t position;
        struct rb_fifo large; /* the start of a record that is larger than the ring */
        uint64_t received, wants;
        uint32_t round;
        /* The run of jobs that it is in. */
        uint64_t left, offset, time;
        uint32_t ticket, run_round;
        struct rb_deal_counts counts;
    } session;
};

/* ---- Between the NATS connection's own files ---- */

/* Returns whether that was an acknowledgement of the usual kinds, and for one of its pullers. */
bool rb_pullers_take_ack(struct rb_nats *nats, struct rb_bytes subject, struct rb_bytes payload);
/* They deliver what they can, and say what they want. */
void rb_pullers_go_on(struct rb_nats *nats);
/* The client is gone. */
void rb_pullers_end(struct rb_nats *nats);

/* pulls.c */
/* Returns false if it has to wait for the client to read. */
bool rb_puller_deliver(struct rb_puller *puller, const struct rb_record *job);
/* The client may have read. */
void rb_pulls_note_room(struct rb_puller *puller);
/* The group had no more jobs ready, when it had had so many WANT frames. */
void rb_pulls_note_dry(struct rb_puller *puller, uint64_t wants);
/* For the next WANT. Returns how many jobs they lack, and whether any is to hear of a dry group. */
uint64_t rb_pulls_ask(struct rb_puller *puller, bool *is_to_hear);
void rb_pulls_on_timer(struct rb_timer *timer);
/* `status` is a code and words, or NULL to say nothing. */
void rb_pulls_end(struct rb_puller *puller, const char *status);

/* ---- Entries ---- */

/* `name` is the stream's, a dot, and the consumer's. */
struct rb_puller *rb_puller_create(struct rb_nats *nats, struct rb_bytes name);
/* Subscribes to the stream `bid` of a new connection, in place of its last. */
enum rb_status rb_puller_attach(struct rb_puller *puller, struct rb_conn *conn, uint32_t bid);
/* The group has taken that connection as a worker's. */
void rb_puller_start(struct rb_puller *puller);
/* Fails if it has `most` that are waiting. */
bool rb_puller_add(struct rb_puller *puller, struct rb_bytes subject, struct rb_pull_terms terms,
                   size_t most);
/* `delay` is in milliseconds, or for an end as rb_puller_answer says. */
void rb_puller_send_answer(struct rb_puller *puller, uint64_t offset, uint32_t attempt,
                           enum rb_verdict verdict, uint32_t delay, struct rb_bytes reason);
void rb_puller_refuse(struct rb_puller *puller, const char *status);

struct rb_puller_state {
    bool has_jobs;  /* the client may not have answered all that it was sent */
    bool has_fault; /* rb_failure() then says what */
};

struct rb_puller_state rb_puller_read_state(struct rb_puller *puller);
void rb_puller_destroy(struct rb_puller *puller);

#endif
