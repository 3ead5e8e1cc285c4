/* The router's life, and its timers. */
#include <stdio.h>
#include <stdlib.h>

#include "mq/group.h"

void rb_inlets_wake(struct rb_list *inlets)
{
    /* The first goes last, so that each in turn has the first pick of whatever is free. */
    struct rb_node *node = rb_list_pop(inlets);
    if (node)
        rb_list_append(inlets, node);
    while ((node = rb_list_pop(inlets)))
        rb_task_defer(&RB_CONTAINER(node, struct rb_inlet, waiting)->task);
}

void rb_router_resume(struct rb_router *router)
{
    /* Assembled records take any room first. Otherwise more would see that room, and be assembled
     * behind them. */
    RB_EACH (node, &router->waiting) {
        struct rb_inlet *inlet = RB_CONTAINER(node, struct rb_inlet, waiting);
        if (inlet->large && inlet->assembly == RB_ASSEMBLED) {
            rb_list_remove(node);
            rb_task_defer(&inlet->task);
        }
    }
    rb_inlets_wake(&router->waiting);
}

static void on_poll(struct rb_timer *timer)
{
    rb_streams_poll(RB_CONTAINER(timer, struct rb_router, poll));
}

static void on_review(struct rb_timer *timer)
{
    struct rb_router *router = RB_CONTAINER(timer, struct rb_router, review);
    if (router->looks_again)
        rb_router_resume(router);
    router->looks_again = false;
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
    router->trimming = (struct rb_timer){.worker = worker, .expired = rb_idlers_review};
    router->pace.alarm = (struct rb_timer){.worker = worker, .expired = rb_pace_wake};
    if (router->idlers.first)
        rb_timer_set(&router->trimming, 0);
}

void rb_router_stop_timers_if_idle(struct rb_router *router)
{
    if (!router->poll.worker || router->inlets || router->outlets.count)
        return;
    struct rb_worker *worker = router->poll.worker;
    struct rb_timer *timers[] = {&router->poll, &router->review, &router->trimming,
                                 &router->pace.alarm};
    for (size_t i = 0; i < sizeof timers / sizeof *timers; i++) {
        rb_timer_cancel(timers[i]);
        timers[i]->worker = NULL;
    }
    rb_worker_release(worker);
}

static struct rb_router *make(uint64_t max_payload, uint64_t patience, struct rb_account *whole,
                              struct rb_activity *activity)
{
    struct rb_router *router = rb_alloc(sizeof *router);
    router->max_payload = max_payload;
    router->patience = patience;
    router->memory = rb_account_create(whole);
    router->staged = (struct rb_quota){0, UINT64_MAX, .what = "rows that wait for a commit"};
    router->disk = (struct rb_quota){0, UINT64_MAX, "the tenant's logs on this broker",
                                     "delete or shorten one, or raise max_disk", router->table};
    rb_lock();
    router->pace.activity = activity;
    activity->references++;
    rb_pace_begin_turn(&router->pace);
    rb_unlock();
    return router;
}

struct rb_router *rb_router_create(uint64_t max_payload, uint64_t patience)
{
    struct rb_account *whole = rb_account_create(NULL);
    struct rb_router *router =
        make(max_payload, patience, whole, rb_alloc(sizeof(struct rb_activity)));
    rb_account_unref(whole);
    router->trunks = RB_URGENT_TRUNK;
    return router;
}

struct rb_router *rb_router_create_beside(const struct rb_router *first, const char *tenant)
{
    struct rb_router *router =
        make(first->max_payload, first->patience, first->memory->whole, first->pace.activity);
    snprintf(router->table, sizeof router->table, "broker.tenants.%s", tenant);
    router->trunks = RB_TENANT_TRUNKS;
    return router;
}

static uint64_t or_endless(uint64_t limit)
{
    return limit ? limit : RB_NO_LIMIT;
}

static void set_rate(struct rb_rate *rate, uint64_t per_second)
{
    double cost = per_second ? (double)RB_SECOND / (double)per_second : 0;
    if (cost != rate->cost)
        *rate = (struct rb_rate){.cost = cost};
}

void rb_router_set_limits(struct rb_router *router, struct rb_limits limits)
{
    rb_lock();
    set_rate(&router->pace.publish, limits.publish_rate);
    set_rate(&router->pace.deliver, limits.deliver_rate);
    router->memory->limit = or_endless(limits.memory);
    router->memory->whole->limit = or_endless(limits.whole_memory);
    router->disk.limit = or_endless(limits.disk);
    bool is_own = limits.disk && limits.disk < limits.staged;
    router->staged.limit = or_endless(is_own ? limits.disk : limits.staged);
    router->staged.way_out = is_own ? "make the batches smaller, or raise max_disk"
                                    : "make the batches smaller, or raise max_staged";
    router->staged.table = is_own ? router->table : "broker";
    rb_inlets_wake(&router->pace.resting);
    rb_router_resume(router);
    rb_leave(RB_OK);
}

enum rb_status rb_router_check_room(const struct rb_router *router, uint64_t size, bool in_reserve)
{
    uint64_t room = in_reserve ? rb_memory_room_for_clients(router) : rb_memory_spare(router);
    return size <= room ? RB_OK : rb_memory_refuse(router);
}

void rb_router_charge(struct rb_router *router, uint64_t *charged, uint64_t size)
{
    rb_account_set(router->memory, charged, size);
}

void rb_router_note_passed(struct rb_router *router, uint64_t expired, uint64_t dropped)
{
    rb_lock();
    router->stats.dropped += dropped;
    router->stats.expired += expired;
    rb_unlock();
}

struct rb_router_stats rb_router_read_stats(struct rb_router *router)
{
    rb_lock();
    struct rb_router_stats stats = router->stats;
    stats.memory = router->memory->used;
    stats.disk = router->disk.used;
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
    rb_inlets_wake(&router->pace.resting);
    rb_router_resume(router);
    rb_leave(RB_OK);
}

static void free_router(struct rb_router *router)
{
    rb_account_unref(router->memory);
    if (!--router->pace.activity->references)
        free(router->pace.activity);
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
    free_router(router);
    rb_unlock();
}
