/* What a transport does for a link: it moves batches one way and feeds what arrives to the link.
 * Each function is called with the core lock held. `send` and `receive` may yield; the link sees to
 * it that at most one of each runs at a time, and that `close` runs alone. */
#ifndef RB_TRANSPORT_H
#define RB_TRANSPORT_H

#include "base/fifo.h"
#include "base/region.h"
#include "net/frame.h"

struct rb_link;

/* One end of a connection, or a place that listens: a descriptor of the core's, which is readable
 * when there is something to do, and whatever else the transport keeps. */
struct rb_endpoint {
    const struct rb_transport *transport;
    int fd;
    void *state;
};

/* A receiver's ring, as a sender that writes into it directly sees it. */
struct rb_remote {
    struct rb_region *region; /* where it is mapped here, with a reference; or NULL */
    struct rb_ring_key key;
};

/* A local ring that the peer may write into, and the body of the SUBSCRIBE that says how. */
struct rb_share {
    struct rb_region *region;
    struct rb_ring_key key;
    uint16_t key_size;
    void *state;
};

/* Bytes in a local region. They stay as they are until the batch is done. */
struct rb_piece {
    const uint8_t *data;
    size_t size;
    struct rb_region *region;
    void *owner; /* the buffer layer's */
};

/* One DATA frame, whose bytes are the next `pieces` pieces of the batch; or a LOAN. */
struct rb_transfer {
    struct rb_frame frame;
    struct rb_loan_body body; /* a LOAN's; it is sent in one part with the frame */
    size_t pieces;
    struct rb_remote remote;
    uint64_t position; /* in the receiver's ring */
};

/* What a link sends in one go: first the frames, then the transfers. */
struct rb_batch {
    struct rb_fifo frames, transfers, pieces;
    size_t size;     /* of all of it, with the transfers' frames */
    size_t loans;    /* their bytes are not part of the size */
    size_t done;     /* the transport's own measure of its progress; 0 at first */
    bool being_read; /* a device may be reading pieces even while nobody is sending */
};

enum {
    RB_BATCH_PARTS = 1000 /* the most transfers and pieces together; under IOV_MAX */
};

struct rb_transport {
    /* The bytes of a DATA frame follow it. Otherwise they are in the ring before it arrives. */
    bool carries_data;
    /* How many bytes of a flood are worth gathering for one send. */
    size_t burst;
    /* How many descriptors a connection has besides the endpoint's. */
    size_t more_descriptors;
    /* A blocked send goes on when `receive` calls rb_link_unblock, and not on writability. */
    bool unblocks_itself;
    /* It has a handshake of its own, and calls rb_link_greet after that. */
    bool shakes_hands;

    /* RB_AGAIN if nobody is waiting. RB_CLOSED if it has stopped listening against its will; each
     * later call tries to start again. */
    enum rb_status (*accept)(const struct rb_endpoint *listening, struct rb_endpoint *accepted);
    /* Prepares `link->endpoint`, and names the peer. */
    enum rb_status (*open)(struct rb_link *link);
    /* Frees an endpoint of either kind, opened or not, and with it every share. */
    void (*close)(struct rb_endpoint *endpoint);

    /* RB_OK once the whole batch is done, RB_AGAIN if it is blocked. After any other result the
     * link sends no more, and reads on to the end. */
    enum rb_status (*send)(struct rb_link *link, struct rb_batch *batch);
    /* RB_OK if it read something, RB_AGAIN if there was nothing. Any other result ends the link. */
    enum rb_status (*receive)(struct rb_link *link);

    /* Makes the memory for a ring that receives. The caller gets a reference to the region. */
    enum rb_status (*share)(struct rb_link *link, uint64_t size, struct rb_share *share);
    /* Optional. The peer may no longer write there. */
    void (*unshare)(struct rb_link *link, struct rb_share *share);
    /* Optional. Finds the ring of `size` bytes that a SUBSCRIBE with this body speaks of. */
    enum rb_status (*attach)(struct rb_link *link, uint64_t size, const uint8_t *body,
                             size_t body_size, struct rb_remote *remote);

    /* Optional, and then all three. Takes the bypass that a BYPASS frame offers. */
    enum rb_status (*take_bypass)(struct rb_link *link);
    /* Sends a copy of `fd` no later than the frame that is queued next. */
    bool (*enclose)(struct rb_link *link, int fd);
    /* Takes the oldest descriptor that has come, for the caller to close, unless none has. It is -1
     * if this process had no room for it. */
    bool (*take_enclosed)(struct rb_link *link, int *fd);
};

static inline size_t rb_endpoint_descriptors(const struct rb_endpoint *endpoint)
{
    return 1 + endpoint->transport->more_descriptors;
}

extern const struct rb_transport rb_tcp, rb_shm;

#endif
