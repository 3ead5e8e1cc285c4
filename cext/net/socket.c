#include "net/socket.h"

#include <errno.h>
#include <netdb.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/process.h"

static struct rb_list spare_scratch;

void *rb_scratch_take(void)
{
    struct rb_node *spare = rb_list_pop(&spare_scratch);
    return spare ? spare : rb_realloc(NULL, RB_SCRATCH_SIZE);
}

void rb_scratch_give(void *scratch)
{
    rb_list_insert_after(&spare_scratch, NULL, scratch);
}

static void add_part(struct rb_gather *gather, const void *data, size_t size)
{
    size_t skip = rb_min(gather->skip, size);
    gather->skip -= skip;
    if (skip < size)
        gather->parts[gather->count++] = (struct iovec){(char *)data + skip, size - skip};
}

void rb_gather_batch(struct rb_gather *gather, const struct rb_batch *batch, bool carries_data)
{
    gather->count = 0;
    gather->skip = batch->done;
    add_part(gather, rb_fifo_front(&batch->frames), rb_fifo_size(&batch->frames));
    const struct rb_piece *piece = RB_ITEMS(&batch->pieces, struct rb_piece);
    for (size_t i = 0; i < RB_COUNT(&batch->transfers, struct rb_transfer); i++) {
        const struct rb_transfer *transfer = RB_ITEMS(&batch->transfers, struct rb_transfer) + i;
        add_part(gather, transfer, sizeof transfer->frame + transfer->frame.body_size);
        for (size_t j = 0; carries_data && j < transfer->pieces; j++, piece++)
            add_part(gather, piece->data, piece->size);
    }
}

enum rb_status rb_socket_accept(const struct rb_endpoint *listening, struct rb_endpoint *accepted)
{
    int fd = rb_fd_adopt(accept4(listening->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    *accepted = (struct rb_endpoint){listening->transport, fd, NULL};
    if (fd >= 0)
        return RB_OK;
    if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)
        return rb_fail(RB_SYSTEM, "cannot accept a connection: %m; check `ulimit -n`");
    return RB_AGAIN;
}

static enum rb_status outcome(ssize_t result, size_t *size)
{
    *size = result < 0 ? 0 : (size_t)result;
    if (result >= 0)
        return RB_OK;
    return errno == EAGAIN || errno == EINTR ? RB_AGAIN : rb_fail(RB_LOST, "%m");
}

enum rb_status rb_socket_send(struct rb_link *link, const struct msghdr *message, size_t *size)
{
    rb_unlock();
    ssize_t sent = sendmsg(link->endpoint.fd, message, MSG_NOSIGNAL | MSG_DONTWAIT);
    rb_lock();
    return outcome(sent, size);
}

enum rb_status rb_socket_receive(struct rb_link *link, struct msghdr *message, size_t *size)
{
    rb_unlock();
    ssize_t got = recvmsg(link->endpoint.fd, message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    rb_lock();
    if (got == 0)
        return rb_fail(RB_LOST, "it hung up without closing, so its process may have died");
    return outcome(got, size);
}

void rb_link_name_peer(struct rb_link *link, const struct sockaddr *address)
{
    char host[INET6_ADDRSTRLEN + 16] = "?", port[8] = "?";
    getnameinfo(address, sizeof(struct sockaddr_storage), host, sizeof host, port, sizeof port,
                NI_NUMERICHOST | NI_NUMERICSERV);
    snprintf(link->peer, sizeof link->peer, address->sa_family == AF_INET6 ? "[%s]:%s" : "%s:%s",
             host, port);
}
