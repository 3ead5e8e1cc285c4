/* The interests that have a filter. All those of one pattern are behind one member of its list in
 * the trie, their filter set, so a record costs nothing for those whose filter it fails. */
#include <stdlib.h>

#include "mq/router.h"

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
}

void rb_interest_withdraw(struct rb_router *router, struct rb_trie *trie,
                          struct rb_interest *interest)
{
    struct rb_filter_set *filter_set = interest->filter_set;
    if (!filter_set) {
        rb_trie_remove(trie, &interest->in_trie);
        return;
    }
    rb_index_remove(&filter_set->index, &router->names, interest->rule);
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

void rb_filter_sets_match(struct rb_router *router, const struct rb_fifo *filter_sets,
                          const struct rb_record *record, struct rb_fifo *passed)
{
    bool is_text;
    struct rb_bytes headers = rb_own_headers(record, &is_text);
    rb_fifo_clear(passed);
    rb_names_read(&router->names, headers, is_text);
    for (size_t i = 0; i < RB_COUNT(filter_sets, struct rb_filter_set *); i++)
        rb_index_match(&RB_ITEMS(filter_sets, struct rb_filter_set *)[i]->index, &router->names,
                       passed);
}
