/* How a group's backlog outlives the broker. At first a parcel's publisher still has its records,
 * for their pledge. Before that lapses, a copy is deposited in the vault of the publisher, or else
 * of a member. The client returns it to the next broker, unless it has been told to forget it. */
#include "mq/group.h"

/* A member that lets this much pile up in its vault is passed over. */
#define MOST_UNCONFIRMED (32 << 20)

static struct rb_parcel *parcel_in_vault(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_parcel, in_vault);
}

static struct rb_outlet *find_vault(struct rb_router *router, uint64_t id)
{
    struct rb_outlet *vault = rb_map_get(&router->outlets, id);
    return vault && vault->terms.policy == RB_VAULT && !vault->over ? vault : NULL;
}

static struct rb_outlet *choose_vault(struct rb_router *router, const struct rb_parcel *parcel)
{
    struct rb_outlet *best = find_vault(router, parcel->origin);
    if (best)
        return best;
    RB_EACH (node, &parcel->cohort->members) {
        const struct rb_outlet *member = rb_member_at(node)->outlet;
        struct rb_outlet *vault = member->over ? NULL : find_vault(router, member->terms.vault);
        if (vault && member->writer.subscription &&
            vault->end - vault->arrived < MOST_UNCONFIRMED && (!best || vault->end < best->end))
            best = vault;
    }
    return best;
}

/* The pledge goes with it, and so ends when it has arrived. */
static void deposit(struct rb_parcel *parcel, struct rb_outlet *vault)
{
    parcel->vault = vault;
    parcel->ticket = ++vault->router->tickets;
    parcel->offset = 0;
    rb_list_remove(&parcel->in_vault);
    rb_list_append(&vault->deposits, &parcel->in_vault);
    struct rb_envelope envelope = {parcel->cohort->group->id, parcel->ticket};
    rb_stream_note(vault, RB_DEPOSIT, envelope, (struct rb_bytes){0}, parcel->load.range.size);
    rb_stream_append(vault, parcel->load, false);
}

bool rb_deposits_review(struct rb_router *router)
{
    bool again = false;
    uint64_t now = rb_now();
    RB_EACH (node, &router->undeposited) {
        struct rb_parcel *parcel = parcel_in_vault(node);
        if (parcel->load.pledge && !rb_hold_is_pressed(parcel->load.pledge))
            continue;
        if (now - parcel->made_at < RB_PLEDGE_TIME) {
            again = true;
            continue;
        }
        struct rb_outlet *vault = choose_vault(router, parcel);
        if (vault)
            deposit(parcel, vault);
        else
            again |= parcel->cohort->resuming;
        rb_hold_unref(parcel->load.pledge);
        parcel->load.pledge = NULL;
    }
    rb_streams_poll(router);
    return again;
}

void rb_deposit_withdraw(struct rb_parcel *parcel)
{
    rb_list_remove(&parcel->in_vault);
    if (!parcel->vault)
        return;
    uint64_t size = parcel->load.range.size;
    rb_stream_note(parcel->vault, RB_FORGET, (struct rb_envelope){parcel->offset, parcel->ticket},
                   (struct rb_bytes){(const uint8_t *)&size, sizeof size}, 0);
}

void rb_deposits_orphan(struct rb_outlet *vault)
{
    for (struct rb_node *node; (node = rb_list_pop(&vault->deposits));) {
        parcel_in_vault(node)->vault = NULL;
        rb_list_append(&vault->router->undeposited, node);
        rb_router_review_soon(vault->router);
    }
}
