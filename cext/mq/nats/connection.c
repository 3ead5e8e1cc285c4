/* A NATS connection's life. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "mq/nats/puller.h"

/* For so long, a client that is refused may still read what was queued for it. */
#define LEAVING_TIME RB_SECOND
#define MOST_IDLE_BATCH (16 << 10)

/* ---- Leaving ---- */

void rb_nats_hang_up(struct rb_nats *nats, const char *error)
{
    struct rb_link *link = &nats->link;
    if (nats->hangs_up || rb_link_is_over(link))
        return;
    char line[RB_TEXT_MAX + 16];
    size_t size = error ? (size_t)sprintf(line, "-ERR '%.*s'\r\n", RB_TEXT_MAX, error) : 0;
    nats->fault = error ? rb_strdup(error) : NULL;
    nats->is_leaving = nats->hangs_up = nats->reading.is_refused = true;
    if (link->state == RB_LINK_GREETING) {
        /* Over TLS it cannot be told before its handshake. */
        if (!link->endpoint.transport->shakes_hands)
            rb_fifo_append(&link->frames, line, size);
        rb_fail(RB_LOST, "it does not speak NATS, or not in time (%s)", error);
        rb_link_reject(link);
        return;
    }
    rb_nats_say(nats, (struct rb_bytes){(const uint8_t *)line, size});
    rb_timer_set(&link->pulse, rb_now() + LEAVING_TIME);
    rb_nats_stir(nats);
}

/* NATS has no goodbye but the end of the stream. To close the socket at once could reset it, and so
 * lose what the client has yet to read. */
void rb_nats_go_on_leaving(struct rb_nats *nats)
{
    struct rb_link *link = &nats->link;
    if (link->state >= RB_LINK_ENDED || link->sending || link->batch.size ||
        rb_fifo_size(&link->frames) || nats->writing.pending)
        return;
    if (!link->mute)
        shutdown(link->endpoint.fd, SHUT_WR);
    link->mute = true;
    if (nats->hangs_up)
        rb_link_close(link);
}

void rb_nats_charge(struct rb_nats *nats)
{
    const struct rb_fifo *fifos[] = {&nats->order.spill,   &nats->order.steps,
                                     &nats->writing.said,  &nats->reading.body,
                                     &nats->writing.turns, &nats->link.batch.frames};
    uint64_t size = nats->writing.kept;
    for (size_t i = 0; i < sizeof fifos / sizeof *fifos; i++)
        size += fifos[i]->capacity;
    if (nats->account)
        rb_account_set(nats->account, &nats->charged, size);
}

/* ---- The inlet ---- */

static struct rb_nats *nats_of(struct rb_supplier *supplier)
{
    return RB_CONTAINER(supplier, struct rb_nats, supplier);
}

static uint64_t count_received(struct rb_supplier *supplier)
{
    return rb_nats_whole_end(nats_of(supplier));
}

static void on_progressed(struct rb_supplier *supplier)
{
    struct rb_nats *nats = nats_of(supplier);
    if (rb_fifo_size(&nats->order.steps) || rb_fifo_size(&nats->order.spill))
        rb_nats_stir(nats);
}

static void on_retired(struct rb_supplier *supplier)
{
    struct rb_nats *nats = nats_of(supplier);
    nats->reading.is_refused = true;
    rb_nats_drop_spill(nats);
    rb_nats_hang_up(nats, NULL);
}

static void trim(struct rb_supplier *supplier)
{
    struct rb_nats *nats = nats_of(supplier);
    if (nats->order.end != rb_ring_head(supplier->inlet->ring))
        return;
    rb_region_trim(supplier->inlet->ring->region);
    rb_nats_drop_spill(nats);
    rb_nats_charge(nats);
}

static void on_unanswered(struct rb_supplier *supplier, const struct rb_record *record)
{
    struct rb_nats *nats = nats_of(supplier);
    struct rb_nats_message message = {rb_reply_subject_of(record),
                                      .headers = RB_TEXT(RB_NATS_VERSION " 503\r\n\r\n")};
    if (nats->terms.hears_no_responders)
        rb_nats_answer(nats, message.subject, &message);
}

static const struct rb_supplier_ops supplier_ops = {
    count_received, on_progressed,      trim, on_retired, rb_nats_may_log,
    on_unanswered,  rb_nats_tell_logged};

/* ---- The link ---- */

static void greet(struct rb_link *link)
{
    struct rb_nats_port *port = link->options.context;
    const char *host = link->peer + (link->peer[0] == '['), *end = strrchr(host, ':');
    char *line;
    int size = asprintf(&line, "INFO {%s,\"client_id\":%" PRIu64 ",\"client_ip\":\"%.*s\"}\r\n",
                        port->info, rb_nats_of(link)->id,
                        end ? (int)(end - host) - (host != link->peer) : 0, host);
    if (size < 0)
        abort();
    rb_fifo_append(&link->frames, line, (size_t)size);
    free(line);
}

/* Each read wakes every subscriber, so few large ones cost least. */
static size_t count_room(struct rb_link *link)
{
    const struct rb_nats *nats = rb_nats_of(link);
    if (!nats->supplier.inlet)
        return 0;
    const struct rb_ring *ring = nats->supplier.inlet->ring;
    return ring->capacity - rb_min(nats->order.end - rb_ring_tail(ring), ring->capacity);
}

static void on_release(struct rb_link *link, struct rb_batch *batch)
{
    if (batch->frames.capacity > MOST_IDLE_BATCH)
        rb_fifo_free(&batch->frames);
    rb_nats_stir(rb_nats_of(link));
}

static void on_closed(struct rb_link *link)
{
    struct rb_nats *nats = rb_nats_of(link);
    nats->is_leaving = nats->reading.is_refused = true;
    rb_timer_cancel(&nats->pings.timer);
    rb_nats_end_order(nats);
    rb_nats_end_writing(nats);
    rb_pullers_end(nats);
    rb_notice_post(&nats->notice);
}

static void destroy(struct rb_link *link)
{
    struct rb_nats *nats = rb_nats_of(link);
    struct rb_fifo *fifos[] = {&nats->reading.line,    &nats->reading.body, &nats->reading.unread,
                               &nats->reading.error,   &nats->order.steps,  &nats->writing.matches,
                               &nats->writing.scratch, &nats->order.spill};
    for (size_t i = 0; i < sizeof fifos / sizeof *fifos; i++)
        rb_fifo_free(fifos[i]);
    rb_account_set(nats->account, &nats->charged, 0);
    rb_account_unref(nats->account);
    rb_task_cancel(&nats->order.task);
    free(nats->fault);
    free(nats);
}

static const struct rb_protocol protocol = {.greet = greet,
                                            .greets_in_clear = true,
                                            .parse = rb_nats_parse,
                                            .pulse = rb_nats_pulse,
                                            .room = count_room};

static const struct rb_link_ops link_ops = {.protocol = &protocol,
                                            .fill = rb_nats_fill,
                                            .release = on_release,
                                            .closed = on_closed,
                                            .destroy = destroy};

struct rb_link *rb_nats_make(const struct rb_link_options *options, struct rb_endpoint endpoint)
{
    struct rb_nats_port *port = options->context;
    struct rb_nats *nats = rb_alloc(sizeof *nats);
    nats->id = ++port->clients;
    nats->max_payload = port->max_payload;
    nats->supplier.ops = &supplier_ops;
    rb_nats_init_order(nats);
    rb_link_start(&nats->link, &link_ops, options, endpoint);
    nats->order.impatience.worker = nats->order.round.worker = nats->pings.timer.worker =
        nats->link.watch.worker;
    return &nats->link;
}

/* ---- Entries ---- */

void rb_nats_port_set_info(struct rb_nats_port *port, const char *info)
{
    rb_lock();
    free(port->info);
    port->info = info ? rb_strdup(info) : NULL;
    rb_unlock();
}

void rb_nats_set_terms(struct rb_nats *nats, struct rb_nats_terms terms)
{
    rb_lock();
    nats->terms = terms;
    nats->reading.allowed_size = 0;
    rb_unlock();
}

enum rb_status rb_nats_open_inlet(struct rb_nats *nats, struct rb_router *router, uint64_t size,
                                  uint64_t key, struct rb_inlet **result)
{
    rb_lock();
    enum rb_status status = rb_link_check(&nats->link);
    if (!status && !(status = rb_inlet_create_supplied(
                         router, &nats->supplier, nats->link.watch.worker, size, key, result))) {
        nats->router = router;
        nats->account = rb_account_ref(router->memory);
    }
    return rb_leave(status);
}

void rb_nats_send(struct rb_nats *nats, struct rb_bytes text)
{
    rb_lock();
    rb_nats_say(nats, text);
    rb_leave(RB_OK);
}

void rb_nats_send_answer(struct rb_nats *nats, struct rb_nats_message message)
{
    rb_lock();
    rb_nats_answer(nats, message.subject, &message);
    rb_leave(RB_OK);
}

void rb_nats_dismiss(struct rb_nats *nats)
{
    rb_lock();
    nats->is_leaving = true;
    rb_nats_stir(nats);
    rb_leave(RB_OK);
}

void rb_nats_close(struct rb_nats *nats, const char *error)
{
    rb_lock();
    rb_nats_hang_up(nats, error);
    rb_leave(RB_OK);
}

struct rb_nats_state rb_nats_read_state(struct rb_nats *nats)
{
    rb_lock();
    const struct rb_link *link = &nats->link;
    struct rb_nats_state state = {rb_link_is_over(link), nats->fault,
                                  nats->writing.unsent + nats->writing.pending};
    if (!state.is_over)
        state.unsent += link->batch.size;
    if (nats->fault)
        rb_fail(RB_LOST, "%s", nats->fault);
    rb_unlock();
    return state;
}

void rb_nats_destroy(struct rb_nats *nats)
{
    rb_lock();
    rb_link_close(&nats->link);
    rb_nats_drop_spill(nats);
    if (nats->supplier.inlet)
        rb_inlet_end_supply(&nats->supplier);
    rb_notice_unbind(&nats->notice);
    rb_link_unref(&nats->link);
    rb_leave(RB_OK);
}
