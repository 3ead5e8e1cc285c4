/* The router's life, and its timers. */
#include <stdlib.h>

#include "mq/group.h"

#define LEAST_BUDGET (UINT64_C(256) << 20)

void rb_router_resume(struct rb_router *router)
{
    /* Assembled records have left the budget, so they take any room first. Otherwise more would
     * see that room and be assembled behind them, without limit. */
    RB_EACH (node, &router->waiting) {
        struct rb_inlet *inlet = RB_CONTAINER(node, struct rb_inlet, waiting);
        if (inlet->large && inlet->assembly == RB_ASSEMBLED) {
            rb_list_remove(node);
            rb_task_defer(&inlet->task);
        }
    }
    /* The first goes last, so that each in turn has the first pick of whatever is free. */
    struct rb_node *node = rb_list_pop(&router->waiting);
    if (node)
        rb_list_append(&router->waiting, node);
    while ((node = rb_list_pop(&router->waiting)))
        rb_task_defer(&RB_CONTAINER(node, struct rb_inlet, waiting)->task);
}

static void on_poll(struct rb_timer *timer)
{
    rb_streams_poll(RB_CONTAINER(timer, struct rb_router, poll));
}

static void on_review(struct rb_timer *timer)
{
    struct rb_router *router = RB_CONTAINER(timer, struct rb_router, review);
    if (router->has_early_returns)
        rb_router_resume(router);
    router->has_early_returns = false;
    bool again = rb_deposits_review(router);
    again |= rb_streams_review(router);
    RB_EACH (node, &router->pressed)
        again |= rb_inlet_review(RB_CONTAINER(node, struct rb_inlet, pressed));
    if (again)
        rb_router_review_soon(router);
}

void rb_router_review_soon(struct rb_router *router)
{
    if (router->review.worker && !rb_timer_is_set(&router->review))
        rb_timer_set(&router->review, rb_now() + RB_PLEDGE_TIME);
}

void rb_router_start_timers(struct rb_router *router, struct rb_worker *worker)
{
    if (router->poll.worker)
        return;
    rb_worker_share(worker);
    router->poll = (struct rb_timer){.worker = worker, .expired = on_poll};
    router->review = (struct rb_timer){.worker = worker, .expired = on_review};
}

void rb_router_stop_timers_if_idle(struct rb_router *router)
{
    if (!router->poll.worker || router->inlets || router->outlets.count)
        return;
    rb_timer_cancel(&router->poll);
    rb_timer_cancel(&router->review);
    rb_worker_release(router->poll.worker);
    router->poll.worker = router->review.worker = NULL;
}

struct rb_router *rb_router_create(uint64_t max_payload, uint64_t max_staged, uint64_t patience)
{
    struct rb_router *router = rb_alloc(sizeof *router);
    router->references = 1;
    router->max_payload = max_payload;
    router->patience = patience;
    router->staged.limit = max_staged;
    for (int policy = 0; policy <= RB_REPLIES; policy++)
        router->aside[policy].router = router;
    router->budget = rb_max(LEAST_BUDGET, 2 * max_payload);
    return router;
}

struct rb_router_stats rb_router_read_stats(struct rb_router *router)
{
    rb_lock();
    struct rb_router_stats stats = router->stats;
    stats.held += router->inlets_held * rb_now() - router->held_since;
    rb_unlock();
    return stats;
}

struct rb_interest *rb_router_add_log(struct rb_router *router, struct rb_keeper *keeper,
                                      struct rb_bytes pattern)
{
    struct rb_interest *interest = rb_alloc(sizeof *interest);
    interest->keeper = keeper;
    rb_lock();
    rb_trie_add(&router->trie, pattern, &interest->in_trie);
    rb_unlock();
    return interest;
}

void rb_router_remove_log(struct rb_router *router, struct rb_interest *interest)
{
    rb_lock();
    rb_trie_remove(&router->trie, &interest->in_trie);
    rb_unlock();
    free(interest);
}

void rb_router_begin_closing(struct rb_router *router)
{
    rb_lock();
    router->closing = true;
    rb_router_resume(router);
    rb_leave(RB_OK);
}

void rb_router_unref(struct rb_router *router)
{
    if (--router->references)
        return;
    rb_map_free(&router->outlets);
    rb_map_free(&router->groups);
    rb_map_free(&router->cohorts);
    rb_map_free(&router->filter_sets);
    rb_map_free(&router->requesters);
    rb_fifo_free(&router->peers_met);
    rb_fifo_free(&router->matched_filter_sets);
    rb_fifo_free(&router->passed);
    rb_fifo_free(&router->next_passed);
    rb_fifo_free(&router->matches);
    rb_fifo_free(&router->next_matches);
    rb_fifo_free(&router->audience);
    rb_fifo_free(&router->choices);
    free(router);
}

void rb_router_destroy(struct rb_router *router)
{
    for (struct rb_expiry expiry; (expiry = rb_groups_expire(router, true)).messages;)
        free(expiry.group);
    rb_lock();
    rb_notice_unbind(&router->notice);
    rb_router_unref(router);
    rb_unlock();
}
