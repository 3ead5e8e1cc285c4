#include "mq/audience.h"

#include "base/clock.h"

/* What makes one member of a group a better choice than another. */
enum rank {
    OVERFLOWS,
    WORTH_WAITING_FOR,
    HAS_ROOM,
};

static struct rb_reach start(struct rb_router *router)
{
    router->stamp++;
    rb_fifo_clear(&router->audience);
    rb_fifo_clear(&router->choices);
    return (struct rb_reach){.in_line = UINT64_MAX, .set_aside = UINT64_MAX};
}

static void seat(struct rb_reach *reach, struct rb_outlet *outlet, bool in_line, uint64_t size)
{
    struct rb_router *router = outlet->router;
    if (outlet->stamp == router->stamp)
        return;
    outlet->stamp = router->stamp;
    uint64_t room = rb_outlet_room(outlet);
    enum rb_way way = in_line                        ? RB_IN_LINE
                      : rb_outlet_fits(outlet, size) ? RB_SET_ASIDE
                                                     : RB_OVERFLOW;
    if (way == RB_IN_LINE && !room && rb_outlet_is_overdrawn(outlet))
        reach->awaited = outlet;
    if (way == RB_IN_LINE)
        reach->in_line = rb_min(reach->in_line, room);
    else if (way == RB_SET_ASIDE)
        reach->set_aside = rb_min(reach->set_aside, room);
    else
        reach->overflow = rb_max(reach->overflow, room);
    *RB_PUSH(&router->audience, struct rb_seat) = (struct rb_seat){outlet, way};
}

/* Among members of one rank, the one that was served longest ago is chosen. */
static void consider(struct rb_interest *member, uint64_t size)
{
    struct rb_outlet *outlet = member->outlet;
    struct rb_router *router = outlet->router;
    struct rb_group *group = member->group;
    int rank = rb_outlet_fits(outlet, size) ? HAS_ROOM
               : outlet->policy == RB_BLOCK ? WORTH_WAITING_FOR
                                            : OVERFLOWS;
    if (group->stamp != router->stamp) {
        group->stamp = router->stamp;
        *RB_PUSH(&router->choices, struct rb_group *) = group;
    } else if (rank < group->rank ||
               (rank == group->rank && member->served >= group->choice->served)) {
        return;
    }
    group->choice = member;
    group->rank = rank;
}

static void seat_groups(struct rb_router *router, struct rb_reach *reach, uint64_t size)
{
    struct rb_group **groups = RB_ITEMS(&router->choices, struct rb_group *);
    size_t count = RB_COUNT(&router->choices, struct rb_group *);
    for (size_t i = 0; i < count; i++)
        if (groups[i]->rank == WORTH_WAITING_FOR)
            reach->awaited = groups[i]->choice->outlet;
    for (size_t i = 0; i < count && !reach->awaited; i++) {
        groups[i]->choice->served = router->stamp;
        seat(reach, groups[i]->choice->outlet, false, size);
        reach->set_aside = 0; /* the next record is for the next member */
    }
}

static void invite(struct rb_reach *reach, struct rb_interest *interest, uint64_t size)
{
    struct rb_outlet *outlet = interest->outlet;
    if (interest->log)
        reach->log = interest->log;
    if (!outlet || !outlet->writer.subscription)
        return;
    if (interest->group)
        consider(interest, size);
    else
        seat(reach, outlet, outlet->policy == RB_BLOCK, size);
}

struct rb_reach rb_audience_of_matches(struct rb_router *router, uint64_t size)
{
    struct rb_reach reach = start(router);
    for (size_t i = 0; i < RB_COUNT(&router->matches, struct rb_list *); i++)
        RB_EACH (node, RB_ITEMS(&router->matches, struct rb_list *)[i])
            invite(&reach, RB_CONTAINER(node, struct rb_interest, in_trie), size);
    for (size_t i = 0; i < RB_COUNT(&router->passed, uint64_t); i++)
        invite(&reach, (void *)(uintptr_t)RB_ITEMS(&router->passed, uint64_t)[i], size);
    seat_groups(router, &reach, size);
    return reach;
}

struct rb_reach rb_audience_of_logs(struct rb_router *router)
{
    struct rb_reach reach = start(router);
    for (size_t i = 0; i < RB_COUNT(&router->matches, struct rb_list *) && !reach.log; i++)
        RB_EACH (node, RB_ITEMS(&router->matches, struct rb_list *)[i])
            if (!reach.log)
                reach.log = RB_CONTAINER(node, struct rb_interest, in_trie)->log;
    return reach;
}

struct rb_outlet *rb_find_requester(struct rb_router *router, uint64_t address,
                                    struct rb_bytes topic)
{
    struct rb_outlet *outlet = rb_map_get(&router->outlets, address);
    bool listens = outlet && outlet->policy == RB_REPLIES && outlet->writer.subscription;
    return listens && rb_permit_allows(outlet->permit, topic) ? outlet : NULL;
}

struct rb_reach rb_audience_of_reply(struct rb_router *router, uint64_t address,
                                     struct rb_bytes topic, uint64_t size)
{
    struct rb_reach reach = start(router);
    struct rb_outlet *outlet = rb_find_requester(router, address, topic);
    if (outlet)
        seat(&reach, outlet, false, size);
    return reach;
}
