/* A request on a topic that a log keeps is a publication to JetStream, which the log answers. */
#include <inttypes.h>
#include <stdio.h>

#include "mq/nats/nats.h"

#define MOST_ANSWER 800
#define MOST_QUOTED 64

/* Each starts the names of headers that would have JetStream do more than store the message. */
static const char *const instructions[] = {"Nats-Expected-Last", "Nats-Rollup", "Nats-Schedule",
                                           "Nats-Batch", "Nats-Incr"};

static void tell(struct rb_supplier *supplier, const struct rb_record *record, const char *json)
{
    struct rb_nats_message message = {rb_reply_subject_of(record),
                                      .payload = {(const uint8_t *)json, strlen(json)}};
    rb_nats_answer(RB_CONTAINER(supplier, struct rb_nats, supplier), message.subject, &message);
}

/* Neither `why` nor a log's name has a character that JSON would escape. */
static void refuse(struct rb_supplier *supplier, const struct rb_record *record, const char *log,
                   int code, int error_code, const char *why)
{
    char json[MOST_ANSWER];
    snprintf(json, sizeof json,
             "{\"error\":{\"code\":%d,\"err_code\":%d,\"description\":\"%s\"},"
             "\"stream\":\"%s\",\"seq\":0}",
             code, error_code, why, log);
    tell(supplier, record, json);
}

static bool is_instruction(struct rb_bytes name)
{
    for (size_t i = 0; i < sizeof instructions / sizeof *instructions; i++)
        if (rb_starts_with(
                name, (struct rb_bytes){(const uint8_t *)instructions[i], strlen(instructions[i])}))
            return true;
    return false;
}

static bool is_unfit_for_json(uint8_t byte)
{
    return byte < ' ' || byte > '~' || byte == '"' || byte == '\\';
}

bool rb_nats_may_log(struct rb_supplier *supplier, const struct rb_record *record,
                     const struct rb_keeper *keeper)
{
    struct rb_bytes rest = rb_own_headers(record, NULL);
    struct rb_bytes log = {(const uint8_t *)keeper->name, strlen(keeper->name)};
    for (struct rb_header header; rb_header_next(&rest, &header);) {
        if (rb_bytes_equal(header.name, RB_TEXT("Nats-Expected-Stream")) && header.value.size &&
            !rb_bytes_equal(header.value, log)) {
            refuse(supplier, record, keeper->name, 400, 10060, "expected stream does not match");
            return false;
        }
        if (is_instruction(header.name)) {
            uint8_t why[3 * MOST_QUOTED + 64], *out = rb_put(why, RB_TEXT("the header "));
            header.name.size = rb_min(header.name.size, MOST_QUOTED);
            out = rb_nats_put_escaped(out, header.name, is_unfit_for_json);
            strcpy((char *)out, " is not supported");
            refuse(supplier, record, keeper->name, 400, 10003, (const char *)why);
            return false;
        }
    }
    return true;
}

void rb_nats_tell_logged(struct rb_supplier *supplier, const struct rb_record *record,
                         struct rb_receipt receipt)
{
    const struct rb_keeper *keeper = rb_router_find_keeper(supplier->inlet->router, record->topic);
    if (!keeper) {
        refuse(supplier, record, "", 404, 10059, "the stream has been deleted or changed");
    } else if (receipt.outcome == RB_TOO_MANY_IDS) {
        refuse(supplier, record, keeper->name, 503, 10077,
               "the stream has had 8,000,000 ids within its duplicate window, which is the most");
    } else {
        char json[MOST_ANSWER];
        snprintf(json, sizeof json, "{\"stream\":\"%s\",\"seq\":%" PRIu64 "%s}", keeper->name,
                 receipt.outcome == RB_APPENDED_BEFORE ? 0 : receipt.offset + 1,
                 receipt.outcome == RB_DUPLICATE ? ",\"duplicate\":true" : "");
        tell(supplier, record, json);
    }
}
