#include "mq/log/pages.h"

#include <inttypes.h>
#include <stdlib.h>

#include "mq/log/walk.h"

/* One page may be larger, if a record is. */
#define MOST_SIZE (6 << 20)
#define MOST_PAGES 64
#define WAIT_FOR_MEMORY (50 * RB_MILLISECOND)

static struct rb_page *page_at(struct rb_node *node)
{
    return RB_CONTAINER(node, struct rb_page, node);
}

static uint64_t size_of(const struct rb_page *page)
{
    return page->chunk.capacity + page->lines.capacity;
}

static void free_page(struct rb_page *page)
{
    rb_fifo_free(&page->chunk);
    rb_fifo_free(&page->lines);
    free(page);
}

static struct rb_page *take_oldest(struct rb_pages *pages)
{
    struct rb_page *page = page_at(rb_list_pop(&pages->loaded));
    rb_account_set(pages->account, &pages->size, pages->size - size_of(page));
    return page;
}

void rb_pages_drop(struct rb_pages *pages, bool gently)
{
    while (pages->size > (gently ? 2 * MOST_SIZE : 0))
        free_page(take_oldest(pages));
}

static struct rb_page *take_blank(struct rb_pages *pages)
{
    rb_pages_drop(pages, true);
    bool is_full = pages->size >= MOST_SIZE || pages->loaded.count >= MOST_PAGES;
    return is_full ? take_oldest(pages) : rb_alloc(sizeof(struct rb_page));
}

/* Needs no lock. The batches that end before `wanted` have not been checked. */
static void find_lines(struct rb_page *page, uint64_t wanted)
{
    rb_fifo_clear(&page->lines);
    page->first = page->end = 0;
    for (struct rb_stored_batch batch; rb_chunk_take(&page->chunk, &batch);) {
        uint64_t end = batch.header.offset + batch.header.count;
        if (end <= wanted || !batch.header.count)
            continue;
        page->first = page->end ? page->first : batch.header.offset;
        page->end = end;
        struct rb_record record;
        for (uint64_t at = 0;
             rb_record_read(batch.records.data + at, batch.records.size - at, &record);
             at += record.size)
            *RB_PUSH(&page->lines, struct rb_line) =
                (struct rb_line){batch.records.data + at, batch.header.time};
    }
}

static bool is_kept(const struct rb_pages *pages, uint64_t offset)
{
    return offset >= rb_log_file(pages->log, 0)->first_offset;
}

/* Yields. Without an index, it can take several chunks to get there. */
static void load(struct rb_pages *pages, uint64_t offset)
{
    struct rb_page *page = take_blank(pages);
    enum rb_status status = RB_OK;
    if (pages->bookmark.offset != offset)
        pages->bookmark.position = 0;
    for (page->end = 0; !page->end && !status && pages->changed && is_kept(pages, offset);) {
        if ((status = rb_log_read_chunk(pages->log, &pages->bookmark, offset, 0, &page->chunk)))
            break;
        rb_unlock();
        find_lines(page, offset);
        rb_lock();
    }
    if (status && is_kept(pages, offset)) {
        rb_fail(RB_STORAGE, "cannot read offset %" PRIu64 ": %s", offset, rb_failure());
        free(pages->fault);
        pages->fault = rb_strdup(rb_failure());
        pages->fault_at = offset;
    }
    if (!page->end) {
        free_page(page);
        return;
    }
    page->file = pages->bookmark.file;
    rb_account_set(pages->account, &pages->size, pages->size + size_of(page));
    rb_list_append(&pages->loaded, &page->node);
}

static void free_pages(struct rb_pages *pages)
{
    rb_pages_drop(pages, false);
    rb_account_unref(pages->account);
    rb_log_unref(pages->log);
    free(pages->fault);
    free(pages);
}

static void run(struct rb_errand *errand, struct rb_fifo *chunk)
{
    (void)chunk;
    struct rb_pages *pages = RB_CONTAINER(errand, struct rb_pages, errand);
    const struct rb_account *account = pages->account;
    if (pages->wanted != RB_ANY_OFFSET && account &&
        rb_account_room(account) < rb_account_most(account) / 8) {
        rb_pages_drop(pages, false);
        rb_log_set_alarm(pages->log, rb_now() + WAIT_FOR_MEMORY);
    } else if (pages->wanted != RB_ANY_OFFSET) {
        pages->loading = true;
        load(pages, pages->wanted);
        pages->loading = false;
        pages->wanted = RB_ANY_OFFSET;
    }
    if (pages->changed)
        rb_task_defer(pages->changed);
    else
        free_pages(pages);
}

struct rb_pages *rb_pages_create(struct rb_log *log, struct rb_task *changed)
{
    struct rb_pages *pages = rb_alloc(sizeof *pages);
    *pages = (struct rb_pages){
        .errand.run = run, .log = log, .wanted = RB_ANY_OFFSET, .changed = changed};
    if (rb_errand_start(log, &pages->errand) == RB_OK)
        return pages;
    free(pages);
    return NULL;
}

const struct rb_page *rb_pages_find(struct rb_pages *pages, uint64_t offset)
{
    for (struct rb_node *node = pages->loaded.last; node; node = node->previous) {
        struct rb_page *page = page_at(node);
        if (offset < page->first || offset >= page->end)
            continue;
        if (node->next) {
            rb_list_remove(node);
            rb_list_append(&pages->loaded, node);
        }
        return page;
    }
    if (pages->wanted == RB_ANY_OFFSET && !(pages->fault && offset >= pages->fault_at)) {
        pages->wanted = offset;
        rb_errand_wake(pages->log, &pages->errand);
    }
    return NULL;
}

void rb_pages_pass(struct rb_pages *pages)
{
    struct rb_node *node = pages->loaded.last;
    rb_list_remove(node);
    rb_list_insert_after(&pages->loaded, NULL, node);
}

void rb_pages_clear_fault(struct rb_pages *pages)
{
    free(pages->fault);
    pages->fault = NULL;
}

void rb_pages_destroy(struct rb_pages *pages)
{
    pages->changed = NULL;
    rb_list_remove(&pages->errand.node);
    if (!pages->loading)
        free_pages(pages);
}
