/* The TLS transport: TCP's socket, with a session between it and the link. The core lock is dropped
 * for the cipher, as it is for a system call. */
#include "base/clock.h"
#include "net/tls/tls.h"

/* What one system call moves. A link whose socket is full keeps up to one send's worth. */
enum {
    SEALED_RECORD = RB_TLS_RECORD + RB_TLS_OVERHEAD,
    MOST_SENT = 16 * SEALED_RECORD,
    MOST_RECEIVED = 24 * SEALED_RECORD,
};
_Static_assert(SEALED_RECORD + MOST_RECEIVED <= RB_SCRATCH_SIZE, "a read has to fit");

static enum rb_status tls_accept(const struct rb_endpoint *listening, struct rb_endpoint *accepted)
{
    enum rb_status status = rb_tcp.accept(listening, accepted);
    if (!status)
        accepted->state = rb_session_create(((struct rb_session *)listening->state)->context, NULL);
    return status;
}

static enum rb_status tls_open(struct rb_link *link)
{
    enum rb_status status = rb_tcp.open(link);
    if (!status && !(status = rb_session_start(link->endpoint.state)))
        rb_link_send_own(link);
    return status;
}

static void tls_close(struct rb_endpoint *endpoint)
{
    rb_session_destroy(endpoint->state);
    endpoint->state = NULL;
    rb_tcp.close(endpoint);
}

/* RB_AGAIN unless all has gone. */
static enum rb_status send_records(struct rb_link *link, void *records, size_t size, size_t *sent)
{
    struct iovec part = {records, size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    enum rb_status status = rb_socket_send(link, &message, sent);
    return status || *sent == size ? status : RB_AGAIN;
}

/* Records are numbered, so those that were sealed and not sent go before any other. */
static enum rb_status send_leftovers(struct rb_link *link, struct rb_fifo *leaving)
{
    size_t sent, size = rb_fifo_size(leaving);
    if (!size)
        return RB_OK;
    enum rb_status status = send_records(link, rb_fifo_front(leaving), size, &sent);
    rb_fifo_drop(leaving, sent);
    if (!status)
        rb_fifo_free(leaving);
    return status;
}

static enum rb_status tls_send(struct rb_link *link, struct rb_batch *batch)
{
    if (link->in_clear)
        return rb_tcp.send(link, batch);
    struct rb_session *session = link->endpoint.state;
    enum rb_status status = send_leftovers(link, &session->leaving);
    uint8_t *records = rb_scratch_take();
    for (bool more = true; !status && more;) {
        struct rb_space out = {records, MOST_SENT};
        struct rb_gather gather;
        size_t used = 0, sent;
        rb_gather_batch(&gather, batch, true);
        rb_unlock();
        status = rb_session_seal(session, gather.parts, gather.count, &out, &used, &more);
        rb_lock();
        if (status == RB_TOO_LARGE)
            rb_link_end(link, RB_LOST);
        batch->done += used;
        more |= batch->done < batch->size;
        size_t size = MOST_SENT - out.left;
        if (!status && size && (status = send_records(link, records, size, &sent)) == RB_AGAIN)
            rb_fifo_append(&session->leaving, records + sent, size - sent);
    }
    rb_scratch_give(records);
    return status;
}

static enum rb_status receive_by_way_of(struct rb_link *link, uint8_t *buffer)
{
    struct iovec part = {buffer + SEALED_RECORD, rb_turn_size(MOST_RECEIVED)};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    struct rb_space records = {part.iov_base, 0};
    enum rb_status status = rb_socket_receive(link, &message, &records.left);
    if (status)
        return status;

    struct rb_space direct = {link->landing.next, link->landing.left};
    struct rb_unsealed got;
    rb_unlock();
    status = rb_session_unseal(link->endpoint.state, records, direct, buffer, &got);
    rb_lock();
    char fault[RB_TEXT_MAX];
    strcpy(fault, status ? rb_failure() : "");

    if (got.secured) {
        link->credentials = got.credentials;
        rb_link_greet(link);
    }
    if (got.direct)
        rb_link_landed(link, got.direct);
    /* A record may take longer than peer_timeout to come whole, so any byte is a sign of life. */
    rb_link_parse(link, buffer, got.rest);
    if (got.owes)
        rb_link_send_own(link);
    if (!status)
        return RB_OK;
    rb_fail(status, "%s", fault);
    if (!got.owes)
        return status;
    rb_link_reject(link); /* which gives the alert time to leave */
    return RB_OK;
}

static enum rb_status tls_receive(struct rb_link *link)
{
    uint8_t *buffer = rb_scratch_take();
    enum rb_status status = receive_by_way_of(link, buffer);
    rb_scratch_give(buffer);
    return status;
}

static enum rb_status tls_share(struct rb_link *link, uint64_t size, struct rb_share *share)
{
    return rb_tcp.share(link, size, share);
}

static const struct rb_transport tls = {
    .carries_data = true,
    .burst = 512 << 10,
    .shakes_hands = true,
    .accept = tls_accept,
    .open = tls_open,
    .close = tls_close,
    .send = tls_send,
    .receive = tls_receive,
    .share = tls_share,
};

void rb_tls_secure(struct rb_endpoint *endpoint, SSL_CTX *context, const char *host)
{
    rb_lock();
    endpoint->transport = &tls;
    endpoint->state = rb_session_create(context, host);
    rb_unlock();
}

void rb_tls_renew(struct rb_endpoint *listening, SSL_CTX *context)
{
    rb_lock();
    if (listening->transport == &tls && listening->state) {
        rb_session_destroy(listening->state);
        listening->state = rb_session_create(context, NULL);
    }
    rb_unlock();
}
