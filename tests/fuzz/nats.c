/* Fuzzes a NATS connection, from its bytes through the router and back to text. The test stands in
 * for Python: it admits every CONNECT, and makes an outlet for each SUB.
 *
 * The input is a byte of terms, a byte that seeds the cuts, and then what the client sends. That is
 * played twice, whole and in pieces, and both times the client has to be sent the same messages. */
#include "mq/nats/nats.h"

#include "mq/group.h"
#include "peer.h"

enum {
    MAX_PAYLOAD = 20000,
    MOST_OUTLETS = 8,
};

struct client {
    struct rb_nats *nats;
    struct rb_router *router;
    struct rb_inlet *inlet;
    struct rb_outlet *outlets[MOST_OUTLETS];
    size_t outlet_count;
    struct rb_permit permit;
    struct rb_bytes unread;
    struct rb_fifo heard;
    uint8_t terms;
    bool has_hung_up;
};

static enum rb_status on_open(struct rb_link *link)
{
    strcpy(link->peer, "127.0.0.1:1");
    return RB_OK;
}

static void on_close(struct rb_endpoint *endpoint)
{
    (void)endpoint;
}

static enum rb_status on_send(struct rb_link *link, struct rb_batch *batch)
{
    struct client *client = link->endpoint.state;
    CHECK(batch->size == rb_fifo_size(&batch->frames));
    rb_fifo_append(&client->heard, rb_fifo_front(&batch->frames), batch->size);
    return RB_OK;
}

static enum rb_status on_receive(struct rb_link *link)
{
    struct client *client = link->endpoint.state;
    if (!client->unread.size)
        return client->has_hung_up ? rb_fail(RB_LOST, "it hung up") : RB_AGAIN;
    struct rb_bytes got = copy_exactly(take_bytes(&client->unread, SIZE_MAX));
    rb_link_parse(link, got.data, got.size);
    free_copy(got);
    return RB_OK;
}

static const struct rb_transport transport = {.carries_data = true,
                                              .burst = 1,
                                              .open = on_open,
                                              .close = on_close,
                                              .send = on_send,
                                              .receive = on_receive};

static void admit(struct client *client)
{
    uint8_t terms = client->terms;
    rb_nats_set_terms(client->nats, (struct rb_nats_terms){
                                        terms & 1, terms & 2, !(terms & 4), !(terms & 12),
                                        terms & 128, terms & 16 ? &client->permit : NULL, NULL});
    if (!client->inlet &&
        !rb_nats_open_inlet(client->nats, client->router, 4096, 1, &client->inlet))
        rb_inlet_pause(client->inlet, false);
}

static void subscribe(struct client *client, struct rb_call call)
{
    struct rb_bytes pattern = call.parts[0];
    if (client->outlet_count == MOST_OUTLETS || rb_topic_fault(pattern, true))
        return;
    struct rb_outlet **outlet = &client->outlets[client->outlet_count++];
    uint64_t id = client->outlet_count;
    struct rb_outlet_terms terms = {.policy = RB_BLOCK};
    CHECK(!rb_outlet_create(client->router, id, client->terms & 32 ? 128 : 32768, terms, outlet));
    uint8_t sid = (uint8_t)('0' + id);
    bool is_member = call.parts[1].size;
    if (rb_nats_subscribe(client->nats, *outlet, (struct rb_bytes){&sid, 1},
                          is_member ? (struct rb_bytes){0} : pattern))
        return;
    if (is_member)
        rb_outlet_join(*outlet, (struct rb_membership){.group = id, .key = id, .name = "group"},
                       pattern, NULL);
    else
        rb_outlet_add_interest(*outlet, pattern, NULL);
}

static void unsubscribe(struct client *client, struct rb_call call)
{
    struct rb_outlet **outlet = &client->outlets[(call.parts[0].data[0] - '1') & 7];
    if (*outlet && call.count) {
        rb_outlet_set_ration(*outlet, call.count);
    } else if (*outlet) {
        rb_outlet_destroy(*outlet);
        *outlet = NULL;
    }
}

static void carry_out_calls(struct client *client)
{
    struct rb_call call;
    for (struct rb_fifo copy = {0}; rb_nats_read_call(client->nats, &call, &copy);) {
        if (call.kind == RB_CALL_CONNECT)
            admit(client);
        else if (call.kind == RB_CALL_SUB)
            subscribe(client, call);
        else if (call.kind == RB_CALL_UNSUB)
            unsubscribe(client, call);
        rb_fifo_free(&copy);
        rb_nats_finish_call(client->nats);
    }
}

static void say(struct client *client, struct rb_bytes bytes)
{
    client->unread = bytes;
    rb_lock();
    rb_link_read(&client->nats->link);
    rb_leave(RB_OK);
    carry_out_calls(client);
}

/* Checks the framing of all that it has been sent. Returns a digest of the routed messages, which
 * does not depend on their order. */
static uint64_t digest_of(struct rb_bytes heard)
{
    uint64_t digest = 0;
    while (heard.size) {
        const uint8_t *end = memchr(heard.data, '\n', heard.size), *start = heard.data;
        CHECK(end && end > start && end[-1] == '\r');
        struct rb_bytes line = take_bytes(&heard, (size_t)(end + 1 - start));
        if (!rb_starts_with(line, RB_TEXT("MSG ")) && !rb_starts_with(line, RB_TEXT("HMSG "))) {
            CHECK(are_same(line, RB_TEXT("+OK\r\n")) || are_same(line, RB_TEXT("PONG\r\n")) ||
                  are_same(line, RB_TEXT("PING\r\n")) || rb_starts_with(line, RB_TEXT("-ERR '")) ||
                  rb_starts_with(line, RB_TEXT("INFO ")));
            continue;
        }
        const uint8_t *digits = (const uint8_t *)memrchr(start, ' ', line.size) + 1;
        uint64_t size;
        CHECK(rb_nats_read_number((struct rb_bytes){digits, (size_t)(end - 1 - digits)}, &size));
        CHECK(take_bytes(&heard, size).size == size);
        CHECK(are_same(take_bytes(&heard, 2), RB_TEXT("\r\n")));
        digest += rb_hash_bytes(1, (struct rb_bytes){start, (size_t)(heard.data - start)});
    }
    return digest;
}

static void leave(struct client *client)
{
    client->has_hung_up = true;
    say(client, (struct rb_bytes){0});
    for (size_t i = 0; i < MOST_OUTLETS; i++)
        if (client->outlets[i])
            rb_outlet_destroy(client->outlets[i]);
    if (client->inlet)
        rb_inlet_destroy(client->inlet);
    rb_nats_destroy(client->nats);
    CHECK(!client->router->inlets_held);
    rb_router_destroy(client->router);
    rb_permit_clear(&client->permit);
}

/* With 0 for `cuts` it is sent whole. */
static uint64_t converse(uint8_t terms, uint32_t cuts, struct rb_bytes text)
{
    struct rb_nats_port port = {.info = "\"proto\":1", .max_payload = MAX_PAYLOAD};
    struct rb_link_options options = {.peer_timeout = 3600 * RB_SECOND, .context = &port};
    struct client client = {.router = rb_router_create(MAX_PAYLOAD, 0), .terms = terms};
    rb_permit_add(&client.permit, text_of("a.>"));
    rb_lock();
    client.nats = rb_nats_of(rb_nats_make(&options, (struct rb_endpoint){&transport, -1, &client}));
    rb_leave(RB_OK);
    while (text.size) {
        cuts *= 69069;
        say(&client,
            take_bytes(&text, cuts ? 1 + (cuts >> 16) % (terms & 64 ? 4 : 200) : SIZE_MAX));
    }
    uint64_t digest = digest_of(rb_fifo_bytes(&client.heard));
    leave(&client);
    rb_fifo_free(&client.heard);
    return digest;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct rb_bytes input = start_input(data, size);
    uint8_t terms = (uint8_t)take_number(&input, 1);
    uint32_t cuts = 2 * (uint32_t)take_number(&input, 1) + 1;
    CHECK(converse(terms, 0, input) == converse(terms, cuts, input));
    return 0;
}
