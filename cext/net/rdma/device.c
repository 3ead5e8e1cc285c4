/* The devices that this process has open, and whether the protocol can run on one. */
#include <stdlib.h>

#include "base/process.h"
#include "net/rdma/rdma.h"

static struct {
    uint32_t generation;
    struct rb_list open;
} devices;

/* No query tells of single verbs, but InfiniBand and RoCE must have all that are used here. */
const char *rb_rdma_lack(const struct ibv_device *device)
{
    if (device->transport_type == IBV_TRANSPORT_IB)
        return NULL;
    if (device->transport_type == IBV_TRANSPORT_IWARP)
        return "is an iWARP device, which has no sends with an immediate value";
    return "is neither an InfiniBand nor a RoCE device, and has no reliable connections";
}

enum rb_status rb_rdma_check_device(struct ibv_device *device)
{
    const char *lack = rb_rdma_lack(device);
    return lack ? rb_fail(RB_UNAVAILABLE, "%s %s; use InfiniBand, RoCE or transport = \"tcp\"",
                          ibv_get_device_name(device), lack)
                : RB_OK;
}

struct rb_rdma_device *rb_rdma_acquire_device(struct ibv_device *wanted)
{
    if (devices.generation != rb_generation) {
        devices.generation = rb_generation;
        devices.open = (struct rb_list){0};
    }
    RB_EACH (node, &devices.open) {
        struct rb_rdma_device *device = RB_CONTAINER(node, struct rb_rdma_device, node);
        if (device->context->device == wanted) {
            device->users++;
            return device;
        }
    }
    struct ibv_context *context = ibv_open_device(wanted);
    if (!context)
        return NULL;
    rb_fd_adopt(context->cmd_fd);
    rb_fd_adopt(context->async_fd);
    struct rb_rdma_device *device = rb_alloc(sizeof *device);
    *device = (struct rb_rdma_device){.context = context, .users = 1};
    rb_list_append(&devices.open, &device->node);
    return device;
}

void rb_rdma_release_device(struct rb_rdma_device *device)
{
    if (!device || --device->users)
        return;
    rb_list_remove(&device->node);
    rb_fd_disown(device->context->cmd_fd);
    rb_fd_disown(device->context->async_fd);
    ibv_close_device(device->context);
    free(device);
}
