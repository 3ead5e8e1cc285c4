/* The TCP transport: frames and data share one socket. */
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "base/clock.h"
#include "base/process.h"
#include "net/socket.h"

/* Inside a DATA frame a read goes straight into the ring, and a little past it for the next. Short
 * frames are cheaper to read many at a time, and copy. */
enum {
    READ_PAST = 512,
    SHORT_FRAME = 8 << 10,
    SHORT_READ_AHEAD = 64 << 10
};

/* Within one machine there is no network to spare, and an algorithm that paces, such as BBR, only
 * leaves the processors idle. Reno does not pace, and any process may choose it. */
static void stop_pacing(int fd)
{
    struct sockaddr_storage ends[2] = {0};
    socklen_t sizes[] = {sizeof ends[0], sizeof ends[1]};
    if (getsockname(fd, (struct sockaddr *)&ends[0], &sizes[0]) < 0 ||
        getpeername(fd, (struct sockaddr *)&ends[1], &sizes[1]) < 0)
        return;
    /* The port lies at the same place in both families. */
    ((struct sockaddr_in *)&ends[0])->sin_port = ((struct sockaddr_in *)&ends[1])->sin_port;
    if (memcmp(&ends[0], &ends[1], sizes[0]) == 0)
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

static enum rb_status tcp_open(struct rb_link *link)
{
    struct sockaddr_storage address;
    socklen_t size = sizeof address;
    int on = 1;
    if (setsockopt(link->endpoint.fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) < 0 ||
        getpeername(link->endpoint.fd, (struct sockaddr *)&address, &size) < 0) {
        link->left_unheard = errno == ENOTCONN;
        return rb_fail(RB_LOST, "the peer hung up at once: %m");
    }
    stop_pacing(link->endpoint.fd);
    rb_link_name_peer(link, (struct sockaddr *)&address);
    return RB_OK;
}

static void tcp_close(struct rb_endpoint *endpoint)
{
    rb_fd_close(&endpoint->fd);
}

static enum rb_status tcp_send(struct rb_link *link, struct rb_batch *batch)
{
    struct rb_gather gather;
    size_t sent;
    rb_gather_batch(&gather, batch, true);
    struct msghdr message = {.msg_iov = gather.parts, .msg_iovlen = gather.count};
    enum rb_status status = rb_socket_send(link, &message, &sent);
    batch->done += sent;
    return status || batch->done == batch->size ? status : RB_AGAIN;
}

static size_t size_of_read_ahead(struct rb_link *link)
{
    if (link->landing.size >= SHORT_FRAME)
        return link->landing.left ? READ_PAST : RB_READ_AHEAD;
    const struct rb_protocol *protocol = link->ops->protocol;
    size_t wanted = protocol->room ? protocol->room(link) : 0;
    return rb_min(rb_max(wanted, SHORT_READ_AHEAD), RB_SCRATCH_SIZE);
}

static enum rb_status receive_by_way_of(struct rb_link *link, uint8_t *ahead)
{
    size_t direct = rb_turn_size(link->landing.left), got;
    size_t past = direct < link->landing.left ? 0 : rb_turn_size(size_of_read_ahead(link));
    struct iovec parts[] = {{link->landing.next, direct}, {ahead, past}};
    struct msghdr message = {.msg_iov = parts + !direct, .msg_iovlen = direct ? 2 : 1};
    enum rb_status status = rb_socket_receive(link, &message, &got);
    if (status)
        return status;
    direct = rb_min(direct, got);
    if (direct)
        rb_link_landed(link, direct);
    rb_link_parse(link, ahead, got - direct);
    return RB_OK;
}

static enum rb_status tcp_receive(struct rb_link *link)
{
    uint8_t *ahead = rb_scratch_take();
    enum rb_status status = receive_by_way_of(link, ahead);
    rb_scratch_give(ahead);
    return status;
}

static enum rb_status tcp_share(struct rb_link *link, uint64_t size, struct rb_share *share)
{
    (void)link;
    return (share->region = rb_region_create(size, NULL)) ? RB_OK : RB_SYSTEM;
}

const struct rb_transport rb_tcp = {
    .carries_data = true,
    .burst = 1 << 20,
    .accept = rb_socket_accept,
    .open = tcp_open,
    .close = tcp_close,
    .send = tcp_send,
    .receive = tcp_receive,
    .share = tcp_share,
};
