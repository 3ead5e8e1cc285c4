/* Fuzzes a work queue with what two workers say. The log is one page in memory, and the input
 * decides when that is loaded.
 *
 *     variant | steps
 *
 * A step's first byte has the worker in its top bit. */
#include "mq/queue/queue.h"
#include "peer.h"

enum {
    FIRST = RB_SHEET_SPAN - 16, /* so that the jobs lie on two sheets */
    JOBS = 32,
    TOPICS = 4,
    RECORD_SIZE = 16,
    INBOX_SIZE = 4096,
};

enum step {
    SAY_BYTES,
    RECEIVE,
    ANSWER,
    CONSUME,
    SET_LOADED,
    SAVE,
    RESUME,
    RECONNECT,
    REPLACE,
    STEPS,
};

struct worker {
    struct peer peer;
    struct rb_outlet *outlet;
    struct rb_holder *holder;
    struct rb_want_body body;
    uint64_t received;
};

static uint8_t records[JOBS][RECORD_SIZE];
static struct rb_page page = {.file = FIRST, .first = FIRST, .end = FIRST + JOBS};
static struct rb_pages pages;
static bool is_loaded;

static struct rb_router *router;
static struct rb_queue *queue;
static struct worker workers[2];
static uint64_t outlets, buried;

/* ---- In place of mq/log/pages.c ---- */

struct rb_pages *rb_pages_create(struct rb_log *log, struct rb_task *changed)
{
    pages = (struct rb_pages){.log = log, .wanted = RB_ANY_OFFSET, .changed = changed};
    for (int i = 0; i < JOBS; i++) {
        struct rb_bytes topic = {(const uint8_t *)"abcd" + i % TOPICS, 1}, none = {topic.data, 0};
        rb_record_write_as(records[i], RB_PLAIN, (struct rb_envelope){0}, topic, none, none);
        *RB_PUSH(&page.lines, struct rb_line) = (struct rb_line){records[i], 1};
    }
    return &pages;
}

const struct rb_page *rb_pages_find(struct rb_pages *own, uint64_t offset)
{
    CHECK(own == &pages && offset >= page.first && offset < page.end);
    return is_loaded ? &page : NULL;
}

void rb_pages_pass(struct rb_pages *own)
{
    CHECK(own == &pages);
}

void rb_pages_drop(struct rb_pages *own, bool gently)
{
    (void)own, (void)gently;
}

void rb_pages_clear_fault(struct rb_pages *own)
{
    CHECK(!own->fault);
}

void rb_pages_destroy(struct rb_pages *own)
{
    CHECK(own == &pages);
    rb_account_unref(pages.account);
    pages.account = NULL;
    rb_fifo_free(&page.lines);
}

/* ---- Workers ---- */

static struct rb_outlet *make_outlet(void)
{
    struct rb_outlet *outlet;
    struct rb_outlet_terms terms = {.policy = RB_READS_LOG};
    CHECK(!rb_outlet_create(router, ++outlets, INBOX_SIZE, terms, &outlet));
    return outlet;
}

static void connect_worker(struct worker *worker)
{
    peer_connect(&worker->peer, true);
    peer_greet(&worker->peer);
    peer_subscribe(&worker->peer, 0, INBOX_SIZE);
    worker->outlet = make_outlet();
    worker->body = (struct rb_want_body){.appetite = 1};
    worker->received = 0;
    CHECK(!rb_outlet_attach(worker->outlet, worker->peer.conn, 0, 0));
    rb_holder_attach(worker->holder, worker->outlet, false);
}

static void disconnect_worker(struct worker *worker)
{
    rb_outlet_destroy(worker->outlet);
    peer_destroy(&worker->peer);
}

static void send_want(struct worker *worker, uint8_t flags, struct rb_bytes more)
{
    struct rb_frame frame = {RB_FRAME_WANT, flags, sizeof worker->body + more.size,
                             .value = worker->received};
    peer_send(&worker->peer, (struct rb_bytes){(const uint8_t *)&frame, sizeof frame});
    peer_send(&worker->peer,
              (struct rb_bytes){(const uint8_t *)&worker->body, sizeof worker->body});
    peer_send(&worker->peer, more);
}

/* One that is well formed and near the mark, which raw bytes seldom are. */
static void send_answer(struct worker *worker, uint8_t job, uint8_t choice)
{
    struct rb_answer answer = {.offset = FIRST - 1 + job % (JOBS + 2),
                               .ticket = 1 + (choice >> 2 & 3),
                               .delay = choice & 64 ? UINT32_MAX : 0,
                               .count = 1 + (choice >> 4 & 3),
                               .verdict = RB_HOLD + (choice & 3)};
    uint8_t more[sizeof(rb_leeway) + sizeof answer] = {choice >> 7 << 2};
    memcpy(more + sizeof(rb_leeway), &answer, sizeof answer);
    send_want(worker, RB_WANT_LASTING, (struct rb_bytes){more, sizeof more});
}

/* ---- The broker ---- */

static void save(void)
{
    struct rb_changes changes = {0};
    rb_queue_collect(queue, &changes);
    CHECK(changes.floor >= FIRST && changes.floor <= FIRST + JOBS && changes.buried >= buried);
    buried = changes.buried;
    rb_queue_note_saved(queue);
    rb_fifo_free(&changes.sheets);
    rb_fifo_free(&changes.graves);
    rb_fifo_free(&changes.released);
}

static void take_step(struct rb_bytes *input)
{
    static const uint8_t no_leeway[sizeof(rb_leeway)];
    uint8_t step = take_number(input, 1), first = take_number(input, 1);
    struct worker *worker = &workers[step >> 7];
    switch ((step & 127) % STEPS) {
    case SAY_BYTES:
        send_want(worker, first, take_sized(input, 1));
        break;
    case RECEIVE:
        worker->received += first & 7;
        worker->body.appetite = first >> 3 & 15;
        worker->body.round += first >> 7;
        send_want(worker, RB_WANT_LASTING, (struct rb_bytes){no_leeway, sizeof no_leeway});
        break;
    case ANSWER:
        send_answer(worker, first, take_number(input, 1));
        break;
    case CONSUME:
        peer_consume(&worker->peer, 0, first * 16);
        break;
    case SET_LOADED:
        is_loaded = first & 1;
        rb_lock();
        rb_task_defer(pages.changed);
        rb_leave(RB_OK);
        break;
    case SAVE:
        save();
        break;
    case RESUME:
        rb_holder_resume(worker->holder);
        if (first & 1)
            rb_queue_open(queue);
        break;
    case REPLACE:
        rb_holder_dismiss(worker->holder, first & 1, first & 2 ? "why" : NULL);
        worker->holder = rb_holder_create(queue, false);
        /* fall through */
    case RECONNECT:
        disconnect_worker(worker);
        connect_worker(worker);
    }
}

/* No job is lost or finished twice, and no topic of an ordered group has two jobs out. */
static void check(bool is_claimed)
{
    uint64_t open = rb_ledger_count(&queue->ledger, 0, FIRST + JOBS);
    CHECK(open + queue->done + queue->condemned - queue->dying.count == JOBS);
    int out[TOPICS] = {0};
    for (uint64_t offset = FIRST; offset < FIRST + JOBS; offset++) {
        const struct rb_job *job = rb_job_find(queue, offset);
        if (job && job->holder && queue->terms.ordered && !is_claimed)
            CHECK(!out[(offset - FIRST) % TOPICS]++);
    }
    for (int i = 0; i < 2; i++) {
        peer_check(&workers[i].peer);
        rb_fifo_clear(&workers[i].peer.received);
    }
}

/* Whatever is left goes to a new worker, unless it is delayed or is behind one that is. */
static void check_that_none_is_stuck(void)
{
    struct worker *worker = &workers[0];
    worker->holder = rb_holder_create(queue, false);
    is_loaded = true;
    connect_worker(worker);
    rb_holder_resume(worker->holder);
    rb_queue_open(queue);
    for (save(); worker->holder->ahead.first; save()) {
        const struct rb_job *job = rb_job_at(worker->holder->ahead.first);
        struct rb_answer answer = {job->offset, job->attempts + 1, .count = 1, .verdict = RB_ACK};
        uint8_t more[sizeof(rb_leeway) + sizeof answer] = {0};
        memcpy(more + sizeof(rb_leeway), &answer, sizeof answer);
        worker->received++;
        send_want(worker, RB_WANT_LASTING, (struct rb_bytes){more, sizeof more});
        peer_consume(&worker->peer, 0, INBOX_SIZE);
    }
    struct rb_queue_stats stats = rb_queue_read_stats(queue);
    CHECK(queue->terms.ordered ? !stats.unfinished || stats.delayed
                               : stats.unfinished == stats.delayed);
    disconnect_worker(worker);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct rb_bytes input = start_input(data, size);
    uint8_t variant = take_number(&input, 1);
    bool is_restored = variant & 2;
    struct rb_log log = {.next_offset = FIRST + JOBS};
    *RB_PUSH(&log.files, struct rb_file) = (struct rb_file){.first_offset = FIRST};
    router = rb_router_create(0, 0);
    struct rb_outlet *wanted = make_outlet();
    rb_outlet_add_interest(wanted, text_of(">"), NULL);
    is_loaded = true, buried = 0;
    CHECK(!rb_queue_create(&log, 0, 0, &queue));
    rb_queue_start_at(queue, FIRST);
    rb_queue_set_terms(queue, (struct rb_queue_terms){wanted, wanted, .ordered = variant & 1,
                                                      .max_attempts = 1 + (variant >> 2 & 3)});
    for (int i = 0; i < 2; i++) {
        workers[i].holder = rb_holder_create(queue, is_restored);
        connect_worker(&workers[i]);
    }
    while (input.size) {
        take_step(&input);
        check(is_restored);
    }
    for (int i = 0; i < 2; i++) {
        rb_holder_dismiss(workers[i].holder, false, NULL);
        disconnect_worker(&workers[i]);
    }
    check_that_none_is_stuck();
    rb_queue_destroy(queue);
    rb_outlet_destroy(wanted);
    rb_router_destroy(router);
    rb_fifo_free(&log.files);
    return 0;
}
