/* A router between a publisher that takes replies, the first peer, and a subscriber that sends
 * them. Each has an inlet and an outlet on stream 0. The rings are small, so that a record soon
 * counts as large. */
#include "mq/group.h"
#include "peer.h"

enum {
    MAX_PAYLOAD = 20000,
    PUBLISHER = 0,
    SUBSCRIBER = 1,
};

static struct peer *peers;
static struct rb_router *router;
static struct rb_inlet *inlets[2];
static struct rb_outlet *outlets[2];
static struct rb_interest *interest;
static struct rb_permit permit;
static bool resumes;

static void start(struct peer both[2], uint8_t variant)
{
    peers = both;
    router = rb_router_create(MAX_PAYLOAD, 0);
    resumes = variant & 64;
    rb_permit_add(&permit, text_of("*"));
    rb_permit_add(&permit, text_of("a.>"));
    enum rb_policy policies[] = {RB_REPLIES, (variant & 3) % RB_REPLIES};
    uint64_t inlet_size = variant & 4 ? 4096 : 256, outlet_size = variant & 8 ? 32768 : 128;
    for (int i = 0; i < 2; i++) {
        struct rb_conn *conn = peers[i].conn;
        peer_subscribe(&peers[i], 0, outlet_size);
        struct rb_outlet_terms terms = {policies[i], resumes, resumes, .permit = &permit};
        CHECK(!rb_outlet_create(router, 1 + i, outlet_size, terms, &outlets[i]));
        CHECK(!rb_outlet_attach(outlets[i], conn, 0, 0));
        if (!rb_inlet_create(router, conn, 0, inlet_size,
                             (struct rb_terms){i == SUBSCRIBER, resumes, .permit = &permit},
                             (struct rb_resumption){.repeats = variant & 16 ? 40 : 0}, &inlets[i]))
            rb_inlet_pause(inlets[i], false);
    }
    struct rb_membership membership = {.group = 1, .key = 1, .name = "group"};
    interest = variant & 32 ? rb_outlet_join(outlets[SUBSCRIBER], membership, text_of("a.*"), NULL)
                            : rb_outlet_add_interest(outlets[SUBSCRIBER], text_of("a.*"), NULL);
    rb_outlet_add_interest(outlets[SUBSCRIBER], text_of("b"), NULL);
}

static void destroy_inlet(int i)
{
    if (inlets[i])
        rb_inlet_destroy(inlets[i]);
    inlets[i] = NULL;
}

static void act(uint8_t action, uint16_t amount)
{
    int i = amount & 1;
    if (action % 8 == 0) {
        destroy_inlet(i);
    } else if (action % 8 == 1) {
        rb_outlet_evict(outlets[i]);
    } else if (action % 8 == 2 && interest) {
        rb_outlet_remove_interest(interest);
        interest = NULL;
    } else if (action % 8 == 3 && inlets[i]) {
        rb_inlet_stop(inlets[i]);
    } else if (action % 8 == 4 && inlets[i]) {
        rb_inlet_read_stats(inlets[i], true);
    } else if (action % 8 == 5 && inlets[i]) {
        rb_inlet_retire(inlets[i]);
    } else {
        rb_outlet_read_stats(outlets[i], amount & 2);
    }
}

static void check_record(int client, const struct rb_record *record)
{
    if (resumes && (record->kind == RB_DEALT || record->kind == RB_GAP))
        return;
    CHECK(client == SUBSCRIBER ? record->kind <= RB_REQUEST
                               : record->kind == RB_REPLY || record->kind == RB_NO_RESPONDERS);
    CHECK(record->payload.size <= MAX_PAYLOAD && rb_headers_are_valid(record->headers));
    CHECK(!rb_topic_fault(record->topic, false) && rb_permit_allows(&permit, record->topic));
    struct rb_bytes rest = record->topic;
    if (client == PUBLISHER)
        CHECK(record->envelope.address == outlets[PUBLISHER]->id);
    else if (!are_same(rest, text_of("b")))
        CHECK(are_same(take_bytes(&rest, 2), text_of("a.")) && !memchr(rest.data, '.', rest.size));
}

static void check(void)
{
    for (int i = 0; i < 2; i++) {
        struct rb_fifo *received = &peers[i].received;
        /* A peer that shares a ring can change a record after it has been checked. */
        if (!peers[i].transport.carries_data)
            rb_fifo_clear(received);
        struct rb_record record;
        while (rb_record_read(rb_fifo_front(received), rb_fifo_size(received), &record)) {
            check_record(i, &record);
            rb_fifo_drop(received, record.size);
        }
        CHECK(record.size <= rb_largest_record(MAX_PAYLOAD));
    }
}

static void finish(void)
{
    for (int i = 0; i < 2; i++) {
        destroy_inlet(i);
        rb_outlet_destroy(outlets[i]);
        outlets[i] = NULL;
    }
    CHECK(!router->in_large && !router->inlets_held);
    rb_router_destroy(router);
    rb_permit_clear(&permit);
    router = NULL, interest = NULL;
}

const struct scene broker_scene = {.start = start, .act = act, .check = check, .finish = finish};
