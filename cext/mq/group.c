/* Who is in which cohort of which group, and what becomes of a backlog that has no members. */
#include <stdlib.h>

#include "mq/audience.h"

/* ---- Room ---- */

static uint64_t room_in(struct rb_allowance allowance)
{
    return allowance.capacity - rb_min(allowance.capacity, allowance.used);
}

static uint64_t held_for(const struct rb_cohort *cohort)
{
    return rb_max(cohort->allowance.used, cohort->group->allowance.used);
}

uint64_t rb_cohort_room(const struct rb_cohort *cohort)
{
    if (cohort->group->router->closing)
        return UINT64_MAX;
    uint64_t room = rb_min(room_in(cohort->allowance),
                           rb_memory_room_to_copy(cohort->group->router, held_for(cohort)));
    /* A member's buffer counts once, however many patterns it has. */
    return cohort->members.first ? rb_min(room, room_in(cohort->group->allowance)) : room;
}

bool rb_cohort_fits(const struct rb_cohort *cohort, uint64_t size)
{
    struct rb_allowance own = cohort->allowance, all = cohort->group->allowance;
    if (size <= rb_cohort_room(cohort))
        return true;
    if (!rb_memory_allows_one(cohort->group->router, held_for(cohort)))
        return false;
    if (size <= rb_min(room_in(own), cohort->members.first ? room_in(all) : UINT64_MAX))
        return true;
    if (cohort->members.first && own.used < own.capacity / 2 && all.used < all.capacity / 2)
        return true;
    /* A large record in the hand of one member must not leave the others idle. */
    if (cohort->parcels.first)
        return false;
    RB_EACH (node, &cohort->members) {
        const struct rb_outlet *member = rb_member_at(node)->outlet;
        if (member->writer.subscription && !member->hand.parcels.first &&
            rb_outlet_keeps_up(member))
            return true;
    }
    return false;
}

static bool is_in(const struct rb_outlet *outlet, const struct rb_cohort *cohort)
{
    RB_EACH (node, &cohort->members)
        if (rb_member_at(node)->outlet == outlet)
            return true;
    return false;
}

bool rb_member_has_backlog(const struct rb_outlet *outlet, uint64_t stamp)
{
    const struct rb_map *memberships = &outlet->memberships;
    for (size_t i = 0; memberships->count && i < memberships->capacity; i++) {
        if (!memberships->slots[i].value)
            continue;
        const struct rb_group *group =
            rb_map_get(&outlet->router->groups, memberships->slots[i].key);
        RB_EACH (node, &group->backlogged) {
            const struct rb_cohort *cohort = RB_CONTAINER(node, struct rb_cohort, backlogged);
            if (rb_parcel_at(cohort->parcels.first)->load.stamp >= stamp)
                break;
            if (is_in(outlet, cohort))
                return true;
        }
    }
    return false;
}

/* ---- Cohorts without members ---- */

void rb_cohort_settle(struct rb_cohort *cohort)
{
    struct rb_group *group = cohort->group;
    struct rb_router *router = group->router;
    if (cohort->members.first || cohort->peer || cohort->allowance.used)
        return;
    if (!cohort->is_orphan)
        rb_interest_withdraw(router, &router->trie, &cohort->interest);
    if (rb_map_get(&router->cohorts, cohort->key) == cohort)
        rb_map_remove(&router->cohorts, cohort->key);
    rb_list_remove(&cohort->unasked);
    rb_list_remove(&cohort->in_group);
    rb_list_remove(&cohort->deserted);
    free(cohort);
    rb_router_resume(router);
    if (group->cohorts.first)
        return;
    rb_map_remove(&router->groups, group->id);
    rb_task_cancel(&group->dealing);
    rb_shelf_free(&group->shelf);
    rb_list_remove(&group->idler.node);
    free(group->name);
    free(group);
}

/* Gives each message of a deserted cohort to another of its group that matches, if there is one. */
static void rehome(struct rb_cohort *cohort)
{
    struct rb_group *group = cohort->group;
    if (!group->members && !group->abroad)
        return;
    struct rb_fifo staying = {0};
    while (cohort->parcels.first) {
        struct rb_parcel *parcel =
            rb_parcel_split(rb_parcel_at(cohort->parcels.first), 1, UINT64_MAX);
        struct rb_cohort *heir = rb_cohort_for_parcel(parcel);
        if (heir)
            rb_parcel_move(parcel, heir);
        else
            *RB_PUSH(&staying, struct rb_parcel *) = parcel;
    }
    for (size_t i = 0; i < RB_COUNT(&staying, struct rb_parcel *); i++)
        rb_parcel_move(RB_ITEMS(&staying, struct rb_parcel *)[i], cohort);
    rb_fifo_free(&staying);
}

static struct rb_expiry expire(struct rb_cohort *cohort)
{
    struct rb_expiry expiry = {0};
    rehome(cohort);
    while (cohort->parcels.first) {
        struct rb_parcel *parcel = rb_parcel_at(cohort->parcels.first);
        expiry.messages += parcel->traffic.messages;
        rb_parcel_free(rb_parcel_split(parcel, UINT64_MAX, UINT64_MAX));
    }
    expiry.group = expiry.messages && *cohort->group->name ? rb_strdup(cohort->group->name) : NULL;
    cohort->group->router->stats.dropped += expiry.messages;
    /* If it stays, that is for the hand of a member that has left. It is due again if that comes
     * back. */
    rb_list_remove(&cohort->deserted);
    rb_cohort_settle(cohort);
    return expiry;
}

struct rb_expiry rb_groups_expire(struct rb_router *router, bool at_once)
{
    rb_lock();
    uint64_t patience = at_once ? 0 : router->patience;
    struct rb_expiry expiry = {.messages = router->strays, .next = RB_NEVER};
    uint64_t now = rb_now();
    router->strays = 0;
    RB_EACH (node, &router->deserted) {
        if (expiry.messages)
            break;
        struct rb_cohort *cohort = RB_CONTAINER(node, struct rb_cohort, deserted);
        if (now - cohort->deserted_at >= patience) {
            struct rb_expiry dropped = expire(cohort);
            expiry = dropped.messages ? dropped : expiry;
            continue;
        }
        expiry.next = rb_min(expiry.next, cohort->deserted_at + patience - now);
        if (cohort->rehomed_at != cohort->group->joins)
            rehome(cohort);
        cohort->rehomed_at = cohort->group->joins;
        if (router->closing)
            rb_cohort_bequeath(cohort);
        rb_cohort_settle(cohort);
    }
    rb_leave(RB_OK);
    return expiry;
}

void rb_cohort_note_deserted(struct rb_cohort *cohort)
{
    struct rb_router *router = cohort->group->router;
    if (!cohort->deserted.list)
        cohort->deserted_at = rb_now();
    rb_list_append(&router->deserted, &cohort->deserted);
    cohort->rehomed_at = 0;
    rb_notice_post(&router->notice);
}

struct rb_group_stats *rb_groups_read_stats(struct rb_router *router, size_t *count)
{
    rb_lock();
    struct rb_group_stats *all = rb_alloc((router->groups.count + 1) * sizeof *all);
    const struct rb_group *group;
    *count = 0;
    for (size_t cursor = 0; (group = rb_map_next(&router->groups, &cursor));) {
        struct rb_group_stats *stats = &all[(*count)++];
        *stats = (struct rb_group_stats){rb_strdup(group->name), group->members,
                                         .backlog = group->allowance.used};
        RB_EACH (node, &group->cohorts) {
            const struct rb_cohort *cohort = RB_CONTAINER(node, struct rb_cohort, in_group);
            stats->deserted += cohort->members.first || cohort->peer ? 0 : cohort->allowance.used;
        }
    }
    rb_unlock();
    return all;
}

/* ---- Joining and leaving ---- */

static void trim(struct rb_idler *idler)
{
    rb_shelf_trim(&RB_CONTAINER(idler, struct rb_group, idler)->shelf);
}

static struct rb_group *group_for(struct rb_router *router, struct rb_membership membership)
{
    struct rb_group *group = rb_map_get(&router->groups, membership.group);
    /* One that was made for an orphan has no name. */
    if (group && !*group->name) {
        free(group->name);
        group->name = rb_strdup(membership.name);
    }
    if (group)
        return group;
    group = rb_alloc(sizeof *group);
    group->router = router;
    group->name = rb_strdup(membership.name);
    group->dealing.run = rb_group_deal;
    group->idler.trim = trim;
    rb_map_put(&router->groups, group->id = membership.group, group);
    return group;
}

struct rb_cohort *rb_cohort_create(struct rb_router *router, struct rb_membership membership)
{
    struct rb_cohort *cohort = rb_alloc(sizeof *cohort);
    cohort->interest.cohort = cohort;
    cohort->group = group_for(router, membership);
    cohort->user = membership.user;
    cohort->key = membership.key;
    rb_list_append(&cohort->group->cohorts, &cohort->in_group);
    return cohort;
}

struct rb_cohort *rb_orphan_cohort(struct rb_router *router, uint64_t group, uint64_t user)
{
    uint64_t key = rb_hash_mix(group ^ rb_hash_mix(user));
    struct rb_cohort *cohort = rb_map_get(&router->cohorts, key);
    if (!cohort) {
        cohort = rb_cohort_create(router, (struct rb_membership){group, user, key, ""});
        cohort->is_orphan = true;
        rb_map_put(&router->cohorts, key, cohort);
    }
    rb_cohort_note_deserted(cohort);
    return cohort;
}

void rb_group_note_join(struct rb_group *group)
{
    struct rb_router *router = group->router;
    group->joins++;
    if (router->deserted.first)
        rb_notice_post(&router->notice);
    rb_task_defer(&group->dealing);
    rb_router_resume(router);
}

/* Returns how many memberships the outlet had in the group before. */
static uintptr_t count_membership(struct rb_outlet *outlet, uint64_t group, int change)
{
    uintptr_t before = (uintptr_t)rb_map_get(&outlet->memberships, group);
    uintptr_t after = before + (uintptr_t)change;
    outlet->joined += (size_t)change;
    if (before)
        rb_map_remove(&outlet->memberships, group);
    if (after)
        rb_map_put(&outlet->memberships, group, (void *)after);
    return before;
}

struct rb_interest *rb_outlet_join(struct rb_outlet *outlet, struct rb_membership membership,
                                   struct rb_bytes pattern, const struct rb_filter *filter)
{
    struct rb_interest *interest = rb_alloc(sizeof *interest);
    rb_lock();
    struct rb_router *router = outlet->router;
    struct rb_cohort *cohort = rb_map_get(&router->cohorts, membership.key);
    if (!cohort) {
        cohort = rb_cohort_create(router, membership);
        cohort->deaf_to = outlet->terms.deaf_to;
        rb_interest_enter(router, &router->trie, &cohort->interest, pattern, filter);
        rb_map_put(&router->cohorts, cohort->key, cohort);
    }
    struct rb_group *group = cohort->group;
    if (!outlet->memberships.count)
        outlet->share =
            outlet->writer.subscription ? outlet->writer.subscription->size : outlet->size;
    if (!cohort->members.first)
        cohort->allowance.capacity = 0;
    cohort->allowance.capacity += outlet->share;
    if (!count_membership(outlet, group->id, 1)) {
        group->members++;
        group->allowance.capacity += outlet->share;
    }
    cohort->resuming += outlet->terms.resumes;
    cohort->displacing += outlet->terms.policy == RB_DROP_OLDEST;
    interest->outlet = outlet;
    interest->cohort = cohort;
    rb_list_append(&cohort->members, &interest->in_trie);
    rb_list_append(&outlet->interests, &interest->in_outlet);
    rb_list_remove(&cohort->deserted);
    if (cohort->members.count == 1)
        rb_cohort_take_turn(cohort);
    rb_member_reconsider(outlet);
    rb_cohort_ask_anew(cohort);
    rb_group_note_join(group);
    if (router->undeposited.first)
        rb_router_review_soon(router);
    rb_leave(RB_OK);
    return interest;
}

void rb_cohort_leave(struct rb_interest *membership)
{
    struct rb_outlet *outlet = membership->outlet;
    struct rb_cohort *cohort = membership->cohort;
    rb_list_remove(&membership->in_trie);
    cohort->resuming -= outlet->terms.resumes;
    cohort->displacing -= outlet->terms.policy == RB_DROP_OLDEST;
    cohort->blocks = outlet->terms.policy == RB_BLOCK && !outlet->eviction;
    if (count_membership(outlet, cohort->group->id, -1) == 1) {
        cohort->group->members--;
        cohort->group->allowance.capacity -= outlet->share;
    }
    if (cohort->members.first)
        cohort->allowance.capacity -= outlet->share;
    else
        rb_cohort_take_turn(cohort);
    rb_cohort_ask_anew(cohort);
    if (!cohort->members.first && cohort->allowance.used)
        rb_cohort_note_deserted(cohort);
    rb_cohort_settle(cohort);
}
