/* How a group's backlog outlives the broker. At first a parcel's publisher still has its records,
 * for their pledge. Before that lapses, a copy is deposited in the vault of the publisher, or else
 * of a member. The client returns it to the next broker, unless it has been told to forget it. */
#include <stdlib.h>

#include "mq/peer.h"

/* A member that lets this much pile up in its vault is passed over. */
#define MOST_UNCONFIRMED (32 << 20)

/* A part of a deposit. */
struct receipt {
    struct rb_router *router;
    uint64_t vault, ticket, offset, size;
};

static struct rb_parcel *parcel_in_vault(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_parcel, in_vault);
}

static struct rb_outlet *find_vault(struct rb_router *router, uint64_t id)
{
    struct rb_outlet *vault = rb_map_get(&router->outlets, id);
    return vault && vault->terms.policy == RB_VAULT && !vault->over && !vault->retiring.list ? vault
                                                                                             : NULL;
}

static struct rb_outlet *choose_vault(struct rb_router *router, const struct rb_parcel *parcel)
{
    struct rb_outlet *best = find_vault(router, parcel->origin.vault);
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

static struct receipt receipt_for(const struct rb_parcel *parcel)
{
    return (struct receipt){parcel->vault->router, parcel->vault->id, parcel->ticket,
                            parcel->offset, parcel->load.range.size};
}

static void forget(struct receipt part)
{
    struct rb_outlet *vault = rb_map_get(&part.router->outlets, part.vault);
    if (vault)
        rb_stream_note(vault, RB_FORGET, (struct rb_envelope){part.offset, part.ticket},
                       (struct rb_bytes){(const uint8_t *)&part.size, sizeof part.size}, 0);
}

static void on_moved(struct rb_hold *hold)
{
    forget(*(struct receipt *)hold->owner);
    free(hold->owner);
}

/* Until it has arrived, the pledge stands, or else the copy in the vault that it is moving from. */
static void deposit(struct rb_parcel *parcel, struct rb_outlet *vault)
{
    if (parcel->vault) {
        struct rb_hold *move = parcel->load.pledge =
            rb_hold_create(parcel->load.range.hold->ring, 0);
        move->ended = on_moved;
        *(struct receipt *)(move->owner = rb_alloc(sizeof(struct receipt))) = receipt_for(parcel);
    }
    parcel->vault = vault;
    parcel->ticket = ++vault->router->tickets;
    parcel->offset = 0;
    rb_list_remove(&parcel->in_vault);
    rb_list_append(&vault->deposits, &parcel->in_vault);
    struct rb_envelope envelope = {parcel->cohort->group->id, parcel->ticket};
    rb_stream_note(vault, RB_DEPOSIT, envelope, (struct rb_bytes){0}, parcel->load.range.size);
    rb_stream_append(vault, parcel->load, false);
}

/* A peer that is stopping takes nothing, and may itself be waiting for this pledge to end. */
static bool may_get_a_place(const struct rb_parcel *parcel)
{
    const struct rb_peer *peer = parcel->cohort->peer;
    bool is_in_vain = peer && peer->state == RB_PEER_PARTED && !parcel->origin.vault;
    return parcel->cohort->resuming && !is_in_vain;
}

/* Returns false if it has to wait for a member that is away. */
static bool find_place(struct rb_router *router, struct rb_parcel *parcel)
{
    struct rb_outlet *vault = choose_vault(router, parcel);
    if (!vault && may_get_a_place(parcel))
        return false;
    rb_parcel_copy_lent(parcel);
    if (vault) {
        deposit(parcel, vault);
    } else if (parcel->vault) {
        rb_deposit_withdraw(parcel);
        rb_list_append(&router->undeposited, &parcel->in_vault);
    }
    rb_hold_unref(parcel->load.pledge);
    parcel->load.pledge = NULL;
    if (parcel->cohort->group->hungry)
        rb_task_defer(&parcel->cohort->group->dealing); /* Other brokers may have it now. */
    return true;
}

static bool move_all(struct rb_outlet *vault)
{
    RB_EACH (node, &vault->deposits)
        find_place(vault->router, parcel_in_vault(node));
    return !vault->deposits.first;
}

bool rb_deposits_review(struct rb_router *router)
{
    bool again = false;
    uint64_t now = rb_now();
    RB_EACH (node, &router->retiring)
        again |= !move_all(RB_CONTAINER(node, struct rb_outlet, retiring));
    RB_EACH (node, &router->undeposited) {
        struct rb_parcel *parcel = parcel_in_vault(node);
        if (!parcel->load.pledge || rb_hold_is_pressed(parcel->load.pledge))
            again |= now - parcel->made_at < RB_PLEDGE_TIME || !find_place(router, parcel);
    }
    rb_streams_poll(router);
    return again;
}

void rb_deposit_withdraw(struct rb_parcel *parcel)
{
    rb_list_remove(&parcel->in_vault);
    if (parcel->vault)
        forget(receipt_for(parcel));
    parcel->vault = NULL;
}

void rb_outlet_retire_vault(struct rb_outlet *vault)
{
    rb_lock();
    rb_list_append(&vault->router->retiring, &vault->retiring);
    if (!move_all(vault))
        rb_router_review_soon(vault->router);
    rb_streams_poll(vault->router);
    rb_leave(RB_OK);
}

void rb_deposits_orphan(struct rb_outlet *vault)
{
    rb_list_remove(&vault->retiring);
    for (struct rb_node *node; (node = rb_list_pop(&vault->deposits));) {
        parcel_in_vault(node)->vault = NULL;
        rb_list_append(&vault->router->undeposited, node);
        rb_router_review_soon(vault->router);
    }
}
