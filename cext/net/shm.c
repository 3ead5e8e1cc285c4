/* The shared-memory transport. A receiver's ring is mapped by its sender, which copies into it and
 * then says so with a DATA frame. Frames, and the descriptors of rings and pools, pass over a Unix
 * socket, whose system calls also order the copy before the reader's look at it. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "net/socket.h"

/* A descriptor is never more than this many ahead of its frame, unless the peer is at fault. */
enum {
    MOST_EARLY_RINGS = 256
};

struct shm {
    struct rb_fifo outgoing, incoming; /* descriptors, in the order of their frames */
    bool copied;                       /* the present batch's pieces are in their rings */
};

union rights {
    struct cmsghdr header;
    char space[CMSG_SPACE(sizeof(int))];
};

static void close_oldest(struct rb_fifo *descriptors)
{
    rb_fd_close(RB_ITEMS(descriptors, int));
    rb_fifo_drop(descriptors, sizeof(int));
}

static enum rb_status shm_open_link(struct rb_link *link)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    link->endpoint.state = rb_alloc(sizeof(struct shm));
    if (getsockopt(link->endpoint.fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return rb_fail(RB_LOST, "cannot tell who the peer is: %m");
    snprintf(link->peer, sizeof link->peer, "process %d", peer.pid);
    if (peer.uid != geteuid() && !link->options.any_user)
        return rb_fail(RB_LOST,
                       "it belongs to user %u and this process to user %u; to share memory between "
                       "users, set allow_other_users = true under [shm] on both sides",
                       peer.uid, geteuid());
    return RB_OK;
}

static void shm_close(struct rb_endpoint *endpoint)
{
    struct shm *shm = endpoint->state;
    rb_fd_close(&endpoint->fd);
    if (!shm)
        return;
    while (rb_fifo_size(&shm->outgoing))
        close_oldest(&shm->outgoing);
    while (rb_fifo_size(&shm->incoming))
        close_oldest(&shm->incoming);
    rb_fifo_free(&shm->outgoing);
    rb_fifo_free(&shm->incoming);
    free(shm);
}

static void copy_pieces(const struct rb_batch *batch)
{
    const struct rb_piece *piece = RB_ITEMS(&batch->pieces, struct rb_piece);
    for (size_t i = 0; i < RB_COUNT(&batch->transfers, struct rb_transfer); i++) {
        const struct rb_transfer *transfer = RB_ITEMS(&batch->transfers, struct rb_transfer) + i;
        uint8_t *place = rb_region_at(transfer->remote.region, transfer->position);
        for (size_t j = 0; j < transfer->pieces; j++, place += piece++->size)
            /* A writer whose own ring is the receiver's has put the bytes there already. */
            if (piece->region != transfer->remote.region)
                memcpy(place, piece->data, piece->size);
    }
}

/* Each descriptor goes with at most one frame's worth of bytes, so none comes after its frame. */
static void enclose(struct msghdr *message, union rights *rights, int fd)
{
    message->msg_iovlen = 1;
    message->msg_iov->iov_len = rb_min(message->msg_iov->iov_len, sizeof(struct rb_frame));
    message->msg_control = memset(rights, 0, sizeof *rights);
    message->msg_controllen = sizeof *rights;
    rights->header.cmsg_len = CMSG_LEN(sizeof fd);
    rights->header.cmsg_level = SOL_SOCKET;
    rights->header.cmsg_type = SCM_RIGHTS;
    memcpy(CMSG_DATA(&rights->header), &fd, sizeof fd);
}

static enum rb_status shm_send(struct rb_link *link, struct rb_batch *batch)
{
    struct shm *shm = link->endpoint.state;
    size_t transfers = RB_COUNT(&batch->transfers, struct rb_transfer);
    if (transfers && !shm->copied) {
        rb_unlock();
        copy_pieces(batch);
        rb_lock();
        shm->copied = true;
    }
    size_t size = rb_fifo_size(&batch->frames) + transfers * sizeof(struct rb_frame) +
                  batch->loans * sizeof(struct rb_loan_body);
    while (batch->done < size) {
        struct rb_gather gather;
        union rights rights;
        rb_gather_batch(&gather, batch, false);
        struct msghdr message = {.msg_iov = gather.parts, .msg_iovlen = gather.count};
        if (rb_fifo_size(&shm->outgoing))
            enclose(&message, &rights, *RB_ITEMS(&shm->outgoing, int));
        size_t sent;
        enum rb_status status = rb_socket_send(link, &message, 0, &sent);
        if (status)
            return status;
        batch->done += sent;
        if (message.msg_control)
            close_oldest(&shm->outgoing);
    }
    shm->copied = false;
    return RB_OK;
}

static enum rb_status keep_descriptors(struct shm *shm, struct msghdr *message)
{
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (header && header->cmsg_type == SCM_RIGHTS) {
        for (size_t at = 0; CMSG_LEN(at + sizeof(int)) <= header->cmsg_len; at += sizeof(int)) {
            int fd;
            memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
            *RB_PUSH(&shm->incoming, int) = rb_fd_adopt(fd);
        }
    }
    if (message->msg_flags & MSG_CTRUNC)
        return rb_fail(RB_LOST, "cannot take the descriptor of a ring; check `ulimit -n`");
    return RB_OK;
}

static enum rb_status shm_receive(struct rb_link *link)
{
    struct shm *shm = link->endpoint.state;
    uint8_t bytes[RB_READ_AHEAD];
    union rights rights;
    struct iovec part = {bytes, sizeof bytes};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    size_t got;
    enum rb_status status = rb_socket_receive(link, &message, &got);
    if (status || (status = keep_descriptors(shm, &message)))
        return status;
    rb_link_parse(link, bytes, got);
    if (RB_COUNT(&shm->incoming, int) > MOST_EARLY_RINGS)
        return rb_fail(RB_LOST, "it sends descriptors that no SUBSCRIBE speaks of");
    return RB_OK;
}

static enum rb_status shm_share(struct rb_link *link, uint64_t size, struct rb_share *share)
{
    struct shm *shm = link->endpoint.state;
    int fd;
    if (!(share->region = rb_region_create(size, &fd)))
        return RB_SYSTEM;
    *RB_PUSH(&shm->outgoing, int) = rb_fd_adopt(fd);
    return RB_OK;
}

static bool shm_enclose(struct rb_link *link, int fd)
{
    struct shm *shm = link->endpoint.state;
    int copy = rb_fd_adopt(fcntl(fd, F_DUPFD_CLOEXEC, 0));
    if (copy >= 0)
        *RB_PUSH(&shm->outgoing, int) = copy;
    return copy >= 0;
}

static int shm_take_enclosed(struct rb_link *link)
{
    struct shm *shm = link->endpoint.state;
    if (!rb_fifo_size(&shm->incoming))
        return -1;
    int fd = *RB_ITEMS(&shm->incoming, int);
    rb_fifo_drop(&shm->incoming, sizeof fd);
    return fd;
}

static enum rb_status shm_attach(struct rb_link *link, uint64_t size, const uint8_t *body,
                                 size_t body_size, struct rb_remote *remote)
{
    (void)body, (void)body_size;
    int fd = shm_take_enclosed(link);
    if (fd < 0)
        return rb_fail(RB_LOST, "SUBSCRIBE came without the descriptor of its ring");
    remote->region = rb_region_map(fd, size);
    rb_fd_close(&fd);
    return remote->region ? RB_OK : RB_LOST;
}

const struct rb_transport rb_shm = {
    .burst = 256 << 10, /* so that the receiver finds them in a cache */
    .accept = rb_socket_accept,
    .open = shm_open_link,
    .close = shm_close,
    .send = shm_send,
    .receive = shm_receive,
    .share = shm_share,
    .attach = shm_attach,
    .enclose = shm_enclose,
    .take_enclosed = shm_take_enclosed,
};
