/* The shared-memory transport. A receiver's ring is mapped by its sender, which copies into it and
 * then says so with a DATA frame. Frames, and the descriptors of rings and pools, pass over a Unix
 * socket, whose system calls also order the copy before the reader's look at it. So does a bypass.
 */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/process.h"
#include "net/bypass.h"
#include "net/socket.h"

/* A descriptor is never more than this many ahead of its frame, unless the peer is at fault. */
enum {
    MOST_EARLY_RINGS = 256
};

/* A bypass is for a link in a quick exchange, so that the many idle ones take no memory for it. */
#define QUICK_READ (100 * RB_MICROSECOND)
#define QUICK_READS_FOR_BYPASS 32

struct shm {
    struct rb_fifo outgoing, incoming; /* descriptors, in the order of their frames */
    bool copied;                       /* the present batch's pieces are in their rings */
    uint64_t sent, received;           /* bytes, on the socket */
    struct rb_bypass out, in;
    bool was_offered_bypass;
    unsigned quick_reads;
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
    rb_region_unref(shm->out.region);
    rb_region_unref(shm->in.region);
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

static bool send_in_bypass(struct rb_link *link, const struct rb_batch *batch, size_t size)
{
    struct shm *shm = link->endpoint.state;
    if (batch->done || size > RB_BYPASS_ENTRY || rb_fifo_size(&shm->outgoing) ||
        link->state != RB_LINK_OPEN)
        return false;
    uint8_t *place = rb_bypass_claim(&shm->out);
    if (!place)
        return false;
    struct rb_gather gather;
    rb_gather_batch(&gather, batch, false);
    for (size_t i = 0; i < gather.count; i++)
        place = mempcpy(place, gather.parts[i].iov_base, gather.parts[i].iov_len);
    if (!rb_bypass_commit(&shm->out, size, shm->sent))
        rb_link_put(link, (struct rb_frame){.type = RB_FRAME_HEARTBEAT}, NULL);
    return true;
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
    if (send_in_bypass(link, batch, size))
        batch->done = size;
    while (batch->done < size) {
        struct rb_gather gather;
        union rights rights;
        rb_gather_batch(&gather, batch, false);
        struct msghdr message = {.msg_iov = gather.parts, .msg_iovlen = gather.count};
        if (rb_fifo_size(&shm->outgoing))
            enclose(&message, &rights, *RB_ITEMS(&shm->outgoing, int));
        size_t sent;
        enum rb_status status = rb_socket_send(link, &message, &sent);
        if (status)
            return status;
        batch->done += sent;
        shm->sent += sent;
        if (message.msg_control)
            close_oldest(&shm->outgoing);
    }
    shm->copied = false;
    return RB_OK;
}

static void keep_descriptors(struct shm *shm, struct msghdr *message)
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
        *RB_PUSH(&shm->incoming, int) = -1;
}

/* Parses the entries whose turn it is, and returns whether there were any. */
static bool read_bypass(struct rb_link *link)
{
    struct shm *shm = link->endpoint.state;
    size_t count = 0;
    for (; count < RB_BYPASS_ENTRIES && rb_bypass_next(&shm->in) <= shm->received; count++) {
        uint8_t bytes[RB_BYPASS_ENTRY];
        rb_link_parse(link, bytes, rb_bypass_take(&shm->in, bytes));
    }
    return count;
}

static void parse_in_turn(struct rb_link *link, const uint8_t *bytes, size_t size)
{
    struct shm *shm = link->endpoint.state;
    for (read_bypass(link); size; read_bypass(link)) {
        uint64_t next = rb_bypass_next(&shm->in);
        size_t part = next > shm->received ? rb_min(size, next - shm->received) : size;
        rb_link_parse(link, bytes, part);
        shm->received += part;
        bytes += part;
        size -= part;
    }
}

static void consider_bypass(struct rb_link *link)
{
    struct shm *shm = link->endpoint.state;
    int fd;
    if (shm->quick_reads == QUICK_READS_FOR_BYPASS || link->version < 2 ||
        link->state != RB_LINK_OPEN || rb_now() - link->last_heard > QUICK_READ ||
        ++shm->quick_reads < QUICK_READS_FOR_BYPASS ||
        !(shm->in.region = rb_region_create(RB_BYPASS_SIZE, &fd)))
        return;
    *RB_PUSH(&shm->outgoing, int) = rb_fd_adopt(fd);
    link->watch.bypass = shm->in.region;
    rb_link_put(link, (struct rb_frame){.type = RB_FRAME_BYPASS}, NULL);
}

static enum rb_status shm_receive(struct rb_link *link)
{
    struct shm *shm = link->endpoint.state;
    bool had_news = shm->in.region && rb_bypass_has_news(shm->in.region);
    if (read_bypass(link))
        return RB_OK;
    uint8_t bytes[RB_READ_AHEAD];
    union rights rights;
    struct iovec part = {bytes, sizeof bytes};
    struct msghdr message = {
        .msg_iov = &part, .msg_iovlen = 1, .msg_control = &rights, .msg_controllen = sizeof rights};
    size_t got;
    enum rb_status status = rb_socket_receive(link, &message, &got);
    /* The peer may have used the bypass just before it went. */
    if (status && read_bypass(link))
        return RB_OK;
    if (status == RB_AGAIN && had_news)
        return rb_fail(RB_LOST, "its bypass has an entry that follows bytes which never came");
    if (status)
        return status;
    keep_descriptors(shm, &message);
    parse_in_turn(link, bytes, got);
    consider_bypass(link);
    if (RB_COUNT(&shm->incoming, int) > MOST_EARLY_RINGS)
        return rb_fail(RB_LOST, "it sends descriptors that no frame speaks of");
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

static bool shm_take_enclosed(struct rb_link *link, int *fd)
{
    struct shm *shm = link->endpoint.state;
    if (!rb_fifo_size(&shm->incoming))
        return false;
    *fd = *RB_ITEMS(&shm->incoming, int);
    rb_fifo_drop(&shm->incoming, sizeof *fd);
    return true;
}

/* One that cannot be mapped is done without. */
static enum rb_status shm_take_bypass(struct rb_link *link)
{
    struct shm *shm = link->endpoint.state;
    int fd;
    if (link->version < 2 || shm->was_offered_bypass || !shm_take_enclosed(link, &fd))
        return rb_fail(RB_LOST, "BYPASS is out of place, or came without its descriptor");
    shm->was_offered_bypass = true;
    shm->out.region = fd < 0 ? NULL : rb_region_map(fd, RB_BYPASS_SIZE);
    rb_fd_close(&fd);
    return RB_OK;
}

static enum rb_status shm_attach(struct rb_link *link, uint64_t size, const uint8_t *body,
                                 size_t body_size, struct rb_remote *remote)
{
    (void)body, (void)body_size;
    int fd;
    if (!shm_take_enclosed(link, &fd))
        return rb_fail(RB_LOST, "SUBSCRIBE came without the descriptor of its ring");
    if (fd < 0)
        return rb_fail(RB_LOST, "cannot take the descriptor of a ring; check `ulimit -n`");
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
    .take_bypass = shm_take_bypass,
    .enclose = shm_enclose,
    .take_enclosed = shm_take_enclosed,
};
