/* How a group's parcels change brokers: to where members are idle, and from where none is left.
 *
 * A cohort that has run dry asks every peer once. Its question stands until it is answered, by
 * parcels or by an invitation to ask again, so an idle cluster sends nothing. */
#include "mq/audience.h"

/* ---- Asking ---- */

void rb_cohort_ask_anew(struct rb_cohort *cohort)
{
    struct rb_group *group = cohort->group;
    if (!group->router->parcel_trunks.first)
        return;
    if (cohort->draws)
        rb_arrivals_ask(cohort, 0);
    cohort->draws = false;
    rb_list_append(&group->unasked, &cohort->unasked);
    rb_task_defer(&group->dealing);
}

void rb_member_reconsider(struct rb_outlet *outlet)
{
    bool is_mixed = outlet->joined &&
                    (outlet->memberships.count > 1 || outlet->interests.count > outlet->joined);
    if (is_mixed == outlet->is_mixed)
        return;
    outlet->is_mixed = is_mixed;
    if (!outlet->router->parcel_trunks.first)
        return;
    RB_EACH (node, &outlet->interests) {
        struct rb_cohort *cohort = RB_CONTAINER(node, struct rb_interest, in_outlet)->cohort;
        if (cohort)
            rb_cohort_ask_anew(cohort);
    }
}

/* A member with patterns outside the group may have had a parcel's messages through those, or a
 * later message that must not overtake them. So its cohort draws nothing from other brokers. */
static void ask(struct rb_cohort *cohort, uint64_t now)
{
    uint64_t appetite = 0;
    RB_EACH (node, &cohort->members) {
        const struct rb_outlet *member = rb_member_at(node)->outlet;
        if (member->is_mixed) {
            rb_list_remove(&cohort->unasked);
            return;
        }
        if (member->terms.resumes && member->writer.subscription && !member->over)
            appetite += rb_member_appetite(member, now);
    }
    if (appetite || !cohort->members.first)
        rb_list_remove(&cohort->unasked);
    if (appetite) {
        cohort->draws = true;
        rb_arrivals_ask(cohort, appetite);
    }
}

/* ---- Giving ---- */

void rb_cohort_set_appetite(struct rb_cohort *cohort, uint64_t messages)
{
    cohort->group->hungry += (size_t)(messages > 0) - (cohort->appetite > 0);
    cohort->appetite = messages;
    if (messages)
        rb_task_defer(&cohort->group->dealing);
}

/* A trunk's credit covers all before a position. So two brokers that each handed on what the other
 * still keeps could wait for each other's credit for ever. */
static bool is_kept_by_peer(const struct rb_parcel *parcel)
{
    return parcel->origin.is_handed && parcel->load.pledge;
}

/* Returns whether a peer wanted the first messages of its backlog. */
static bool give(struct rb_cohort *cohort)
{
    struct rb_parcel *parcel = rb_parcel_at(cohort->parcels.first);
    uint64_t at = 0, messages = 1;
    struct rb_cohort *taker = is_kept_by_peer(parcel) ? NULL : rb_hungry_cohort_for(parcel, &at);
    if (!taker)
        return false;
    while (messages < taker->appetite && rb_hungry_cohort_for(parcel, &at) == taker)
        messages++;
    rb_cohort_set_appetite(taker, taker->appetite - messages);
    taker->served = cohort->group->router->stamp;
    rb_parcel_move(rb_parcel_split(parcel, messages, UINT64_MAX), taker);
    return true;
}

static void announce(struct rb_peer *peer, const struct rb_cohort *cohort, bool is_restricted)
{
    struct rb_handed handed = {cohort->user, is_restricted};
    rb_stream_note(peer->trunks[RB_PARCEL_TRUNK].outlet, RB_HANDED,
                   (struct rb_envelope){cohort->group->id, cohort->peer ? cohort->key : 0},
                   (struct rb_bytes){(const uint8_t *)&handed, sizeof handed}, 0);
}

void rb_cohort_invite(struct rb_cohort *cohort)
{
    if (cohort->peer->state == RB_PEER_OPEN)
        announce(cohort->peer, cohort, false);
}

/* A parcel keeps its pledge or its deposit until the peer's credit says that it is safe there. */
static void hand_over(struct rb_peer *peer, struct rb_parcel *parcel)
{
    struct rb_outlet *outlet = peer->trunks[RB_PARCEL_TRUNK].outlet;
    rb_parcel_split(parcel, UINT64_MAX, UINT64_MAX);
    rb_parcel_copy_lent(parcel);
    /* The members that it was for have left, so it cannot wait here for a deposit. */
    if (is_kept_by_peer(parcel)) {
        rb_hold_unref(parcel->load.pledge);
        parcel->load.pledge = NULL;
    }
    announce(peer, parcel->cohort, parcel->origin.is_member);
    rb_stream_append(outlet, (struct rb_load){.range = parcel->load.range}, false);
    rb_traffic_add(&peer->router->stats.crossed, parcel->traffic);
    parcel->owed_until = outlet->end;
    rb_list_append(&outlet->hand.owed, &parcel->node);
}

void rb_peer_hand_over(struct rb_peer *peer)
{
    while (peer->outbound.first && peer->state == RB_PEER_OPEN &&
           rb_outlet_room(peer->trunks[RB_PARCEL_TRUNK].outlet)) {
        struct rb_cohort *cohort = RB_CONTAINER(peer->outbound.first, struct rb_cohort, backlogged);
        hand_over(peer, rb_parcel_at(cohort->parcels.first));
    }
}

void rb_cohort_bequeath(struct rb_cohort *cohort)
{
    RB_EACH (other, &cohort->group->router->peers) {
        if (rb_peer_at(other)->state != RB_PEER_OPEN)
            continue;
        RB_EACH (node, &cohort->parcels) {
            struct rb_parcel *parcel = rb_parcel_at(node);
            if (!parcel->vault && !parcel->origin.vault)
                hand_over(rb_peer_at(other), parcel);
        }
        return;
    }
}

void rb_group_share(struct rb_group *group)
{
    struct rb_router *router = group->router;
    for (struct rb_node *refused = NULL, *node;
         group->hungry && (node = refused ? refused->next : group->backlogged.first);)
        if (!give(RB_CONTAINER(node, struct rb_cohort, backlogged)))
            refused = node;
    RB_EACH (node, &router->peers)
        rb_peer_hand_over(rb_peer_at(node));
    RB_EACH (node, &group->unasked) {
        struct rb_cohort *cohort = RB_CONTAINER(node, struct rb_cohort, unasked);
        if (!cohort->parcels.first && !router->closing)
            ask(cohort, rb_now());
    }
}
