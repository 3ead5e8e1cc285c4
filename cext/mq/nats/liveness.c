/* Notices a client that is gone. A slow one cannot answer a PING that lies behind its messages, so
 * only its host's acknowledgements tell whether it is still there. */
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "mq/nats/nats.h"

#define MOST_GREETING (4 * RB_SECOND)
#define LEAST_UNANSWERED_MS 1000
/* A pulse comes every peer_timeout, so by default these are nats-server's two PINGs, two minutes
 * apart. A client that is busy for less is not cut off. */
#define PULSES_PER_PING 12
#define MOST_PINGS 2
/* One that has sent less cannot have filled its socket, which would cut an operation short. */
#define LEAST_FLOOD (64 << 10)

static bool is_host_gone(struct rb_nats *nats)
{
    struct tcp_info tcp;
    socklen_t size = sizeof tcp;
    if (getsockopt(nats->link.endpoint.fd, IPPROTO_TCP, TCP_INFO, &tcp, &size) < 0)
        return false;
    bool was_unanswered = nats->is_unanswered;
    /* A host with no room still answers each retransmission, and each probe. */
    nats->is_unanswered = tcp.tcpi_probes >= 2 ||
                          (tcp.tcpi_unacked && tcp.tcpi_last_ack_recv > tcp.tcpi_last_data_sent);
    return was_unanswered && nats->is_unanswered &&
           tcp.tcpi_last_ack_recv >=
               rb_max(nats->link.options.peer_timeout / RB_MILLISECOND, LEAST_UNANSWERED_MS);
}

static void judge_silence(struct rb_nats *nats)
{
    const struct rb_nats_reading *reading = &nats->reading;
    if (reading->received != nats->received_at_pulse || nats->link.deaf) {
        nats->received_at_pulse = reading->received;
        nats->silent_pulses = 0;
    } else if (rb_fifo_size(&reading->line) && reading->received < LEAST_FLOOD) {
        rb_nats_hang_up(nats, "Stale Connection");
    } else if (++nats->silent_pulses % PULSES_PER_PING == 0) {
        if (nats->silent_pulses / PULSES_PER_PING > MOST_PINGS && !nats->has_unread)
            rb_nats_hang_up(nats, "Stale Connection");
        else if (!nats->writing.pending)
            rb_nats_ping(nats);
    }
}

void rb_nats_pulse(struct rb_link *link, bool is_due)
{
    struct rb_nats *nats = rb_nats_of(link);
    /* It may be this process that stood still, with the client's bytes unread. */
    if (is_due && !link->reading && !link->deaf)
        rb_link_read(link);
    if (rb_link_is_over(link))
        return;
    if (is_due && nats->hangs_up)
        rb_link_close(link);
    else if (is_due && link->state == RB_LINK_GREETING)
        rb_nats_hang_up(nats, "Authentication Timeout");
    else if (is_due && is_host_gone(nats))
        rb_link_end(link, rb_fail(RB_LOST, "its host has not answered for peer_timeout"));
    else if (is_due)
        judge_silence(nats);
    uint64_t most = link->state == RB_LINK_GREETING ? MOST_GREETING : RB_NEVER;
    if (!rb_link_is_over(link) && !nats->hangs_up)
        rb_timer_set(&link->pulse, rb_now() + rb_min(link->options.peer_timeout, most));
}
