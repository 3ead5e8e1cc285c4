#include "mq/filter/names.h"

#include <stdlib.h>

#include "base/status.h"
#include "mq/filter/spelling.h"

struct rb_name *rb_names_find(const struct rb_names *names, struct rb_bytes text)
{
    if (text.size > RB_MAX_HEADER_NAME || !names->by_size[text.size])
        return NULL;
    struct rb_name *name = rb_map_get(&names->by_hash, rb_hash_bytes(0, text));
    while (name && !rb_bytes_equal(name->text, text))
        name = name->twin;
    return name;
}

struct rb_name *rb_names_take(struct rb_names *names, struct rb_bytes text)
{
    struct rb_name *name = rb_names_find(names, text);
    if (!name) {
        uint64_t hash = rb_hash_bytes(0, text);
        name = rb_alloc(sizeof *name + text.size);
        name->text = (struct rb_bytes){memcpy(name + 1, text.data, text.size), text.size};
        name->number = NAN;
        name->twin = rb_map_get(&names->by_hash, hash);
        rb_map_put(&names->by_hash, hash, name);
        names->by_size[text.size]++;
    }
    name->references++;
    return name;
}

void rb_names_drop(struct rb_names *names, struct rb_name *name)
{
    if (--name->references)
        return;
    rb_names_clear(names);
    uint64_t hash = rb_hash_bytes(0, name->text);
    struct rb_name *first = rb_map_get(&names->by_hash, hash), **link = &first;
    while (*link != name)
        link = &(*link)->twin;
    *link = name->twin;
    if (first)
        rb_map_put(&names->by_hash, hash, first);
    else
        rb_map_remove(&names->by_hash, hash);
    names->by_size[name->text.size]--;
    rb_map_free(&name->branches);
    free(name);
    if (!names->by_hash.count) {
        rb_map_free(&names->by_hash);
        rb_fifo_free(&names->present);
    }
}

void rb_names_clear(struct rb_names *names)
{
    struct rb_name **present = RB_ITEMS(&names->present, struct rb_name *);
    for (size_t i = 0; i < RB_COUNT(&names->present, struct rb_name *); i++) {
        present[i]->value.sort = present[i]->spelt.sort = RB_MISSING;
        present[i]->number = NAN;
    }
    rb_fifo_clear(&names->present);
    names->event++;
}

void rb_names_read(struct rb_names *names, struct rb_bytes headers, bool is_text)
{
    rb_names_clear(names);
    for (struct rb_header header; rb_header_next(&headers, &header);) {
        struct rb_name *name = rb_names_find(names, header.name);
        if (!name)
            continue;
        rb_names_set(names, name, rb_value_of(header.type, header.value));
        if (is_text && header.type == RB_HEADER_STRING) {
            name->spelt = rb_value_spelt_by(header.value);
            name->number = rb_value_number(&name->spelt);
        }
    }
}
