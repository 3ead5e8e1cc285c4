/* What the transports that run on a stream socket share. */
#ifndef RB_SOCKET_H
#define RB_SOCKET_H

#include <sys/socket.h>

#include "net/link.h"

/* Between frames, a read takes this much on the stack, so that small frames share one call. */
enum {
    RB_READ_AHEAD = 16 << 10
};

/* Room for the bytes of one call, where that is too large for a thread's stack. There are as many
 * as threads have ever needed at once. */
#define RB_SCRATCH_SIZE (1 << 20)
void *rb_scratch_take(void);
void rb_scratch_give(void *scratch);

/* The parts of one sendmsg, less the first `skip` bytes, which have gone already. */
struct rb_gather {
    struct iovec parts[RB_BATCH_PARTS + 1];
    size_t count, skip;
};

/* With `carries_data` the whole batch; otherwise its frames alone. */
void rb_gather_batch(struct rb_gather *gather, const struct rb_batch *batch, bool carries_data);

enum rb_status rb_socket_accept(const struct rb_endpoint *listening, struct rb_endpoint *accepted);
/* These yield, and say in `*size` how many bytes they moved. */
enum rb_status rb_socket_send(struct rb_link *link, const struct msghdr *message, size_t *size);
enum rb_status rb_socket_receive(struct rb_link *link, struct msghdr *message, size_t *size);
/* Names the link's peer by an IP address and port. */
void rb_link_name_peer(struct rb_link *link, const struct sockaddr *address);

#endif
