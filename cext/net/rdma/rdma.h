/* The RDMA transport, on a reliable connection. Data is written from its ring straight into the
 * receiver's, with the bid as the immediate. The greeting and the frames are a stream of sends.
 *
 * Every write with an immediate, and every send, uses up one of the peer's posted receives. Those
 * are a second kind of credit: each side starts with RB_RDMA_RECEIVES, and the immediate of a send
 * returns some. Each connection has a protection domain to itself, so a peer's keys open only its
 * own rings. device.c opens devices, connect.c sets connections up, queue.c moves bytes, and
 * memory.c registers them. */
#ifndef RB_RDMA_H
#define RB_RDMA_H

#include <rdma/rdma_cma.h>

#include "base/map.h"
#include "net/link.h"

enum {
    RB_RDMA_RECEIVES = 256,
    RB_RDMA_SEND_SIZE = 1024, /* the most bytes in one send */
    RB_RDMA_SHORT = 512,      /* a piece up to this size is copied, and its ring not registered */
    RB_RDMA_RESERVE = 2,      /* receives that only a bare return of receives may use */
    RB_RDMA_SENDS = 128,      /* work requests in the send queue */
};

struct rb_rdma_device {
    struct rb_node node;
    struct ibv_context *context;
    size_t users;
};

struct rb_rdma {
    struct rdma_event_channel *events;
    struct rdma_cm_id *id;           /* NULL in a listener whose device is gone */
    struct sockaddr_storage address; /* of a listener */
    bool listening, passive, established;

    struct rb_rdma_device *device;
    struct ibv_pd *domain;
    struct ibv_comp_channel *channel;
    struct ibv_cq *completions;
    struct ibv_qp *queues;
    uint32_t inline_size, write_size; /* the most in one request, by the device's word */

    struct rb_registration *slots; /* one for each receive, then one for each send */
    struct rb_list shared;         /* rings that the peer writes */
    struct rb_map sources;         /* regions that this side has written from, by address */
    uint64_t swept_at;
    uint64_t register_from; /* the time for the next try, after a source could not be registered */

    /* Sequence numbers of send requests. */
    uint64_t posted, completed, signalled;
    uint64_t reading_until; /* `completed` from which the device reads no piece */
    uint32_t receives;      /* the peer's that this side may use */
    uint32_t owed;          /* this side's that it has posted again, and not yet returned */

    /* How far the batch is posted, past its frames. */
    size_t transfer, piece, piece_in_transfer;
    uint64_t piece_offset, transfer_offset;
};

struct rb_registration {
    struct rb_node node;
    struct rb_region *region;
    struct ibv_mr *mr;
};

extern const struct rb_transport rb_rdma_transport;

/* Entries. `host` is an IP address. An endpoint that dials connects once a link is started on it.
 */
enum rb_status rb_rdma_listen(const char *host, uint16_t *port, struct rb_endpoint *endpoint);
enum rb_status rb_rdma_dial(const char *host, uint16_t port, struct rb_endpoint *endpoint);

/* device.c */
/* Needs no lock. What follows the device's name to say why it is of no use, or NULL. */
const char *rb_rdma_lack(const struct ibv_device *device);
enum rb_status rb_rdma_check_device(struct ibv_device *device);
/* NULL on failure, with errno. */
struct rb_rdma_device *rb_rdma_acquire_device(struct ibv_device *wanted);
void rb_rdma_release_device(struct rb_rdma_device *device);

/* connect.c */
enum rb_status rb_rdma_take_events(struct rb_link *link);

/* queue.c */
enum rb_status rb_rdma_post_receives(struct rb_rdma *rdma);
enum rb_status rb_rdma_send(struct rb_link *link, struct rb_batch *batch);
enum rb_status rb_rdma_receive(struct rb_link *link);
/* RB_OK if anything had completed. */
enum rb_status rb_rdma_poll(struct rb_link *link);

/* memory.c */
/* Needs no lock. NULL on failure. */
struct rb_registration *rb_rdma_register(struct ibv_pd *domain, struct rb_region *region,
                                         uint64_t size, int access);
/* Yields. Makes the pieces that are not short readable by the device, as far as memory may be
 * locked. The others are sent as copies. */
void rb_rdma_register_sources(struct rb_rdma *rdma, const struct rb_batch *batch);
void rb_rdma_forget_memory(struct rb_rdma *rdma);
enum rb_status rb_rdma_share(struct rb_link *link, uint64_t size, struct rb_share *share);
void rb_rdma_unshare(struct rb_link *link, struct rb_share *share);
enum rb_status rb_rdma_attach(struct rb_link *link, uint64_t size, const uint8_t *body,
                              size_t body_size, struct rb_remote *remote);
/* For a verb that has failed with errno: blames the locked-memory limit, if that may be it. */
enum rb_status rb_rdma_fail(const char *doing, uint64_t size);

#endif
