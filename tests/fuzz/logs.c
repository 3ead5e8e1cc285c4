/* Fuzzes the recovery and the reading of a log's folder. Recovery must either refuse it and leave
 * it alone, or give a log whose newest file reads back whole, and can be added to.
 *
 *     offset to read from | time to read from | steps that make the files
 */
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "fuzz.h"
#include "mq/log/cursor.c" /* so that this thread can serve a cursor, the same way each time */

enum step {
    START_LOG,
    START_INDEX,
    ADD_BYTES,
    ADD_ZEROS,
    REPAIR, /* the checksums, which no fuzzer would guess; what follows it is damage */
    FLIP_BIT,
    BLANK_SECTOR,
    CUT,
    STEPS,
};

enum {
    MOST_FILES = 6,
    MANY_ZEROS = 330000, /* more than a walk reads at once. They are slow, so they are rare. */
};

struct image {
    uint64_t first_offset;
    const char *suffix;
    struct rb_fifo bytes;
};

struct images {
    size_t count;
    struct image files[MOST_FILES];
};

struct reading {
    struct rb_fifo records;
    uint64_t offset; /* after the last record */
    bool failed;
};

static struct rb_folder folder;
static struct rb_ring *ring;

static struct rb_bytes bytes_of(const struct rb_fifo *fifo)
{
    return (struct rb_bytes){rb_fifo_front(fifo), rb_fifo_size(fifo)};
}

/* ---- Making the files ---- */

static void repair_batches(uint8_t *bytes, size_t size, uint64_t at,
                           const struct rb_file_header *file, bool renumber)
{
    struct rb_batch_header batch;
    for (uint64_t offset = file->first_offset; at + sizeof batch <= size;
         at += rb_batch_size(&batch), offset += batch.count) {
        uint64_t records = at + sizeof batch;
        memcpy(&batch, bytes + at, sizeof batch);
        if (renumber)
            batch.offset = offset;
        if (at + rb_batch_size(&batch) <= size) {
            batch.records_checksum = rb_checksum(0, bytes + records, batch.size);
            batch.blanks =
                rb_count_blanks(bytes + records, batch.size + RB_BATCH_END_SIZE, records);
        }
        batch.checksum = rb_batch_checksum(&batch, file->log_id, at);
        memcpy(bytes + at, &batch, sizeof batch);
    }
}

static void repair(struct image *image, bool renumber)
{
    uint8_t *bytes = rb_fifo_front(&image->bytes);
    size_t size = rb_fifo_size(&image->bytes);
    struct rb_file_header header;
    if (size < sizeof header)
        return;
    memcpy(&header, bytes, sizeof header);
    uint64_t marks = header.mark_count * sizeof(struct rb_mark);
    if (renumber)
        header.first_offset = image->first_offset;
    if (sizeof header + marks <= size)
        header.marks_checksum = rb_checksum(0, bytes + sizeof header, marks);
    header.checksum = rb_file_checksum(&header);
    memcpy(bytes, &header, sizeof header);
    repair_batches(bytes, size, sizeof header + marks, &header, renumber);
}

static void edit(struct image *image, enum step step, struct rb_bytes *input)
{
    uint8_t *bytes = rb_fifo_front(&image->bytes);
    size_t size = rb_fifo_size(&image->bytes), number = take_number(input, 2);
    if (step == ADD_BYTES) {
        struct rb_bytes more = take_bytes(input, number);
        rb_fifo_append(&image->bytes, more.data, more.size);
    } else if (step == ADD_ZEROS && size < MANY_ZEROS) {
        size_t count = number == 0xabcd ? MANY_ZEROS : 1 + number % 2048;
        memset(rb_fifo_extend(&image->bytes, count), 0, count);
    } else if (step == REPAIR) {
        repair(image, number & 1);
    } else if (step == FLIP_BIT && size) {
        bytes[number / 8 % size] ^= 1 << number % 8;
    } else if (step == BLANK_SECTOR && number * RB_SECTOR < size) {
        memset(bytes + number * RB_SECTOR, 0, rb_min(RB_SECTOR, size - number * RB_SECTOR));
    } else if (step == CUT) {
        image->bytes.end -= rb_min(number, size);
    }
}

static struct image *find_image(struct images *images, uint64_t first_offset, const char *suffix)
{
    for (struct image *image = images->files; image < images->files + images->count; image++)
        if (image->first_offset == first_offset && strcmp(image->suffix, suffix) == 0)
            return image;
    if (images->count == MOST_FILES)
        return NULL;
    images->files[images->count] = (struct image){.first_offset = first_offset, .suffix = suffix};
    return &images->files[images->count++];
}

static void make_files(struct images *images, struct rb_bytes input)
{
    for (struct image *image = NULL; input.size;) {
        enum step step = take_number(&input, 1) % STEPS;
        if (step <= START_INDEX)
            image = find_image(images, take_number(&input, 8), step == START_LOG ? "log" : "index");
        else if (image)
            edit(image, step, &input);
    }
    for (struct image *image = images->files; image < images->files + images->count; image++) {
        struct rb_bytes bytes = bytes_of(&image->bytes);
        int fd = rb_file_open(&folder, image->first_offset, image->suffix, O_WRONLY | O_CREAT);
        CHECK(fd >= 0 && rb_write_at(fd, bytes.data, bytes.size, 0) && close(fd) == 0);
    }
}

static void check_files(const struct images *images)
{
    for (size_t i = 0; i < images->count; i++) {
        const struct image *image = &images->files[i];
        if (strcmp(image->suffix, "log") != 0)
            continue;
        size_t size = rb_fifo_size(&image->bytes);
        uint8_t *bytes = rb_realloc(NULL, size + 1);
        int fd = rb_file_open(&folder, image->first_offset, "log", O_RDONLY);
        CHECK(read(fd, bytes, size + 1) == (ssize_t)size && close(fd) == 0);
        CHECK(are_same((struct rb_bytes){bytes, size}, bytes_of(&image->bytes)));
        free(bytes);
    }
}

/* ---- Reading ---- */

/* rb_log_open, less its threads. NULL if the folder is refused. */
static struct rb_log *open_log(uint64_t *cut)
{
    struct rb_log *log = rb_alloc(sizeof *log);
    *log = (struct rb_log){.references = 1, .has_reader = true};
    log->draft = (struct rb_draft){.folder = &log->folder, .fd = -1, .index = -1};
    log->folder.path = rb_strdup(folder.path);
    enum rb_status status = rb_log_recover(log, false, cut);
    if (!status)
        return log;
    CHECK(status == RB_STORAGE && strstr(rb_failure(), folder.path));
    rb_draft_clear(&log->draft);
    rb_log_destroy(log);
    return NULL;
}

static void close_log(struct rb_log *log)
{
    rb_draft_clear(&log->draft);
    rb_log_destroy(log);
}

static enum rb_finding wants_all(void *owner, const struct rb_record *record, uint64_t key)
{
    (void)key;
    (void)owner, (void)record;
    return RB_WANTED;
}

static void on_wrote(void *owner, bool last)
{
    (void)owner, (void)last;
}

/* Appends all that a cursor gives its reader to `stream`. */
static bool run_cursor(struct rb_log *log, struct rb_span span, struct rb_fifo *stream)
{
    static const struct rb_cursor_ops ops = {.wants = wants_all, .wrote = on_wrote};
    struct rb_cursor *cursor;
    struct rb_fifo chunk = {0};
    rb_lock();
    if (rb_cursor_create(log, span, ring, &ops, NULL, &cursor))
        return rb_leave(RB_OK), false;
    while (rb_list_pop(&log->due)) {
        serve(&cursor->errand, &chunk);
        for (uint64_t head, tail; (head = rb_ring_head(ring)) > (tail = rb_ring_tail(ring));) {
            rb_fifo_append(stream, rb_ring_at(ring, tail), head - tail);
            rb_ring_release(ring, head);
        }
    }
    CHECK(cursor->over);
    rb_cursor_destroy(cursor);
    rb_leave(RB_OK);
    rb_fifo_free(&chunk);
    return true;
}

/* Offsets never go back, and none is left out unless it is for its time. */
static struct reading read_log(struct rb_log *log, uint64_t offset, uint64_t time)
{
    struct rb_fifo stream = {0};
    struct reading reading = {.offset = offset};
    if (offset == RB_ANY_OFFSET)
        reading.offset = rb_log_file(log, 0)->first_offset;
    reading.failed =
        !run_cursor(log, (struct rb_span){offset, time, log->next_offset, false, 0, 0}, &stream);
    bool over = reading.failed;
    struct rb_record record;
    for (struct rb_bytes rest = bytes_of(&stream); rest.size; take_bytes(&rest, record.size)) {
        CHECK(!over && rb_record_read(rest.data, rest.size, &record));
        if (record.kind == RB_PLAIN) {
            rb_fifo_append(&reading.records, rest.data, record.size);
            reading.offset++;
        } else if (record.kind == RB_LOG_FAULT) {
            over = reading.failed = true;
        } else {
            CHECK(record.kind == RB_PLACE || (over = record.kind == RB_LOG_END));
            CHECK(time ? record.envelope.address >= reading.offset
                       : record.envelope.address == reading.offset);
            reading.offset = record.envelope.address;
        }
    }
    CHECK(over && (reading.failed || reading.offset == log->next_offset));
    rb_fifo_free(&stream);
    return reading;
}

/* The newest file is committed batches and nothing else, and a reader gets just their records. */
static void check_newest(struct rb_log *log, const struct rb_file *file, struct rb_bytes bytes)
{
    struct reading reading = read_log(log, file->first_offset, 0);
    struct rb_bytes got = bytes_of(&reading.records);
    struct rb_batch_header batch = {0};
    CHECK(!reading.failed);
    for (take_bytes(&bytes, file->start); bytes.size;) {
        CHECK(bytes.size >= sizeof batch);
        memcpy(&batch, take_bytes(&bytes, sizeof batch).data, sizeof batch);
        CHECK(bytes.size >= (uint64_t)batch.size + RB_BATCH_END_SIZE && got.size >= batch.size);
        CHECK(rb_checksum(0, bytes.data, batch.size) == batch.records_checksum);
        if (batch.size)
            CHECK(are_same(take_bytes(&bytes, batch.size), take_bytes(&got, batch.size)));
        take_bytes(&bytes, RB_BATCH_END_SIZE);
    }
    CHECK(!got.size && !batch.flags);
    rb_fifo_free(&reading.records);
}

/* Closes the log. */
static void check_next_start(struct rb_log *log)
{
    static const uint8_t bytes[] = {0, 0, 0, 0, 0, 0, 1, 0, 'a', 0, 0, 0, 0, 0, 0, 0};
    struct rb_record record;
    uint64_t offset = log->next_offset, cut;
    CHECK(rb_record_read(bytes, sizeof bytes, &record));
    CHECK(!rb_draft_begin(&log->draft, offset, log->last_time));
    CHECK(!rb_draft_end(&log->draft, rb_draft_add_record(&log->draft, &record, 1, sizeof bytes)));
    close_log(log);
    CHECK((log = open_log(&cut)) && !cut && log->next_offset == offset + 1);
    struct reading reading = read_log(log, offset, 0);
    CHECK(are_same(bytes_of(&reading.records), (struct rb_bytes){bytes, sizeof bytes}));
    rb_fifo_free(&reading.records);
    close_log(log);
}

static void remove_folder(void)
{
    rmdir(folder.path);
}

static void set_up(void)
{
    static char path[] = "/dev/shm/rocketbufs-fuzz-XXXXXX";
    CHECK((folder.path = mkdtemp(path)) && (ring = rb_ring_create(16 << 10)));
    atexit(remove_folder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (!ring)
        set_up();
    struct rb_bytes input = start_input(data, size);
    uint64_t offset = take_number(&input, 8), time = take_number(&input, 1), cut;
    struct images images = {0};
    make_files(&images, input);
    struct rb_log *log = open_log(&cut);
    if (log) {
        const struct rb_file *file = rb_log_file(log, rb_log_file_count(log) - 1);
        struct rb_fifo *newest = &find_image(&images, file->first_offset, "log")->bytes;
        CHECK(file->start <= file->end && file->end + cut == rb_fifo_size(newest));
        newest->end -= cut;
        check_newest(log, file, bytes_of(newest));
        /* Older files are checked only as they are read, so a fault is a fair end for them. */
        struct reading reading = read_log(log, offset, time);
        CHECK(!reading.failed || offset < file->first_offset || offset > log->next_offset);
        rb_fifo_free(&reading.records);
    }
    check_files(&images);
    if (log)
        check_next_start(log);
    for (size_t i = 0; i < images.count; i++) {
        CHECK(!rb_file_remove(&folder, images.files[i].first_offset));
        rb_fifo_free(&images.files[i].bytes);
    }
    return 0;
}
