/* A client of a broker, which is the first peer: a reader of stream 0, and a writer of stream 0
 * that has data queued. */
#include "buffer/reader.h"
#include "buffer/writer.h"
#include "peer.h"

enum {
    SIZE = 4096
};

static struct peer *broker;
static struct rb_reader *reader;
static struct rb_writer *writer;
static uint64_t written, checked;

/* A stream's bytes tell their positions, so none can be lost or repeated unseen. */
static uint8_t byte_at(uint64_t position)
{
    return position % 251;
}

static void fill(uint8_t *bytes, uint64_t size)
{
    for (uint64_t i = 0; i < size; i++)
        bytes[i] = byte_at(written + i);
}

static void write_bytes(uint64_t size)
{
    uint8_t *bytes = size > SIZE ? rb_alloc(size) : rb_writer_claim(writer, size);
    if (!bytes)
        return;
    fill(bytes, size);
    if (size <= SIZE) {
        if (rb_writer_commit(writer, size))
            rb_writer_offer(writer);
    } else if (!rb_writer_put_one_off(writer, bytes, size)) {
        free(bytes);
        return;
    }
    written += size;
}

static void start(struct peer peers[2], uint8_t variant)
{
    broker = &peers[0];
    written = checked = 0;
    struct rb_input_terms terms = {SIZE, RB_INPUT_STREAM, .sizing = variant & 8 ? RB_SHRINKS : 0};
    rb_reader_create(broker->conn, 0, terms, variant & 1 ? RB_ON_REQUESTS : RB_ON_SKIPS, &reader);
    uint64_t capacity = variant & 2 ? 64 : SIZE;
    peer_subscribe(broker, 0, capacity);
    CHECK(!rb_writer_create(broker->conn, 0, SIZE, variant & 4, &writer));
    write_bytes(200);
}

static void act(uint8_t action, uint16_t amount)
{
    if (action % 4 == 0)
        write_bytes(amount % (3 * SIZE));
    else if (action % 4 == 1)
        rb_writer_await_room(writer, amount, 0);
    else if (action % 4 == 2)
        rb_writer_await(writer, rb_min(amount, written), 0);
    else if (reader)
        rb_reader_consume(
            reader, rb_min(rb_ring_released(reader->ring) + amount, rb_ring_head(reader->ring)));
}

static void check(void)
{
    const uint8_t *bytes = rb_fifo_front(&broker->received);
    for (size_t i = 0; i < rb_fifo_size(&broker->received); i++)
        CHECK(bytes[i] == byte_at(checked++));
    rb_fifo_clear(&broker->received);
    CHECK(checked <= written);
}

static void finish(void)
{
    struct rb_leftover left = rb_writer_close(writer);
    CHECK(left.start <= left.consumed && left.start + left.size == written);
    for (uint64_t i = 0; i < left.size; i++)
        CHECK(left.bytes[i] == byte_at(left.start + i));
    free(left.bytes);
    rb_writer_destroy(writer);
    if (reader)
        rb_reader_destroy(reader);
    reader = NULL, writer = NULL;
}

const struct scene streams_scene = {.start = start, .act = act, .check = check, .finish = finish};
