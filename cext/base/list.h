/* An intrusive doubly linked list. Zeroed memory is an empty list, or a node in no list. */
#ifndef RB_LIST_H
#define RB_LIST_H

#include <stdbool.h>
#include <stddef.h>

#define RB_CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

struct rb_node {
    struct rb_node *previous, *next;
    struct rb_list *list;
};

struct rb_list {
    struct rb_node *first, *last;
    size_t count;
};

/* The body may remove `node`, but no other. */
#define RB_EACH(node, list)                                                                        \
    for (struct rb_node *node = (list)->first, *node##_next;                                       \
         node && (node##_next = node->next, true); node = node##_next)

/* `node` is in no list. It comes first if `previous` is NULL. */
static inline void rb_list_insert_after(struct rb_list *list, struct rb_node *previous,
                                        struct rb_node *node)
{
    struct rb_node **link = previous ? &previous->next : &list->first;
    *node = (struct rb_node){previous, *link, list};
    *(node->next ? &node->next->previous : &list->last) = node;
    *link = node;
    list->count++;
}

/* Does nothing if the node is in a list already. */
static inline void rb_list_append(struct rb_list *list, struct rb_node *node)
{
    if (!node->list)
        rb_list_insert_after(list, list->last, node);
}

/* Does nothing if the node is in no list. */
static inline void rb_list_remove(struct rb_node *node)
{
    struct rb_list *list = node->list;
    if (!list)
        return;
    *(node->previous ? &node->previous->next : &list->first) = node->next;
    *(node->next ? &node->next->previous : &list->last) = node->previous;
    list->count--;
    *node = (struct rb_node){0};
}

static inline struct rb_node *rb_list_pop(struct rb_list *list)
{
    struct rb_node *node = list->first;
    if (node)
        rb_list_remove(node);
    return node;
}

#endif
