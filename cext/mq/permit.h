/* The topics on which a client may send. NULL permits every topic. It needs no lock of its own, but
 * only one thread at a time may ask it. */
#ifndef RB_PERMIT_H
#define RB_PERMIT_H

#include "mq/trie.h"

struct rb_permit {
    struct rb_trie trie;
    struct rb_fifo members; /* each a `struct rb_node *` in the trie */
    struct rb_fifo matches;
};

/* Zeroed memory permits nothing. `pattern` is well-formed. */
void rb_permit_add(struct rb_permit *permit, struct rb_bytes pattern);
void rb_permit_clear(struct rb_permit *permit);

static inline bool rb_permit_allows(struct rb_permit *permit, struct rb_bytes topic)
{
    if (!permit)
        return true;
    rb_trie_match(&permit->trie, topic, &permit->matches);
    return rb_fifo_size(&permit->matches);
}

#endif
