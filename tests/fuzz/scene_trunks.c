/* A router between another broker, the first peer, and a client. That broker has trunks both ways,
 * each on the stream of its index, and leads the log of the topic "l", for which there is a
 * courier. The rings are small, so that a record soon counts as large.
 *
 *     topic   here                  there
 *     a.*     a subscriber          a subscriber
 *     g.*     a member of group 1   a member of group 1
 *     p, l                          a subscriber */
#include "mq/peer.h"
#include "peer.h"

enum {
    MAX_PAYLOAD = 20000,
    COURIER_STREAM = RB_TRUNKS,
    FAR_REQUESTER = 9,
    USED_TRUNKS = 4,
};

/* The client's streams, each way. An outlet's id is 1 for the requester's. */
enum {
    PUBLISHED,
    REPLIED,
    INLETS
};

enum {
    SUBSCRIBER,
    MEMBER,
    REQUESTER,
    VAULT,
    OUTLETS
};

enum action {
    RECONNECT,
    SET_STATE,
    RECALL,
    GIVE_UP,
    TOGGLE_FAR_MEMBER,
    TOGGLE_MEMBER,
    SET_BLOCKS,
    DESTROY_INLET,
    EXPIRE_GROUPS,
    REVIEW_COURIER,
    REPLACE_PUBLISHER,
    TOGGLE_MIXED,
    ACTIONS,
};

static const uint32_t indexes[USED_TRUNKS] = {0, 1, RB_REPLY_TRUNK, RB_PARCEL_TRUNK};

static struct peer *broker, *client;
static uint64_t inlet_size, outlet_size;
static struct rb_router *router;
static struct rb_inlet *inlets[INLETS], *arrivals[USED_TRUNKS];
static struct rb_outlet *outlets[OUTLETS], *trunks[RB_TRUNKS];
static struct rb_peer *far;
static struct rb_interest *member, *mixed, *far_member, *far_subscriber, *logged;
static struct rb_courier *courier;
static struct rb_keeper keeper;
static uint32_t last_stream;
static bool has_resumed;

/* ---- The other broker ---- */

static void start_arrival(size_t i)
{
    struct rb_inlet *elder = arrivals[i];
    struct rb_progress progress = elder ? rb_inlet_retire(elder) : (struct rb_progress){0};
    struct rb_terms terms = {.of_replies = indexes[i] == RB_REPLY_TRUNK, .resumes = true};
    struct rb_resumption resumption = {0, progress.safe, progress.routed - progress.safe};
    if (rb_inlet_create(router, broker->conn, indexes[i], inlet_size, terms, resumption,
                        &arrivals[i]))
        return;
    rb_inlet_make_trunk(arrivals[i], indexes[i], elder);
    if (elder)
        rb_inlet_destroy(elder);
    rb_inlet_pause(arrivals[i], false);
}

/* The broker says that it has `ahead` more bytes of each trunk than it had confirmed. */
static void attach_broker(uint64_t ahead)
{
    for (size_t i = 0; i < USED_TRUNKS; i++) {
        struct rb_outlet *trunk = trunks[indexes[i]];
        start_arrival(i);
        peer_subscribe(broker, indexes[i], outlet_size);
        if (far)
            rb_outlet_attach(trunk, broker->conn, indexes[i], trunk->arrived + ahead);
    }
    if (far)
        rb_peer_set_state(far, RB_PEER_OPEN);
    peer_subscribe(broker, COURIER_STREAM, outlet_size);
    CHECK(!rb_courier_attach(courier, broker->conn, COURIER_STREAM));
}

static void reconnect(uint64_t ahead)
{
    if (far)
        rb_peer_set_state(far, RB_PEER_CUT_OFF);
    for (size_t i = 0; far && i < RB_TRUNKS; i++)
        rb_outlet_detach(trunks[i]);
    rb_courier_detach(courier);
    peer_reconnect(broker);
    has_resumed |= ahead > 0;
    attach_broker(ahead);
}

static void give_up(void)
{
    if (!far)
        return;
    rb_peer_set_requester(far, FAR_REQUESTER, false);
    rb_peer_destroy(far);
    for (size_t i = 0; i < RB_TRUNKS; i++) {
        rb_outlet_destroy(trunks[i]);
        trunks[i] = NULL;
    }
    far = NULL, far_member = far_subscriber = NULL;
}

static void toggle_far_member(bool blocks)
{
    struct rb_membership membership = {.group = 1, .key = 2, .name = "group"};
    if (far_member)
        rb_peer_remove_interest(far_member);
    far_member =
        far_member ? NULL : rb_peer_add_interest(far, text_of("g.*"), NULL, &membership, blocks);
}

static void start_broker(bool blocks, uint64_t max_payload)
{
    for (size_t i = 0; i < RB_TRUNKS; i++) {
        struct rb_outlet_terms terms = {i == RB_REPLY_TRUNK ? RB_REPLIES : RB_BLOCK,
                                        .resumes = true};
        CHECK(!rb_outlet_create(router, 100 + i, outlet_size, terms, &trunks[i]));
    }
    far = rb_peer_create(router, trunks, max_payload);
    attach_broker(0);
    rb_peer_add_interest(far, text_of("a.*"), NULL, NULL, false);
    rb_peer_add_interest(far, text_of("l"), NULL, NULL, blocks);
    far_subscriber = rb_peer_add_interest(far, text_of("p"), NULL, NULL, blocks);
    toggle_far_member(blocks);
    rb_peer_set_requester(far, FAR_REQUESTER, true);
}

/* ---- The client ---- */

static uint64_t id_of(int outlet)
{
    return outlet == REQUESTER ? 1 : 10 + outlet;
}

static void toggle_member(void)
{
    struct rb_membership membership = {.group = 1, .key = 1, .name = "group"};
    if (member)
        rb_outlet_remove_interest(member);
    member = member ? NULL : rb_outlet_join(outlets[MEMBER], membership, text_of("g.*"), NULL);
}

/* A member that has a pattern outside its group draws nothing from other brokers. */
static void toggle_mixed(void)
{
    if (mixed)
        rb_outlet_remove_interest(mixed);
    mixed = mixed ? NULL : rb_outlet_add_interest(outlets[MEMBER], text_of("g.a"), NULL);
}

static void destroy_inlet(struct rb_inlet **inlet)
{
    if (*inlet)
        rb_inlet_destroy(*inlet);
    *inlet = NULL;
}

/* It is on a stream of its own, and with the key 1 carries on from the first publisher. */
static void replace_publisher(uint64_t key)
{
    destroy_inlet(&inlets[PUBLISHED]);
    if (!rb_inlet_create(router, client->conn, ++last_stream, inlet_size,
                         (struct rb_terms){.resumes = true}, (struct rb_resumption){.key = key},
                         &inlets[PUBLISHED]))
        rb_inlet_pause(inlets[PUBLISHED], false);
}

static void start_client(enum rb_policy policy, bool resumes)
{
    enum rb_policy policies[OUTLETS] = {policy, policy, RB_REPLIES, RB_VAULT};
    uint64_t vault = resumes ? id_of(VAULT) : 0;
    for (int i = 0; i < OUTLETS; i++) {
        struct rb_outlet_terms terms = {policies[i], resumes, resumes, .vault = vault};
        peer_subscribe(client, i, outlet_size);
        CHECK(!rb_outlet_create(router, id_of(i), outlet_size, terms, &outlets[i]));
        CHECK(!rb_outlet_attach(outlets[i], client->conn, i, 0));
    }
    for (int i = 0; i < INLETS; i++) {
        struct rb_terms terms = {i == REPLIED, resumes, .vault = vault};
        CHECK(!rb_inlet_create(router, client->conn, i, inlet_size, terms,
                               (struct rb_resumption){.key = 1 + i}, &inlets[i]));
        rb_inlet_pause(inlets[i], false);
    }
    rb_outlet_add_interest(outlets[SUBSCRIBER], text_of("a.*"), NULL);
    toggle_member();
}

/* ---- The scene ---- */

static void start(struct peer peers[2], uint8_t variant)
{
    broker = &peers[0], client = &peers[1];
    inlet_size = variant & 1 ? 32768 : 256, outlet_size = variant & 2 ? 32768 : 256;
    last_stream = REPLIED, has_resumed = false;
    router = rb_router_create(MAX_PAYLOAD, 0);
    courier = rb_courier_create();
    keeper = (struct rb_keeper){.count = 1, .shards = {{.courier = courier}}};
    logged = rb_router_add_log(router, &keeper, text_of("l"));
    start_broker(!(variant & 4), variant & 32 ? 8 : MAX_PAYLOAD);
    start_client(variant & 8 ? RB_DROP : RB_BLOCK, !(variant & 16));
}

static void review_courier(void)
{
    struct rb_fifo keys = {0};
    if (rb_courier_stalled_for(courier))
        rb_courier_review(courier, &keys);
    rb_fifo_free(&keys);
}

static void act(uint8_t action, uint16_t amount)
{
    action %= ACTIONS;
    if (action == RECONNECT) {
        reconnect(amount);
    } else if (action == SET_STATE && far) {
        rb_peer_set_state(far, amount % (RB_PEER_PARTED + 1));
    } else if (action == RECALL && far) {
        rb_peer_read_stats(far);
        rb_peer_recall(far);
    } else if (action == GIVE_UP) {
        give_up();
    } else if (action == TOGGLE_FAR_MEMBER && far) {
        toggle_far_member(!(amount & 1));
    } else if (action == TOGGLE_MEMBER) {
        toggle_member();
    } else if (action == SET_BLOCKS && far) {
        rb_peer_set_blocks(far_subscriber, amount & 1);
    } else if (action == DESTROY_INLET) {
        destroy_inlet(amount & 2 ? &arrivals[amount / 4 % USED_TRUNKS] : &inlets[amount & 1]);
    } else if (action == EXPIRE_GROUPS) {
        free(rb_groups_expire(router, amount & 1).group);
    } else if (action == REVIEW_COURIER) {
        review_courier();
    } else if (action == REPLACE_PUBLISHER) {
        replace_publisher(1 + 2 * (amount & 1));
    } else if (action == TOGGLE_MIXED) {
        toggle_mixed();
    }
}

static void check_message(const struct rb_record *record)
{
    CHECK(record->kind <= RB_REQUEST && record->payload.size <= MAX_PAYLOAD);
    CHECK(!rb_topic_fault(record->topic, false) && rb_headers_are_valid(record->headers));
}

/* No note between brokers reaches a subscriber, and each side gets only sound records. */
static void check(void)
{
    /* A peer that shares a ring can change a record after it has been checked. */
    bool can_tell = client->transport.carries_data;
    struct rb_record record;
    struct rb_fifo *got = &client->received;
    for (; can_tell && rb_record_read(rb_fifo_front(got), rb_fifo_size(got), &record);
         rb_fifo_drop(got, record.size)) {
        if (record.kind == RB_GAP)
            continue;
        check_message(&record);
        CHECK(are_same(take_bytes(&record.topic, 2), text_of("a.")));
    }
    /* A broker that says where to resume may name the middle of a record. */
    for (got = &broker->received;
         can_tell && !has_resumed && rb_record_read(rb_fifo_front(got), rb_fifo_size(got), &record);
         rb_fifo_drop(got, record.size))
        if (record.kind != RB_FOR_GROUP)
            check_message(&record);
    for (size_t i = 0; far && i < RB_TRUNKS; i++)
        CHECK(trunks[i]->consumed <= trunks[i]->end && trunks[i]->arrived <= trunks[i]->end);
}

static void finish(void)
{
    give_up();
    for (size_t i = 0; i < RB_PUBLISHER_TRUNKS; i++)
        CHECK(!router->trunk_loads[i]);
    for (int i = 0; i < INLETS; i++) {
        CHECK(!inlets[i] || (!inlets[i]->passages && !inlets[i]->inquiry));
        destroy_inlet(&inlets[i]);
    }
    for (int i = 0; i < USED_TRUNKS; i++)
        destroy_inlet(&arrivals[i]);
    for (int i = 0; i < OUTLETS; i++) {
        rb_outlet_destroy(outlets[i]);
        outlets[i] = NULL;
    }
    rb_router_remove_log(router, logged);
    rb_courier_destroy(courier);
    CHECK(!router->in_large && !router->inlets_held);
    rb_router_destroy(router);
    router = NULL, member = mixed = NULL;
}

const struct scene trunks_scene = {.start = start, .act = act, .check = check, .finish = finish};
