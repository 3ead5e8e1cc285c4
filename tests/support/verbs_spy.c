/* Records each work request that this process posts, and on demand makes the device behave as some
 * cards do. No device counts work requests. ibv_post_send is inline and calls through the context,
 * so that is where this steps in. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <rdma/rdma_cma.h>
#include <stdatomic.h>

enum {
    MOST_REQUESTS = 1 << 16
};

struct {
    uint64_t post, opcode, flags, source, target, size;
} spy_requests[MOST_REQUESTS];
atomic_size_t spy_count;

atomic_int spy_most_inline = 1 << 20, spy_ignores_inline, spy_device_is_gone, spy_kernel_is_old;
atomic_int spy_ack_timeout, spy_fork_inits;

#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static atomic_size_t posts;
static int (*post_send)(struct ibv_qp *, struct ibv_send_wr *, struct ibv_send_wr **);

static int record(struct ibv_qp *queues, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
    size_t post = posts++;
    for (struct ibv_send_wr *request = first; request; request = request->next) {
        __auto_type entry = &spy_requests[spy_count++ % MOST_REQUESTS];
        entry->post = post;
        entry->opcode = request->opcode;
        entry->flags = request->send_flags;
        entry->source = request->num_sge ? request->sg_list->addr : 0;
        entry->target = request->wr.rdma.remote_addr;
        entry->size = request->num_sge ? request->sg_list->length : 0;
        if (spy_ignores_inline)
            request->send_flags &= ~(unsigned)IBV_SEND_INLINE;
    }
    return post_send(queues, first, bad);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *attributes)
{
    if (domain->context->ops.post_send != record) {
        post_send = domain->context->ops.post_send;
        domain->context->ops.post_send = record;
    }
    if (attributes->cap.max_inline_data > (uint32_t)spy_most_inline)
        attributes->cap.max_inline_data = spy_most_inline;
    return REAL(ibv_create_qp)(domain, attributes);
}

int ibv_modify_qp(struct ibv_qp *queues, struct ibv_qp_attr *attributes, int mask)
{
    if (mask & IBV_QP_TIMEOUT)
        spy_ack_timeout = attributes->timeout;
    return REAL(ibv_modify_qp)(queues, attributes, mask);
}

/* The library keeps its devices, and gives the same ones to all who ask. */
void spy_set_transport(int type)
{
    for (struct ibv_device **device = ibv_get_device_list(NULL); *device; device++)
        (*device)->transport_type = type;
}

/* The news that the device is gone takes the place of the next request. */
int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
    int result = REAL(rdma_get_cm_event)(channel, event);
    if (!result && spy_device_is_gone && (*event)->event == RDMA_CM_EVENT_CONNECT_REQUEST) {
        rdma_destroy_id((*event)->id);
        (*event)->id = (*event)->listen_id;
        (*event)->event = RDMA_CM_EVENT_DEVICE_REMOVAL;
    }
    return result;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address)
{
    errno = ENODEV;
    return spy_device_is_gone ? -1 : REAL(rdma_bind_addr)(id, address);
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
    return spy_kernel_is_old ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED;
}

int ibv_fork_init(void)
{
    int result = REAL(ibv_fork_init)();
    spy_fork_inits += !result;
    return result;
}
