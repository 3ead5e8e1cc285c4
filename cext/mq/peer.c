/* A peer's life, and what it wants. */
#include <stdlib.h>

#include "mq/audience.h"

#define MOST_COPIED (64 << 20)

uint64_t rb_peer_room_to_copy(const struct rb_peer *peer)
{
    uint64_t most = rb_max(MOST_COPIED, rb_largest_record(peer->max_payload));
    return peer->state == RB_PEER_PARTED ? 0 : most - rb_min(most, peer->copied);
}

void rb_peer_miss(struct rb_peer *peer, bool blocks, uint64_t messages)
{
    peer->missed[blocks] += messages;
    peer->router->stats.dropped += messages;
    rb_notice_post(&peer->notice);
}

struct rb_peer *rb_peer_create(struct rb_router *router, struct rb_outlet **trunks,
                               uint64_t max_payload)
{
    struct rb_peer *peer = rb_alloc(sizeof *peer);
    peer->router = router;
    peer->max_payload = max_payload;
    rb_lock();
    for (size_t i = 0; i < RB_TRUNKS; i++) {
        peer->trunks[i] = (struct rb_trunk){.peer = peer, .outlet = trunks[i]};
        trunks[i]->trunk = &peer->trunks[i];
    }
    rb_list_append(&router->peers, &peer->node);
    rb_unlock();
    return peer;
}

void rb_peer_set_max_payload(struct rb_peer *peer, uint64_t max_payload)
{
    rb_lock();
    peer->max_payload = max_payload;
    rb_unlock();
}

void rb_peer_set_state(struct rb_peer *peer, enum rb_peer_state state)
{
    rb_lock();
    peer->state = state;
    /* What they asked for may have been lost with the last connection. */
    struct rb_cohort *cohort;
    for (size_t cursor = 0; (cohort = rb_map_next(&peer->cohorts, &cursor));) {
        rb_cohort_set_appetite(cohort, 0);
        rb_cohort_invite(cohort);
    }
    rb_peer_hand_over(peer);
    rb_router_resume(peer->router);
    rb_leave(RB_OK);
}

static struct rb_interest *join(struct rb_peer *peer, struct rb_membership membership)
{
    struct rb_cohort *cohort = rb_cohort_create(peer->router, membership);
    cohort->peer = peer;
    cohort->allowance.capacity = peer->trunks[RB_PARCEL_TRUNK].outlet->size;
    /* So a parcel's pledge stands until the peer has the parcel, or its publisher a deposit. */
    cohort->resuming = 1;
    cohort->group->abroad++;
    rb_map_put(&peer->cohorts, cohort->key, cohort);
    rb_group_note_join(cohort->group);
    rb_cohort_invite(cohort);
    return &cohort->interest;
}

struct rb_interest *rb_peer_add_interest(struct rb_peer *peer, struct rb_bytes pattern,
                                         const struct rb_filter *filter,
                                         const struct rb_membership *membership, bool blocks)
{
    struct rb_router *router = peer->router;
    rb_lock();
    struct rb_interest *interest =
        membership ? join(peer, *membership) : rb_alloc(sizeof *interest);
    interest->peer = peer;
    interest->blocks = blocks;
    rb_interest_enter(router, &router->trie, interest, pattern, filter);
    rb_list_append(&peer->interests, &interest->in_outlet);
    rb_leave(RB_OK);
    return interest;
}

void rb_peer_set_blocks(struct rb_interest *interest, bool blocks)
{
    rb_lock();
    interest->blocks = blocks;
    rb_router_resume(interest->peer->router);
    rb_leave(RB_OK);
}

/* It stays, as one of this broker's, for what it has yet to hand over or to hear of. */
static void orphan(struct rb_cohort *cohort)
{
    if (rb_map_get(&cohort->peer->cohorts, cohort->key) == cohort)
        rb_map_remove(&cohort->peer->cohorts, cohort->key);
    rb_cohort_set_appetite(cohort, 0);
    rb_list_remove(&cohort->backlogged);
    cohort->peer = NULL;
    cohort->is_orphan = true;
    cohort->resuming = 0;
    cohort->group->abroad--;
    cohort->group->allowance.used += cohort->allowance.used;
    if (cohort->parcels.first)
        rb_cohort_note_deserted(cohort);
    rb_cohort_settle(cohort);
}

static void remove_interest(struct rb_interest *interest)
{
    struct rb_router *router = interest->peer->router;
    rb_interest_withdraw(router, &router->trie, interest);
    rb_list_remove(&interest->in_outlet);
    if (interest->cohort)
        orphan(interest->cohort);
    else
        free(interest);
    rb_router_resume(router);
}

void rb_peer_remove_interest(struct rb_interest *interest)
{
    rb_lock();
    remove_interest(interest);
    rb_leave(RB_OK);
}

void rb_peer_set_requester(struct rb_peer *peer, uint64_t address, bool is_there)
{
    struct rb_map *requesters = &peer->router->requesters;
    rb_lock();
    /* One that moves is at two peers for a while, and the later to say so is right. */
    struct rb_peer *known = rb_map_get(requesters, address);
    if (known && (is_there || known == peer))
        rb_map_remove(requesters, address);
    if (is_there)
        rb_map_put(requesters, address, peer);
    if (known)
        rb_router_resume(peer->router);
    rb_leave(RB_OK);
}

struct rb_peer_stats rb_peer_read_stats(struct rb_peer *peer)
{
    rb_lock();
    struct rb_peer_stats stats = {.missed = {peer->missed[0], peer->missed[1]}};
    stats.owes = peer->state == RB_PEER_OPEN && peer->outbound.first;
    for (size_t i = 0; i < RB_TRUNKS; i++) {
        const struct rb_outlet *outlet = peer->trunks[i].outlet;
        stats.owes |= outlet->consumed < outlet->end;
        rb_trunk_press(&peer->trunks[i]);
    }
    rb_leave(RB_OK);
    return stats;
}

static void forward_reply(struct rb_router *router, const struct rb_record *record,
                          struct rb_bytes bytes)
{
    rb_audience_of_reply(router, record, record->topic, true);
    for (size_t i = 0; i < RB_COUNT(&router->audience, struct rb_seat); i++) {
        struct rb_seat seat = RB_ITEMS(&router->audience, struct rb_seat)[i];
        if (seat.way == RB_SET_ASIDE)
            rb_outlet_set_aside(seat.outlet, bytes, NULL, NULL);
    }
}

/* Their requesters have moved by now, and discard any that they have had. */
static void forward_replies(struct rb_peer *peer)
{
    const struct rb_fifo *kept = &peer->trunks[RB_REPLY_TRUNK].outlet->kept;
    struct rb_record record;
    for (size_t i = 0; i < RB_COUNT(kept, struct rb_load); i++) {
        struct rb_range range = RB_ITEMS(kept, struct rb_load)[i].range;
        const uint8_t *next = rb_range_bytes(range), *end = next + range.size;
        for (; rb_record_read(next, (uint64_t)(end - next), &record); next += record.size)
            if (record.kind == RB_REPLY)
                forward_reply(peer->router, &record, (struct rb_bytes){next, record.size});
    }
}

void rb_peer_destroy(struct rb_peer *peer)
{
    rb_lock();
    rb_list_remove(&peer->node);
    forward_replies(peer);
    RB_EACH (node, &peer->interests)
        remove_interest(RB_CONTAINER(node, struct rb_interest, in_outlet));
    for (size_t i = 0; i < RB_TRUNKS; i++)
        rb_trunk_clear(&peer->trunks[i]);
    rb_router_resume(peer->router);
    rb_notice_unbind(&peer->notice);
    rb_map_free(&peer->cohorts);
    free(peer);
    rb_leave(RB_OK);
}
