/* Setting connections up and taking them down. The connection manager chooses the device, the port
 * and the GID. The queue pair is made apart from it, on a device that this process has opened
 * itself: librdmacm keeps its devices open across a fork, and the kernel refuses those to a child.
 */
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/process.h"
#include "net/rdma/rdma.h"
#include "net/socket.h"

enum {
    RESOLVE_MILLISECONDS = 5000,
    RETRIES = 6,
    LONGEST_ACK_TIMEOUT = 21, /* 8.6 s, for which one lost packet can hold a connection up */
    RNR_RETRIES = 7, /* without end: counting receives makes them rare, and heartbeats bound them */
    RNR_TIMER = 12,  /* 0.64 ms */
    REJECTED_NO_LISTENER = 8,
};

/* ---- Endpoints ---- */

/* Adds a library's descriptor to the epoll set that stands for the endpoint. */
static bool watch(const struct rb_endpoint *endpoint, int fd)
{
    struct epoll_event event = {.events = EPOLLIN};
    return fcntl(rb_fd_adopt(fd), F_SETFL, O_NONBLOCK) == 0 &&
           epoll_ctl(endpoint->fd, EPOLL_CTL_ADD, fd, &event) == 0;
}

static enum rb_status make_endpoint(struct rb_endpoint *endpoint)
{
    struct rb_rdma *rdma = rb_alloc(sizeof *rdma);
    *endpoint =
        (struct rb_endpoint){&rb_rdma_transport, rb_fd_adopt(epoll_create1(EPOLL_CLOEXEC)), rdma};
    rdma->receives = RB_RDMA_RECEIVES;
    if (endpoint->fd >= 0 && (rdma->events = rdma_create_event_channel()) &&
        watch(endpoint, rdma->events->fd))
        return RB_OK;
    if (errno == EMFILE || errno == ENFILE)
        return rb_fail(RB_SYSTEM, "cannot open an RDMA connection: %m; check `ulimit -n`");
    return rb_fail(RB_UNAVAILABLE, "cannot reach the RDMA connection manager: %m; "
                                   "run `modprobe rdma_ucm`, or `rbmq doctor`");
}

static void close_endpoint(struct rb_endpoint *endpoint)
{
    struct rb_rdma *rdma = endpoint->state;
    if (rdma->id && !rdma->listening && rdma_disconnect(rdma->id) && rdma->passive)
        rdma_reject(rdma->id, NULL, 0);
    if (rdma->queues)
        ibv_destroy_qp(rdma->queues);
    rb_rdma_forget_memory(rdma);
    if (rdma->completions)
        ibv_destroy_cq(rdma->completions);
    if (rdma->channel) {
        rb_fd_disown(rdma->channel->fd);
        ibv_destroy_comp_channel(rdma->channel);
    }
    if (rdma->domain)
        ibv_dealloc_pd(rdma->domain);
    rb_rdma_release_device(rdma->device);
    if (rdma->id)
        rdma_destroy_id(rdma->id);
    if (rdma->events) {
        rb_fd_disown(rdma->events->fd);
        rdma_destroy_event_channel(rdma->events);
    }
    rb_fd_close(&endpoint->fd);
    free(rdma);
}

static enum rb_status make_id(struct rb_rdma *rdma)
{
    return rdma_create_id(rdma->events, &rdma->id, NULL, RDMA_PS_TCP)
               ? rb_rdma_fail("make a connection", 0)
               : RB_OK;
}

static enum rb_status refuse_address(void)
{
    if (errno == EADDRINUSE)
        return rb_fail(RB_SYSTEM, "%m");
    return rb_fail(RB_UNAVAILABLE,
                   "no RDMA device serves that address (%m); `rbmq doctor` lists those that do");
}

static enum rb_status close_if(enum rb_status status, struct rb_endpoint *endpoint)
{
    if (status)
        close_endpoint(endpoint);
    return status;
}

static enum rb_status parse(const char *host, uint16_t port, struct sockaddr_storage *address)
{
    char service[8];
    snprintf(service, sizeof service, "%u", port);
    struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV};
    if (getaddrinfo(host, service, &hints, &found))
        return rb_fail(RB_MISUSE, "%s is not an IP address", host);
    memcpy(address, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    return RB_OK;
}

static void stop_listening(struct rb_rdma *rdma)
{
    rdma_destroy_id(rdma->id);
    rdma->id = NULL;
}

static enum rb_status start_listening(struct rb_rdma *rdma)
{
    enum rb_status status = make_id(rdma);
    if (status)
        return status;
    if (rdma_bind_addr(rdma->id, (struct sockaddr *)&rdma->address))
        status = refuse_address();
    if (!status && rdma->id->verbs) /* One on all addresses has no device. */
        status = rb_rdma_check_device(rdma->id->verbs->device);
    if (!status && rdma_listen(rdma->id, SOMAXCONN))
        status = refuse_address();
    if (status)
        stop_listening(rdma);
    else
        rdma->address = rdma->id->route.addr.src_storage; /* with the port that was picked */
    return status;
}

enum rb_status rb_rdma_listen(const char *host, uint16_t *port, struct rb_endpoint *endpoint)
{
    struct sockaddr_storage address;
    if (parse(host, *port, &address))
        return RB_MISUSE;
    rb_lock();
    enum rb_status status = make_endpoint(endpoint);
    struct rb_rdma *rdma = endpoint->state;
    rdma->listening = true;
    rdma->address = address;
    if (!status && !(status = start_listening(rdma)))
        *port = ntohs(rdma_get_src_port(rdma->id));
    return rb_leave(close_if(status, endpoint));
}

enum rb_status rb_rdma_dial(const char *host, uint16_t port, struct rb_endpoint *endpoint)
{
    struct sockaddr_storage address;
    if (parse(host, port, &address))
        return RB_MISUSE;
    rb_lock();
    enum rb_status status = make_endpoint(endpoint);
    struct rb_rdma *rdma = endpoint->state;
    if (!status && !(status = make_id(rdma)) &&
        rdma_resolve_addr(rdma->id, NULL, (struct sockaddr *)&address, RESOLVE_MILLISECONDS))
        status = refuse_address();
    return rb_leave(close_if(status, endpoint));
}

/* The next connection that is asked for, or NULL. */
static struct rdma_cm_id *take_request(struct rb_rdma *listener)
{
    struct rdma_cm_event *event;
    if (!listener->id || rdma_get_cm_event(listener->events, &event))
        return NULL;
    enum rdma_cm_event_type type = event->event;
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    /* Its device is gone, or a bond has moved its address to another. */
    if (id == listener->id &&
        (type == RDMA_CM_EVENT_DEVICE_REMOVAL || type == RDMA_CM_EVENT_ADDR_CHANGE))
        stop_listening(listener);
    return type == RDMA_CM_EVENT_CONNECT_REQUEST ? id : NULL;
}

static enum rb_status accept_endpoint(const struct rb_endpoint *listening,
                                      struct rb_endpoint *accepted)
{
    struct rb_rdma *listener = listening->state;
    struct rdma_cm_id *id = take_request(listener);
    if (!listener->id && start_listening(listener))
        return rb_fail(RB_CLOSED, "its RDMA device has gone, and it cannot listen again yet: %s",
                       rb_failure());
    if (!id)
        return RB_AGAIN;
    enum rb_status status = make_endpoint(accepted);
    struct rb_rdma *rdma = accepted->state;
    rdma->id = id;
    rdma->passive = true;
    if (!status && rdma_migrate_id(id, rdma->events))
        status = rb_rdma_fail("accept a connection", 0);
    return close_if(status, accepted);
}

/* ---- The queue pair ---- */

/* A device waits 4.096 us << timeout for each acknowledgement, and it has few retries. What the
 * connection manager chooses can use them up long before peer_timeout. */
static uint8_t ack_timeout(uint8_t timeout, uint64_t peer_timeout)
{
    while (timeout && timeout < LONGEST_ACK_TIMEOUT &&
           (RETRIES + 1) * (UINT64_C(4096) << timeout) < peer_timeout)
        timeout++;
    return timeout;
}

static enum rb_status move_to(struct rb_link *link, enum ibv_qp_state state)
{
    struct rb_rdma *rdma = link->endpoint.state;
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask;
    if (rdma_init_qp_attr(rdma->id, &attributes, &mask))
        return rb_rdma_fail("set a connection up", 0);
    attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE; /* and never read */
    attributes.min_rnr_timer = RNR_TIMER;
    attributes.timeout = ack_timeout(attributes.timeout, link->options.peer_timeout);
    attributes.max_rd_atomic = attributes.max_dest_rd_atomic = 0;
    errno = ibv_modify_qp(rdma->queues, &attributes, mask);
    return errno ? rb_rdma_fail("set a connection up", 0) : RB_OK;
}

static enum rb_status start_queues(struct rb_link *link)
{
    enum rb_status status = RB_OK;
    for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS && !status; state++)
        status = move_to(link, state);
    return status;
}

static enum rb_status read_limits(struct rb_rdma *rdma)
{
    struct ibv_context *context = rdma->device->context;
    struct ibv_device_attr device;
    struct ibv_port_attr port;
    if ((errno = ibv_query_device(context, &device)) ||
        (errno = ibv_query_port(context, rdma->id->port_num, &port)))
        return rb_rdma_fail("read the device's limits", 0);
    if (device.max_qp_wr < RB_RDMA_RECEIVES || device.max_cqe < RB_RDMA_RECEIVES + RB_RDMA_SENDS)
        return rb_fail(RB_UNAVAILABLE, "the queues of %s are too short: RDMA needs %d entries",
                       ibv_get_device_name(context->device), RB_RDMA_RECEIVES);
    rdma->write_size = (uint32_t)rb_min(port.max_msg_sz, RB_MAX_BUFFER_SIZE);
    return RB_OK;
}

/* No query tells how much a device sends inline, so this asks for less until it agrees. One
 * may also agree, and answer with less. */
static bool create_queue_pair(struct rb_rdma *rdma)
{
    for (uint32_t size = RB_RDMA_SHORT;; size /= 2) {
        struct ibv_qp_init_attr wanted = {
            .send_cq = rdma->completions,
            .recv_cq = rdma->completions,
            .cap = {RB_RDMA_SENDS, RB_RDMA_RECEIVES, 1, 1, size},
            .qp_type = IBV_QPT_RC,
        };
        rdma->queues = ibv_create_qp(rdma->domain, &wanted);
        rdma->inline_size = (uint32_t)rb_min(size, wanted.cap.max_inline_data);
        if (rdma->queues || !size)
            return rdma->queues;
    }
}

static enum rb_status create_slots(struct rb_rdma *rdma)
{
    uint64_t size = (RB_RDMA_RECEIVES + RB_RDMA_SENDS) * RB_RDMA_SEND_SIZE;
    struct rb_region *region = rb_region_create(size, NULL);
    if (!region)
        return RB_SYSTEM;
    rdma->slots = rb_rdma_register(rdma->domain, region, size, IBV_ACCESS_LOCAL_WRITE);
    rb_region_unref(region);
    return rdma->slots ? RB_OK : RB_UNAVAILABLE;
}

static enum rb_status create_queues(struct rb_link *link)
{
    struct rb_rdma *rdma = link->endpoint.state;
    if (rb_rdma_check_device(rdma->id->verbs->device))
        return RB_UNAVAILABLE;
    if (!(rdma->device = rb_rdma_acquire_device(rdma->id->verbs->device)))
        return rb_rdma_fail("open the device", 0);
    struct ibv_context *context = rdma->device->context;
    enum rb_status status = read_limits(rdma);
    if (status)
        return status;
    int entries = RB_RDMA_RECEIVES + RB_RDMA_SENDS;
    if (!(rdma->domain = ibv_alloc_pd(context)) ||
        !(rdma->channel = ibv_create_comp_channel(context)) ||
        !watch(&link->endpoint, rdma->channel->fd) ||
        !(rdma->completions = ibv_create_cq(context, entries, NULL, rdma->channel, 0)) ||
        (!link->options.busy_poll && (errno = ibv_req_notify_cq(rdma->completions, 0))) ||
        !create_queue_pair(rdma))
        return rb_rdma_fail("create a connection's queues", (uint64_t)entries * RB_RDMA_SEND_SIZE);
    if ((status = create_slots(rdma)) || (status = move_to(link, IBV_QPS_INIT)))
        return status;
    return rb_rdma_post_receives(rdma);
}

static struct rdma_conn_param parameters(const struct rb_rdma *rdma)
{
    return (struct rdma_conn_param){
        .retry_count = RETRIES, .rnr_retry_count = RNR_RETRIES, .qp_num = rdma->queues->qp_num};
}

/* ---- Connecting ---- */

static enum rb_status open_link(struct rb_link *link)
{
    struct rb_rdma *rdma = link->endpoint.state;
    rb_link_name_peer(link, rdma_get_peer_addr(rdma->id));
    if (!rdma->passive)
        return RB_OK;
    enum rb_status status = create_queues(link);
    if (status || (status = start_queues(link))) {
        /* The reason is for the client too, as far as a rejection has room for it. */
        rdma_reject(rdma->id, rb_failure(), (uint8_t)rb_min(strlen(rb_failure()), 148));
        return status;
    }
    struct rdma_conn_param answer = parameters(rdma);
    return rdma_accept(rdma->id, &answer) ? rb_rdma_fail("accept a connection", 0) : RB_OK;
}

static enum rb_status request_connection(struct rb_link *link)
{
    struct rb_rdma *rdma = link->endpoint.state;
    enum rb_status status = create_queues(link);
    if (status)
        return status;
    struct rdma_conn_param request = parameters(rdma);
    return rdma_connect(rdma->id, &request) ? rb_rdma_fail("connect", 0) : RB_OK;
}

static enum rb_status establish(struct rb_link *link, bool answered)
{
    struct rb_rdma *rdma = link->endpoint.state;
    enum rb_status status = answered ? start_queues(link) : RB_OK;
    if (!status && answered && rdma_establish(rdma->id))
        status = rb_rdma_fail("connect", 0);
    rdma->established = !status;
    rb_link_unblock(link);
    return status;
}

static enum rb_status explain_rejection(const struct rdma_cm_event *event)
{
    const struct rdma_conn_param *answer = &event->param.conn;
    const char *text = answer->private_data;
    size_t size = text ? strnlen(text, answer->private_data_len) : 0;
    if (event->status == REJECTED_NO_LISTENER || !size)
        return rb_fail(RB_LOST, "%s", strerror(ECONNREFUSED));
    return rb_fail_quoting("it refused the connection", (const uint8_t *)text, size);
}

static enum rb_status take_event(struct rb_link *link, const struct rdma_cm_event *event)
{
    struct rb_rdma *rdma = link->endpoint.state;
    switch (event->event) {
    case RDMA_CM_EVENT_ADDR_RESOLVED:
        rb_link_name_peer(link, rdma_get_peer_addr(rdma->id));
        return rdma_resolve_route(rdma->id, RESOLVE_MILLISECONDS) ? refuse_address() : RB_OK;
    case RDMA_CM_EVENT_ROUTE_RESOLVED:
        return request_connection(link);
    case RDMA_CM_EVENT_CONNECT_RESPONSE:
    case RDMA_CM_EVENT_ESTABLISHED:
        return establish(link, event->event == RDMA_CM_EVENT_CONNECT_RESPONSE);
    case RDMA_CM_EVENT_ADDR_ERROR:
    case RDMA_CM_EVENT_ROUTE_ERROR:
        errno = -event->status;
        return refuse_address();
    case RDMA_CM_EVENT_REJECTED:
        return explain_rejection(event);
    case RDMA_CM_EVENT_DISCONNECTED:
        /* Its last words may have come since the last poll. */
        if (rdma->queues)
            rb_rdma_poll(link);
        return rb_fail(RB_LOST, "it hung up without closing, so its process may have died");
    case RDMA_CM_EVENT_ADDR_CHANGE:
    case RDMA_CM_EVENT_TIMEWAIT_EXIT:
        return RB_OK;
    default:
        return rb_fail(RB_LOST, "the connection manager reports %s", rdma_event_str(event->event));
    }
}

enum rb_status rb_rdma_take_events(struct rb_link *link)
{
    struct rdma_cm_event *event;
    if (rdma_get_cm_event(((struct rb_rdma *)link->endpoint.state)->events, &event))
        return RB_AGAIN;
    enum rb_status status = take_event(link, event);
    rdma_ack_cm_event(event);
    return status;
}

const struct rb_transport rb_rdma_transport = {
    .burst = 256 << 10,
    .more_descriptors = 2, /* the channels for events and for completions */
    .unblocks_itself = true,
    .accept = accept_endpoint,
    .open = open_link,
    .close = close_endpoint,
    .send = rb_rdma_send,
    .receive = rb_rdma_receive,
    .share = rb_rdma_share,
    .unshare = rb_rdma_unshare,
    .attach = rb_rdma_attach,
};
