#include "mq/router.h"

#include <inttypes.h>

/* One is trimmed after between one and two of these without work. */
#define IDLE_TIME (4 * RB_SECOND)
/* Freeing a ring's pages takes the lock for a moment, so others get it in between. */
#define BETWEEN_TRIMS RB_MILLISECOND
#define PAGE 4096

static uint64_t reserve(const struct rb_router *router)
{
    return rb_account_most(router->memory) / 4;
}

uint64_t rb_memory_spare(const struct rb_router *router)
{
    uint64_t room = rb_account_room(router->memory);
    return room - rb_min(room, reserve(router));
}

uint64_t rb_memory_room_for_clients(const struct rb_router *router)
{
    uint64_t room = rb_account_room(router->memory);
    return room - rb_min(room, reserve(router) / 4 * 3);
}

uint64_t rb_memory_grant(const struct rb_router *router, uint64_t wanted)
{
    uint64_t share = rb_account_most(router->memory) / 8 / (router->inlets + 2);
    share = rb_min(share, rb_memory_spare(router) / 8) / PAGE * PAGE;
    uint64_t size = rb_min(wanted, rb_max(share, RB_LEAST_RING));
    return size <= rb_memory_room_for_clients(router) || !rb_memory_refuse(router) ? size : 0;
}

uint64_t rb_memory_room_to_copy(const struct rb_router *router, uint64_t held)
{
    uint64_t most = rb_max(rb_memory_spare(router), RB_LEAST_COPIES);
    return most - rb_min(most, held);
}

bool rb_memory_allows_one(const struct rb_router *router, uint64_t held)
{
    return held < RB_LEAST_COPIES ? rb_account_room(router->memory) > reserve(router) / 2
                                  : rb_memory_spare(router) > held;
}

bool rb_memory_is_short(const struct rb_router *router)
{
    return rb_account_room(router->memory) < rb_account_most(router->memory) / 4 * 3;
}

enum rb_status rb_memory_refuse(const struct rb_router *router)
{
    const struct rb_account *own = router->memory;
    bool is_own = own->limit - rb_min(own->limit, own->used) == rb_account_room(own);
    return rb_fail(RB_LOST,
                   "%s has no more of its %" PRIu64 " MiB of memory to give; close some clients, "
                   "or raise max_memory under [%s]",
                   is_own ? "the tenant" : "the broker",
                   (is_own ? own->limit : own->whole->limit) >> 20,
                   is_own ? router->table : "broker");
}

/* ---- What lies idle ---- */

void rb_idler_enlist(struct rb_router *router, struct rb_idler *idler)
{
    idler->due = rb_now() + IDLE_TIME;
    rb_list_append(&router->idlers, &idler->node);
    if (router->trimming.worker && !rb_timer_is_set(&router->trimming))
        rb_timer_set(&router->trimming, idler->due);
}

void rb_idlers_review(struct rb_timer *timer)
{
    struct rb_router *router = RB_CONTAINER(timer, struct rb_router, trimming);
    uint64_t now = rb_now(), next = now + BETWEEN_TRIMS;
    for (struct rb_node *node; (node = router->idlers.first);) {
        struct rb_idler *idler = RB_CONTAINER(node, struct rb_idler, node);
        if (idler->due > now || rb_now() > now + BETWEEN_TRIMS / 10) {
            rb_timer_set(timer, rb_max(idler->due, next));
            return;
        }
        rb_list_remove(node);
        if (idler->is_busy) {
            idler->is_busy = false;
            idler->due = now + IDLE_TIME;
            rb_list_append(&router->idlers, node);
        } else {
            idler->trim(idler);
        }
    }
}
