#include "mq/search.h"

static void wait_for(struct search *search, struct rb_outlet *holder)
{
    search->reach.waits = true;
    search->reach.holder = holder ? holder->id : 0;
    if (holder)
        holder->awaited = true;
}

void rb_seat_outlet(struct search *search, struct rb_outlet *outlet, bool in_line)
{
    struct rb_reach *reach = &search->reach;
    if (outlet->stamp == search->router->stamp)
        return;
    outlet->stamp = outlet->met = search->router->stamp;
    uint64_t room = in_line                                  ? rb_outlet_room_in_line(outlet)
                    : outlet->terms.policy == RB_DROP_OLDEST ? rb_newest_run(outlet)
                                                             : rb_outlet_room_to_copy(outlet);
    enum rb_way way = in_line                                ? RB_IN_LINE
                      : rb_outlet_fits(outlet, search->size) ? RB_SET_ASIDE
                                                             : RB_OVERFLOW;
    if (way == RB_IN_LINE && !room && rb_outlet_is_overdrawn(outlet))
        wait_for(search, outlet);
    if (outlet->ration)
        reach->copied = 0; /* the next record may be one too many */
    if (way == RB_IN_LINE)
        reach->in_line = rb_min(reach->in_line, room);
    else if (way == RB_SET_ASIDE)
        reach->copied = rb_min(reach->copied, room);
    else
        reach->overflow = rb_max(reach->overflow, room);
    add_seat(search, (struct rb_seat){.outlet = outlet, .way = way});
}

/* The outlet itself, or its other one if the record is urgent. */
static struct rb_outlet *lane_of(const struct search *search, struct rb_outlet *outlet)
{
    uint64_t id = search->is_urgent ? outlet->terms.express : 0;
    struct rb_outlet *express = id ? rb_map_get(&search->router->outlets, id) : NULL;
    return express && !express->over ? express : outlet;
}

static void seat_subscriber(struct search *search, struct rb_outlet *outlet)
{
    if (!search->has_expired || outlet->terms.drops_expired) {
        rb_seat_outlet(search, lane_of(search, outlet), outlet->terms.policy == RB_BLOCK);
    } else if (outlet->stamp != search->router->stamp) {
        outlet->stamp = search->router->stamp;
        add_seat(search, (struct rb_seat){outlet, .way = RB_EXPIRED});
    }
}

static bool is_echo(const struct search *search, uint64_t deaf_to)
{
    return deaf_to && search->inlet && search->inlet->resumption.key == deaf_to;
}

/* ---- Groups ---- */

static enum rank rank_of_member(const struct rb_outlet *member, bool has_room)
{
    return has_room ? HAS_ROOM : member->terms.policy == RB_BLOCK ? WORTH_WAITING_FOR : OVERFLOWS;
}

/* Among members of one rank, the one that was served longest ago. With `size` 0, none has room. */
static struct rb_outlet *best_member(const struct rb_cohort *cohort, uint64_t size, enum rank *rank)
{
    struct rb_outlet *best = NULL;
    *rank = DESERTED;
    RB_EACH (node, &cohort->members) {
        struct rb_outlet *member = rb_member_at(node)->outlet;
        enum rank own = rank_of_member(member, size && rb_outlet_fits(member, size));
        if (member->over || own < *rank ||
            (own == *rank && member->hand.served >= best->hand.served))
            continue;
        best = member;
        *rank = own;
    }
    return best;
}

static enum rank rank_of_cohort(struct search *search, const struct rb_cohort *cohort)
{
    uint64_t size = search->size;
    enum rank rank;
    if (cohort->peer)
        return rb_rank_abroad(search, cohort);
    if (cohort->resuming && rb_cohort_fits(cohort, size))
        return HAS_ROOM;
    best_member(cohort, cohort->resuming ? 0 : size, &rank);
    return rank;
}

static bool is_better(struct search *search, const struct rb_cohort *one,
                      const struct rb_cohort *other)
{
    enum rank rank = rank_of_cohort(search, one), others = rank_of_cohort(search, other);
    if (rank != others)
        return rank > others;
    /* Only of those that are dealt to does the backlog tell how busy they are. */
    bool are_dealt_to = !one->peer && !other->peer && one->resuming && other->resuming;
    if (are_dealt_to && one->allowance.used != other->allowance.used)
        return one->allowance.used < other->allowance.used;
    return one->served < other->served;
}

static bool is_eligible(struct search *search, const struct rb_cohort *cohort)
{
    const struct rb_group *group = cohort->group;
    if ((search->only && group != search->only) || (search->user && *search->user != cohort->user))
        return false;
    if ((search->needs_appetite && !cohort->appetite) ||
        (search->needs_naming && group->named != search->router->stamp))
        return false;
    if (is_echo(search, cohort->deaf_to))
        return false;
    if (cohort->peer)
        return !rb_is_too_large(search, cohort->peer);
    /* A deserted cohort collects only to keep the messages behind its backlog in order. */
    return cohort->members.first || (!search->needs_members && cohort->parcels.first);
}

/* How many bytes one of two cohorts may get before the other has its turn. */
static uint64_t turn_of(const struct search *search, const struct rb_cohort *one,
                        const struct rb_cohort *other)
{
    if (!one->peer && !other->peer)
        return 0;
    if (!search->inlet)
        return HANDED_RUN;
    return one->draws && other->draws ? SHARED_RUN : 0;
}

static void consider(struct search *search, struct rb_cohort *cohort)
{
    struct rb_router *router = search->router;
    struct rb_group *group = cohort->group;
    if (!is_eligible(search, cohort)) {
        if (cohort->peer && search->inlet && rb_is_too_large(search, cohort->peer))
            rb_meet_peer(search, cohort->peer, cohort->interest.blocks); /* to miss it */
        return;
    }
    if (group->stamp != router->stamp) {
        group->stamp = router->stamp;
        group->choice = cohort;
        *RB_PUSH(&router->choices, struct rb_group *) = group;
        return;
    }
    search->reach.copied = rb_min(search->reach.copied, turn_of(search, cohort, group->choice));
    if (is_better(search, cohort, group->choice))
        group->choice = cohort;
}

/* Marks those who match the record both in a group and in some other way. */
static void find_overlaps(struct rb_router *router, struct rb_group **groups, size_t count)
{
    for (size_t i = 0; i < count; i++)
        RB_EACH (node, &groups[i]->choice->members) {
            struct rb_outlet *member = rb_member_at(node)->outlet;
            if (member->met == router->stamp)
                member->met_twice = router->stamp;
            member->met = router->stamp;
        }
}

static bool has_overlap(const struct rb_cohort *cohort)
{
    RB_EACH (node, &cohort->members)
        if (rb_member_at(node)->outlet->met_twice == cohort->group->router->stamp)
            return true;
    return false;
}

/* An urgent record goes past the backlog, to the idlest member. Fails if none has a lane for it. */
static bool seat_express(struct search *search, struct rb_cohort *cohort)
{
    struct rb_outlet *best = NULL, *its_lane = NULL;
    enum rank rank = DESERTED;
    RB_EACH (node, &cohort->members) {
        struct rb_outlet *member = rb_member_at(node)->outlet, *lane = lane_of(search, member);
        bool is_new = !lane->size && !lane->end; /* Its client attaches it once it has a record. */
        enum rank own = rank_of_member(member, is_new || rb_outlet_fits(lane, search->size));
        if (member->over || lane == member || own < rank ||
            (own == rank && !rb_member_is_needier(member, best)))
            continue;
        best = member, its_lane = lane, rank = own;
    }
    if (!best)
        return false;
    search->reach.copied = 0; /* the next record is for the next member */
    if (rank == WORTH_WAITING_FOR) {
        wait_for(search, its_lane);
        return true;
    }
    best->hand.served = search->router->stamp;
    rb_seat_outlet(search, its_lane, !its_lane->size);
    if (rank == HAS_ROOM && best->terms.policy != RB_DROP_OLDEST)
        add_seat(search, (struct rb_seat){its_lane, cohort, .way = RB_OWED});
    return true;
}

/* A record goes straight to a member if none can be dealt to, or if a later deal could bring it to
 * one of them twice. */
static void seat_cohort(struct search *search, struct rb_cohort *cohort, bool may_overlap)
{
    bool is_direct =
        cohort->members.first && (!cohort->resuming || (may_overlap && has_overlap(cohort)));
    cohort->served = search->router->stamp;
    if (cohort->peer) {
        rb_seat_abroad(search, cohort);
        return;
    }
    if (search->has_expired && cohort->members.first && !cohort->resuming) {
        add_seat(search, (struct rb_seat){.way = RB_EXPIRED});
        return;
    }
    if (search->is_urgent && seat_express(search, cohort))
        return;
    if (!is_direct && rb_cohort_fits(cohort, search->size)) {
        search->reach.copied = rb_min(search->reach.copied, rb_cohort_room(cohort));
        add_seat(search, (struct rb_seat){.cohort = cohort, .way = RB_IN_BACKLOG});
        return;
    }
    enum rank rank;
    struct rb_outlet *member = best_member(cohort, is_direct ? search->size : 0, &rank);
    search->reach.copied = 0; /* the next record is for the next member */
    if (!cohort->members.first && !cohort->blocks) {
        add_seat(search, (struct rb_seat){.way = RB_OVERFLOW});
        return;
    }
    if (rank == WORTH_WAITING_FOR || rank == DESERTED) {
        cohort->group->awaited = true;
        wait_for(search, member);
        return;
    }
    member->hand.served = search->router->stamp;
    if (is_direct)
        rb_seat_outlet(search, member, false);
    else if (member->terms.policy == RB_DROP_OLDEST && cohort->parcels.first)
        add_seat(search, (struct rb_seat){member, cohort, .way = RB_DISPLACING});
    else
        add_seat(search, (struct rb_seat){.outlet = member, .way = RB_OVERFLOW});
    if (rank == HAS_ROOM && member->terms.resumes && member->terms.policy != RB_DROP_OLDEST)
        add_seat(search, (struct rb_seat){member, cohort, .way = RB_OWED});
}

static void seat_groups(struct search *search)
{
    struct rb_router *router = search->router;
    struct rb_group **groups = RB_ITEMS(&router->choices, struct rb_group *);
    size_t count = RB_COUNT(&router->choices, struct rb_group *);
    bool may_overlap = count > 1 || rb_fifo_size(&router->audience);
    if (may_overlap)
        find_overlaps(router, groups, count);
    for (size_t i = 0; i < count && !search->reach.waits; i++)
        seat_cohort(search, groups[i]->choice, may_overlap);
}

/* ---- Everybody ---- */

static void invite(struct search *search, struct rb_interest *interest)
{
    struct rb_outlet *outlet = interest->outlet;
    if (interest->cohort)
        consider(search, interest->cohort);
    else if (search->only)
        return;
    else if (interest->keeper)
        search->reach.keeper = interest->keeper;
    else if (interest->peer && search->inlet)
        rb_meet_peer(search, interest->peer, interest->blocks);
    else if (outlet && !outlet->over && !is_echo(search, outlet->terms.deaf_to))
        seat_subscriber(search, outlet);
}

static void invite_matches(struct search *search)
{
    struct rb_router *router = search->router;
    for (size_t i = 0; i < RB_COUNT(&router->matches, struct rb_list *); i++)
        RB_EACH (node, RB_ITEMS(&router->matches, struct rb_list *)[i])
            invite(search, RB_CONTAINER(node, struct rb_interest, in_trie));
    for (size_t i = 0; i < RB_COUNT(&router->passed, uint64_t); i++)
        invite(search, (void *)(uintptr_t)RB_ITEMS(&router->passed, uint64_t)[i]);
}

/* The broker that it came from has chosen its groups, logs it, and sends it to the other peers. */
static struct rb_reach audience_of_arrival(struct search search, const struct rb_fifo *groups)
{
    struct rb_router *router = search.router;
    const uint64_t *ids = RB_ITEMS(groups, uint64_t);
    size_t count = RB_COUNT(groups, uint64_t);
    struct rb_group *group;
    search.needs_naming = true;
    for (size_t i = 0; i < count; i++)
        if ((group = rb_map_get(&router->groups, ids[i])))
            group->named = router->stamp;
    invite_matches(&search);
    if (rb_fifo_size(&router->choices))
        seat_groups(&search);
    for (size_t i = 0; i < count && !search.needs_members; i++)
        if (!(group = rb_map_get(&router->groups, ids[i])) || group->stamp != router->stamp)
            add_seat(&search, (struct rb_seat){.way = RB_ORPHANED, .group = ids[i]});
    search.reach.keeper = NULL;
    return search.reach;
}

struct rb_reach rb_audience_of_matches(struct rb_inlet *inlet, const struct rb_record *record)
{
    struct rb_router *router = inlet->router;
    struct search search = start_search(router, record);
    search.needs_members = record->kind == RB_REQUEST;
    if (inlet->arrival.is_trunk)
        return audience_of_arrival(search, &inlet->arrival.groups);
    search.inlet = inlet;
    invite_matches(&search);
    if (rb_fifo_size(&router->choices))
        seat_groups(&search);
    for (size_t i = 0; i < RB_COUNT(&router->peers_met, struct rb_peer *); i++)
        rb_seat_peer(&search, RB_ITEMS(&router->peers_met, struct rb_peer *)[i]);
    return search.reach;
}

/* It never waits: the peer had room for it, and has that room again only once it is safe here. */
struct rb_reach rb_audience_of_handed(struct rb_inlet *inlet, const struct rb_record *record)
{
    struct search search = start_search(inlet->router, record);
    struct rb_cohort *cohort = rb_map_get(&inlet->router->cohorts, inlet->arrival.cohort);
    bool is_there = cohort && cohort->members.first;
    add_seat(&search, (struct rb_seat){.cohort = cohort,
                                       .way = is_there ? RB_IN_BACKLOG : RB_ORPHANED,
                                       .group = inlet->arrival.group});
    search.reach.copied = HANDED_RUN;
    return search.reach;
}

struct rb_reach rb_audience_of_returned(struct rb_router *router, const struct rb_record *record,
                                        const uint64_t *user)
{
    struct search search = start_search(router, record);
    search.user = user;
    if ((search.only = rb_map_get(&router->groups, record->envelope.address)))
        invite_matches(&search);
    if (!rb_fifo_size(&router->choices))
        return search.reach;
    struct rb_cohort *cohort = search.only->choice;
    enum rank rank;
    /* A broker has accepted it once, perhaps for more members than are back, or will stay. */
    if (rb_memory_allows_one(router, cohort->group->allowance.used) ||
        rb_cohort_fits(cohort, record->size)) {
        add_seat(&search, (struct rb_seat){.cohort = cohort, .way = RB_IN_BACKLOG});
    } else {
        cohort->group->awaited = true;
        wait_for(&search, best_member(cohort, 0, &rank));
    }
    return search.reach;
}

/* Sets the router's `matches` and `passed`, for a group or an outlet. A publisher that shares its
 * ring can spoil a record. */
static bool match_again(const struct rb_group *group, const struct rb_outlet *outlet,
                        struct rb_range range, uint64_t at, struct rb_record *record)
{
    struct rb_router *router = group ? group->router : outlet->router;
    if (!rb_record_read(rb_range_bytes(range) + at, range.size - at, record) ||
        rb_topic_fault(record->topic, false) || !rb_headers_are_valid(record->headers))
        return false;
    rb_trie_match(&router->trie, record->topic, &router->matches);
    rb_filter_sets_find(router, &router->matches, &router->matched_filter_sets);
    rb_filter_sets_match_now(router, &router->matched_filter_sets, record, group, outlet,
                             &router->passed);
    return true;
}

static struct rb_cohort *heir_of(const struct rb_parcel *parcel, uint64_t *at, bool needs_appetite)
{
    struct rb_group *group = parcel->cohort->group;
    struct rb_range range = parcel->load.range;
    struct rb_record record;
    if (!match_again(group, NULL, range, *at, &record))
        return NULL;
    *at += record.size;
    struct search search = start_search(group->router, &record);
    search.needs_members = true;
    search.needs_appetite = needs_appetite;
    search.only = group;
    search.user = parcel->origin.is_member ? &parcel->cohort->user : NULL;
    invite_matches(&search);
    return rb_fifo_size(&group->router->choices) ? group->choice : NULL;
}

struct rb_cohort *rb_cohort_for_parcel(const struct rb_parcel *parcel)
{
    return heir_of(parcel, &(uint64_t){0}, false);
}

struct rb_cohort *rb_hungry_cohort_for(const struct rb_parcel *parcel, uint64_t *at)
{
    return heir_of(parcel, at, true);
}

bool rb_outlet_wants_any(struct rb_outlet *outlet, struct rb_range records)
{
    struct rb_router *router = outlet->router;
    struct rb_record record;
    for (uint64_t at = 0; outlet->interests.first && !outlet->over; at += record.size) {
        if (!match_again(NULL, outlet, records, at, &record))
            break;
        struct search search = start_search(router, &record);
        search.is_urgent = false;
        invite_matches(&search);
        if (outlet->stamp == router->stamp)
            return true;
    }
    return false;
}

struct rb_reach rb_audience_of_logs(struct rb_router *router)
{
    struct rb_reach reach = start_search(router, &(struct rb_record){0}).reach;
    for (size_t i = 0; i < RB_COUNT(&router->matches, struct rb_list *) && !reach.keeper; i++)
        RB_EACH (node, RB_ITEMS(&router->matches, struct rb_list *)[i])
            if (!reach.keeper)
                reach.keeper = RB_CONTAINER(node, struct rb_interest, in_trie)->keeper;
    return reach;
}

struct rb_keeper *rb_router_find_keeper(struct rb_router *router, struct rb_bytes topic)
{
    rb_trie_match(&router->trie, topic, &router->matches);
    return rb_audience_of_logs(router).keeper;
}
