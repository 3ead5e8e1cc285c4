/* Queues a run of records for each seat of its audience. */
#include "mq/pass.h"

#define LEND_FROM (16 << 10)
/* A ring of its own takes mappings, so a shorter record is copied at once. */
#define LONG_FROM (256 << 10)

void rb_inlet_note_debt(struct rb_inlet *inlet, uint64_t outlet, uint64_t end)
{
    *RB_PUSH(&inlet->debts, struct rb_debt) = (struct rb_debt){outlet, end};
}

static bool is_large(const struct pass *pass)
{
    return pass->ring == pass->inlet->large;
}

/* A hold on the `size` bytes before `next`. The inlet parks until an overdraft ends, and always for
 * a large record, whose last word it holds in no other way. */
static struct rb_hold *hold_on(struct pass *pass, uint64_t size, bool overdraws)
{
    struct rb_hold **hold = overdraws || is_large(pass) ? &pass->overdraft : &pass->hold;
    if (!*hold) {
        *hold = rb_hold_create(pass->ring, pass->position - size);
        (*hold)->loan = rb_loan_ref(pass->loan);
    }
    return *hold;
}

static void queue_in_line(struct pass *pass, struct rb_outlet *outlet, uint64_t size)
{
    bool overdraws = size > rb_outlet_room_in_line(outlet) || is_large(pass);
    struct rb_range range = {hold_on(pass, size, overdraws), pass->position - size, size};
    rb_outlet_queue(outlet, (struct rb_load){.range = range, .lent = true}, overdraws);
    rb_inlet_wait_for(pass->inlet, outlet->round_trip);
    if (overdraws)
        rb_inlet_note_debt(pass->inlet, outlet->id, outlet->end + outlet->deferred_size);
}

/* Each seat was found to have room by itself. This is whether all together lack that much each. */
static bool is_crowded(const struct pass *pass, uint64_t size)
{
    size_t seats = RB_COUNT(&pass->router->audience, struct rb_seat);
    return seats > 1 && size > rb_memory_spare(pass->router) / 2 / seats;
}

bool rb_pass_copy_ahead(struct pass *pass)
{
    struct rb_inlet *inlet = pass->inlet;
    uint64_t size = pass->record.size, start = pass->origin + pass->position;
    if (inlet->ahead && (inlet->ahead_start != start || inlet->ahead->capacity != size))
        rb_ring_disown(&inlet->ahead);
    if (!inlet->ahead && size >= LONG_FROM && rb_turns_are_short() && !is_large(pass) &&
        size <= rb_memory_spare(pass->router) / 2)
        inlet->ahead = rb_ring_create(size);
    if (!inlet->ahead)
        return true;
    uint64_t have = rb_ring_head(inlet->ahead);
    /* Its filters run again before each step, and may leave nothing of any turn. */
    uint64_t more = rb_pace_copy(&pass->router->pace, size - have, pass->has_filters);
    memcpy(rb_ring_at(inlet->ahead, have), pass->next + have, more);
    rb_ring_advance(inlet->ahead, more);
    inlet->ahead_start = start;
    /* Its receivers are found as if it had no copy yet, or that could take up their room. */
    rb_ring_charge(inlet->ahead, pass->router->memory, have + more < size ? size : 0);
    return have + more == size;
}

/* One with just the run, for all who copy it, if it is too large for a copy each; or NULL. */
static struct rb_ring *own_ring(struct pass *pass, uint64_t size)
{
    pass->has_copied = true;
    if (is_large(pass))
        return pass->ring;
    if (!pass->copy && pass->inlet->ahead) {
        pass->copy = rb_ring_ref(pass->inlet->ahead);
        rb_ring_charge(pass->copy, pass->router->memory, size);
    }
    if (!pass->copy &&
        (size > pass->ring->capacity || (size > RB_LEAST_COPIES && is_crowded(pass, size))))
        pass->copy = rb_large_copy(pass->router, (struct rb_bytes){pass->next - size, size});
    return pass->copy;
}

static void set_aside(struct pass *pass, struct rb_outlet *outlet, uint64_t size,
                      enum rb_policy policy)
{
    /* Those who may drop messages never hold a publisher back, not even for a moment. */
    bool is_pledged =
        outlet->terms.resumes && !outlet->laggard && (policy == RB_REPLIES || policy == RB_BLOCK);
    rb_outlet_set_aside(outlet, (struct rb_bytes){pass->next - size, size}, own_ring(pass, size),
                        is_pledged ? hold_on(pass, size, false) : NULL);
}

static void note_strays(struct rb_router *router, uint64_t messages)
{
    router->strays += messages;
    router->stats.dropped += messages;
    rb_notice_post(&router->notice);
}

static struct rb_origin origin_of(const struct rb_inlet *inlet)
{
    return (struct rb_origin){inlet->terms.vault,
                              inlet->terms.of_replies || inlet->arrival.is_restricted,
                              inlet->arrival.has_parcels};
}

/* A flush by a client that does not resume would wait for the pledge. */
static bool is_pledged_to(const struct pass *pass, const struct rb_cohort *cohort)
{
    return pass->inlet->terms.resumes && !rb_cohort_keeps_newest(cohort);
}

void rb_pass_add_to_backlog(struct pass *pass, struct rb_cohort *cohort, struct rb_range copy,
                            uint64_t size, struct rb_traffic traffic)
{
    if (!copy.hold) {
        note_strays(pass->router, traffic.messages);
        return;
    }
    struct rb_load load = {copy, .pledge = is_pledged_to(pass, cohort) ? hold_on(pass, size, false)
                                                                       : NULL};
    rb_cohort_add(cohort, load, traffic, origin_of(pass->inlet));
    rb_hold_unref(copy.hold);
}

static struct rb_range copy_for(struct pass *pass, struct rb_cohort *cohort, uint64_t size)
{
    if (own_ring(pass, size))
        return (struct rb_range){rb_hold_create(own_ring(pass, size), 0), 0, size};
    struct rb_range copy = rb_cohort_claim(cohort, size);
    if (copy.hold)
        memcpy(rb_range_bytes(copy), pass->next - size, size);
    return copy;
}

/* Big records that are pledged anyway are dealt from where they lie. When the pledges lapse, each
 * group copies all that it has of every inlet, so there has to be room for that. */
static void queue_in_backlog(struct pass *pass, struct rb_cohort *cohort, uint64_t size,
                             struct rb_traffic traffic)
{
    if (!is_pledged_to(pass, cohort) || is_large(pass) || size < traffic.messages * LEND_FROM ||
        is_crowded(pass, pass->router->memory->used)) {
        rb_pass_add_to_backlog(pass, cohort, copy_for(pass, cohort, size), size, traffic);
        return;
    }
    struct rb_hold *hold = hold_on(pass, size, false);
    struct rb_load load = {{hold, pass->position - size, size}, hold, .lent = true};
    rb_cohort_add(cohort, load, traffic, origin_of(pass->inlet));
}

/* The hold keeps the publisher's credit back until the records are committed. */
void rb_pass_queue_in_log(struct pass *pass, struct rb_keeper *keeper, uint64_t size)
{
    struct rb_inlet *inlet = pass->inlet;
    uint64_t start = pass->position - size;
    bool blocks;
    struct rb_run run = {{hold_on(pass, size, false), start, size},
                         inlet->resumption.key,
                         inlet->resumption.base + pass->origin + start};
    if (pass->inquiry && rb_audience_is_abroad(pass->router, &blocks) && blocks)
        rb_inquiry_defer_logging(pass->inquiry, inlet, run, hold_on(pass, size, true));
    else
        rb_keeper_append(keeper, &inlet->source, run);
}

static void queue_across(struct pass *pass, struct rb_seat seat, uint64_t size,
                         struct rb_traffic traffic)
{
    uint64_t start = pass->position - size;
    if (seat.way == RB_ACROSS) {
        struct rb_range range = {hold_on(pass, size, false), start, size};
        rb_trunk_carry(seat.outlet->trunk,
                       (struct rb_consignment){pass->inlet, pass->origin + start, range, traffic,
                                               pass->inquiry});
    } else if (seat.way == RB_MISSED) {
        struct rb_peer *peer = seat.cohort ? seat.cohort->peer : seat.outlet->trunk->peer;
        rb_peer_miss(peer, !seat.cohort && peer->blocks, traffic.messages);
    } else if (seat.way == RB_ORPHANED) {
        uint64_t user = pass->inlet->arrival.user;
        queue_in_backlog(pass, rb_orphan_cohort(pass->router, seat.group, user), size, traffic);
    }
}

void rb_pass_queue_run(struct pass *pass, uint64_t size, struct rb_traffic traffic)
{
    struct rb_router *router = pass->router;
    size_t count = RB_COUNT(&router->audience, struct rb_seat);
    for (size_t i = 0; i < count; i++) {
        struct rb_seat seat = RB_ITEMS(&router->audience, struct rb_seat)[i];
        if (seat.way >= RB_ACROSS) {
            queue_across(pass, seat, size, traffic);
        } else if (seat.way == RB_OVERFLOW && !seat.outlet) {
            note_strays(router, traffic.messages);
        } else if (seat.way == RB_OVERFLOW) {
            rb_outlet_overflow(seat.outlet, traffic.messages);
        } else if (seat.way == RB_EXPIRED) {
            router->stats.expired += traffic.messages;
        } else if (seat.way == RB_IN_BACKLOG || seat.way == RB_DISPLACING) {
            if (seat.way == RB_DISPLACING)
                rb_newest_make_room(seat.cohort, seat.outlet, size);
            queue_in_backlog(pass, seat.cohort, size, traffic);
            rb_rate_spend(&router->pace.deliver, rb_weight_of(traffic.bytes, size));
        } else if (seat.way == RB_OWED) {
            struct rb_range copy = copy_for(pass, seat.cohort, size);
            if (copy.hold)
                rb_member_owe(seat.outlet, seat.cohort, (struct rb_load){.range = copy}, traffic,
                              (struct rb_origin){0});
            rb_hold_unref(copy.hold);
        } else {
            if (seat.way == RB_IN_LINE)
                queue_in_line(pass, seat.outlet, size);
            else
                set_aside(pass, seat.outlet, size,
                          seat.way == RB_AS_ANSWER ? RB_REPLIES : seat.outlet->terms.policy);
            rb_outlet_count(seat.outlet, traffic);
            if (!seat.outlet->trunk)
                rb_rate_spend(&router->pace.deliver, rb_weight_of(traffic.bytes, size));
            rb_traffic_add(seat.outlet->trunk ? &router->stats.crossed : &router->stats.out,
                           traffic);
        }
    }
    if (size >= traffic.messages * LONG_FROM)
        pass->inlet->copies_ahead = pass->has_copied;
    pass->has_copied = false;
    rb_ring_disown(&pass->copy);
    rb_ring_disown(&pass->inlet->ahead);
}
