/* Whether a request has found a responder, on this broker or on another. */
#include <stdlib.h>

#include "mq/audience.h"

void rb_say_no_responders(struct rb_router *router, struct rb_envelope envelope,
                          struct rb_bytes topic)
{
    struct rb_bytes nothing = {0};
    struct rb_outlet *outlet = rb_find_requester(router, envelope.address, topic);
    uint64_t size = rb_record_size(topic.size, 0, 0) + sizeof envelope;
    if (!outlet || !rb_outlet_fits_as(outlet, size, RB_REPLIES))
        return;
    uint8_t record[sizeof(struct rb_prefix) + sizeof envelope + RB_MAX_TOPIC + 1];
    rb_record_write_as(record, RB_NO_RESPONDERS, envelope, topic, nothing, nothing);
    rb_outlet_set_aside(outlet, (struct rb_bytes){record, size}, NULL, NULL);
}

struct rb_inquiry *rb_inquiry_create(struct rb_router *router, struct rb_envelope envelope,
                                     struct rb_bytes topic)
{
    struct rb_inquiry *inquiry = rb_alloc(sizeof *inquiry);
    inquiry->router = router;
    inquiry->envelope = envelope;
    memcpy(inquiry->topic, topic.data, inquiry->topic_size = topic.size);
    return inquiry;
}

static struct rb_bytes topic_of(const struct rb_inquiry *inquiry)
{
    return (struct rb_bytes){inquiry->topic, inquiry->topic_size};
}

void rb_inquiry_defer_logging(struct rb_inquiry *inquiry, struct rb_inlet *inlet, struct rb_run run,
                              struct rb_hold *parking)
{
    inquiry->inlet = inlet;
    inquiry->run = run;
    inquiry->parking = rb_hold_ref(parking);
    rb_hold_ref(run.range.hold);
    inlet->inquiry = inquiry;
}

void rb_inquiry_decide(struct rb_inquiry *inquiry, bool is_logged)
{
    struct rb_router *router = inquiry->router;
    struct rb_inlet *inlet = inquiry->inlet;
    if (!inlet)
        return;
    inquiry->inlet = NULL;
    inlet->inquiry = NULL;
    /* The log may have been deleted meanwhile. */
    struct rb_keeper *keeper = rb_router_find_keeper(router, topic_of(inquiry));
    if (keeper && is_logged)
        rb_keeper_append(keeper, &inlet->source, inquiry->run);
    rb_hold_unref(inquiry->run.range.hold);
    rb_hold_unref(inquiry->parking);
}

void rb_inquiry_answer(struct rb_inquiry *inquiry, bool is_taken)
{
    inquiry->is_taken |= is_taken;
    inquiry->unanswered--;
    if (inquiry->is_taken || !inquiry->unanswered)
        rb_inquiry_decide(inquiry, inquiry->is_taken);
    if (inquiry->unanswered)
        return;
    if (!inquiry->is_taken)
        rb_say_no_responders(inquiry->router, inquiry->envelope, topic_of(inquiry));
    free(inquiry);
}
