/* The audience of a reply, which never holds its sender back. */
#include "mq/search.h"

struct rb_outlet *rb_find_requester(struct rb_router *router, uint64_t address,
                                    struct rb_bytes topic)
{
    struct rb_outlet *outlet = rb_map_get(&router->outlets, address);
    bool listens = outlet && outlet->terms.policy == RB_REPLIES && !outlet->over && !outlet->trunk;
    return listens && rb_permit_allows(outlet->terms.permit, topic) ? outlet : NULL;
}

static void seat_reply_trunk(struct search *search, struct rb_peer *peer)
{
    if (peer->state != RB_PEER_PARTED && !rb_is_too_large(search, peer))
        rb_seat_outlet(search, peer->trunks[RB_REPLY_TRUNK].outlet, false);
}

static void seat_requester_abroad(struct search *search, uint64_t address)
{
    struct rb_peer *peer = rb_map_get(&search->router->requesters, address);
    if (peer && peer->state == RB_PEER_PARTED)
        rb_wait_for_peer(search, &peer->trunks[RB_REPLY_TRUNK]); /* until the requester has moved */
    else if (peer)
        seat_reply_trunk(search, peer);
    else /* A first request can be quicker than the news of its requester. */
        RB_EACH (node, &search->router->peers)
            seat_reply_trunk(search, rb_peer_at(node));
}

struct rb_reach rb_audience_of_reply(struct rb_router *router, const struct rb_record *record,
                                     struct rb_bytes topic, bool may_cross)
{
    struct search search = start_search(router, record);
    struct rb_outlet *outlet = rb_find_requester(router, record->envelope.address, topic);
    if (outlet)
        rb_seat_outlet(&search, outlet, false);
    else if (router->peers.first && may_cross)
        seat_requester_abroad(&search, record->envelope.address);
    return search.reach;
}

static void seat_inbox(struct search *search, struct rb_interest *interest)
{
    struct rb_outlet *outlet = interest->outlet;
    if (!interest->is_inbox || interest->cohort)
        return;
    if (interest->peer && search->inlet) {
        rb_meet_peer(search, interest->peer, false);
    } else if (outlet && outlet->sink && !outlet->over) {
        bool fits = rb_outlet_fits_as(outlet, search->size, RB_REPLIES);
        add_seat(search, (struct rb_seat){outlet, .way = fits ? RB_AS_ANSWER : RB_OVERFLOW});
    }
}

struct rb_reach rb_audience_of_answer(struct rb_inlet *inlet, const struct rb_record *record)
{
    struct rb_router *router = inlet->router;
    struct search search = start_search(router, record);
    search.inlet = inlet->arrival.is_trunk ? NULL : inlet;
    for (size_t i = 0; i < RB_COUNT(&router->matches, struct rb_list *); i++)
        RB_EACH (node, RB_ITEMS(&router->matches, struct rb_list *)[i])
            seat_inbox(&search, RB_CONTAINER(node, struct rb_interest, in_trie));
    for (size_t i = 0; i < RB_COUNT(&router->peers_met, struct rb_peer *); i++)
        rb_seat_peer(&search, RB_ITEMS(&router->peers_met, struct rb_peer *)[i]);
    return search.reach;
}
