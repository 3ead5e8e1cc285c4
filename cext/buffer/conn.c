#include "buffer/conn.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/process.h"
#include "buffer/control.h"
#include "buffer/input.h"
#include "buffer/subscription.h"

static enum rb_status on_synced(struct rb_conn *conn, uint64_t flush)
{
    if (flush <= conn->flush_done || flush > conn->flush_sent)
        return rb_fail(RB_LOST, "SYNCED answers no SYNC");
    conn->flush_done = flush;
    if (flush == conn->flush_sent)
        conn->confirmed = conn->sent_before_sync;
    rb_link_wake(&conn->link);
    return RB_OK;
}

static enum rb_status on_frame(struct rb_link *link, const struct rb_frame *frame,
                               const uint8_t *body)
{
    struct rb_conn *conn = rb_conn_of(link);
    if (frame->type >= RB_FRAME_WINDOW && link->version < 2)
        return rb_fail(RB_LOST, "unknown frame type %u", frame->type);
    switch (frame->type) {
    case RB_FRAME_SUBSCRIBE:
    case RB_FRAME_UNSUBSCRIBE:
    case RB_FRAME_CREDIT:
    case RB_FRAME_FAULT:
    case RB_FRAME_TAKEN:
    case RB_FRAME_WANT:
    case RB_FRAME_WINDOW:
    case RB_FRAME_RETURN:
    case RB_FRAME_RECALL:
    case RB_FRAME_MAPPED:
        return rb_subscriptions_on_frame(conn, frame, body);
    case RB_FRAME_SUBSCRIBED:
    case RB_FRAME_END:
    case RB_FRAME_ASK:
    case RB_FRAME_LOSSY:
    case RB_FRAME_SKIPPED:
    case RB_FRAME_POLL:
    case RB_FRAME_ECHO:
    case RB_FRAME_POOL:
    case RB_FRAME_FORGET:
    case RB_FRAME_LOAN:
        return rb_inputs_on_frame(conn, frame, body);
    case RB_FRAME_MESSAGE:
    case RB_FRAME_HANDLED:
    case RB_FRAME_DETACH:
        return rb_control_on_frame(conn, frame, body);
    case RB_FRAME_SYNC:
        rb_link_put(link, (struct rb_frame){.type = RB_FRAME_SYNCED, .value = frame->value}, NULL);
        return RB_OK;
    case RB_FRAME_SYNCED:
        return on_synced(conn, frame->value);
    default:
        return rb_fail(RB_LOST, "unknown frame type %u", frame->type);
    }
}

static uint64_t count_unsent(const struct rb_conn *conn)
{
    return rb_subscriptions_backlog(conn) + (conn->link.blocked ? conn->in_batch : 0);
}

static void on_closed(struct rb_link *link)
{
    struct rb_conn *conn = rb_conn_of(link);
    /* A peer that has said goodbye wants no more, so nothing that was meant for it is lost. */
    bool declined = link->verdict == RB_CLOSED && link->state == RB_LINK_ENDED;
    conn->unsent = declined ? 0 : count_unsent(conn);
    rb_subscriptions_close(conn);
    rb_inputs_close(conn);
    rb_list_remove(&conn->producer_node);
    conn->subscribed = NULL;
    for (int end = 0; end < 2; end++)
        rb_notice_post(&conn->ends[end].notice);
}

static void on_gone(struct rb_link *link)
{
    struct rb_conn *conn = rb_conn_of(link);
    rb_ring_unref(conn->landing_ring);
    conn->landing_ring = NULL;
}

static void destroy(struct rb_link *link)
{
    struct rb_conn *conn = rb_conn_of(link);
    for (int end = 0; end < 2; end++) {
        rb_notice_unbind(&conn->ends[end].notice);
        rb_fifo_free(&conn->ends[end].inbox);
    }
    free(conn);
}

static const struct rb_link_ops link_ops = {
    .protocol = &rb_frames,
    .frame = on_frame,
    .land = rb_inputs_land,
    .landed = rb_inputs_landed,
    .fill = rb_subscriptions_fill,
    .release = rb_subscriptions_release,
    .closed = on_closed,
    .gone = on_gone,
    .destroy = destroy,
};

struct rb_link *rb_conn_make(const struct rb_link_options *options, struct rb_endpoint endpoint)
{
    struct rb_conn *conn = rb_alloc(sizeof *conn);
    rb_link_start(&conn->link, &link_ops, options, endpoint);
    return &conn->link;
}

struct rb_conn *rb_conn_create(const struct rb_link_options *options, struct rb_endpoint endpoint)
{
    rb_lock();
    rb_fd_adopt(endpoint.fd);
    struct rb_link *link = rb_conn_make(options, endpoint);
    rb_leave(RB_OK);
    return rb_conn_of(link);
}

enum rb_status rb_conn_await_greeting(struct rb_conn *conn, uint64_t deadline)
{
    rb_lock();
    while (conn->link.state == RB_LINK_GREETING)
        if (rb_signal_wait(&conn->link.signal, deadline))
            return rb_leave(RB_AGAIN);
    /* A peer that greeted and has left already may have left something to read. */
    return rb_leave(conn->link.was_open ? RB_OK : rb_link_check(&conn->link));
}

enum rb_status rb_conn_check(struct rb_conn *conn)
{
    rb_lock();
    return rb_leave(rb_link_check(&conn->link));
}

void rb_conn_trust(struct rb_conn *conn)
{
    rb_lock();
    conn->link.options.most_subscriptions = conn->link.peer_greeting.max_buffers = RB_MAX_BUFFERS;
    rb_unlock();
}

void rb_conn_count(struct rb_conn *conn, uint64_t *unsent, uint64_t *unconfirmed)
{
    rb_lock();
    *unsent = rb_link_is_over(&conn->link) ? conn->unsent : count_unsent(conn);
    *unconfirmed = conn->sent - conn->confirmed;
    rb_unlock();
}

void rb_conn_continue_flush(struct rb_conn *conn)
{
    if (conn->unflushed || conn->flush_sent == conn->flush_wanted)
        return;
    conn->flush_sent = conn->flush_wanted;
    conn->sent_before_sync = conn->sent;
    struct rb_frame sync = {.type = RB_FRAME_SYNC, .value = conn->flush_sent};
    rb_link_put(&conn->link, sync, NULL);
}

uint64_t rb_conn_start_flush(struct rb_conn *conn)
{
    rb_lock();
    uint64_t flush = ++conn->flush_wanted;
    rb_subscriptions_mark_flush(conn);
    rb_conn_continue_flush(conn);
    rb_link_send(&conn->link);
    rb_leave(RB_OK);
    return flush;
}

enum rb_status rb_conn_await_flush(struct rb_conn *conn, uint64_t flush, uint64_t deadline)
{
    rb_lock();
    enum rb_status status = RB_OK;
    while (conn->flush_done < flush && !status && !(status = rb_link_check(&conn->link)))
        status = rb_link_wait(&conn->link, deadline);
    return rb_leave(conn->flush_done < flush ? status : RB_OK);
}

enum rb_status rb_conn_attach(struct rb_conn *conn, enum rb_end end)
{
    rb_lock();
    enum rb_status status = RB_OK;
    if (conn->ends[end].attached)
        status = rb_fail(RB_MISUSE, "this connection has had an %s already; open another",
                         end == RB_END_OUT ? "ROut" : "RIn");
    conn->ends[end].attached = true;
    return rb_leave(status);
}

static void close_link(struct rb_conn *conn, const char *fault)
{
    uint64_t unsent = rb_subscriptions_backlog(conn);
    if (fault)
        rb_fail(RB_LOST, "%s", fault);
    else if (unsent)
        rb_fail(RB_LOST, "closed with %" PRIu64 " bytes unsent", unsent);
    (fault || unsent ? rb_link_reject : rb_link_close)(&conn->link);
}

void rb_conn_detach(struct rb_conn *conn, enum rb_end end)
{
    rb_lock();
    struct rb_control *other = &conn->ends[!end];
    bool cut_short = end == RB_END_OUT && rb_subscriptions_backlog(conn);
    if (!other->attached || other->detached || cut_short)
        close_link(conn, NULL);
    if (end == RB_END_OUT)
        rb_subscriptions_dismiss(conn);
    rb_control_detach(conn, end);
    rb_leave(RB_OK);
}

void rb_conn_close(struct rb_conn *conn, const char *fault)
{
    rb_lock();
    close_link(conn, fault);
    rb_leave(RB_OK);
}

enum rb_status rb_conn_await_gone(struct rb_conn *conn, uint64_t deadline)
{
    rb_lock();
    enum rb_status status = RB_OK;
    while (!status && rb_link_is_over(&conn->link) && conn->link.state != RB_LINK_GONE)
        status = rb_link_wait(&conn->link, deadline);
    return rb_leave(status);
}

void rb_conn_destroy(struct rb_conn *conn)
{
    rb_lock();
    close_link(conn, NULL);
    rb_link_unref(&conn->link);
    rb_leave(RB_OK);
}
