/* One pass over an inlet. Consecutive records that match the same patterns and filters form a run,
 * which is queued as one range: so a record costs a look at its prefix, and a walk of the trie only
 * if its topic differs from the one before. */
#include "mq/audience.h"

/* How far one pass may go beyond its outlets' credit: enough for a fair share of a busy one. */
enum {
    OVERDRAFT_BYTES = 128 << 10,
    OVERDRAFT_RUNS = 64
};

#define LEND_FROM (16 << 10)

struct pass {
    struct rb_router *router;
    struct rb_inlet *inlet;
    struct rb_ring *ring;
    struct rb_loan *loan;
    struct rb_ring *copy; /* of the loan, once own_ring has made one */
    const uint8_t *next;  /* the first record that is not in a run */
    uint64_t position, end;
    uint64_t origin;         /* the inlet's position at the ring's 0 */
    struct rb_record record; /* the one at `next` */
    uint8_t topic[RB_MAX_TOPIC];
    size_t topic_size;                /* of the topic that `matches` is for; 0 at first */
    bool has_filters;                 /* some of those patterns have filters */
    struct rb_hold *hold, *overdraft; /* each made when it is first needed */
    uint64_t overdrawn_bytes, overdrawn_runs;
    struct rb_inquiry *inquiry; /* for the request that is being queued, or NULL */
};

static enum rb_step malformed(const char *what, const char *fault)
{
    rb_fail(RB_LOST, "protocol error: %s %s", what, fault);
    return RB_MALFORMED;
}

static struct rb_bytes bytes_of(const struct rb_fifo *fifo)
{
    return (struct rb_bytes){rb_fifo_front(fifo), rb_fifo_size(fifo)};
}

/* Makes `next` the present one, unless the two are equal. */
static bool take_if_other(struct rb_fifo *present, struct rb_fifo *next)
{
    if (rb_bytes_equal(bytes_of(next), bytes_of(present)))
        return false;
    struct rb_fifo spare = *present;
    *present = *next;
    *next = spare;
    return true;
}

static enum rb_step match_topic(struct pass *pass)
{
    struct rb_router *router = pass->router;
    bool is_first = !pass->topic_size;
    pass->topic_size = pass->record.topic.size;
    struct rb_bytes topic = {memcpy(pass->topic, pass->record.topic.data, pass->topic_size),
                             pass->topic_size};
    const char *fault = rb_topic_fault(topic, false);
    if (fault)
        return malformed("a topic", fault);
    /* A client is told what it may send, and checks that itself. */
    if (!rb_permit_allows(pass->inlet->terms.permit, topic))
        return malformed("a topic", "is outside the permission of this client's user");
    rb_trie_match(&router->trie, topic, &router->next_matches);
    bool is_same = !take_if_other(&router->matches, &router->next_matches);
    if (!is_same || is_first) {
        rb_filter_sets_find(router, &router->matches, &router->matched_filter_sets);
        pass->has_filters = rb_fifo_size(&router->matched_filter_sets);
        rb_fifo_clear(&router->passed);
    }
    return is_same ? RB_SAME_MATCHES : RB_OTHER_MATCHES;
}

static enum rb_step match_filters(struct pass *pass, enum rb_step by_topic)
{
    struct rb_router *router = pass->router;
    rb_filter_sets_match(router, &router->matched_filter_sets, pass->record.headers,
                         &router->next_passed);
    return take_if_other(&router->passed, &router->next_passed) ? RB_OTHER_MATCHES : by_topic;
}

/* Whether the inlet's client may send a record of that kind, other than padding. */
static bool may_send(const struct rb_terms *terms, uint8_t kind)
{
    if (terms->of_replies ? kind == RB_REPLY : kind <= RB_REQUEST)
        return true;
    return kind == RB_RETURNED && terms->resumes && !terms->stage;
}

static bool is_note(const struct rb_inlet *inlet, uint8_t kind)
{
    return inlet->arrival.is_trunk &&
           kind == (inlet->arrival.has_parcels ? RB_HANDED : RB_FOR_GROUP);
}

/* Reads and checks the record at `next`, and leaves its matches in the router. */
static inline enum rb_step look(struct pass *pass)
{
    struct rb_record *record = &pass->record;
    if (!rb_record_read(pass->next, pass->end - pass->position, record))
        return record->size <= pass->ring->capacity ? RB_INCOMPLETE : RB_LARGE;
    if (!may_send(&pass->inlet->terms, record->kind))
        return record->kind == RB_PADDING || is_note(pass->inlet, record->kind)
                   ? RB_OTHER_MATCHES
                   : malformed("a record", "is of a kind that this client may not send");
    if (record->payload.size - rb_record_wrapping(record) > pass->router->max_payload)
        return malformed("a record", "is larger than max_message_size");
    if (record->headers.size && !rb_headers_are_valid(record->headers))
        return malformed("a record", "has malformed headers");
    struct rb_bytes last = {pass->topic, pass->topic_size};
    enum rb_step step =
        last.size && rb_bytes_equal(record->topic, last) ? RB_SAME_MATCHES : match_topic(pass);
    return pass->has_filters && step != RB_MALFORMED ? match_filters(pass, step) : step;
}

static void note_debt(struct rb_inlet *inlet, uint64_t outlet, uint64_t end)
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
        note_debt(pass->inlet, outlet->id, outlet->end + outlet->deferred_size);
}

/* For a record that is larger than the inlet's ring: one with just that, for all who copy it. */
static struct rb_ring *own_ring(struct pass *pass, uint64_t size)
{
    if (pass->loan && !pass->copy && size == pass->loan->size && size > pass->ring->capacity)
        pass->copy = rb_large_copy(pass->loan);
    return is_large(pass) ? pass->ring : pass->copy;
}

static void set_aside(struct pass *pass, struct rb_outlet *outlet, uint64_t size)
{
    /* Those who may drop messages never hold a publisher back, not even for a moment. */
    enum rb_policy policy = outlet->terms.policy;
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

/* Takes over the reference to `copy`, which is of the `size` bytes before `next`. */
static void add_to_backlog(struct pass *pass, struct rb_cohort *cohort, struct rb_range copy,
                           uint64_t size, struct rb_traffic traffic)
{
    const struct rb_terms *terms = &pass->inlet->terms;
    if (!copy.hold) {
        note_strays(pass->router, traffic.messages);
        return;
    }
    /* A flush by a client that does not resume would wait for the pledge. */
    struct rb_load load = {copy, .pledge = terms->resumes ? hold_on(pass, size, false) : NULL};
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

/* Big records that are pledged anyway are dealt from where they lie. */
static void queue_in_backlog(struct pass *pass, struct rb_cohort *cohort, uint64_t size,
                             struct rb_traffic traffic)
{
    const struct rb_terms *terms = &pass->inlet->terms;
    if (!terms->resumes || is_large(pass) || size < traffic.messages * LEND_FROM) {
        add_to_backlog(pass, cohort, copy_for(pass, cohort, size), size, traffic);
        return;
    }
    struct rb_hold *hold = hold_on(pass, size, false);
    struct rb_load load = {{hold, pass->position - size, size}, hold, .lent = true};
    rb_cohort_add(cohort, load, traffic, origin_of(pass->inlet));
}

/* The hold keeps the publisher's credit back until the records are committed. */
static void queue_in_log(struct pass *pass, struct rb_keeper *keeper, uint64_t size)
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

/* Queues the `size` bytes before `next`. */
static void queue_run(struct pass *pass, uint64_t size, struct rb_traffic traffic)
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
        } else if (seat.way == RB_IN_BACKLOG) {
            queue_in_backlog(pass, seat.cohort, size, traffic);
        } else if (seat.way == RB_OWED) {
            struct rb_range copy = copy_for(pass, seat.cohort, size);
            if (copy.hold)
                rb_member_owe(seat.outlet, seat.cohort, (struct rb_load){.range = copy}, traffic,
                              (struct rb_origin){0});
            rb_hold_unref(copy.hold);
        } else {
            (seat.way == RB_IN_LINE ? queue_in_line : set_aside)(pass, seat.outlet, size);
            rb_traffic_add(&seat.outlet->traffic, traffic);
            rb_traffic_add(seat.outlet->trunk ? &router->stats.crossed : &router->stats.out,
                           traffic);
        }
    }
}

static enum rb_step skip(struct pass *pass)
{
    pass->next += pass->record.size;
    pass->position += pass->record.size;
    return look(pass);
}

/* Moves past the record that was looked at, and those after it that can go with it. */
static enum rb_step take_run(struct pass *pass, uint64_t room, uint64_t least,
                             struct rb_traffic *total)
{
    const struct rb_record *record = &pass->record;
    struct rb_traffic traffic = {0};
    enum rb_step step;
    do {
        room -= rb_min(room, record->size);
        pass->next += record->size;
        pass->position += record->size;
        rb_traffic_add(&traffic, (struct rb_traffic){1, record->payload.size});
    } while ((step = look(pass)) == RB_SAME_MATCHES && record->size <= room &&
             record->size > least && record->kind == RB_PLAIN);
    *total = traffic;
    return step;
}

/* For records that subscribers are not to get: they have had them, or will at the commit. */
static enum rb_step route_to_log(struct pass *pass, uint64_t room)
{
    struct rb_inlet *inlet = pass->inlet;
    struct rb_keeper *keeper =
        inlet->terms.stage ? inlet->terms.stage : rb_audience_of_logs(pass->router).keeper;
    struct rb_traffic traffic;
    uint64_t start = pass->position;
    enum rb_step step = take_run(pass, room, 0, &traffic);
    if (keeper)
        queue_in_log(pass, keeper, pass->position - start);
    if (inlet->terms.stage)
        rb_traffic_add(&inlet->traffic, traffic);
    return step;
}

/* For a request. Returns whether it may have a responder. */
static bool inquire(struct pass *pass)
{
    struct rb_router *router = pass->router;
    const struct rb_record *record = &pass->record;
    struct rb_bytes topic = {pass->topic, pass->topic_size};
    bool blocks;
    if (rb_audience_is_abroad(router, &blocks))
        pass->inquiry = rb_inquiry_create(router, record->envelope, topic);
    if (rb_fifo_size(&router->audience))
        return true;
    if (pass->inlet->arrival.is_trunk)
        rb_arrival_refuse(pass->inlet, pass->origin + pass->position + record->size);
    else
        rb_say_no_responders(router, record->envelope, topic);
    return false;
}

static struct rb_reach find_audience(struct pass *pass)
{
    struct rb_router *router = pass->router;
    const struct rb_record *record = &pass->record;
    const struct rb_terms *terms = &pass->inlet->terms;
    if (record->kind == RB_REPLY)
        return rb_audience_of_reply(router, record,
                                    (struct rb_bytes){pass->topic, pass->topic_size},
                                    !pass->inlet->arrival.is_trunk);
    /* A subscriber may not publish, so what it returns is only for those who are its equals. */
    if (record->kind == RB_RETURNED)
        return rb_audience_of_returned(router, record, terms->of_replies ? &terms->user : NULL);
    return pass->inlet->arrival.has_parcels ? rb_audience_of_handed(pass->inlet, record)
                                            : rb_audience_of_matches(pass->inlet, record);
}

static enum rb_step wait_for_room(struct pass *pass, struct rb_reach reach)
{
    const struct rb_inlet *inlet = pass->inlet;
    if (reach.waits_for_peer && pass->router->closing && inlet->terms.resumes)
        return RB_INCOMPLETE; /* Its client keeps it for the next broker. */
    note_debt(pass->inlet, reach.holder, UINT64_MAX);
    return RB_WAITING;
}

/* Puts a returned message back as the record that it was. */
static enum rb_step route_returned(struct pass *pass)
{
    struct rb_router *router = pass->router;
    struct rb_reach reach = find_audience(pass);
    if (reach.waits)
        return wait_for_room(pass, reach);
    bool is_early = rb_now() - pass->inlet->made_at < router->patience;
    if (!rb_fifo_size(&router->audience) && router->closing)
        return RB_INCOMPLETE; /* Its client keeps it for the next broker. */
    if (!rb_fifo_size(&router->audience) && is_early) {
        router->has_early_returns = true;
        rb_router_review_soon(router);
        return RB_WAITING;
    }
    struct rb_record record = pass->record;
    struct rb_envelope envelope = {0};
    size_t wrapping = rb_record_wrapping(&record);
    memcpy(&envelope, record.payload.data, wrapping);
    record.payload =
        (struct rb_bytes){record.payload.data + wrapping, record.payload.size - wrapping};
    struct rb_cohort *cohort = NULL;
    struct rb_range copy = {0};
    if (rb_fifo_size(&router->audience)) {
        cohort = RB_ITEMS(&router->audience, struct rb_seat)->cohort;
        copy = rb_cohort_claim(cohort, record.size - sizeof envelope);
    }
    if (copy.hold)
        rb_record_write_as(rb_range_bytes(copy), wrapping ? RB_REQUEST : RB_PLAIN, envelope,
                           (struct rb_bytes){pass->topic, pass->topic_size}, record.headers,
                           record.payload);
    enum rb_step step = skip(pass);
    add_to_backlog(pass, cohort, copy, record.size, (struct rb_traffic){1, record.payload.size});
    return step;
}

static enum rb_step route_to_all(struct pass *pass)
{
    struct rb_router *router = pass->router;
    const struct rb_record *record = &pass->record;
    struct rb_reach reach = find_audience(pass);
    if (reach.waits)
        return wait_for_room(pass, reach);
    /* A call that fails must have no effect, or a retry would double it. */
    if (record->kind == RB_REQUEST && !inquire(pass))
        reach.keeper = NULL;
    uint64_t start = pass->position;
    bool overdraws = record->size > reach.in_line;
    uint64_t room = overdraws ? OVERDRAFT_BYTES - pass->overdrawn_bytes : reach.in_line;
    struct rb_traffic traffic;
    enum rb_step step = take_run(pass, record->kind == RB_PLAIN ? rb_min(room, reach.copied) : 0,
                                 reach.overflow, &traffic);
    queue_run(pass, pass->position - start, traffic);
    if (reach.keeper && (!pass->inlet->cursor || pass->inlet->resumption.key))
        queue_in_log(pass, reach.keeper, pass->position - start);
    rb_traffic_add(&pass->inlet->traffic, traffic);
    pass->inquiry = NULL;
    if (!pass->inlet->arrival.is_trunk) {
        rb_traffic_add(&router->stats.in, traffic);
        if (!reach.keeper && !rb_fifo_size(&router->audience))
            router->stats.unmatched += traffic.messages;
    }
    if (overdraws) {
        pass->overdrawn_bytes += pass->position - start;
        pass->overdrawn_runs++;
    }
    return step;
}

/* Whether a log would have kept the record, when subscribers first got it. */
static bool was_for_logs(struct pass *pass)
{
    if (pass->record.kind != RB_REQUEST)
        return pass->record.kind == RB_PLAIN;
    return find_audience(pass).waits || rb_fifo_size(&pass->router->audience);
}

static enum rb_step route_next(struct pass *pass)
{
    const struct rb_inlet *inlet = pass->inlet;
    uint64_t position = pass->origin + pass->position, repeats = inlet->resumption.repeats;
    if (pass->record.kind == RB_PADDING || (inlet->arrival.is_trunk && position < repeats))
        return skip(pass);
    if (is_note(inlet, pass->record.kind))
        return rb_arrival_heed(pass->inlet, &pass->record) ? skip(pass)
                                                           : malformed("a note", "is malformed");
    if (inlet->terms.stage)
        return route_to_log(pass, UINT64_MAX);
    if (position < repeats)
        return was_for_logs(pass) ? route_to_log(pass, repeats - position) : skip(pass);
    return pass->record.kind == RB_RETURNED ? route_returned(pass) : route_to_all(pass);
}

enum rb_step rb_router_preview(struct rb_inlet *inlet)
{
    struct rb_ring *ring = inlet->large;
    struct pass pass = {
        .router = inlet->router, .inlet = inlet, .ring = ring, .end = ring->capacity};
    pass.next = rb_ring_at(ring, 0);
    enum rb_step step = look(&pass);
    if (step == RB_MALFORMED)
        return step;
    /* If it has changed its size, the pass will say so. */
    if (step >= RB_INCOMPLETE || pass.record.kind == RB_PADDING || inlet->terms.stage ||
        is_note(inlet, pass.record.kind) || inlet->routed < inlet->resumption.repeats)
        return RB_LARGE;
    struct rb_reach reach = find_audience(&pass);
    return reach.waits ? wait_for_room(&pass, reach) : RB_LARGE;
}

enum rb_step rb_router_pass(struct rb_inlet *inlet, struct rb_ring *ring, struct rb_loan *loan,
                            uint64_t *position, uint64_t end)
{
    struct pass pass = {
        .router = inlet->router, .inlet = inlet, .ring = ring, .loan = loan, .end = end};
    pass.position = *position;
    pass.origin = inlet->routed - *position;
    pass.next = rb_bytes_at(ring, loan, pass.position);
    inlet->passes++;
    enum rb_step step = look(&pass);
    while (step < RB_INCOMPLETE && pass.overdrawn_bytes < OVERDRAFT_BYTES &&
           pass.overdrawn_runs < OVERDRAFT_RUNS && !inlet->inquiry)
        step = route_next(&pass);
    if (pass.overdraft)
        rb_inlet_park(inlet, pass.overdraft);
    rb_ring_unref(pass.copy);
    rb_hold_unref(pass.hold);
    rb_hold_unref(pass.overdraft);
    *position = pass.position;
    return step;
}
