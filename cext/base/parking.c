#include "base/parking.h"

#include <stdlib.h>
#include <sys/eventfd.h>

#include "base/fifo.h"
#include "base/map.h"

struct rb_lot {
    struct rb_node node;
    struct rb_map parked;
    struct rb_fifo woken;
    int bell; /* readable while any is woken */
};

static struct rb_list lots;
static _Thread_local struct rb_lot *own_lot;
static _Thread_local uint64_t parked_on;

void rb_parking_note(struct rb_signal *signal)
{
    parked_on = own_lot ? (uintptr_t)signal : 0;
    if (parked_on) {
        rb_map_put(&own_lot->parked, parked_on, own_lot);
        signal->parked = true;
    }
}

void rb_parking_tell(struct rb_signal *signal)
{
    uint64_t name = (uintptr_t)signal;
    signal->parked = false;
    for (struct rb_node *node = lots.first; node; node = node->next) {
        struct rb_lot *lot = RB_CONTAINER(node, struct rb_lot, node);
        if (!rb_map_get(&lot->parked, name))
            continue;
        rb_map_remove(&lot->parked, name);
        if (!rb_fifo_size(&lot->woken))
            eventfd_write(lot->bell, 1);
        *RB_PUSH(&lot->woken, uint64_t) = name;
    }
}

uint64_t rb_parking_take(void)
{
    uint64_t name = parked_on;
    parked_on = 0;
    return name;
}

struct rb_lot *rb_lot_create(int bell)
{
    own_lot = rb_alloc(sizeof *own_lot);
    own_lot->bell = bell;
    rb_lock();
    rb_list_append(&lots, &own_lot->node);
    rb_unlock();
    return own_lot;
}

uint64_t rb_lot_take(struct rb_lot *lot)
{
    uint64_t name = 0;
    eventfd_t count;
    rb_lock();
    if (rb_fifo_size(&lot->woken)) {
        name = *RB_ITEMS(&lot->woken, uint64_t);
        rb_fifo_drop(&lot->woken, sizeof name);
    } else {
        eventfd_read(lot->bell, &count);
    }
    rb_unlock();
    return name;
}

void rb_lot_destroy(struct rb_lot *lot)
{
    rb_lock();
    rb_list_remove(&lot->node);
    rb_unlock();
    if (own_lot == lot)
        own_lot = NULL;
    rb_map_free(&lot->parked);
    rb_fifo_free(&lot->woken);
    free(lot);
}
