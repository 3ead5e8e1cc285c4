/* Finds the operations in a client's bytes, wherever a read has cut them. */
#include "mq/nats/nats.h"

#define LINE_END_SIZE 2

static void refuse(struct rb_nats *nats, const char *error)
{
    struct rb_nats_reading *reading = &nats->reading;
    reading->is_refused = true;
    if (nats->link.state == RB_LINK_GREETING) {
        rb_nats_hang_up(nats, error);
        return;
    }
    struct rb_call step = {RB_SAY_LAST, .parts[0] = {(const uint8_t *)error, strlen(error) + 1}};
    rb_nats_add_step(nats, rb_nats_whole_end(nats), step);
}

static void add_step(struct rb_nats *nats, struct rb_call step)
{
    rb_nats_add_step(nats, nats->order.end, step);
}

/* ---- Messages that come in pieces ---- */

static void begin_if_ready(struct rb_nats *nats)
{
    struct rb_nats_reading *reading = &nats->reading;
    if (rb_fifo_size(&reading->body) == reading->needed)
        reading->is_begun = rb_nats_begin(nats, &reading->operation, rb_fifo_bytes(&reading->body));
}

static void start_message(struct rb_nats *nats, struct rb_bytes line)
{
    struct rb_nats_reading *reading = &nats->reading;
    if (!rb_fifo_size(&reading->line))
        rb_fifo_append(&reading->line, line.data, line.size);
    rb_nats_read_line(rb_fifo_bytes(&reading->line), &reading->operation);
    reading->needed = rb_nats_needs(&reading->operation);
    reading->left = reading->operation.size + LINE_END_SIZE;
    reading->start = nats->order.end;
    reading->is_begun = false;
    begin_if_ready(nats);
}

/* Each of the functions that take bytes returns how many it has used. */
static size_t take_body(struct rb_nats *nats, struct rb_bytes bytes)
{
    struct rb_nats_reading *reading = &nats->reading;
    uint64_t lacking = reading->needed - rb_fifo_size(&reading->body);
    size_t size = rb_min(bytes.size, lacking ? lacking : reading->left - LINE_END_SIZE);
    reading->left -= size;
    if (lacking) {
        rb_fifo_append(&reading->body, bytes.data, size);
        begin_if_ready(nats);
    } else if (reading->is_begun) {
        memcpy(rb_nats_claim(nats, size), bytes.data, size);
    }
    return size;
}

static size_t take_line_end(struct rb_nats *nats, struct rb_bytes bytes)
{
    struct rb_nats_reading *reading = &nats->reading;
    if (bytes.data[0] != (reading->left == LINE_END_SIZE ? '\r' : '\n')) {
        refuse(nats, RB_NATS_UNKNOWN);
    } else if (!--reading->left) {
        rb_nats_end(nats, &reading->operation, rb_fifo_bytes(&reading->body));
        rb_fifo_clear(&reading->line);
        rb_fifo_free(&reading->body);
    }
    return 1;
}

/* ---- Lines ---- */

static size_t take_message(struct rb_nats *nats, const struct rb_operation *operation,
                           struct rb_bytes line, struct rb_bytes rest)
{
    uint64_t size = operation->size;
    if (size > nats->max_payload) {
        refuse(nats, "Maximum Payload Violation");
    } else if (operation->verb == RB_NATS_HPUB && !nats->terms.has_headers) {
        refuse(nats, "HPUB needs headers in CONNECT");
    } else if (rest.size >= size + LINE_END_SIZE && memcmp(rest.data + size, "\r\n", 2) == 0) {
        rb_nats_publish(nats, operation, rest.data);
        return size + LINE_END_SIZE;
    } else {
        start_message(nats, line);
    }
    return 0;
}

static void take_other(struct rb_nats *nats, const struct rb_operation *operation)
{
    switch (operation->verb) {
    case RB_NATS_CONNECT:
        nats->reading.is_paused = true;
        add_step(nats, (struct rb_call){RB_CALL_CONNECT, .parts[0] = operation->options});
        break;
    case RB_NATS_SUB:
        nats->reading.subscribed |= rb_nats_bits_of(operation->subject);
        add_step(nats, (struct rb_call){RB_CALL_SUB, .parts = {operation->subject, operation->group,
                                                               operation->sid}});
        break;
    case RB_NATS_UNSUB:
        add_step(nats, (struct rb_call){RB_CALL_UNSUB, .parts[0] = operation->sid,
                                        .count = operation->count});
        break;
    case RB_NATS_PING:
        rb_nats_hear_ping(nats);
        break;
    case RB_NATS_PONG:
        rb_nats_hear_pong(nats);
        break;
    case RB_NATS_ERR:
        refuse(nats, "");
        break;
    default:
        break;
    }
}

/* A client may leave CONNECT out, and is then judged as if that had no options. */
static void open_with(struct rb_nats *nats, struct rb_operation *operation, struct rb_bytes line)
{
    rb_link_opened(&nats->link);
    if (operation->verb == RB_NATS_CONNECT)
        return;
    rb_fifo_append(&nats->reading.unread, line.data, line.size);
    *operation = (struct rb_operation){.verb = RB_NATS_CONNECT};
}

static size_t take_line(struct rb_nats *nats, struct rb_bytes bytes)
{
    struct rb_fifo *kept = &nats->reading.line;
    size_t most = rb_min(bytes.size, RB_NATS_MOST_LINE - rb_fifo_size(kept));
    const uint8_t *end = memchr(bytes.data, '\n', most);
    size_t used = end ? (size_t)(end + 1 - bytes.data) : most;
    struct rb_bytes line = {bytes.data, used}, rest = {bytes.data + used, bytes.size - used};
    if (!end || rb_fifo_size(kept)) {
        rb_fifo_append(kept, bytes.data, used);
        line = rb_fifo_bytes(kept);
    }
    struct rb_operation operation;
    const char *error = end                              ? rb_nats_read_line(line, &operation)
                        : !rb_nats_may_start(line)       ? RB_NATS_UNKNOWN
                        : line.size == RB_NATS_MOST_LINE ? RB_NATS_TOO_LONG
                                                         : NULL;
    if (error)
        refuse(nats, error);
    if (error || !end)
        return used;
    if (nats->link.state == RB_LINK_GREETING)
        open_with(nats, &operation, line);
    if (operation.verb <= RB_NATS_HPUB)
        used += take_message(nats, &operation, line, rest);
    else
        take_other(nats, &operation);
    if (!nats->reading.left)
        rb_fifo_clear(kept);
    return used;
}

static void take(struct rb_nats *nats, struct rb_bytes bytes)
{
    struct rb_nats_reading *reading = &nats->reading;
    while (bytes.size && !reading->is_refused && !reading->is_paused) {
        size_t used = !reading->left                  ? take_line(nats, bytes)
                      : reading->left > LINE_END_SIZE ? take_body(nats, bytes)
                                                      : take_line_end(nats, bytes);
        bytes = (struct rb_bytes){bytes.data + used, bytes.size - used};
    }
    if (!reading->is_refused)
        rb_fifo_append(&reading->unread, bytes.data, bytes.size);
    rb_nats_stir(nats);
}

void rb_nats_parse(struct rb_link *link, const uint8_t *bytes, size_t size)
{
    struct rb_nats *nats = rb_nats_of(link);
    nats->reading.received += size;
    nats->order.leeway -= rb_min(nats->order.leeway, size);
    rb_spin_note_traffic(size);
    take(nats, (struct rb_bytes){bytes, size});
}

void rb_nats_read_on(struct rb_nats *nats)
{
    struct rb_fifo unread = nats->reading.unread;
    nats->reading.unread = (struct rb_fifo){0};
    nats->reading.is_paused = false;
    nats->reading.is_refused |= !nats->supplier.inlet;
    take(nats, rb_fifo_bytes(&unread));
    rb_fifo_free(&unread);
}
