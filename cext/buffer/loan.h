/* A loan is a stretch of a stream whose bytes lie in a pool, and not in the stream's ring. It keeps
 * its full size in the stream's positions. The process that made a pool writes it, and any other
 * can only read it, so a loan passes from process to process without a copy.
 *
 * slots.c makes pools and fills them, lending.c sends loans, and borrowing.c receives them. */
#ifndef RB_LOAN_H
#define RB_LOAN_H

#include "base/list.h"
#include "base/region.h"

struct rb_loan;
struct rb_pool;

/* The owner's. Neither yields. */
struct rb_pool_ops {
    /* Nobody reads the loan's bytes any more. */
    void (*returned)(const struct rb_loan *loan);
    /* Someone has the pool who is no longer a receiver, so nothing more may be written there. */
    void (*recalled)(struct rb_pool *pool);
};

struct rb_pool {
    size_t references; /* the owner's, and one for each loan */
    uint64_t id;       /* never used again in this process */
    uint64_t name;     /* the id that its lender gave it, if it is borrowed */
    struct rb_region *region;
    int fd; /* -1 if it cannot be passed on */
    bool is_recalled;
    struct rb_list showings;
    const struct rb_pool_ops *ops; /* NULL once the owner has let go */
    void *owner;
};

/* A peer has the pool, until `ended` says that the pool is gone. */
struct rb_showing {
    struct rb_node node;
    struct rb_pool *pool;
    enum {
        RB_UNANSWERED,
        RB_MAPPED,
        RB_REFUSED
    } answer;
    void (*ended)(struct rb_showing *showing);
    void *owner;
};

struct rb_loan {
    struct rb_node node; /* in its ring */
    size_t references;
    struct rb_pool *pool;
    uint8_t *bytes;
    uint64_t start, size;
    /* It is passed on as a loan only if `passes`, and its first `front` bytes are copied too. */
    bool passes;
    uint64_t front;
};

/* A new pool or loan has one reference; NULL is a failure. */
struct rb_pool *rb_pool_create(uint64_t size, const struct rb_pool_ops *ops, void *owner);
/* Takes `fd`, and with `passes_on` keeps it if the process has descriptors to spare. What all the
 * pools of other processes may take of its addresses has a limit. */
struct rb_pool *rb_pool_map(int fd, uint64_t size, bool passes_on, const struct rb_pool_ops *ops,
                            void *owner);
void rb_pool_recall(struct rb_pool *pool);
/* Drops the owner's reference. It hears no more. */
void rb_pool_disown(struct rb_pool *pool);

struct rb_loan *rb_loan_create(struct rb_pool *pool, uint64_t offset, uint64_t size);
void rb_loan_unref(struct rb_loan *loan);
/* Entry. The same. */
void rb_loan_let_go(struct rb_loan *loan);

static inline struct rb_loan *rb_loan_ref(struct rb_loan *loan)
{
    if (loan)
        loan->references++;
    return loan;
}

static inline uint64_t rb_loan_offset(const struct rb_loan *loan)
{
    return (uint64_t)(loan->bytes - loan->pool->region->base);
}

static inline uint64_t rb_loan_end(const struct rb_loan *loan)
{
    return loan->start + loan->size;
}

static inline struct rb_loan *rb_loan_at(struct rb_node *node)
{
    return node ? RB_CONTAINER(node, struct rb_loan, node) : NULL;
}

#endif
