/* A log that has other copies, in two scenes. A follower copies the first peer's feed. A leader
 * takes in the first peer's courier, and feeds the second. Each is on stream 0.
 *
 * The log has no threads, so that an input takes the same path each time. This thread is its
 * appender, and plays the input and runs the errands whenever that would sleep. */
#include <unistd.h>

#include "mq/courier.h"
#include "mq/log/copies.h"
#include "peer.h"

enum action {
    STALL_DISK,
    ADVANCE_TIME,
    /* A leader's. */
    SET_QUORATE,
    REPLACE_FEED,
    SET_COUNTS,
    REPLACE_INTAKE,
    ACTIONS,
};

/* What is put right in a batch from the leader, since no fuzzer would guess a checksum. */
enum repair {
    HEADER_CHECKSUM = 1,
    RECORDS_CHECKSUM = 2,
    OFFSET = 4,
};

enum {
    LARGEST_BATCH = 1 << 20, /* a copier allocates what a sound header asks for, up to 2 GiB */
    SMALL_FILES = 128 * RB_FILES_PER_LIMIT,
};

static char path[] = "/dev/shm/rocketbufs-fuzz-XXXXXX";
static uint64_t log_id;
static struct peer *peers;
static struct rb_log *copy;
static bool is_stalled;

static uint64_t sent_offset; /* after the last batch for a follower */

static struct rb_intake *intake;
static struct rb_log_feed *feed;
static uint64_t feed_size, fed_offset, committed;
static bool has_fed;

/* ---- The log ---- */

static void remove_folder(void)
{
    rmdir(path);
}

/* rb_log_open, less its threads. */
static struct rb_log *open_log(bool create)
{
    struct rb_log *log = rb_alloc(sizeof *log);
    uint64_t cut;
    *log = (struct rb_log){.references = 1, .has_reader = true};
    log->draft = (struct rb_draft){.folder = &log->folder, .fd = -1, .index = -1};
    log->folder = (struct rb_folder){rb_strdup(path), log_id};
    CHECK(!rb_log_recover(log, create, &cut) && !cut);
    return log;
}

static void start_log(struct peer both[2], uint8_t variant)
{
    if (!log_id)
        CHECK(mkdtemp(path) && !atexit(remove_folder));
    /* With a new id each time, the fuzzer cannot learn a checksum and so pass LARGEST_BATCH. */
    log_id = (log_id + 2) | 1;
    peers = both;
    is_stalled = false;
    sent_offset = committed = 0;
    copy = open_log(true);
    copy->retention.max_size = variant & 1 ? SMALL_FILES : 0;
    rb_log_share(copy);
}

static void run_errands(void)
{
    rb_lock();
    for (struct rb_node *node; (node = rb_list_pop(&copy->due));) {
        struct rb_errand *errand = RB_CONTAINER(node, struct rb_errand, node);
        rb_list_append(&copy->resting, node);
        errand->run(errand, NULL);
        rb_tasks_run();
    }
    rb_leave(RB_OK);
}

/* The linker puts it in place of rb_signal_wait. Any other wait would be for a damaged file. */
enum rb_status __wrap_rb_signal_wait(struct rb_signal *signal, uint64_t deadline)
{
    (void)deadline;
    CHECK(copy && signal == &copy->work);
    if (rb_tasks_run())
        return RB_OK;
    rb_unlock();
    do {
        run_errands();
        copy->sealing = !play_step();
    } while (is_stalled && !copy->sealing);
    rb_lock();
    return RB_OK;
}

/* What is committed is synced, and stays committed. */
static void check_log(void)
{
    CHECK(committed <= copy->next_offset && copy->next_offset <= copy->synced_offset);
    CHECK(copy->next_offset <= copy->copies.agreed && !copy->fault);
    committed = copy->next_offset;
}

/* All that was synced, and nothing more, is there at the next opening, and can be read. */
static void finish_log(void)
{
    uint64_t synced = copy->synced_offset, size;
    CHECK(copy->references == 1);
    rb_log_destroy(copy);
    copy = NULL;
    struct rb_log *log = open_log(false);
    struct rb_bookmark place = rb_log_oldest_file(log);
    enum rb_status status;
    while (!(status = rb_log_scrub(log, &place, &size)))
        continue;
    CHECK(status == RB_AGAIN && log->next_offset == synced && place.offset == synced);
    rb_draft_clear(&log->draft);
    for (size_t i = 0; i < rb_log_file_count(log); i++)
        CHECK(!rb_file_remove(&log->folder, rb_log_file(log, i)->first_offset));
    rb_log_destroy(log);
}

static void act_on_log(uint8_t action, uint16_t amount)
{
    if (action % 2 == STALL_DISK) {
        is_stalled = amount & 1;
        return;
    }
    rb_log_read_copies(copy);
    rb_lock();
    if (feed)
        feed->news_due = 0;
    rb_log_wake_errands(copy);
    rb_leave(RB_OK);
}

/* ---- A follower ---- */

static void start_follower(struct peer both[2], uint8_t variant)
{
    start_log(both, variant);
    rb_log_follow(copy, peers[0].conn, 0);
    rb_log_run_appender(copy);
}

/* The records that `bytes` lacks are taken to be zeros, which a later step can send. */
static void send_batch(struct peer *peer, uint32_t repairs, struct rb_bytes bytes)
{
    struct rb_batch_header header;
    if (bytes.size < sizeof header || !(repairs & HEADER_CHECKSUM)) {
        peer_send_data(peer, 0, bytes);
        return;
    }
    memcpy(&header, take_bytes(&bytes, sizeof header).data, sizeof header);
    header.size = header.size > UINT32_C(2) << 30 ? header.size : header.size % LARGEST_BATCH;
    if (repairs & RECORDS_CHECKSUM && header.size < LARGEST_BATCH) {
        uint8_t *records = rb_alloc(header.size + bytes.size + 1);
        header.records_checksum =
            rb_checksum(0, memcpy(records, bytes.data, bytes.size), header.size);
        free(records);
    }
    if (repairs & OFFSET)
        header.offset = sent_offset;
    if (header.flags != RB_FEED_NEWS)
        sent_offset = header.offset + header.count;
    header.checksum = rb_batch_checksum(&header, log_id, 0);
    peer_send_data(peer, 0, (struct rb_bytes){(const uint8_t *)&header, sizeof header});
    if (bytes.size)
        peer_send_data(peer, 0, bytes);
}

const struct scene follower_scene = {start_follower, act_on_log, check_log, finish_log, send_batch};

/* ---- A leader ---- */

/* A feed has to send all of a commit, though its last batch has no records. */
static void add_commit(void)
{
    static const uint8_t record[] = {0, 0, 0, 0, 0, 0, 1, 0, 'a', 0, 0, 0, 0, 0, 0, 0};
    struct rb_draft *draft = &copy->draft;
    CHECK(!rb_draft_begin(draft, 0, 1));
    CHECK(!rb_draft_add_uncommitted(draft, (struct rb_bytes){record, sizeof record}, 1));
    CHECK(!rb_draft_end(draft, rb_draft_commit(draft, (struct rb_mark){3, 1, 1, 0})));
    rb_lock();
    rb_log_take_draft(copy);
    rb_leave(RB_OK);
}

/* One without a connection stands in meanwhile, so the follower counts throughout. */
static void start_feed(uint64_t offset)
{
    struct rb_log_feed *absent;
    CHECK(!rb_log_feed_create(copy, NULL, 0, 0, true, &absent));
    if (feed) {
        rb_log_feed_destroy(feed);
        peer_reconnect(&peers[1]);
    }
    peer_subscribe(&peers[1], 0, feed_size);
    if (rb_log_feed_create(copy, peers[1].conn, 0, offset, true, &feed))
        feed = absent;
    else
        rb_log_feed_destroy(absent);
    fed_offset = offset, has_fed = false;
}

static void start_leader(struct peer both[2], uint8_t variant)
{
    start_log(both, variant);
    if (variant & 2)
        add_commit();
    feed_size = variant & 4 ? 128 : 8 << 20;
    start_feed(0);
    rb_log_set_quorate(copy, true);
    rb_intake_create(copy, peers[0].conn, 0, &intake);
    rb_log_run_appender(copy);
}

static void destroy_intake(void)
{
    if (intake)
        rb_intake_destroy(intake);
    intake = NULL;
}

static void act_on_leader(uint8_t action, uint16_t amount)
{
    switch (action % ACTIONS) {
    case SET_QUORATE:
        rb_log_set_quorate(copy, amount & 1);
        break;
    case REPLACE_FEED:
        start_feed(amount);
        break;
    case SET_COUNTS:
        rb_log_feed_set_counts(feed, amount & 1);
        break;
    case REPLACE_INTAKE:
        destroy_intake();
        peer_reconnect(&peers[0]);
        CHECK(!rb_intake_create(copy, peers[0].conn, 0, &intake));
        break;
    default:
        act_on_log(action % ACTIONS, amount);
    }
}

/* The follower gets sound batches, in order, and only those that are synced. */
static void check_feed(struct rb_fifo *received)
{
    struct rb_batch_header header;
    while (rb_fifo_size(received) >= sizeof header) {
        const uint8_t *bytes = rb_fifo_front(received);
        memcpy(&header, bytes, sizeof header);
        CHECK(header.checksum == rb_batch_checksum(&header, log_id, 0));
        if (header.flags == RB_FEED_NEWS) {
            CHECK(header.offset <= copy->copies.agreed);
            rb_fifo_drop(received, sizeof header);
            continue;
        }
        if (rb_fifo_size(received) < rb_batch_size(&header))
            return;
        CHECK(header.records_checksum == rb_checksum(0, bytes + sizeof header, header.size));
        CHECK(has_fed ? header.offset == fed_offset : header.offset <= fed_offset);
        fed_offset = header.offset + header.count, has_fed = true;
        CHECK(fed_offset <= copy->synced_offset);
        rb_fifo_drop(received, rb_batch_size(&header));
    }
}

static void check_leader(void)
{
    if (feed->counts && copy->next_offset > committed)
        CHECK(copy->next_offset <= rb_log_feed_read_stats(feed).synced);
    CHECK(feed->synced <= feed->offset && feed->offset <= copy->synced_offset);
    check_log();
    check_feed(&peers[1].received);
}

static void finish_leader(void)
{
    destroy_intake();
    rb_log_feed_destroy(feed);
    feed = NULL;
    finish_log();
}

const struct scene leader_scene = {
    .start = start_leader, .act = act_on_leader, .check = check_leader, .finish = finish_leader};
