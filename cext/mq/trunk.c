/* What is on its way to a peer, and who waits for it to get there. */
#include <stdlib.h>

#include "mq/audience.h"

/* Records of one inlet, from its position `start` on, which end at the trunk's position `end`. */
struct passage {
    struct rb_node in_trunk;
    struct rb_node in_inlet; /* while a flush has to wait for it */
    struct rb_inlet *inlet;  /* NULL once that is gone */
    struct rb_inquiry *inquiry;
    uint64_t key, start, end;
    uint64_t pass;   /* the inlet's, in which it began */
    uint64_t copied; /* its bytes, if they hold nobody back */
    bool is_recalled;
};

static struct passage *passage_at(struct rb_node *node)
{
    return node ? RB_CONTAINER(node, struct passage, in_trunk) : NULL;
}

static size_t index_of(const struct rb_trunk *trunk)
{
    return (size_t)(trunk - trunk->peer->trunks);
}

/* ---- Sending ---- */

static void adopt(struct rb_inlet *inlet, const struct rb_list *passages, uint32_t trunk)
{
    RB_EACH (node, passages) {
        struct passage *passage = passage_at(node);
        if (passage->copied && !passage->inlet && passage->key == inlet->resumption.key &&
            (!inlet->passages || inlet->trunk == trunk)) {
            passage->inlet = inlet;
            inlet->passages++;
            inlet->trunk = trunk;
        }
    }
}

/* Copies from its publisher's last connection may still be on their way, and must stay ahead. */
static void succeed(struct rb_inlet *inlet)
{
    inlet->has_succeeded = true;
    RB_EACH (node, &inlet->router->peers) {
        const struct rb_peer *peer = rb_peer_at(node);
        for (uint32_t i = 0; peer->copied && inlet->resumption.key && i < RB_PUBLISHER_TRUNKS; i++)
            adopt(inlet, &peer->trunks[i].untaken, i);
    }
}

struct rb_trunk *rb_trunk_for(struct rb_peer *peer, struct rb_inlet *inlet)
{
    if (!inlet->has_succeeded)
        succeed(inlet);
    if (inlet->terms.is_urgent)
        return &peer->trunks[inlet->trunk = RB_URGENT_TRUNK];
    const uint64_t *loads = peer->router->trunk_loads;
    /* With nothing on its way, it can change trunks and not overtake itself. */
    for (uint32_t i = 0; !inlet->passages && loads[inlet->trunk] && i < peer->router->trunks; i++)
        if (loads[i] < loads[inlet->trunk])
            inlet->trunk = i;
    return &peer->trunks[inlet->trunk];
}

static bool is_for(const struct rb_trunk *trunk, struct rb_seat seat)
{
    return seat.way == RB_ABROAD && seat.cohort->peer == trunk->peer;
}

static bool has_named(const struct rb_trunk *trunk, const struct rb_seat *seats, size_t count)
{
    const uint64_t *named = RB_ITEMS(&trunk->groups, uint64_t);
    size_t matched = 0, all = RB_COUNT(&trunk->groups, uint64_t);
    for (size_t i = 0; i < count; i++)
        if (is_for(trunk, seats[i]) &&
            (matched == all || named[matched++] != seats[i].cohort->group->id))
            return false;
    return matched == all;
}

static void name_groups(struct rb_trunk *trunk, const struct rb_seat *seats, size_t count)
{
    struct rb_bytes nothing = {0};
    rb_fifo_clear(&trunk->groups);
    rb_stream_note(trunk->outlet, RB_FOR_GROUP, (struct rb_envelope){0}, nothing, 0);
    for (size_t i = 0; i < count; i++) {
        if (!is_for(trunk, seats[i]))
            continue;
        uint64_t id = *RB_PUSH(&trunk->groups, uint64_t) = seats[i].cohort->group->id;
        rb_stream_note(trunk->outlet, RB_FOR_GROUP, (struct rb_envelope){id, true}, nothing, 0);
    }
}

static void note_passage(struct rb_trunk *trunk, struct rb_consignment consignment, uint64_t copied)
{
    struct rb_inlet *inlet = consignment.inlet;
    struct passage *passage = passage_at(trunk->untaken.last);
    if (!passage || passage->inlet != inlet || passage->pass != inlet->passes || passage->inquiry ||
        consignment.inquiry || !passage->copied != !copied) {
        passage = rb_alloc(sizeof *passage);
        *passage = (struct passage){.inlet = inlet,
                                    .inquiry = consignment.inquiry,
                                    .key = inlet->resumption.key,
                                    .start = consignment.position,
                                    .pass = inlet->passes};
        rb_list_append(&trunk->untaken, &passage->in_trunk);
        if (!copied)
            rb_list_append(&inlet->untaken, &passage->in_inlet);
        if (passage->inquiry)
            passage->inquiry->unanswered++;
        inlet->passages++;
        inlet->router->trunk_loads[inlet->trunk]++;
    }
    passage->end = trunk->outlet->end;
    passage->copied += copied;
    trunk->peer->copied += copied;
}

void rb_trunk_carry(struct rb_trunk *trunk, struct rb_consignment consignment)
{
    struct rb_router *router = trunk->peer->router;
    struct rb_outlet *outlet = trunk->outlet;
    const struct rb_seat *seats = RB_ITEMS(&router->audience, struct rb_seat);
    size_t count = RB_COUNT(&router->audience, struct rb_seat);
    if (!has_named(trunk, seats, count))
        name_groups(trunk, seats, count);
    struct rb_load load = {consignment.range, .lent = true};
    rb_load_ref(&load);
    if (!trunk->peer->blocks)
        rb_load_move(&load, rb_stream_claim(outlet, load.range.size));
    rb_stream_append(outlet, load, false);
    note_passage(trunk, consignment, load.lent ? 0 : load.range.size);
    rb_traffic_add(&router->stats.crossed, consignment.traffic);
    /* If the peer dies, other members get these, and their publisher keeps them until then. */
    load.pledge = load.lent && consignment.inlet->terms.resumes ? load.range.hold : NULL;
    struct rb_origin origin = {.vault = consignment.inlet->terms.vault};
    for (size_t i = 0; i < count; i++)
        if (is_for(trunk, seats[i]))
            rb_member_owe(outlet, seats[i].cohort, load, consignment.traffic, origin);
    rb_hold_unref(load.range.hold);
}

/* ---- Hearing ---- */

/* With `is_refused`, the request that ends at `position` has found no responder. */
static void note_taken(struct rb_trunk *trunk, uint64_t position, bool is_refused)
{
    for (struct passage *passage;
         (passage = passage_at(trunk->untaken.first)) && passage->end <= position;) {
        rb_list_remove(&passage->in_trunk);
        rb_list_append(&trunk->uncredited, &passage->in_trunk);
        rb_list_remove(&passage->in_inlet);
        if (passage->inquiry)
            rb_inquiry_answer(passage->inquiry, !is_refused || passage->end != position);
        if (passage->inlet)
            rb_inlet_tell_taken(passage->inlet);
    }
}

static void note_credit(struct rb_trunk *trunk, uint64_t position)
{
    for (struct passage *passage;
         (passage = passage_at(trunk->uncredited.first)) && passage->end <= position;) {
        rb_list_remove(&passage->in_trunk);
        if (passage->inlet)
            passage->inlet->passages--;
        trunk->peer->router->trunk_loads[index_of(trunk)]--;
        trunk->peer->copied -= passage->copied;
        free(passage);
    }
}

static void take_in(struct rb_trunk *trunk, struct rb_want want)
{
    struct rb_cohort *cohort;
    if (index_of(trunk) != RB_PARCEL_TRUNK) {
        note_taken(trunk, want.received, true);
    } else if ((cohort = rb_map_get(&trunk->peer->cohorts, want.received))) {
        rb_cohort_set_appetite(cohort, want.body.appetite);
        cohort->draws = want.body.appetite;
    }
}

void rb_trunk_hear(struct rb_trunk *trunk)
{
    struct rb_outlet *outlet = trunk->outlet;
    struct rb_subscription *subscription = outlet->writer.subscription;
    if (subscription->want.more)
        take_in(trunk, subscription->want);
    note_taken(trunk, outlet->base + subscription->taken, false);
    note_credit(trunk, outlet->consumed);
    rb_member_settle_owed(outlet);
    /* The peer remembers only one question, and may just have answered an earlier one. */
    if (trunk->ask_to > outlet->consumed)
        rb_subscription_ask(subscription, trunk->ask_to - outlet->base);
    if (index_of(trunk) == RB_PARCEL_TRUNK)
        rb_peer_hand_over(trunk->peer);
}

void rb_trunk_press(struct rb_trunk *trunk)
{
    struct rb_outlet *outlet = trunk->outlet;
    trunk->ask_to = outlet->end;
    if (outlet->writer.subscription)
        rb_subscription_ask(outlet->writer.subscription, outlet->end - outlet->base);
}

uint64_t rb_trunks_taken(const struct rb_inlet *inlet)
{
    struct rb_node *first = inlet->untaken.first;
    return first ? RB_CONTAINER(first, struct passage, in_inlet)->start : UINT64_MAX;
}

/* ---- The end ---- */

static bool recall(const struct rb_list *passages)
{
    bool is_whole = true;
    RB_EACH (node, passages) {
        struct passage *passage = passage_at(node);
        struct rb_inlet *inlet = passage->inlet;
        if (passage->copied || passage->is_recalled)
            continue;
        /* Only a publisher that is there is sure to come back with them. */
        if (inlet && inlet->input)
            passage->is_recalled = inlet->is_recalled = true;
        else
            is_whole = false;
    }
    return is_whole;
}

bool rb_peer_recall(struct rb_peer *peer)
{
    bool is_whole = true;
    rb_lock();
    for (size_t i = 0; i < RB_PUBLISHER_TRUNKS; i++) {
        is_whole &= recall(&peer->trunks[i].untaken);
        is_whole &= recall(&peer->trunks[i].uncredited);
    }
    rb_unlock();
    return is_whole;
}

void rb_trunk_clear(struct rb_trunk *trunk)
{
    note_taken(trunk, UINT64_MAX, false);
    note_credit(trunk, UINT64_MAX);
    rb_fifo_free(&trunk->groups);
    rb_stream_detach(trunk->outlet, RB_END_PRODUCER_CLOSED);
    trunk->outlet->trunk = NULL;
}

static void forget(struct rb_list *passages, const struct rb_inlet *inlet)
{
    RB_EACH (node, passages) {
        struct passage *passage = passage_at(node);
        if (passage->inlet != inlet)
            continue;
        rb_list_remove(&passage->in_inlet);
        passage->inlet = NULL;
    }
}

void rb_trunks_forget(struct rb_inlet *inlet)
{
    if (!inlet->passages)
        return;
    RB_EACH (node, &inlet->router->peers) {
        struct rb_trunk *trunk = &rb_peer_at(node)->trunks[inlet->trunk];
        forget(&trunk->untaken, inlet);
        forget(&trunk->uncredited, inlet);
    }
}
