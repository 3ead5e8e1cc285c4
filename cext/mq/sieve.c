/* The interests that have a filter. All those of one pattern are behind one member of its list in
 * the trie, their sieve, so a record costs nothing for those whose filter it fails. */
#include <stdlib.h>

#include "mq/router.h"

struct rb_sieve {
    struct rb_interest member; /* of no outlet and no log */
    struct rb_index index;
};

static struct rb_sieve *sieve_in(const struct rb_router *router, const struct rb_list *members)
{
    return rb_map_get(&router->sieves, (uintptr_t)members);
}

void rb_sieve_add(struct rb_interest *interest, struct rb_bytes pattern,
                  const struct rb_filter *filter)
{
    struct rb_router *router = interest->outlet->router;
    struct rb_trie *trie = rb_outlet_trie(interest->outlet);
    struct rb_sieve *made = rb_alloc(sizeof *made);
    rb_trie_add(trie, pattern, &made->member.in_trie);
    struct rb_list *members = made->member.in_trie.list;
    if ((interest->sieve = sieve_in(router, members))) {
        rb_trie_remove(trie, &made->member.in_trie);
        free(made);
    } else {
        rb_map_put(&router->sieves, (uintptr_t)members, interest->sieve = made);
    }
    interest->rule =
        rb_index_add(&interest->sieve->index, &router->names, filter, (uintptr_t)interest);
}

void rb_sieve_remove(struct rb_interest *interest)
{
    struct rb_router *router = interest->outlet->router;
    struct rb_sieve *sieve = interest->sieve;
    rb_index_remove(&sieve->index, &router->names, interest->rule);
    if (sieve->index.count)
        return;
    rb_map_remove(&router->sieves, (uintptr_t)sieve->member.in_trie.list);
    rb_trie_remove(rb_outlet_trie(interest->outlet), &sieve->member.in_trie);
    free(sieve);
}

bool rb_sieves_find(const struct rb_router *router, const struct rb_fifo *matches,
                    struct rb_fifo *sieves)
{
    bool has_others = false;
    rb_fifo_clear(sieves);
    for (size_t i = 0; i < RB_COUNT(matches, struct rb_list *); i++) {
        const struct rb_list *members = RB_ITEMS(matches, struct rb_list *)[i];
        struct rb_sieve *sieve = sieve_in(router, members);
        if (sieve)
            *RB_PUSH(sieves, struct rb_sieve *) = sieve;
        has_others |= members->count > (sieve != NULL);
    }
    return has_others;
}

void rb_sieves_sift(struct rb_router *router, const struct rb_fifo *sieves, struct rb_bytes headers,
                    struct rb_fifo *passed)
{
    rb_fifo_clear(passed);
    rb_names_read(&router->names, headers);
    for (size_t i = 0; i < RB_COUNT(sieves, struct rb_sieve *); i++)
        rb_index_match(&RB_ITEMS(sieves, struct rb_sieve *)[i]->index, &router->names, passed);
}
