/* The parts of a log that one user has needed lately, in memory, for a user that reads out of
 * order. It never waits: it looks, and is told when it is worth looking again. */
#ifndef RB_LOG_PAGES_H
#define RB_LOG_PAGES_H

#include "mq/log/errand.h"

struct rb_line {
    const uint8_t *bytes; /* of the record */
    uint64_t time;
};

/* Consecutive records of one file. */
struct rb_page {
    struct rb_node node;
    uint64_t file, first, end;
    struct rb_fifo chunk, lines;
};

struct rb_pages {
    struct rb_errand errand;
    struct rb_log *log;
    struct rb_list loaded; /* the one that was used last is last */
    uint64_t size;
    struct rb_account *account; /* that is charged for that, with a reference; or NULL */
    uint64_t wanted;            /* the offset to load, or RB_ANY_OFFSET */
    struct rb_bookmark bookmark;
    char *fault;       /* why a load has failed */
    uint64_t fault_at; /* Until that is cleared, there is no load from this offset on. */
    bool loading;
    /* Deferred after each load, and when the log has changed. NULL once the user has let go. */
    struct rb_task *changed;
};

/* NULL on failure. */
struct rb_pages *rb_pages_create(struct rb_log *log, struct rb_task *changed);
/* The page that has `offset`, valid until the lock is let go. If there is none, it is loaded,
 * unless another has been asked for already. The log has that offset. */
const struct rb_page *rb_pages_find(struct rb_pages *pages, uint64_t offset);
/* The page that was found last will not be needed soon. */
void rb_pages_pass(struct rb_pages *pages);
/* Frees them all, or with `gently` only as many as are over the limit. */
void rb_pages_drop(struct rb_pages *pages, bool gently);
void rb_pages_clear_fault(struct rb_pages *pages);
void rb_pages_destroy(struct rb_pages *pages);

static inline struct rb_line rb_page_line(const struct rb_page *page, uint64_t offset)
{
    return RB_ITEMS(&page->lines, struct rb_line)[offset - page->first];
}

#endif
