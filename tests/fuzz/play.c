/* Plays an input. Two peers are connected to a scene, and the input is what they send, how that is
 * cut into reads, and what the program does in between.
 *
 *     scene | variant | options | a greeting, with OWN_GREETING | steps
 *
 * A step's first byte has the peer in its top bit. */
#include "buffer/control.h"
#include "peer.h"

enum option {
    SHARES_RINGS = 1, /* as over shared memory and RDMA */
    OWN_GREETING = 2,
};

enum step {
    SEND_BYTES,
    SEND_FRAME,
    SEND_DATA,
    SEND_ZEROS,
    CONSUME,
    OVERWRITE,
    CUT_READS,
    SET_SENDING,
    EXPIRE_TIMER,
    CONTROL,
    ACT,
    STEPS,
};

static const uint8_t zeros[1 << 16];

static const struct scene *scene;
static struct peer peers[2];
static struct rb_bytes unplayed;

static void control(struct peer *peer, uint8_t choice)
{
    enum rb_end end = choice & 1;
    uint8_t message[RB_MAX_BODY];
    size_t size;
    switch (choice >> 1 & 7) {
    case 0:
        rb_control_send(peer->conn, end, zeros, choice >> 4 << 8);
        break;
    case 1:
        rb_conn_start_flush(peer->conn);
        break;
    case 2:
        rb_conn_detach(peer->conn, end);
        break;
    case 3:
        peer_hang_up(peer);
        break;
    default:
        rb_control_take(peer->conn, end, message, &size);
    }
}

static void take_step(struct rb_bytes *input)
{
    uint8_t step = take_number(input, 1), first = take_number(input, 1);
    struct peer *peer = &peers[step >> 7];
    switch ((step & 127) % STEPS) {
    case SEND_BYTES:
        peer_send(peer, take_bytes(input, first));
        break;
    case SEND_FRAME: {
        struct rb_frame frame = {.type = first};
        frame.flags = take_number(input, 1);
        frame.bid = take_number(input, 1);
        frame.value = take_number(input, 2);
        peer_send_frame(peer, frame);
        break;
    }
    case SEND_DATA:
        (scene->send_data ? scene->send_data : peer_send_data)(peer, first, take_sized(input, 1));
        break;
    case SEND_ZEROS:
        peer_send_data(peer, first, (struct rb_bytes){zeros, take_number(input, 2)});
        break;
    case CONSUME:
        peer_consume(peer, first, take_number(input, 2));
        break;
    case OVERWRITE: {
        uint64_t back = take_number(input, 2);
        peer_write(peer, first, back, take_bytes(input, sizeof(struct rb_prefix)));
        break;
    }
    case CUT_READS:
        peer->read_size = first >> 1;
        peer->reads_in_place = first & 1;
        break;
    case SET_SENDING:
        peer_set_sending(peer, first == UINT8_MAX ? RB_LOST : first & 1 ? RB_AGAIN : RB_OK);
        break;
    case EXPIRE_TIMER:
        expire_timer(first);
        break;
    case CONTROL:
        control(peer, first);
        break;
    case ACT:
        scene->act(first, take_number(input, 2));
    }
}

bool play_step(void)
{
    if (!unplayed.size)
        return false;
    take_step(&unplayed);
    peer_check(&peers[0]);
    peer_check(&peers[1]);
    if (scene->check)
        scene->check();
    return true;
}

void play(const struct scene *const *scenes, size_t count, struct rb_bytes input)
{
    scene = scenes[take_number(&input, 1) % count];
    uint8_t variant = take_number(&input, 1), options = take_number(&input, 1);
    for (int i = 0; i < 2; i++) {
        peer_connect(&peers[i], !(options & SHARES_RINGS));
        if (i || !(options & OWN_GREETING)) {
            peer_greet(&peers[i]);
        } else {
            peers[i].read_size = take_number(&input, 1);
            peer_send(&peers[i], take_bytes(&input, sizeof(struct rb_greeting)));
        }
    }
    if (peers[0].conn->link.state == RB_LINK_OPEN) {
        unplayed = input;
        scene->start(peers, variant);
        while (play_step())
            continue;
        scene->finish();
    }
    peer_destroy(&peers[0]);
    peer_destroy(&peers[1]);
}
