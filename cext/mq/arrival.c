/* The end of a trunk in the broker that it leads to: the notes that come, and what goes back. */
#include "mq/peer.h"

static void send_want(struct rb_inlet *inlet, uint64_t value, uint64_t appetite)
{
    struct rb_want_body body = {.appetite = (uint32_t)rb_min(appetite, UINT32_MAX)};
    if (!inlet->input)
        return;
    struct rb_frame frame = {RB_FRAME_WANT, 0, sizeof body, inlet->input->bid, value};
    rb_link_put(&inlet->input->conn->link, frame, &body);
}

void rb_arrival_refuse(struct rb_inlet *inlet, uint64_t position)
{
    send_want(inlet, inlet->resumption.base + position, 0);
}

void rb_arrivals_ask(const struct rb_cohort *cohort, uint64_t messages)
{
    RB_EACH (node, &cohort->group->router->parcel_trunks)
        send_want(RB_CONTAINER(node, struct rb_inlet, arrival.node), cohort->key, messages);
}

static bool heed_handed(struct rb_inlet *inlet, const struct rb_record *note)
{
    struct rb_trunk_end *arrival = &inlet->arrival;
    struct rb_handed handed;
    if (note->payload.size != sizeof handed)
        return false;
    memcpy(&handed, note->payload.data, sizeof handed);
    arrival->group = note->envelope.address;
    arrival->cohort = note->envelope.token;
    arrival->user = handed.user;
    arrival->is_restricted = handed.is_restricted;
    struct rb_cohort *cohort = rb_map_get(&inlet->router->cohorts, arrival->cohort);
    if (cohort && cohort->members.first) {
        rb_list_append(&cohort->group->unasked, &cohort->unasked);
        rb_task_defer(&cohort->group->dealing);
    }
    return true;
}

/* Returns whether the note is well-formed. */
bool rb_arrival_heed(struct rb_inlet *inlet, const struct rb_record *note)
{
    if (note->kind == RB_HANDED)
        return heed_handed(inlet, note);
    if (note->envelope.token)
        *RB_PUSH(&inlet->arrival.groups, uint64_t) = note->envelope.address;
    else
        rb_fifo_clear(&inlet->arrival.groups);
    return true;
}

void rb_inlet_make_trunk(struct rb_inlet *inlet, uint32_t index, const struct rb_inlet *elder)
{
    struct rb_trunk_end *arrival = &inlet->arrival;
    rb_lock();
    if (elder) {
        const struct rb_fifo *groups = &elder->arrival.groups;
        *arrival = elder->arrival;
        arrival->node = (struct rb_node){0};
        arrival->groups = (struct rb_fifo){0};
        rb_fifo_append(&arrival->groups, rb_fifo_front(groups), rb_fifo_size(groups));
    }
    arrival->is_trunk = true;
    arrival->has_parcels = index == RB_PARCEL_TRUNK;
    if (arrival->has_parcels)
        rb_list_append(&inlet->router->parcel_trunks, &arrival->node);
    rb_unlock();
}

void rb_arrival_end(struct rb_inlet *inlet)
{
    rb_list_remove(&inlet->arrival.node);
    rb_fifo_free(&inlet->arrival.groups);
}
