#include "mq/log/marks.h"

#include <stdlib.h>

#include "base/status.h"

struct entry {
    struct rb_node node;
    struct rb_mark mark;
};

const struct rb_mark *rb_marks_get(const struct rb_marks *marks, uint64_t key)
{
    const struct entry *entry = rb_map_get(&marks->by_key, key);
    return entry ? &entry->mark : NULL;
}

void rb_marks_put(struct rb_marks *marks, const struct rb_mark *mark)
{
    struct rb_list *kind = &marks->by_age[mark->run != 0];
    struct entry *entry = rb_map_get(&marks->by_key, mark->key);
    if (!entry)
        rb_map_put(&marks->by_key, mark->key, entry = rb_alloc(sizeof *entry));
    entry->mark = *mark;
    rb_list_remove(&entry->node);
    rb_list_append(kind, &entry->node);
    if (kind->count > RB_MOST_MARKS) {
        entry = RB_CONTAINER(rb_list_pop(kind), struct entry, node);
        rb_map_remove(&marks->by_key, entry->mark.key);
        free(entry);
    }
}

void rb_marks_list(const struct rb_marks *marks, struct rb_fifo *list)
{
    for (int kind = 0; kind < 2; kind++)
        RB_EACH (node, &marks->by_age[kind])
            *RB_PUSH(list, struct rb_mark) = RB_CONTAINER(node, struct entry, node)->mark;
}

void rb_marks_free(struct rb_marks *marks)
{
    for (int kind = 0; kind < 2; kind++)
        for (struct rb_node *node; (node = rb_list_pop(&marks->by_age[kind]));)
            free(RB_CONTAINER(node, struct entry, node));
    rb_map_free(&marks->by_key);
}
