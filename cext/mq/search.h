/* The search for a record's audience, which audience.c makes, abroad.c for other brokers, and
 * requesters.c for replies. */
#ifndef RB_SEARCH_H
#define RB_SEARCH_H

#include "mq/audience.h"

/* Brokers that even a group's backlog out afterwards can take their turns in runs. */
#define SHARED_RUN (16 << 10)
#define HANDED_RUN (128 << 10)

/* What makes one member of a group, or one cohort, a better choice than another. */
enum rank {
    DESERTED,
    UNREACHABLE,
    LAST_RESORT, /* a peer's, for a record that cannot cross in a publisher's trunk */
    OVERFLOWS,
    WORTH_WAITING_FOR,
    HAS_ROOM,
};

/* The record that an audience is being found for. */
struct search {
    struct rb_router *router;
    struct rb_reach reach;
    uint64_t size, payload_size;
    struct rb_inlet *inlet; /* or NULL, if the record is not to cross in its trunk */
    bool is_urgent, has_expired;
    bool needs_members, needs_appetite, needs_naming;
    const struct rb_group *only; /* or NULL for everybody */
    const uint64_t *user;        /* or NULL for any */
};

/* An expired record goes alone: it may have been alive when it was found to be like the next. */
static inline struct search start_search(struct rb_router *router, const struct rb_record *record)
{
    bool has_expired = rb_has_expired(record, 0);
    router->stamp++;
    rb_fifo_clear(&router->audience);
    rb_fifo_clear(&router->choices);
    rb_fifo_clear(&router->peers_met);
    return (struct search){router,
                           {.in_line = UINT64_MAX, .copied = has_expired ? 0 : UINT64_MAX},
                           .size = record->size,
                           .payload_size = record->payload.size,
                           .is_urgent = rb_handling_of(record->headers).is_urgent,
                           .has_expired = has_expired};
}

static inline void add_seat(struct search *search, struct rb_seat seat)
{
    *RB_PUSH(&search->router->audience, struct rb_seat) = seat;
}

void rb_seat_outlet(struct search *search, struct rb_outlet *outlet, bool in_line);
void rb_wait_for_peer(struct search *search, struct rb_trunk *trunk);
/* For the peer's max_message_size. */
bool rb_is_too_large(struct search *search, const struct rb_peer *peer);
/* A peer has one seat, however often it is met, and gets that once all groups have chosen. */
void rb_meet_peer(struct search *search, struct rb_peer *peer, bool blocks);
void rb_seat_peer(struct search *search, struct rb_peer *peer);
/* These two are for a peer's cohort. */
enum rank rb_rank_abroad(struct search *search, const struct rb_cohort *cohort);
void rb_seat_abroad(struct search *search, struct rb_cohort *cohort);

#endif
