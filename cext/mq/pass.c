/* One pass over an inlet. Consecutive records that match the same patterns and filters form a run,
 * which is queued as one range: so a record costs a look at its prefix, and a walk of the trie only
 * if its topic differs from the one before. */
#include "mq/pass.h"

/* How far one pass may go beyond its outlets' credit: enough for a fair share of a busy one. */
enum {
    OVERDRAFT_BYTES = 128 << 10,
    OVERDRAFT_RUNS = 64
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

static enum rb_step match_topic(struct pass *pass, struct rb_permit *permit)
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
    if (!rb_permit_allows(permit, topic))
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
    struct rb_inlet *inlet = pass->inlet;
    if (!rb_filter_sets_match(router, &router->matched_filter_sets, &pass->record, &inlet->trial,
                              pass->origin + pass->position, &router->next_passed)) {
        inlet->rests = true;
        return RB_WAITING;
    }
    return take_if_other(&router->passed, &router->next_passed) ? RB_OTHER_MATCHES : by_topic;
}

/* Whether the inlet's client may send a record of that kind, other than padding. */
static bool may_send(const struct rb_inlet *inlet, const struct rb_record *record)
{
    const struct rb_terms *terms = &inlet->terms;
    switch (record->kind) {
    case RB_PLAIN:
        return !terms->of_replies || !inlet->arrival.is_trunk;
    case RB_REQUEST:
        return !terms->of_replies;
    case RB_REPLY:
        return terms->of_replies || terms->is_checked ||
               (inlet->arrival.is_trunk && rb_is_answer(record));
    default:
        return record->kind == RB_RETURNED && terms->resumes && !terms->stage;
    }
}

/* Each has a run to itself, since what a subscriber may send depends on the kind. It cannot know
 * whether it may publish on a reply subject, so if it may not, the record is only passed over. */
static enum rb_step match_reply(struct pass *pass)
{
    const struct rb_terms *terms = &pass->inlet->terms;
    struct rb_record *record = &pass->record;
    bool is_by_subject = record->kind == RB_PLAIN || rb_is_answer(record);
    if (match_topic(pass, is_by_subject ? NULL : terms->permit) == RB_MALFORMED)
        return RB_MALFORMED;
    struct rb_bytes topic = {pass->topic, pass->topic_size};
    if (record->kind == RB_PLAIN && !rb_permit_allows(terms->publishing, topic)) {
        record->kind = RB_PADDING;
        pass->is_forbidden = true;
    }
    return RB_OTHER_MATCHES;
}

static bool is_note(const struct rb_inlet *inlet, uint8_t kind)
{
    return inlet->arrival.is_trunk &&
           kind == (inlet->arrival.has_parcels ? RB_HANDED : RB_FOR_GROUP);
}

/* For a record that has a handling or an envelope, or that follows one whose handling counted. */
static enum rb_step heed_particulars(struct pass *pass, enum rb_step step)
{
    const struct rb_record *record = &pass->record;
    const struct rb_terms *terms = &pass->inlet->terms;
    struct rb_handling handling = rb_handling_of(record->headers);
    bool is_unaddressed =
        record->kind == RB_REQUEST && terms->address && record->envelope.address != terms->address;
    if ((handling.expiry < 0 && !rb_pass_stamp_expiry(pass, handling)) ||
        (is_unaddressed && !rb_pass_stamp_address(pass)))
        return malformed("a record", "is lent, though it is a request or has a time to live");
    uint8_t before = pass->manner;
    pass->manner = (uint8_t)(2 * handling.is_urgent + rb_has_expired(record, 0));
    return pass->manner == before ? step : RB_OTHER_MATCHES;
}

/* Reads and checks the record at `next`, and leaves its matches in the router. */
static inline enum rb_step look(struct pass *pass)
{
    struct rb_record *record = &pass->record;
    if (!rb_record_read(pass->next, pass->end - pass->position, record))
        return record->size <= pass->ring->capacity ? RB_INCOMPLETE : RB_LARGE;
    if (!record->topic.size && rb_is_padding(record))
        record->kind = RB_PADDING;
    if (!may_send(pass->inlet, record))
        return record->kind == RB_PADDING || is_note(pass->inlet, record->kind)
                   ? RB_OTHER_MATCHES
                   : malformed("a record", "is of a kind that this client may not send");
    if (record->payload.size - rb_record_wrapping(record) > pass->router->max_payload)
        return malformed("a record", "is larger than max_message_size");
    if (record->headers.size && !rb_headers_are_valid(record->headers))
        return malformed("a record", "has malformed headers");
    struct rb_bytes last = {pass->topic, pass->topic_size};
    enum rb_step step = RB_SAME_MATCHES;
    if (pass->inlet->terms.of_replies)
        step = match_reply(pass);
    else if (!last.size || !rb_bytes_equal(record->topic, last))
        step = match_topic(pass, pass->inlet->terms.permit);
    if (((record->kind | pass->manner) || rb_has_handling(record->headers)) && step != RB_MALFORMED)
        step = heed_particulars(pass, step);
    return pass->has_filters && step != RB_MALFORMED ? match_filters(pass, step) : step;
}

static enum rb_step skip(struct pass *pass)
{
    pass->router->stats.dropped += pass->is_forbidden;
    pass->is_forbidden = false;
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
    room = rb_min(room, pass->stop - pass->position);
    do {
        room -= rb_min(room, record->size);
        pass->next += record->size;
        pass->position += record->size;
        rb_traffic_add(&traffic, (struct rb_traffic){1, record->payload.size});
    } while ((step = look(pass)) == RB_SAME_MATCHES && record->size <= room &&
             record->size > least && record->kind == RB_PLAIN);
    *total = traffic;
    pass->payloads += traffic.bytes;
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
        rb_pass_queue_in_log(pass, keeper, pass->position - start);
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

/* For a request with a reply subject, which a log answers too. Returns the keeper that is to. */
static struct rb_keeper *offer_to_log(struct pass *pass, struct rb_keeper *keeper)
{
    struct rb_supplier *supplier = pass->inlet->supplier;
    if (supplier && !keeper && !rb_fifo_size(&pass->router->audience))
        supplier->ops->unanswered(supplier, &pass->record);
    return supplier && keeper && !supplier->ops->may_log(supplier, &pass->record, keeper) ? NULL
                                                                                          : keeper;
}

static struct rb_reach find_audience(struct pass *pass)
{
    struct rb_router *router = pass->router;
    const struct rb_record *record = &pass->record;
    const struct rb_terms *terms = &pass->inlet->terms;
    if (rb_is_answer(record))
        return rb_audience_of_answer(pass->inlet, record);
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
    struct rb_inlet *inlet = pass->inlet;
    inlet->copies_ahead = false; /* or it would copy the record each time that it looks for room */
    if (reach.waits_for_peer && pass->router->closing && inlet->terms.resumes)
        return RB_INCOMPLETE; /* Its client keeps it for the next broker. */
    rb_inlet_note_debt(inlet, reach.holder, UINT64_MAX);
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
        router->looks_again = true;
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
    rb_pass_add_to_backlog(pass, cohort, copy, record.size,
                           (struct rb_traffic){1, record.payload.size});
    return step;
}

/* Each receiver counts against deliver_rate. */
static void share_allowance(struct pass *pass)
{
    size_t seats = RB_COUNT(&pass->router->audience, struct rb_seat);
    uint64_t share = rb_inlet_allowance(pass->inlet, seats);
    pass->stop = pass->position + rb_min(share, pass->stop - pass->position);
}

static enum rb_step route_to_all(struct pass *pass)
{
    struct rb_router *router = pass->router;
    const struct rb_record *record = &pass->record;
    if (pass->inlet->copies_ahead && (pass->inlet->rests = !rb_pass_copy_ahead(pass)))
        return RB_WAITING;
    struct rb_reach reach = find_audience(pass);
    if (reach.waits)
        return wait_for_room(pass, reach);
    if (rb_has_reply_subject(record))
        reach.keeper = offer_to_log(pass, reach.keeper);
    else if (record->kind == RB_REQUEST && !inquire(pass))
        reach.keeper =
            NULL; /* A call that fails must have no effect, or a retry would double it. */
    uint64_t start = pass->position;
    bool overdraws = record->size > reach.in_line;
    uint64_t room = overdraws ? OVERDRAFT_BYTES - pass->overdrawn_bytes : reach.in_line;
    struct rb_traffic traffic;
    if (router->pace.deliver.cost)
        share_allowance(pass);
    bool is_alone = record->kind != RB_PLAIN || pass->inlet->ahead;
    enum rb_step step =
        take_run(pass, is_alone ? 0 : rb_min(room, reach.copied), reach.overflow, &traffic);
    rb_pass_queue_run(pass, pass->position - start, traffic);
    if (reach.keeper && (!pass->inlet->cursor || pass->inlet->resumption.key))
        rb_pass_queue_in_log(pass, reach.keeper, pass->position - start);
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
    pass.origin = inlet->routed;
    enum rb_step step = look(&pass);
    if (step == RB_MALFORMED || step == RB_WAITING)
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
    pass.stop = pass.position + rb_min(rb_inlet_allowance(inlet, 1), end - pass.position);
    inlet->passes++;
    enum rb_step step = look(&pass);
    while (step < RB_INCOMPLETE && pass.overdrawn_bytes < OVERDRAFT_BYTES &&
           pass.overdrawn_runs < OVERDRAFT_RUNS && !inlet->inquiry)
        step = (inlet->rests = pass.position >= pass.stop) ? RB_WAITING : route_next(&pass);
    rb_inlet_pay(inlet, pass.payloads, pass.position - *position);
    if (inlet->ahead && !(inlet->rests && inlet->ahead_start == pass.origin + pass.position))
        rb_ring_disown(&inlet->ahead);
    if (pass.overdraft)
        rb_inlet_park(inlet, pass.overdraft);
    rb_hold_unref(pass.hold);
    rb_hold_unref(pass.overdraft);
    *position = pass.position;
    return step;
}
