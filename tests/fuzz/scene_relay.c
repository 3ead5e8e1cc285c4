/* A relay between a log's leader, the first peer, and a client, on stream 0. */
#include "mq/outlet.h"
#include "mq/relay.h"
#include "peer.h"

static struct peer *leader, *client;
static struct rb_router *router;
static struct rb_outlet *outlet;
static struct rb_relay *relay;

static void start(struct peer peers[2], uint8_t variant)
{
    uint64_t size = variant & 2 ? 4096 : 64;
    leader = &peers[0], client = &peers[1];
    router = rb_router_create(0, 0);
    peer_subscribe(client, 0, size);
    CHECK(!rb_outlet_create(router, 1, size, (struct rb_outlet_terms){.policy = RB_READS_LOG},
                            &outlet));
    if (variant & 1)
        CHECK(!rb_outlet_attach(outlet, client->conn, 0, 0));
    rb_relay_create(client->conn, leader->conn, 0, &relay);
}

static void act(uint8_t action, uint16_t amount)
{
    (void)amount;
    if (action & 1 && outlet) {
        rb_outlet_destroy(outlet);
        outlet = NULL;
    } else if (!(action & 1) && relay) {
        rb_relay_destroy(relay);
        relay = NULL;
    }
}

/* The leader has credit only for what the client has consumed. */
static void check(void)
{
    rb_fifo_clear(&client->received);
    if (!relay)
        return;
    CHECK(!relay->input == !relay->subscription);
    if (!relay->input)
        return;
    CHECK(relay->input->credit.consumed <= relay->subscription->credit.consumed);
    CHECK(relay->subscription->credit.sent <= relay->passed);
    CHECK(relay->passed == rb_ring_head(relay->input->ring));
}

static void finish(void)
{
    act(0, 0);
    act(1, 0);
    rb_router_destroy(router);
    router = NULL;
}

const struct scene relay_scene = {.start = start, .act = act, .check = check, .finish = finish};
