/* Where each parcel is: in its cohort's backlog, or in the hand of the member that was dealt it. */
#include <stdlib.h>

#include "mq/peer.h"

/* A parcel's pledge ends only when all of it has been received. */
#define MOST_MERGED (128 << 10)
/* A member that has said nothing for this long may be slower now than it was. */
#define APPETITE_LASTS (100 * RB_MILLISECOND)

/* ---- Backlogs ---- */

static uint64_t first_stamp(struct rb_node *backlogged)
{
    struct rb_cohort *cohort = RB_CONTAINER(backlogged, struct rb_cohort, backlogged);
    return rb_parcel_at(cohort->parcels.first)->load.stamp;
}

void rb_cohort_take_turn(struct rb_cohort *cohort)
{
    struct rb_list *list = &cohort->group->backlogged;
    rb_list_remove(&cohort->backlogged);
    if (cohort->parcels.first && cohort->peer)
        rb_list_append(&cohort->peer->outbound, &cohort->backlogged);
    if (!cohort->parcels.first || !cohort->members.first)
        return;
    uint64_t stamp = first_stamp(&cohort->backlogged);
    struct rb_node *before = list->first && stamp < first_stamp(list->first) ? NULL : list->last;
    while (before && first_stamp(before) > stamp)
        before = before->previous;
    rb_list_insert_after(list, before, &cohort->backlogged);
}

static void charge(struct rb_cohort *cohort, uint64_t size)
{
    cohort->allowance.used += size;
    cohort->group->allowance.used += cohort->peer ? 0 : size;
}

static void refund(struct rb_cohort *cohort, uint64_t size)
{
    struct rb_group *group = cohort->group;
    rb_idler_stir(group->router, &group->idler);
    cohort->allowance.used -= size;
    group->allowance.used -= cohort->peer ? 0 : size;
    if (group->awaited)
        rb_router_resume(group->router);
    group->awaited = false;
}

static void insert(struct rb_parcel *parcel, struct rb_node *after)
{
    struct rb_cohort *cohort = parcel->cohort;
    rb_list_insert_after(&cohort->parcels, after, &parcel->node);
    if (!after)
        rb_cohort_take_turn(cohort);
    rb_task_defer(&cohort->group->dealing);
}

void rb_parcel_move(struct rb_parcel *parcel, struct rb_cohort *cohort)
{
    if (cohort != parcel->cohort) {
        refund(parcel->cohort, parcel->load.range.size);
        charge(parcel->cohort = cohort, parcel->load.range.size);
        parcel->load.stamp = cohort->group->router->stamp;
    }
    insert(parcel, cohort->parcels.last);
}

struct rb_range rb_cohort_claim(struct rb_cohort *cohort, uint64_t size)
{
    uint64_t buffer_size = cohort->allowance.capacity / rb_max(cohort->members.count, 1);
    rb_idler_stir(cohort->group->router, &cohort->group->idler);
    return rb_shelf_claim(&cohort->group->shelf, cohort->group->router->memory, size, buffer_size);
}

static bool continues(const struct rb_parcel *last, struct rb_load load, struct rb_origin origin)
{
    struct rb_range range = last->load.range;
    const struct rb_hold *pledge = last->load.pledge;
    return range.hold == load.range.hold && range.start + range.size == load.range.start &&
           range.size + load.range.size <= MOST_MERGED && last->origin.vault == origin.vault &&
           last->origin.is_member == origin.is_member &&
           last->origin.is_handed == origin.is_handed && !last->vault &&
           (pledge ? load.pledge && load.pledge->ring == pledge->ring : !load.pledge) &&
           last->load.stamp > last->cohort->group->router->barrier;
}

void rb_cohort_add(struct rb_cohort *cohort, struct rb_load load, struct rb_traffic traffic,
                   struct rb_origin origin)
{
    struct rb_router *router = cohort->group->router;
    struct rb_node *last = cohort->parcels.last;
    charge(cohort, load.range.size);
    /* One that a record for another cohort has followed could not be dealt in its turn. */
    if (last && cohort->group->last_added == cohort &&
        continues(rb_parcel_at(last), load, origin)) {
        rb_parcel_at(last)->load.range.size += load.range.size;
        rb_traffic_add(&rb_parcel_at(last)->traffic, traffic);
        return;
    }
    cohort->group->last_added = cohort;
    struct rb_parcel *parcel = rb_alloc(sizeof *parcel);
    load.stamp = router->stamp;
    *parcel = (struct rb_parcel){
        .cohort = cohort, .load = load, .traffic = traffic, .made_at = rb_now(), .origin = origin};
    rb_load_ref(&load);
    if (load.pledge || !rb_cohort_keeps_newest(cohort))
        rb_list_append(&router->undeposited, &parcel->in_vault);
    if (!load.pledge && parcel->in_vault.list)
        rb_router_review_soon(router);
    insert(parcel, last);
}

/* At least one message. A publisher that shares its ring could have spoilt the copy. */
static uint64_t measure(const struct rb_parcel *parcel, uint64_t messages, uint64_t most_bytes,
                        struct rb_traffic *traffic)
{
    struct rb_range range = parcel->load.range;
    if (messages >= parcel->traffic.messages && most_bytes >= range.size)
        return range.size;
    const uint8_t *bytes = rb_range_bytes(range);
    struct rb_record record;
    uint64_t size = 0;
    while (traffic->messages < rb_min(messages, parcel->traffic.messages)) {
        if (!rb_record_read(bytes + size, range.size - size, &record))
            return range.size;
        if (size && size + record.size > most_bytes)
            break;
        size += record.size;
        rb_traffic_add(traffic, (struct rb_traffic){1, record.payload.size});
    }
    return traffic->messages < parcel->traffic.messages ? size : range.size;
}

struct rb_parcel *rb_parcel_split(struct rb_parcel *parcel, uint64_t messages, uint64_t most_bytes)
{
    struct rb_traffic traffic = {0};
    uint64_t size = measure(parcel, messages, most_bytes, &traffic);
    if (size == parcel->load.range.size) {
        bool was_waiting = parcel->node.list == &parcel->cohort->parcels;
        rb_list_remove(&parcel->node);
        if (was_waiting)
            rb_cohort_take_turn(parcel->cohort);
        return parcel;
    }
    struct rb_parcel *front = rb_alloc(sizeof *front);
    *front = *parcel;
    front->node = front->in_vault = (struct rb_node){0};
    front->load.range.size = size;
    front->traffic = traffic;
    rb_load_ref(&front->load);
    if (parcel->in_vault.list)
        rb_list_insert_after(parcel->in_vault.list, parcel->in_vault.previous, &front->in_vault);
    parcel->load.range.start += size;
    parcel->load.range.size -= size;
    parcel->offset += size;
    parcel->traffic.messages -= traffic.messages;
    parcel->traffic.bytes -= rb_min(traffic.bytes, parcel->traffic.bytes);
    return front;
}

void rb_parcel_copy_lent(struct rb_parcel *parcel)
{
    if (parcel->load.lent)
        rb_load_move(&parcel->load, rb_cohort_claim(parcel->cohort, parcel->load.range.size));
}

void rb_parcel_free(struct rb_parcel *parcel)
{
    rb_deposit_withdraw(parcel);
    refund(parcel->cohort, parcel->load.range.size);
    rb_load_drop(&parcel->load);
    free(parcel);
}

/* ---- Dealing ---- */

/* Whether what it is dealt is its own from then on. */
static bool keeps(const struct rb_outlet *member)
{
    return !member->terms.resumes || member->hand.want.flags & RB_WANT_TO_KEEP;
}

static uint64_t in_hand(const struct rb_outlet *member)
{
    return member->hand.dealt - member->hand.received;
}

static uint64_t room_to_deal(const struct rb_outlet *member)
{
    return member->size - rb_min(member->size, member->end - member->consumed);
}

uint64_t rb_member_appetite(const struct rb_outlet *member, uint64_t now)
{
    const struct rb_hand *hand = &member->hand;
    bool stands = hand->want.flags & RB_WANT_LASTING || now - hand->wanted_at < APPETITE_LASTS;
    uint64_t appetite = stands ? rb_max(hand->want.body.appetite, 1) : 1;
    return room_to_deal(member) ? appetite - rb_min(appetite, in_hand(member)) : 0;
}

/* How many messages the member can be dealt now. */
static uint64_t hunger(const struct rb_outlet *member, uint64_t now)
{
    if (member->over || (!member->writer.subscription && !keeps(member)))
        return 0;
    if (keeps(member))
        return member->terms.resumes || room_to_deal(member) ? UINT64_MAX : 0;
    return rb_member_appetite(member, now);
}

/* An idle member first, then one with an empty hand, then the one that was served longest ago. */
bool rb_member_is_needier(const struct rb_outlet *one, const struct rb_outlet *other)
{
    int need = (one->hand.want.flags & RB_WANT_IDLE) + !in_hand(one);
    int others_need = (other->hand.want.flags & RB_WANT_IDLE) + !in_hand(other);
    return need == others_need ? one->hand.served < other->hand.served : need > others_need;
}

static struct rb_outlet *neediest(const struct rb_cohort *cohort, uint64_t now)
{
    struct rb_outlet *best = NULL;
    RB_EACH (node, &cohort->members) {
        struct rb_outlet *member = rb_member_at(node)->outlet;
        if (hunger(member, now) && (!best || rb_member_is_needier(member, best)))
            best = member;
    }
    return best;
}

static void deal(struct rb_cohort *cohort, struct rb_outlet *member, uint64_t now)
{
    struct rb_router *router = member->router;
    struct rb_hand *hand = &member->hand;
    struct rb_parcel *parcel = rb_parcel_at(cohort->parcels.first);
    uint64_t share = rb_max(parcel->traffic.messages / cohort->members.count, 1);
    if (member->ration)
        share = rb_min(share, member->ration - member->traffic.messages);
    rb_outlet_release_deferred(member);
    rb_outlet_tell_drops(member);
    parcel =
        rb_parcel_split(parcel, keeps(member) ? share : hunger(member, now),
                        hand->want.flags & RB_WANT_TO_KEEP ? UINT64_MAX : room_to_deal(member));
    if (member->terms.resumes) {
        uint64_t token = (uint64_t)hand->want.body.round << 32 | parcel->traffic.messages;
        rb_stream_note(member, RB_DEALT, (struct rb_envelope){cohort->group->id, token},
                       (struct rb_bytes){0}, 0);
    }
    if (keeps(member))
        rb_parcel_copy_lent(parcel);
    /* With a pledge, a lent range is copied if the member is slow to confirm it. */
    struct rb_load load = parcel->load;
    load.pledge = keeps(member) || load.lent ? load.pledge : NULL;
    rb_stream_append(member, load, false);
    bool is_its_own = keeps(member) && !member->over;
    rb_outlet_count(member, parcel->traffic);
    rb_traffic_add(&router->stats.out, parcel->traffic);
    hand->served = ++router->stamp;
    hand->want.flags &= (uint8_t)~RB_WANT_IDLE;
    if (is_its_own) {
        rb_parcel_free(parcel);
        return;
    }
    hand->dealt += parcel->traffic.messages;
    rb_list_append(&hand->parcels, &parcel->node);
}

void rb_group_deal(struct rb_task *dealing)
{
    struct rb_group *group = RB_CONTAINER(dealing, struct rb_group, dealing);
    uint64_t now = rb_now();
    /* No member of the cohorts up to `sated` wants more, and dealing cannot change that. */
    for (struct rb_node *sated = NULL, *node;
         (node = sated ? sated->next : group->backlogged.first);) {
        struct rb_cohort *cohort = RB_CONTAINER(node, struct rb_cohort, backlogged);
        struct rb_outlet *member = neediest(cohort, now);
        if (member)
            deal(cohort, member, now);
        else if (cohort->members.count == group->members)
            break;
        else
            sated = node;
    }
    if (group->abroad || group->unasked.first)
        rb_group_share(group);
    RB_EACH (node, &group->router->deferring)
        rb_outlet_release_deferred(RB_CONTAINER(node, struct rb_outlet, deferring));
    if (group->awaited && !group->backlogged.first) {
        group->awaited = false;
        rb_router_resume(group->router);
    }
}

/* ---- Hands ---- */

/* Frees what the member has received. Unless `exactly`, a parcel may stay until all of it is. */
static void settle(struct rb_hand *hand, bool exactly)
{
    while (hand->settled < hand->received) {
        struct rb_parcel *parcel = rb_parcel_at(hand->parcels.first);
        struct rb_cohort *cohort = parcel->cohort;
        uint64_t messages = hand->received - hand->settled;
        if (messages < parcel->traffic.messages && !exactly && !parcel->vault)
            return;
        parcel = rb_parcel_split(parcel, messages, UINT64_MAX);
        hand->settled += parcel->traffic.messages;
        rb_parcel_free(parcel);
        rb_cohort_settle(cohort);
    }
}

/* From the last to the first, each ahead of all that was routed with it or later. */
static void put_back(struct rb_list *parcels)
{
    while (parcels->last) {
        struct rb_parcel *parcel = rb_parcel_at(parcels->last);
        struct rb_cohort *cohort = parcel->cohort;
        struct rb_node *after = NULL;
        rb_list_remove(&parcel->node);
        RB_EACH (node, &cohort->parcels) {
            if (rb_parcel_at(node)->load.stamp >= parcel->load.stamp)
                break;
            after = node;
        }
        insert(parcel, after);
        if (!parcel->in_vault.list) {
            rb_list_append(&cohort->group->router->undeposited, &parcel->in_vault);
            rb_router_review_soon(cohort->group->router);
        }
        if (!cohort->members.first && !cohort->peer)
            rb_cohort_note_deserted(cohort);
    }
}

void rb_hand_take_back(struct rb_outlet *outlet)
{
    struct rb_hand *hand = &outlet->hand;
    settle(hand, true);
    hand->dealt = hand->settled = hand->received;
    put_back(&hand->parcels);
    if (outlet->over)
        put_back(&hand->owed);
}

void rb_member_owe(struct rb_outlet *member, struct rb_cohort *cohort, struct rb_load load,
                   struct rb_traffic traffic, struct rb_origin origin)
{
    if (keeps(member))
        return;
    load.stamp = member->router->stamp;
    struct rb_parcel *parcel = rb_alloc(sizeof *parcel);
    *parcel = (struct rb_parcel){
        .cohort = cohort,
        .load = load,
        .traffic = traffic,
        .origin = origin,
        .owed_until = member->end + member->deferred_size,
    };
    rb_load_ref(&parcel->load);
    charge(cohort, load.range.size);
    rb_list_append(&member->hand.owed, &parcel->node);
}

void rb_member_settle_owed(struct rb_outlet *member)
{
    RB_EACH (node, &member->hand.owed) {
        struct rb_parcel *parcel = rb_parcel_at(node);
        struct rb_cohort *cohort = parcel->cohort;
        if (parcel->owed_until > member->consumed && !keeps(member))
            break;
        rb_list_remove(node);
        rb_parcel_free(parcel);
        rb_cohort_settle(cohort);
    }
}

static void take_in(struct rb_outlet *outlet, struct rb_want want)
{
    struct rb_hand *hand = &outlet->hand;
    bool gives_back = want.body.round != hand->want.body.round;
    want.flags |= hand->want.flags & RB_WANT_TO_KEEP;
    if (!outlet->router->closing)
        want.flags &= (uint8_t)~RB_WANT_TO_KEEP;
    hand->received = rb_min(rb_max(want.received, hand->received), hand->dealt);
    hand->want = want;
    hand->wanted_at = rb_now();
    if (gives_back)
        rb_hand_take_back(outlet);
    if (in_hand(outlet))
        hand->want.flags &= (uint8_t)~RB_WANT_IDLE;
    if (keeps(outlet))
        hand->received = hand->dealt;
    settle(hand, false);
}

void rb_member_hear(struct rb_outlet *outlet)
{
    const struct rb_subscription *subscription = outlet->writer.subscription;
    if (outlet->terms.resumes && subscription->want.serial != outlet->hand.want.serial)
        take_in(outlet, subscription->want);
    rb_member_settle_owed(outlet);
    const struct rb_map *memberships = &outlet->memberships;
    for (size_t i = 0; memberships->count && i < memberships->capacity; i++) {
        if (!memberships->slots[i].value)
            continue;
        struct rb_group *group = rb_map_get(&outlet->router->groups, memberships->slots[i].key);
        if (group->backlogged.first || group->awaited || group->unasked.first)
            rb_task_defer(&group->dealing);
    }
}
