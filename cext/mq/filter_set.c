/* The interests that have a filter. All those of one pattern are behind one member of its list in
 * the trie, their filter set, so a record costs nothing for those whose filter it fails. */
#include <stdlib.h>

#include "mq/group.h"

/* Nanoseconds, as estimated. */
#define RECORD_COST 20
/* Matching that cannot wait has this much for each record. Beyond that it has one part in
 * RUSH_SHARE of the time, and saves up to MOST_RUSH. */
#define LEAST_RUSH 2000
#define RUSH_SHARE 10
#define MOST_RUSH (50 * RB_MILLISECOND)
/* More than this many start the open trials again, so that none keeps them for long. */
#define MOST_REMOVED 1024

struct rb_filter_set {
    struct rb_interest member; /* of nobody */
    struct rb_index index;
};

static struct rb_filter_set *filter_set_in(const struct rb_router *router,
                                           const struct rb_list *members)
{
    return rb_map_get(&router->filter_sets, (uintptr_t)members);
}

void rb_interest_enter(struct rb_router *router, struct rb_trie *trie, struct rb_interest *interest,
                       struct rb_bytes pattern, const struct rb_filter *filter)
{
    interest->is_inbox = rb_is_inbox(pattern);
    if (!filter) {
        rb_trie_add(trie, pattern, &interest->in_trie);
        return;
    }
    struct rb_filter_set *made = rb_alloc(sizeof *made);
    rb_trie_add(trie, pattern, &made->member.in_trie);
    struct rb_list *members = made->member.in_trie.list;
    if ((interest->filter_set = filter_set_in(router, members))) {
        rb_trie_remove(trie, &made->member.in_trie);
        free(made);
    } else {
        rb_map_put(&router->filter_sets, (uintptr_t)members, interest->filter_set = made);
    }
    interest->rule =
        rb_index_add(&interest->filter_set->index, &router->names, filter, (uintptr_t)interest);
    interest->rule->serial = ++router->rules_made;
}

void rb_trial_end(struct rb_trial *trial)
{
    struct rb_router *router = trial->router;
    if (!trial->node.list)
        return;
    rb_list_remove(&trial->node);
    rb_fifo_free(&trial->pending);
    rb_fifo_free(&trial->passed);
    trial->has_begun = false;
    if (router->trials.first)
        return;
    for (size_t i = 0; i < RB_COUNT(&router->removed_rules, struct rb_rule *); i++)
        rb_rule_destroy(&router->names, RB_ITEMS(&router->removed_rules, struct rb_rule *)[i]);
    rb_fifo_free(&router->removed_rules);
}

/* Trials may still point to it, and know it by its id of 0. */
static void discard(struct rb_router *router, struct rb_rule *rule)
{
    if (!router->trials.first) {
        rb_rule_destroy(&router->names, rule);
        return;
    }
    rule->id = 0;
    *RB_PUSH(&router->removed_rules, struct rb_rule *) = rule;
    while (RB_COUNT(&router->removed_rules, struct rb_rule *) > MOST_REMOVED)
        rb_trial_end(RB_CONTAINER(router->trials.first, struct rb_trial, node));
}

void rb_interest_withdraw(struct rb_router *router, struct rb_trie *trie,
                          struct rb_interest *interest)
{
    struct rb_filter_set *filter_set = interest->filter_set;
    if (!filter_set) {
        rb_trie_remove(trie, &interest->in_trie);
        return;
    }
    rb_index_remove(&filter_set->index, interest->rule);
    discard(router, interest->rule);
    if (filter_set->index.count)
        return;
    rb_map_remove(&router->filter_sets, (uintptr_t)filter_set->member.in_trie.list);
    rb_trie_remove(trie, &filter_set->member.in_trie);
    free(filter_set);
}

bool rb_filter_sets_find(const struct rb_router *router, const struct rb_fifo *matches,
                         struct rb_fifo *filter_sets)
{
    bool has_others = false;
    rb_fifo_clear(filter_sets);
    for (size_t i = 0; i < RB_COUNT(matches, struct rb_list *); i++) {
        const struct rb_list *members = RB_ITEMS(matches, struct rb_list *)[i];
        struct rb_filter_set *filter_set = filter_set_in(router, members);
        if (filter_set)
            *RB_PUSH(filter_sets, struct rb_filter_set *) = filter_set;
        has_others |= members->count > (filter_set != NULL);
    }
    return has_others;
}

/* ---- Matching ---- */

static void read_headers(struct rb_router *router, const struct rb_record *record)
{
    bool is_text;
    struct rb_bytes headers = rb_own_headers(record, &is_text);
    rb_names_read(&router->names, headers, is_text);
}

static void search_all(const struct rb_fifo *filter_sets, struct rb_search *search)
{
    for (size_t i = 0; i < RB_COUNT(filter_sets, struct rb_filter_set *); i++)
        rb_index_match(&RB_ITEMS(filter_sets, struct rb_filter_set *)[i]->index, search);
}

/* Returns whether none is left. */
static bool try_pending(struct rb_trial *trial, int64_t *effort)
{
    for (struct rb_rule *rule; rb_fifo_size(&trial->pending); trial->has_begun = false) {
        rule = *RB_ITEMS(&trial->pending, struct rb_rule *);
        if (rule->id) {
            if (!trial->has_begun) {
                trial->next = rule->start;
                trial->like.taken = 0;
            }
            trial->next = rb_rule_go_on(rule, trial->next, &trial->like, effort);
            if ((trial->has_begun = trial->next >= 0))
                return false;
            if (trial->next == RB_HOLDS)
                *RB_PUSH(&trial->passed, struct rb_rule *) = rule;
        }
        rb_fifo_drop(&trial->pending, sizeof rule);
    }
    return true;
}

static bool is_new(const struct rb_rule *rule, const void *trial)
{
    return rule->serial > ((const struct rb_trial *)trial)->serial;
}

static void keep_passed(struct rb_trial *trial, struct rb_fifo *passed)
{
    for (size_t i = 0; i < RB_COUNT(passed, uint64_t); i++)
        *RB_PUSH(&trial->passed, struct rb_rule *) =
            ((struct rb_interest *)(uintptr_t)RB_ITEMS(passed, uint64_t)[i])->rule;
    rb_fifo_clear(passed);
}

static void give_passed(const struct rb_trial *trial, struct rb_fifo *passed)
{
    for (size_t i = 0; i < RB_COUNT(&trial->passed, struct rb_rule *); i++)
        if (RB_ITEMS(&trial->passed, struct rb_rule *)[i]->id)
            *RB_PUSH(passed, uint64_t) = RB_ITEMS(&trial->passed, struct rb_rule *)[i]->id;
}

bool rb_filter_sets_match(struct rb_router *router, const struct rb_fifo *filter_sets,
                          const struct rb_record *record, struct rb_trial *trial, uint64_t key,
                          struct rb_fifo *passed)
{
    int64_t *effort = &router->pace.effort;
    if (*effort <= 0)
        return false;
    if (trial->key != key)
        rb_trial_end(trial);
    bool is_open = trial->node.list;
    read_headers(router, record);
    rb_fifo_clear(passed);
    if (is_open && !try_pending(trial, effort))
        return false;
    if (!is_open || trial->serial != router->rules_made) {
        struct rb_search search = {&router->names,          passed, *effort, &trial->pending,
                                   is_open ? is_new : NULL, trial};
        search_all(filter_sets, &search);
        *effort = search.effort - RECORD_COST - (int64_t)record->headers.size / 4;
        if (!is_open && !rb_fifo_size(&trial->pending))
            return true;
        keep_passed(trial, passed);
        trial->router = router;
        trial->key = key;
        trial->serial = router->rules_made;
        rb_list_append(&router->trials, &trial->node);
    }
    if (rb_fifo_size(&trial->pending))
        return false;
    give_passed(trial, passed);
    return true;
}

struct concern {
    const struct rb_group *group;
    const struct rb_outlet *outlet;
};

static bool concerns(const struct rb_rule *rule, const void *context)
{
    const struct concern *concern = context;
    const struct rb_interest *interest = (const void *)(uintptr_t)rule->id;
    return interest->cohort ? interest->cohort->group == concern->group
                            : interest->outlet && interest->outlet == concern->outlet;
}

void rb_filter_sets_match_now(struct rb_router *router, const struct rb_fifo *filter_sets,
                              const struct rb_record *record, const struct rb_group *group,
                              const struct rb_outlet *outlet, struct rb_fifo *passed)
{
    uint64_t now = rb_now();
    router->rushed_until = rb_max(router->rushed_until, now - MOST_RUSH * RUSH_SHARE);
    int64_t saved = (int64_t)(now - rb_min(now, router->rushed_until)) / RUSH_SHARE;
    struct rb_search search = {&router->names, passed,   saved + LEAST_RUSH,
                               NULL,           concerns, &(struct concern){group, outlet}};
    rb_fifo_clear(passed);
    read_headers(router, record);
    search_all(filter_sets, &search);
    if (search.effort < saved)
        router->rushed_until +=
            (uint64_t)(saved - (search.effort > 0 ? search.effort : 0)) * RUSH_SHARE;
}
