/* Fuzzes records, headers, topics, the trie and permits, each against a plain model. The input is
 * a series of steps, each a byte for its kind, two for a size, and that many bytes. */
#include "fuzz.h"
#include "mq/permit.h"

enum step {
    ADD_PATTERN,
    REMOVE_PATTERN,
    MATCH_TOPIC,
    READ_HEADERS,
    READ_RECORDS,
    STEPS,
};

enum {
    MOST_PATTERNS = 32
};

struct patterns {
    struct rb_trie trie;
    struct rb_permit permit; /* has those that were removed from the trie too */
    size_t count;
    struct rb_bytes texts[MOST_PATTERNS];
    struct rb_node members[MOST_PATTERNS];
};

/* ---- Topics ---- */

/* By the table of well-formed sequences in the Unicode standard. */
static bool is_utf8(struct rb_bytes text)
{
    while (text.size) {
        uint8_t lead = take_number(&text, 1);
        if ((lead >= 0x80 && lead < 0xc2) || lead > 0xf4)
            return false;
        uint8_t low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
        uint8_t high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
        for (int more = (lead >= 0xc2) + (lead >= 0xe0) + (lead >= 0xf0); more--;) {
            uint8_t next = take_number(&text, 1);
            if (next < low || next > high)
                return false;
            low = 0x80, high = 0xbf;
        }
    }
    return true;
}

static bool is_well_formed(struct rb_bytes text, bool is_pattern)
{
    for (size_t i = 0; i < text.size; i++) {
        uint8_t byte = text.data[i];
        bool is_last = i + 1 == text.size;
        bool starts = !i || text.data[i - 1] == '.', ends = is_last || text.data[i + 1] == '.';
        if (byte == '.' && (starts || ends))
            return false;
        if (starts && ends && (byte == '*' || byte == '>') && !is_pattern)
            return false;
        if (starts && ends && byte == '>' && !is_last)
            return false;
    }
    return text.size && text.size <= RB_MAX_TOPIC && is_utf8(text);
}

static bool check_fault(struct rb_bytes text, bool is_pattern)
{
    bool is_good = is_well_formed(text, is_pattern);
    CHECK(is_good == !rb_topic_fault(text, is_pattern));
    return is_good;
}

static struct rb_bytes take_token(struct rb_bytes *text)
{
    const uint8_t *dot = memchr(text->data, '.', text->size);
    struct rb_bytes token = take_bytes(text, dot ? (size_t)(dot - text->data) : text->size);
    take_bytes(text, 1);
    return token;
}

static bool matches(struct rb_bytes pattern, struct rb_bytes topic)
{
    while (pattern.size && topic.size) {
        struct rb_bytes wanted = take_token(&pattern), token = take_token(&topic);
        CHECK(rb_bytes_equal(wanted, token) == are_same(wanted, token));
        if (are_same(wanted, text_of(">")))
            return true;
        if (!are_same(wanted, text_of("*")) && !are_same(wanted, token))
            return false;
    }
    return !pattern.size && !topic.size;
}

static void add_pattern(struct patterns *patterns, struct rb_bytes text)
{
    if (!check_fault(text, true) || patterns->count == MOST_PATTERNS)
        return;
    rb_trie_add(&patterns->trie, text, &patterns->members[patterns->count]);
    rb_permit_add(&patterns->permit, text);
    patterns->texts[patterns->count++] = copy_exactly(text);
}

static void remove_pattern(struct patterns *patterns, size_t index)
{
    if (patterns->members[index].list)
        rb_trie_remove(&patterns->trie, &patterns->members[index]);
}

static void match_topic(struct patterns *patterns, struct rb_bytes topic)
{
    bool is_good = check_fault(topic, false), is_permitted = false;
    if (topic.size > RB_MAX_TOPIC)
        return;
    /* A topic from a log reaches the trie unchecked, so a bad one must be safe there too. */
    struct rb_fifo lists = {0};
    rb_trie_match(&patterns->trie, topic, &lists);
    int found[MOST_PATTERNS] = {0};
    for (size_t i = 0; i < RB_COUNT(&lists, struct rb_list *); i++) {
        CHECK(RB_ITEMS(&lists, struct rb_list *)[i]->first);
        RB_EACH (node, RB_ITEMS(&lists, struct rb_list *)[i])
            found[node - patterns->members]++;
    }
    rb_fifo_free(&lists);
    if (!is_good)
        return;
    for (size_t i = 0; i < patterns->count; i++) {
        bool is_match = matches(patterns->texts[i], topic);
        CHECK(found[i] == (is_match && patterns->members[i].list));
        is_permitted |= is_match;
    }
    CHECK(rb_permit_allows(&patterns->permit, topic) == is_permitted);
}

/* ---- Records ---- */

static bool take_header(struct rb_bytes *rest, struct rb_header *header)
{
    size_t available = rest->size;
    uint8_t type = take_number(rest, 1), name_size = take_number(rest, 1);
    header->type = type;
    header->name = take_bytes(rest, name_size);
    bool is_sized = type == RB_HEADER_STRING || type == RB_HEADER_BYTES;
    size_t size = is_sized ? take_number(rest, 2) : type == RB_HEADER_BOOL ? 1 : 8;
    header->value = take_bytes(rest, size);
    return type >= RB_HEADER_STRING && type <= RB_HEADER_BOOL &&
           2 + name_size + 2 * is_sized + size <= available;
}

static void read_headers(struct rb_bytes headers)
{
    struct rb_bytes rest = headers, model = headers, again = copy_exactly(headers);
    struct rb_header header, expected;
    size_t size = 0;
    while (take_header(&model, &expected)) {
        CHECK(rb_header_next(&rest, &header) && rest.size == model.size);
        CHECK(header.type == expected.type && are_same(header.name, expected.name));
        CHECK(are_same(header.value, expected.value));
        CHECK(rb_header_append((uint8_t *)again.data, &size, &header));
    }
    CHECK(!rb_header_next(&rest, &header) && size + rest.size == headers.size);
    CHECK(are_same(again, headers) && rb_headers_are_valid(headers) == !rest.size);
    free_copy(again);
}

static bool take_record(struct rb_bytes *rest, struct rb_record *record)
{
    size_t available = rest->size;
    uint64_t payload = take_number(rest, 4), headers = take_number(rest, 2);
    uint64_t topic = take_number(rest, 1), gap = -(topic + headers) % 8;
    *record = (struct rb_record){.kind = take_number(rest, 1)};
    record->envelope.address = take_number(rest, record->kind ? 8 : 0);
    record->envelope.token = take_number(rest, record->kind ? 8 : 0);
    record->topic = take_bytes(rest, topic);
    record->headers = take_bytes(rest, headers);
    take_bytes(rest, gap);
    record->payload = take_bytes(rest, payload);
    take_bytes(rest, -payload % 8);
    record->size = (record->kind ? 24 : 8) + topic + headers + gap + payload + -payload % 8;
    if (available < 8)
        record->size = 8;
    return record->size <= available;
}

/* Returns whether there is a whole record. */
static bool check_read(struct rb_bytes bytes, struct rb_record *record)
{
    struct rb_record expected;
    bool is_whole = rb_record_read(bytes.data, bytes.size, record);
    CHECK(is_whole == take_record(&bytes, &expected) && record->size == expected.size);
    if (!is_whole)
        return false;
    CHECK(record->kind == expected.kind && are_same(record->topic, expected.topic));
    CHECK(are_same(record->headers, expected.headers));
    CHECK(are_same(record->payload, expected.payload));
    if (!record->kind)
        record->envelope = expected.envelope;
    CHECK(memcmp(&record->envelope, &expected.envelope, sizeof expected.envelope) == 0);
    return true;
}

static void write_again(const struct rb_record *record)
{
    uint8_t *bytes = rb_realloc(NULL, record->size);
    struct rb_record again;
    rb_record_write_as(bytes, record->kind, record->envelope, record->topic, record->headers,
                       record->payload);
    CHECK(check_read((struct rb_bytes){bytes, record->size}, &again));
    CHECK(again.size == record->size && again.kind == record->kind);
    CHECK(are_same(again.topic, record->topic) && are_same(again.headers, record->headers));
    CHECK(are_same(again.payload, record->payload));
    CHECK(memcmp(&again.envelope, &record->envelope, sizeof again.envelope) == 0);
    free(bytes);
}

static void read_records(struct patterns *patterns, struct rb_bytes bytes)
{
    for (struct rb_record record; check_read(bytes, &record); take_bytes(&bytes, record.size)) {
        struct rb_bytes topic = copy_exactly(record.topic), headers = copy_exactly(record.headers);
        match_topic(patterns, topic);
        read_headers(headers);
        write_again(&record);
        free_copy(topic);
        free_copy(headers);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct patterns patterns = {0};
    for (struct rb_bytes input = start_input(data, size); input.size;) {
        enum step step = take_number(&input, 1) % STEPS;
        struct rb_bytes bytes = copy_exactly(take_sized(&input, 2));
        if (step == ADD_PATTERN)
            add_pattern(&patterns, bytes);
        else if (step == REMOVE_PATTERN)
            remove_pattern(&patterns, (bytes.size ? bytes.data[0] : 0) % MOST_PATTERNS);
        else if (step == MATCH_TOPIC)
            match_topic(&patterns, bytes);
        else if (step == READ_HEADERS)
            read_headers(bytes);
        else
            read_records(&patterns, bytes);
        free_copy(bytes);
    }
    for (size_t i = 0; i < patterns.count; i++) {
        remove_pattern(&patterns, i);
        free_copy(patterns.texts[i]);
    }
    const struct rb_trie_node *root = &patterns.trie.root;
    CHECK(!root->literals && !root->star && !root->rest && !patterns.trie.literals.count);
    rb_permit_clear(&patterns.permit);
    return 0;
}
