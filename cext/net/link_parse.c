/* Turns the bytes that arrive on a link into its greeting and its frames. */
#include "base/clock.h"
#include "net/link.h"

/* The first byte of a TLS record of that type. */
enum {
    TLS_ALERT = 21,
    TLS_HANDSHAKE = 22
};

static void take_greeting(struct rb_link *link, const uint8_t *bytes)
{
    struct rb_greeting *greeting = &link->peer_greeting;
    memcpy(greeting, bytes, sizeof *greeting);
    link->version = (uint16_t)rb_min(greeting->newest_version, RB_VERSION);
    if (link->version >= rb_max(greeting->oldest_version, RB_OLDEST_VERSION)) {
        rb_link_opened(link);
        return;
    }
    rb_fail(RB_LOST,
            "it speaks protocol version %u (back to %u) and this side version %u (back to %u); "
            "upgrade the older side",
            greeting->newest_version, greeting->oldest_version, RB_VERSION, RB_OLDEST_VERSION);
    rb_link_reject(link);
}

static void take_bye(struct rb_link *link, const struct rb_frame *frame, const uint8_t *body)
{
    rb_link_end(link, frame->flags
                          ? rb_fail_quoting("it ended the connection", body, frame->body_size)
                          : rb_fail(RB_CLOSED, "%s closed the connection", link->peer));
}

static enum rb_status start_landing(struct rb_link *link, const struct rb_frame *frame)
{
    if (!frame->value || frame->body_size)
        return rb_fail(RB_LOST, "a DATA frame is malformed");
    enum rb_status status = link->ops->land(link, frame->bid, frame->value, &link->landing.next);
    if (status)
        return status;
    link->landing.left = link->landing.size = frame->value;
    if (!link->endpoint.transport->carries_data)
        rb_link_landed(link, frame->value);
    return RB_OK;
}

static void take_frame(struct rb_link *link, const uint8_t *bytes)
{
    struct rb_frame frame;
    memcpy(&frame, bytes, sizeof frame);
    enum rb_status status = RB_OK;
    if (frame.type == RB_FRAME_DATA)
        status = start_landing(link, &frame);
    else if (frame.type == RB_FRAME_BYE)
        take_bye(link, &frame, bytes + sizeof frame);
    else if (frame.type == RB_FRAME_BYPASS && link->endpoint.transport->take_bypass)
        status = link->endpoint.transport->take_bypass(link);
    else if (rb_link_is_clogged(link))
        status = rb_fail(RB_LOST, "it sends frames and does not read the answers");
    else if (frame.type != RB_FRAME_HEARTBEAT)
        status = link->ops->frame(link, &frame, bytes + sizeof frame);
    if (status) {
        rb_fail(RB_LOST, "protocol error: %s", rb_failure());
        rb_link_reject(link);
    }
}

/* The size of the greeting or frame that starts with these bytes, as far as they tell. 0 if they
 * cannot start one. */
static size_t unit_size(const struct rb_link *link, const uint8_t *bytes, size_t size)
{
    if (link->state == RB_LINK_GREETING) {
        if (memcmp(bytes, RB_MAGIC, rb_min(size, sizeof RB_MAGIC - 1)) == 0)
            return sizeof(struct rb_greeting);
        rb_fail(RB_LOST, "%s",
                bytes[0] == TLS_ALERT || bytes[0] == TLS_HANDSHAKE
                    ? "it uses TLS, and this side does not; give both a [tls] table, or neither"
                    : "it does not speak the RocketBufs protocol; check the address and port");
        return 0;
    }
    struct rb_frame frame;
    if (size < sizeof frame)
        return sizeof frame;
    memcpy(&frame, bytes, sizeof frame);
    if (frame.body_size <= RB_MAX_BODY)
        return sizeof frame + frame.body_size;
    rb_fail(RB_LOST, "protocol error: a frame has a body of %u bytes", frame.body_size);
    return 0;
}

/* Takes the unit that starts at `bytes` if it is whole. Returns its size as unit_size does. */
static size_t try_unit(struct rb_link *link, const uint8_t *bytes, size_t size)
{
    size_t needed = unit_size(link, bytes, size);
    if (!needed)
        rb_link_reject(link);
    else if (needed <= size)
        (link->state == RB_LINK_GREETING ? take_greeting : take_frame)(link, bytes);
    return needed;
}

/* Each of these returns how many bytes it used. */

static size_t continue_landing(struct rb_link *link, const uint8_t *bytes, size_t size)
{
    size = rb_min(size, link->landing.left);
    memcpy(link->landing.next, bytes, size);
    rb_link_landed(link, size);
    return size;
}

static size_t continue_unit(struct rb_link *link, const uint8_t *bytes, size_t size)
{
    struct rb_fifo *partial = &link->partial;
    size_t needed = unit_size(link, rb_fifo_front(partial), rb_fifo_size(partial));
    size = rb_min(size, needed - rb_fifo_size(partial));
    rb_fifo_append(partial, bytes, size);
    if (try_unit(link, rb_fifo_front(partial), rb_fifo_size(partial)) <= rb_fifo_size(partial))
        rb_fifo_clear(partial);
    return size;
}

static size_t start_unit(struct rb_link *link, const uint8_t *bytes, size_t size)
{
    size_t needed = try_unit(link, bytes, size);
    if (needed > size)
        rb_fifo_append(&link->partial, bytes, size);
    return rb_min(needed, size);
}

void rb_link_parse(struct rb_link *link, const uint8_t *bytes, size_t size)
{
    link->heard = true;
    while (size && !rb_link_is_over(link)) {
        size_t used = link->landing.left             ? continue_landing(link, bytes, size)
                      : rb_fifo_size(&link->partial) ? continue_unit(link, bytes, size)
                                                     : start_unit(link, bytes, size);
        bytes += used;
        size -= used;
    }
}

void rb_link_placed(struct rb_link *link, uint32_t bid, uint64_t size)
{
    struct rb_frame frame = {.type = RB_FRAME_DATA, .bid = bid, .value = size};
    if (!rb_link_is_over(link))
        take_frame(link, (const uint8_t *)&frame);
}

void rb_link_landed(struct rb_link *link, uint64_t size)
{
    if (rb_link_is_over(link))
        return;
    link->heard = true;
    rb_spin_note_traffic(size);
    link->landing.next += size;
    link->landing.left -= size;
    link->ops->landed(link, size, !link->landing.left);
}
