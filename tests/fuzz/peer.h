/* The far side of a real connection, as a transport that moves no byte out of the process. It
 * checks all that the connection sends. None of these is called with the lock held. */
#ifndef RB_TESTS_PEER_H
#define RB_TESTS_PEER_H

#include "buffer/conn.h"
#include "fuzz.h"

struct peer {
    struct rb_conn *conn;
    struct rb_transport transport;
    struct rb_bytes unread;
    size_t read_size;       /* the most that one read brings, or 0 */
    bool reads_in_place;    /* DATA is read straight into its ring, as over TCP */
    enum rb_status sending; /* what a send returns */
    bool hung_up, was_greeted, was_told_bye;
    uint64_t widest_window;  /* of any subscription, whenever something was to be sent */
    struct rb_fifo received; /* the DATA for bid 0, for a scene to check and drop */
};

/* What lies above the connections of two peers, and plays the program's part. */
struct scene {
    void (*start)(struct peer peers[2], uint8_t variant);
    void (*act)(uint8_t action, uint16_t amount);
    void (*check)(void); /* optional */
    void (*finish)(void);
    void (*send_data)(struct peer *peer, uint32_t bid, struct rb_bytes bytes); /* optional */
};

extern const struct scene buffers_scene, streams_scene, broker_scene;
extern const struct scene follower_scene, leader_scene, trunks_scene, relay_scene;

/* The input's first byte chooses the scene. */
void play(const struct scene *const *scenes, size_t count, struct rb_bytes input);
/* False at the end of the input. For a scene whose `start` runs code that waits for the peers. */
bool play_step(void);

void peer_connect(struct peer *peer, bool carries_data);
void peer_greet(struct peer *peer);
/* Nothing may be using its old connection. */
void peer_reconnect(struct peer *peer);
void peer_subscribe(struct peer *peer, uint32_t bid, uint64_t capacity);
void peer_send(struct peer *peer, struct rb_bytes bytes);
void peer_send_frame(struct peer *peer, struct rb_frame frame);
void peer_send_data(struct peer *peer, uint32_t bid, struct rb_bytes bytes);
/* Writes into the ring of `bid`, `back` bytes before its next DATA, if the peer can reach it. */
void peer_write(struct peer *peer, uint32_t bid, uint64_t back, struct rb_bytes bytes);
/* Grants credit for up to `size` more of the bytes that it has been sent. */
void peer_consume(struct peer *peer, uint32_t bid, uint64_t size);
void peer_set_sending(struct peer *peer, enum rb_status sending);
void peer_hang_up(struct peer *peer);
void peer_check(struct peer *peer);
void peer_destroy(struct peer *peer);

void expire_timer(size_t choice);

#endif
