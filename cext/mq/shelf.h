/* Memory for copies of records, which may be let go in any order. It comes in blocks, each of which
 * is used again once no range of it is held. Zeroed memory is an empty shelf. */
#ifndef RB_SHELF_H
#define RB_SHELF_H

#include "buffer/subscription.h"

struct rb_shelf {
    struct rb_fifo blocks; /* a hold on each; the one that is being filled is last */
    uint64_t used;         /* of that one */
};

/* `size` bytes to fill, with a reference to their hold, which is NULL if there is no memory. They
 * are for a receiver's buffer of `buffer_size`. A block is charged as far as it has been filled. */
struct rb_range rb_shelf_claim(struct rb_shelf *shelf, struct rb_account *account, uint64_t size,
                               uint64_t buffer_size);
/* Frees the blocks of which nothing is held. */
void rb_shelf_trim(struct rb_shelf *shelf);
/* Ranges that are held stay valid. */
void rb_shelf_free(struct rb_shelf *shelf);

#endif
