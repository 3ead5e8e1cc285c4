/* Accepts and greets connections on the worker, so that connecting succeeds before anybody asks for
 * them, and keeps the greeted ones until somebody does. All of these are entries. */
#ifndef RB_LISTENER_H
#define RB_LISTENER_H

#include "base/mailbox.h"
#include "net/link.h"

/* Makes the layer above's object around a started link, with one reference. */
typedef struct rb_link *rb_link_factory(const struct rb_link_options *options,
                                        struct rb_endpoint endpoint);

struct rb_listener {
    struct rb_link_options options;
    rb_link_factory *factory;
    struct rb_endpoint endpoint;
    struct rb_watch watch;
    struct rb_timer retry;
    struct rb_list greeting, greeted;
    size_t handshakes; /* in `greeting` */
    struct rb_signal signal;
    struct rb_notice notice;
    uint64_t refusals;
    char last_refusal[RB_TEXT_MAX];
    char outage[RB_TEXT_MAX]; /* why it does not listen at present; else empty */
};

/* Takes an endpoint that listens. */
enum rb_status rb_listener_create(const struct rb_link_options *options, rb_link_factory *factory,
                                  struct rb_endpoint endpoint, struct rb_listener **result);
/* The caller gets a reference. RB_UNAVAILABLE in place of waiting during an outage. */
enum rb_status rb_listener_accept(struct rb_listener *listener, uint64_t deadline,
                                  struct rb_link **link);
/* How many connections failed since the last call; rb_failure() has the last one's cause. */
uint64_t rb_listener_take_refusals(struct rb_listener *listener);
void rb_listener_close(struct rb_listener *listener);
void rb_listener_destroy(struct rb_listener *listener);

#endif
