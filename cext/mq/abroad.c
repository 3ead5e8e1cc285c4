/* The seats of other brokers in a record's audience. */
#include "mq/search.h"

void rb_wait_for_peer(struct search *search, struct rb_trunk *trunk)
{
    search->reach.waits = search->reach.waits_for_peer = true;
    search->reach.holder = trunk->outlet->id;
}

bool rb_is_too_large(struct search *search, const struct rb_peer *peer)
{
    if (peer->max_payload >= search->router->max_payload)
        return false;
    search->reach.copied = 0; /* the next record may be the other way */
    return search->payload_size > peer->max_payload;
}

void rb_meet_peer(struct search *search, struct rb_peer *peer, bool blocks)
{
    struct rb_router *router = search->router;
    if (peer->stamp != router->stamp) {
        peer->stamp = router->stamp;
        peer->blocks = false;
        *RB_PUSH(&router->peers_met, struct rb_peer *) = peer;
    }
    peer->blocks |= blocks;
}

/* A trunk needs no room for what stays in the publisher's ring, since that ring bounds it. */
void rb_seat_peer(struct search *search, struct rb_peer *peer)
{
    struct rb_trunk *trunk = rb_trunk_for(peer, search->inlet);
    uint64_t room = peer->blocks ? UINT64_MAX : rb_peer_room_to_copy(peer);
    bool is_missed = rb_is_too_large(search, peer) || search->size > room;
    if (is_missed)
        search->reach.overflow = rb_max(search->reach.overflow, peer->blocks ? 0 : room);
    else if (peer->blocks && peer->state != RB_PEER_OPEN)
        rb_wait_for_peer(search, trunk);
    else
        search->reach.copied = rb_min(search->reach.copied, room);
    add_seat(search, (struct rb_seat){trunk->outlet, .way = is_missed ? RB_MISSED : RB_ACROSS});
}

enum rank rb_rank_abroad(struct search *search, const struct rb_cohort *cohort)
{
    if (cohort->peer->state != RB_PEER_OPEN)
        return UNREACHABLE;
    if (!search->inlet)
        return LAST_RESORT;
    struct rb_outlet *outlet = rb_trunk_for(cohort->peer, search->inlet)->outlet;
    if (rb_outlet_room(outlet))
        return HAS_ROOM;
    outlet->awaited = true;
    return cohort->interest.blocks ? WORTH_WAITING_FOR : OVERFLOWS;
}

void rb_seat_abroad(struct search *search, struct rb_cohort *cohort)
{
    struct rb_peer *peer = cohort->peer;
    bool blocks = cohort->interest.blocks;
    if (search->inlet && (blocks || search->size <= rb_peer_room_to_copy(peer))) {
        add_seat(search, (struct rb_seat){.cohort = cohort, .way = RB_ABROAD});
        rb_meet_peer(search, peer, blocks);
        return;
    }
    /* An open peer takes whatever is handed to it, so that must not become a way round its limits.
     */
    bool fits =
        !search->inlet || (peer->state != RB_PEER_OPEN && search->size <= rb_cohort_room(cohort));
    search->reach.copied = rb_min(search->reach.copied, SHARED_RUN);
    add_seat(search, (struct rb_seat){.cohort = cohort, .way = fits ? RB_IN_BACKLOG : RB_MISSED});
}

bool rb_audience_is_abroad(const struct rb_router *router, bool *blocks)
{
    *blocks = true;
    for (size_t i = 0; i < RB_COUNT(&router->audience, struct rb_seat); i++) {
        struct rb_seat seat = RB_ITEMS(&router->audience, struct rb_seat)[i];
        if (seat.way == RB_ACROSS)
            *blocks &= seat.outlet->trunk->peer->blocks;
        else if (seat.way != RB_ABROAD)
            return false;
    }
    return rb_fifo_size(&router->audience);
}
