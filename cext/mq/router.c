/* One pass over an inlet. Consecutive records that match the same patterns and filters form a run,
 * which is queued as one range: so a record costs a look at its prefix, and a walk of the trie only
 * if its topic differs from the one before. */
#include <stdlib.h>

#include "base/clock.h"
#include "mq/audience.h"

/* How far one pass may go beyond its outlets' credit: enough for a fair share of a busy one. */
enum {
    OVERDRAFT_BYTES = 128 << 10,
    OVERDRAFT_RUNS = 64
};

#define LEAST_BUDGET (UINT64_C(256) << 20)

struct pass {
    struct rb_router *router;
    struct rb_inlet *inlet;
    struct rb_ring *ring;
    const uint8_t *next; /* the first record that is not in a run */
    uint64_t position, end;
    uint64_t origin;         /* the inlet's position at the ring's 0 */
    struct rb_record record; /* the one at `next` */
    uint8_t topic[RB_MAX_TOPIC];
    size_t topic_size;                /* of the topic that `matches` is for; 0 at first */
    bool has_filters;                 /* some of those patterns have filters */
    struct rb_hold *hold, *overdraft; /* each made when it is first needed */
    uint64_t overdrawn_bytes, overdrawn_runs;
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

/* Reads and checks the record at `next`, and leaves its matches in the router. */
static inline enum rb_step look(struct pass *pass)
{
    struct rb_record *record = &pass->record;
    if (!rb_record_read(pass->next, pass->end - pass->position, record))
        return record->size <= pass->ring->capacity ? RB_INCOMPLETE : RB_LARGE;
    if (pass->inlet->terms.of_replies ? record->kind != RB_REPLY : record->kind > RB_REQUEST)
        return record->kind == RB_PADDING
                   ? RB_OTHER_MATCHES
                   : malformed("a record", "is of a kind that this client may not send");
    if (record->payload.size > pass->router->max_payload)
        return malformed("a record", "is larger than max_message_size");
    if (record->headers.size && !rb_headers_are_valid(record->headers))
        return malformed("a record", "has malformed headers");
    struct rb_bytes last = {pass->topic, pass->topic_size};
    enum rb_step step =
        last.size && rb_bytes_equal(record->topic, last) ? RB_SAME_MATCHES : match_topic(pass);
    return pass->has_filters && step != RB_MALFORMED ? match_filters(pass, step) : step;
}

static void note_debt(struct rb_inlet *inlet, const struct rb_outlet *outlet, uint64_t end)
{
    *RB_PUSH(&inlet->debts, struct rb_debt) = (struct rb_debt){outlet->id, end};
}

static void queue_in_line(struct pass *pass, struct rb_outlet *outlet, uint64_t size)
{
    uint64_t start = pass->position - size;
    /* A one-off ring counts against the budget until it is sent, so the inlet waits for that. */
    bool overdraws = size > rb_outlet_room(outlet) || pass->ring == pass->inlet->large;
    if (!overdraws && rb_outlet_copy(outlet, pass->next - size, size))
        return;
    struct rb_hold **hold = overdraws ? &pass->overdraft : &pass->hold;
    if (!*hold)
        *hold = rb_hold_create(pass->ring, start);
    rb_outlet_splice(outlet, (struct rb_range){*hold, start, size});
    if (overdraws)
        note_debt(pass->inlet, outlet, rb_writer_end(&outlet->writer));
}

/* The hold keeps the publisher's credit back until the records are synced. */
static void queue_in_log(struct pass *pass, struct rb_log *log, uint64_t size)
{
    struct rb_inlet *inlet = pass->inlet;
    uint64_t start = pass->position - size;
    struct rb_hold **hold = pass->ring == inlet->large ? &pass->overdraft : &pass->hold;
    if (!*hold)
        *hold = rb_hold_create(pass->ring, start);
    rb_log_append(log, &inlet->source, *hold, (struct rb_bytes){pass->next - size, size},
                  inlet->resumption.base + pass->origin + start);
}

/* Queues the `size` bytes before `next`. */
static void queue_run(struct pass *pass, uint64_t size, struct rb_traffic traffic)
{
    struct rb_router *router = pass->router;
    struct rb_ring *large = pass->ring == pass->inlet->large ? pass->ring : NULL;
    size_t count = RB_COUNT(&router->audience, struct rb_seat);
    for (size_t i = 0; i < count; i++) {
        struct rb_seat seat = RB_ITEMS(&router->audience, struct rb_seat)[i];
        if (seat.way == RB_OVERFLOW) {
            rb_outlet_overflow(seat.outlet, traffic.messages);
            continue;
        }
        if (seat.way == RB_IN_LINE)
            queue_in_line(pass, seat.outlet, size);
        else
            rb_outlet_set_aside(seat.outlet, pass->next - size, size, large);
        rb_traffic_add(&seat.outlet->traffic, traffic);
        rb_traffic_add(&router->stats.out, traffic);
    }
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
    struct rb_log *log =
        inlet->terms.stage ? inlet->terms.stage : rb_audience_of_logs(pass->router).log;
    struct rb_traffic traffic;
    uint64_t start = pass->position;
    enum rb_step step = take_run(pass, room, 0, &traffic);
    if (log)
        queue_in_log(pass, log, pass->position - start);
    if (inlet->terms.stage)
        rb_traffic_add(&inlet->traffic, traffic);
    return step;
}

static void say_no_responders(struct pass *pass)
{
    struct rb_envelope envelope = pass->record.envelope;
    struct rb_bytes topic = {pass->topic, pass->topic_size}, nothing = {0};
    struct rb_outlet *outlet = rb_find_requester(pass->router, envelope.address, topic);
    uint64_t size = rb_record_size(topic.size, 0, 0) + sizeof envelope;
    if (!outlet || !rb_outlet_fits(outlet, size))
        return;
    uint8_t record[sizeof(struct rb_prefix) + sizeof envelope + RB_MAX_TOPIC + 1];
    rb_record_write_as(record, RB_NO_RESPONDERS, envelope, topic, nothing, nothing);
    rb_outlet_set_aside(outlet, record, size, NULL);
}

static enum rb_step route_to_all(struct pass *pass)
{
    struct rb_router *router = pass->router;
    const struct rb_record *record = &pass->record;
    struct rb_bytes topic = {pass->topic, pass->topic_size};
    struct rb_reach reach =
        record->kind == RB_REPLY
            ? rb_audience_of_reply(router, record->envelope.address, topic, record->size)
            : rb_audience_of_matches(router, record->size);
    if (reach.awaited) {
        reach.awaited->awaited = true;
        note_debt(pass->inlet, reach.awaited, UINT64_MAX);
        return RB_WAITING;
    }
    if (record->kind == RB_REQUEST && !rb_fifo_size(&router->audience))
        say_no_responders(pass);
    uint64_t start = pass->position;
    bool overdraws = record->size > reach.in_line;
    uint64_t room = overdraws ? OVERDRAFT_BYTES - pass->overdrawn_bytes : reach.in_line;
    struct rb_traffic traffic;
    enum rb_step step = take_run(pass, record->kind == RB_PLAIN ? rb_min(room, reach.set_aside) : 0,
                                 reach.overflow, &traffic);
    queue_run(pass, pass->position - start, traffic);
    if (reach.log && !pass->inlet->cursor)
        queue_in_log(pass, reach.log, pass->position - start);
    rb_traffic_add(&pass->inlet->traffic, traffic);
    rb_traffic_add(&router->stats.in, traffic);
    if (!reach.log && !rb_fifo_size(&router->audience))
        router->stats.unmatched += traffic.messages;
    if (overdraws) {
        pass->overdrawn_bytes += pass->position - start;
        pass->overdrawn_runs++;
    }
    return step;
}

static enum rb_step route_next(struct pass *pass)
{
    const struct rb_inlet *inlet = pass->inlet;
    uint64_t position = pass->origin + pass->position, repeats = inlet->resumption.repeats;
    if (pass->record.kind == RB_PADDING) {
        pass->next += pass->record.size;
        pass->position += pass->record.size;
        return look(pass);
    }
    if (inlet->terms.stage || position < repeats)
        return route_to_log(pass, inlet->terms.stage ? UINT64_MAX : repeats - position);
    return route_to_all(pass);
}

enum rb_step rb_router_pass(struct rb_inlet *inlet, struct rb_ring *ring, uint64_t *position,
                            uint64_t end)
{
    struct pass pass = {.router = inlet->router, .inlet = inlet, .ring = ring, .end = end};
    pass.position = *position;
    pass.origin = inlet->routed - *position;
    pass.next = rb_ring_at(ring, pass.position);
    enum rb_step step = look(&pass);
    while (step < RB_INCOMPLETE && pass.overdrawn_bytes < OVERDRAFT_BYTES &&
           pass.overdrawn_runs < OVERDRAFT_RUNS)
        step = route_next(&pass);
    if (pass.overdraft)
        rb_inlet_park(inlet, pass.overdraft);
    rb_hold_unref(pass.hold);
    rb_hold_unref(pass.overdraft);
    *position = pass.position;
    return step;
}

void rb_router_resume(struct rb_router *router)
{
    /* The first goes last, so that each in turn has the first pick of whatever is free. */
    struct rb_node *node = rb_list_pop(&router->waiting);
    if (node)
        rb_list_append(&router->waiting, node);
    while ((node = rb_list_pop(&router->waiting)))
        rb_task_defer(&RB_CONTAINER(node, struct rb_inlet, waiting)->task);
}

struct rb_router *rb_router_create(uint64_t max_payload, uint64_t max_staged)
{
    struct rb_router *router = rb_alloc(sizeof *router);
    router->references = 1;
    router->max_payload = max_payload;
    router->staged.limit = max_staged;
    for (int policy = 0; policy <= RB_REPLIES; policy++)
        router->aside[policy].router = router;
    router->budget = rb_max(LEAST_BUDGET, 2 * max_payload);
    return router;
}

struct rb_router_stats rb_router_read_stats(struct rb_router *router)
{
    rb_lock();
    struct rb_router_stats stats = router->stats;
    stats.held += router->inlets_held * rb_now() - router->held_since;
    rb_unlock();
    return stats;
}

struct rb_interest *rb_router_add_log(struct rb_router *router, struct rb_log *log,
                                      struct rb_bytes pattern)
{
    struct rb_interest *interest = rb_alloc(sizeof *interest);
    interest->log = log;
    rb_lock();
    rb_trie_add(&router->trie, pattern, &interest->in_trie);
    rb_unlock();
    return interest;
}

void rb_router_remove_log(struct rb_router *router, struct rb_interest *interest)
{
    rb_lock();
    rb_trie_remove(&router->trie, &interest->in_trie);
    rb_unlock();
    free(interest);
}

void rb_router_unref(struct rb_router *router)
{
    if (--router->references)
        return;
    rb_map_free(&router->outlets);
    rb_map_free(&router->groups);
    rb_map_free(&router->filter_sets);
    rb_fifo_free(&router->matched_filter_sets);
    rb_fifo_free(&router->passed);
    rb_fifo_free(&router->next_passed);
    rb_fifo_free(&router->matches);
    rb_fifo_free(&router->next_matches);
    rb_fifo_free(&router->audience);
    rb_fifo_free(&router->choices);
    free(router);
}

void rb_router_destroy(struct rb_router *router)
{
    rb_lock();
    rb_router_unref(router);
    rb_unlock();
}
