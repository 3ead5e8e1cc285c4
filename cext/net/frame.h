/* The bytes on a link: one greeting each way, then frames. All integers are little-endian.
 * docs/protocol.md is the full account. */
#ifndef RB_FRAME_H
#define RB_FRAME_H

#include <stdint.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs are sent as they lie in memory");

#define RB_MAGIC "RKTBUFS\n"

enum {
    RB_VERSION = 2,
    RB_OLDEST_VERSION = 1,
    RB_MAX_BODY = 4096,           /* of any frame but DATA */
    RB_MAX_BUFFERS = 65536,       /* subscriptions that one end accepts on a connection */
    RB_MAX_BUFFER_SIZE = 1 << 30, /* as asked for; a lossy ring is twice that */
    RB_CONTROL_WINDOW = 1 << 20,  /* bytes of unhandled messages for one end */
    RB_CONTROL_LEAST_CHARGE = 64, /* what a shorter message counts against the window */
    RB_MAX_LOANS = 4096,          /* that are open in one subscription */
    RB_LEAST_LOAN = 4096,
};

/* Each side sends this at once, and the link speaks the newest version that both know. */
struct rb_greeting {
    char magic[8];
    uint16_t newest_version;
    uint16_t oldest_version;
    uint32_t peer_timeout; /* milliseconds of silence after which the sender of this gives up */
    uint32_t max_buffers;
    uint32_t max_buffer_size;
};

struct rb_frame {
    uint8_t type;
    uint8_t flags;
    uint16_t body_size; /* bytes that follow */
    uint32_t bid;
    uint64_t value;
};

enum rb_frame_type {
    RB_FRAME_HEARTBEAT = 1,
    RB_FRAME_BYE,         /* the last frame. flags: 0 clean, 1 failure; body: the reason */
    RB_FRAME_DATA,        /* value: the number of new bytes for `bid`, at least 1 */
    RB_FRAME_SUBSCRIBE,   /* value: the receiver's capacity; flags: rb_subscribe_flags */
    RB_FRAME_SUBSCRIBED,  /* a producer has taken the subscription */
    RB_FRAME_UNSUBSCRIBE, /* the receiver's last word on `bid`; answers or is answered by END */
    RB_FRAME_END,         /* the sender's last word on `bid`. flags: rb_end_reason */
    RB_FRAME_CREDIT,      /* value: the receiver's consumed position */
    RB_FRAME_ASK,         /* value: a consumed position to report as soon as it is reached */
    RB_FRAME_LOSSY,       /* flow control is off: subscribe again with a ring twice the size */
    RB_FRAME_SYNC,        /* value: a number that SYNCED repeats once all before has arrived */
    RB_FRAME_SYNCED,
    RB_FRAME_MESSAGE, /* flags: the rb_end that it is for; body: a control message */
    RB_FRAME_HANDLED, /* flags: the rb_end that handled messages; value: their total charge */
    RB_FRAME_DETACH,  /* flags: the rb_end that has closed on the side that sends this */
    RB_FRAME_SKIPPED, /* value: how many of a stream's messages the sender has left out, in all */
    RB_FRAME_FAULT,   /* body: why the receiver has stopped consuming; empty once it resumes */
    /* Only between an RBMQ client and broker that both have the capability "resume". */
    RB_FRAME_POLL,  /* value: a position that was sent, to be reported as soon as it is taken */
    RB_FRAME_TAKEN, /* value: the position up to which the receiver has taken a stream in */
    RB_FRAME_WANT,  /* value: dealt messages received. flags: rb_want_flags; body: rb_want_body */
    /* From version 2 on. */
    RB_FRAME_WINDOW, /* value: the receiver's capacity from now on; body: rb_window_body */
    RB_FRAME_ECHO,   /* value: the stamp of the WINDOW that it answers */
    RB_FRAME_BYPASS, /* over shared memory: its sender will look in the bypass that comes with it */
    /* Also from version 2 on, and only for a receiver that borrows. */
    RB_FRAME_POOL,   /* value: a name for the memory that comes with it; body: its size */
    RB_FRAME_FORGET, /* value: a pool that has no open loans, and will have no more */
    RB_FRAME_LOAN,   /* value: the number of new bytes, which lie in a pool; body: rb_loan_body */
    RB_FRAME_RETURN, /* body: the positions of loans that nobody reads any more */
    RB_FRAME_RECALL, /* value: a pool into which nothing more is to be written */
    RB_FRAME_MAPPED, /* answers POOL. flags: 0 it takes loans from that pool, 1 it does not */
};

struct rb_window_body {
    uint64_t stamp;
    uint64_t round_trip; /* in nanoseconds, if the receiver has found it long; otherwise 0 */
};

struct rb_loan_body {
    uint64_t pool, offset;
};

/* What a member of a group has room for. */
struct rb_want_body {
    uint32_t appetite; /* how many messages it may have that it has not received */
    uint32_t round;    /* it gives back all that was dealt in earlier rounds and not received */
};

enum rb_want_flags {
    RB_WANT_IDLE = 1,     /* its program waits for a message */
    RB_WANT_LASTING = 2,  /* the appetite stands however long ago this was sent */
    RB_WANT_TO_KEEP = 4,  /* it takes any number, and answers for them from now on */
    RB_WANT_BUSY = 8,     /* a worker is to be dealt nothing */
    RB_WANT_TO_HEAR = 16, /* a puller is to be told, once, when no more jobs are ready */
};

/* The body of a SUBSCRIBE over RDMA. Position p lies at address + p % period. */
struct rb_ring_key {
    uint64_t address;
    uint64_t period;
    uint32_t key;
    uint32_t reserved;
};

enum rb_subscribe_flags {
    RB_SUBSCRIBE_STREAM = 1,  /* DATA frames may be merged and cut anywhere */
    RB_SUBSCRIBE_WIDENED = 2, /* the answer to LOSSY */
    RB_SUBSCRIBE_BORROWS = 4, /* a stream over shared memory that takes LOAN frames */
};

enum rb_end_reason {
    RB_END_UNSUBSCRIBED,
    RB_END_BUFFER_CLOSED,
    RB_END_TOO_LARGE, /* value: the size of the segment that does not fit */
    RB_END_PRODUCER_CLOSED,
    RB_END_TOO_SLOW, /* the receiver had no room, and had asked to be cut off then */
    RB_END_STALLED,  /* the receiver consumed nothing for too long; or see RB_END_CUT_OFF */
};

/* The value of an RB_END_STALLED that says instead that a splice did not reach the end of its
 * source. It is no reason of its own, since a receiver may take an unknown one for a clean end. */
enum {
    RB_END_CUT_OFF = 1
};

/* Each side of a connection has two ends. Messages pass from either to the peer's other one. */
enum rb_end {
    RB_END_OUT,
    RB_END_IN,
};

#endif
