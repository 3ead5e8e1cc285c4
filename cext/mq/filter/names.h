/* The names of headers that some filter asks about, and their values in the one event, a message
 * or a row, that is being matched. Its owner lets one thread at a time use it, and with it the
 * rules and indexes that share it. Zeroed memory has no names. */
#ifndef RB_FILTER_NAMES_H
#define RB_FILTER_NAMES_H

#include "base/fifo.h"
#include "mq/filter/value.h"

struct rb_name {
    struct rb_value value;  /* in the event */
    struct rb_value spelt;  /* the number or truth that it spells, if it came as text; or missing */
    double number;          /* rb_value_number of whichever is one */
    struct rb_map branches; /* the indexes' own */
    struct rb_name *twin;   /* the next with the same hash */
    size_t references;
    struct rb_bytes text;
};

struct rb_names {
    struct rb_map by_hash;
    struct rb_fifo present; /* those that the event has, each once */
    uint64_t event;         /* counts them */
    size_t by_size[RB_MAX_HEADER_NAME + 1];
};

/* Adds a reference. `text` has at most RB_MAX_HEADER_NAME bytes. */
struct rb_name *rb_names_take(struct rb_names *names, struct rb_bytes text);
void rb_names_drop(struct rb_names *names, struct rb_name *name);
struct rb_name *rb_names_find(const struct rb_names *names, struct rb_bytes text);

/* Starts an event that has nothing. */
void rb_names_clear(struct rb_names *names);
/* Starts the event that has these encoded headers, which stay where they are while it lasts. With
 * `is_text` they came as text, so a string also counts as what it spells. */
void rb_names_read(struct rb_names *names, struct rb_bytes headers, bool is_text);

/* Its value, as that sort if it has that. */
static inline const struct rb_value *rb_name_as(const struct rb_name *name, uint8_t sort)
{
    return name->spelt.sort && name->spelt.sort == sort ? &name->spelt : &name->value;
}

static inline void rb_names_set(struct rb_names *names, struct rb_name *name, struct rb_value value)
{
    if (name->value.sort == RB_MISSING)
        *RB_PUSH(&names->present, struct rb_name *) = name;
    name->value = value;
    name->number = rb_value_number(&value);
}

#endif
