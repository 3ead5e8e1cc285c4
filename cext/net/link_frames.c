/* Our own protocol: a greeting, then frames, with heartbeats among them and a goodbye at the end.
 */
#include "base/clock.h"
#include "net/link.h"

#define LEAST_HEARTBEAT (10 * RB_MILLISECOND)
#define HEARTBEAT_SLOTS 32

/* The first byte of a TLS record of that type. */
enum {
    TLS_ALERT = 21,
    TLS_HANDSHAKE = 22
};

/* ---- Reading ---- */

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

static const char *what_it_speaks(const uint8_t *bytes, size_t size)
{
    if (bytes[0] == TLS_ALERT || bytes[0] == TLS_HANDSHAKE)
        return "it uses TLS, and this side does not; give both a [tls] table, or neither";
    if (size >= strlen("INFO {") && memcmp(bytes, "INFO {", strlen("INFO {")) == 0)
        return "that port is for NATS clients; give the address on which the broker is listening";
    return "it does not speak the RocketBufs protocol; check the address and port";
}

/* The size of the greeting or frame that starts with these bytes, as far as they tell. 0 if they
 * cannot start one. */
static size_t unit_size(const struct rb_link *link, const uint8_t *bytes, size_t size)
{
    if (link->state == RB_LINK_GREETING) {
        if (memcmp(bytes, RB_MAGIC, rb_min(size, sizeof RB_MAGIC - 1)) == 0)
            return sizeof(struct rb_greeting);
        rb_fail(RB_LOST, "%s", what_it_speaks(bytes, size));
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

static void parse(struct rb_link *link, const uint8_t *bytes, size_t size)
{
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

/* ---- Speaking ---- */

static void greet(struct rb_link *link)
{
    struct rb_greeting greeting = {
        .newest_version = RB_VERSION,
        .oldest_version = RB_OLDEST_VERSION,
        .peer_timeout = (uint32_t)rb_min(link->options.peer_timeout / RB_MILLISECOND, UINT32_MAX),
        .max_buffers = link->options.most_subscriptions,
        .max_buffer_size = RB_MAX_BUFFER_SIZE,
    };
    memcpy(greeting.magic, RB_MAGIC, sizeof greeting.magic);
    rb_fifo_append(&link->frames, &greeting, sizeof greeting);
}

/* A stranger gets the greeting, which says what this is, and no frame. */
static void say_goodbye(struct rb_link *link, bool is_fault)
{
    if (link->state != RB_LINK_OPEN)
        return;
    struct rb_frame bye = {.type = RB_FRAME_BYE, .flags = is_fault};
    bye.body_size = is_fault ? (uint16_t)strlen(rb_failure()) : 0;
    rb_fifo_append(&link->frames, &bye, sizeof bye);
    rb_fifo_append(&link->frames, rb_failure(), bye.body_size);
}

/* A little early, at one of the moments that all links with this interval share: so thousands of
 * idle ones wake their worker a few dozen times an interval, and not each by itself. */
static uint64_t heartbeat_time(const struct rb_link *link)
{
    uint64_t interval =
        rb_max(link->peer_greeting.peer_timeout * RB_MILLISECOND / 3, LEAST_HEARTBEAT);
    uint64_t grain = interval / HEARTBEAT_SLOTS;
    return (link->last_spoke + interval) / grain * grain;
}

static bool is_silent(const struct rb_link *link)
{
    return rb_now() >= link->last_heard + link->options.peer_timeout;
}

static void beat(struct rb_link *link)
{
    uint64_t now = rb_now(), next = link->last_heard + link->options.peer_timeout;
    if (link->state == RB_LINK_OPEN) {
        if (now >= heartbeat_time(link)) {
            if (!link->blocked)
                rb_link_put(link, (struct rb_frame){.type = RB_FRAME_HEARTBEAT}, NULL);
            link->last_spoke = now;
        }
        next = rb_min(next, heartbeat_time(link));
    }
    if (!rb_link_is_over(link))
        rb_timer_set(&link->pulse, rb_max(next, now + LEAST_HEARTBEAT));
}

static void end_if_silent(struct rb_link *link)
{
    bool silent = is_silent(link);
    /* It may be this process that stood still, with the peer's bytes unread. */
    if (silent && !link->reading) {
        rb_link_read(link);
        silent = is_silent(link);
    } else if (silent && !link->suspected) {
        link->suspected = true;
        silent = false;
    }
    if (silent && !rb_link_is_over(link))
        rb_link_end(link, rb_fail(RB_LOST, "it was silent for %g s (peer_timeout)",
                                  (double)link->options.peer_timeout / RB_SECOND));
}

static void pulse(struct rb_link *link, bool is_due)
{
    if (is_due)
        end_if_silent(link);
    beat(link);
}

const struct rb_protocol rb_frames = {
    .greet = greet, .parse = parse, .pulse = pulse, .say_goodbye = say_goodbye};
