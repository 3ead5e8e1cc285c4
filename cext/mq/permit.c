#include "mq/permit.h"

#include <stdlib.h>

#include "base/status.h"

void rb_permit_add(struct rb_permit *permit, struct rb_bytes pattern)
{
    struct rb_node *member = rb_alloc(sizeof *member);
    *RB_PUSH(&permit->members, struct rb_node *) = member;
    rb_trie_add(&permit->trie, pattern, member);
}

void rb_permit_clear(struct rb_permit *permit)
{
    for (size_t i = 0; i < RB_COUNT(&permit->members, struct rb_node *); i++) {
        struct rb_node *member = RB_ITEMS(&permit->members, struct rb_node *)[i];
        rb_trie_remove(&permit->trie, member);
        free(member);
    }
    rb_fifo_free(&permit->members);
    rb_fifo_free(&permit->matches);
}
