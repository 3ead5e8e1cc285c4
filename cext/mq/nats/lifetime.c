/* The two headers by which a NATS client asks for a message's handling. */
#include "mq/nats/text.h"

#define MOST_DIGITS 12
#define LONGEST 1e17

static const struct {
    const char *name;
    double microseconds;
} units[] = {{"ns", 1e-3}, {"us", 1}, {"ms", 1e3}, {"s", 1e6}, {"m", 60e6}, {"h", 3600e6}};

static bool take_number(struct rb_bytes *text, double *number)
{
    double scale = 0;
    size_t digits = 0;
    for (*number = 0; text->size; text->data++, text->size--) {
        uint8_t byte = text->data[0];
        if (byte == '.' && !scale) {
            scale = 1;
        } else if (byte >= '0' && byte <= '9') {
            *number = *number * 10 + (byte - '0');
            scale *= 10;
            digits++;
        } else {
            break;
        }
    }
    *number /= scale ? scale : 1;
    return digits && digits <= MOST_DIGITS;
}

static double take_unit(struct rb_bytes *text)
{
    for (size_t i = 0; i < sizeof units / sizeof *units; i++) {
        struct rb_bytes name = {(const uint8_t *)units[i].name, strlen(units[i].name)};
        if (rb_starts_with(*text, name)) {
            *text = (struct rb_bytes){text->data + name.size, text->size - name.size};
            return units[i].microseconds;
        }
    }
    return 0;
}

/* Seconds, or a duration as Go writes it, such as 1m30s. In microseconds; 0 if it is neither. */
static int64_t read_duration(struct rb_bytes text)
{
    double total = 0, number, unit;
    for (bool is_first = true; text.size; is_first = false, total += number * unit)
        if (!take_number(&text, &number) ||
            !(unit = is_first && !text.size ? 1e6 : take_unit(&text)))
            return 0;
    return total < LONGEST ? (int64_t)total : 0;
}

const char *rb_nats_read_handling(struct rb_bytes headers, struct rb_handling *handling)
{
    for (struct rb_header header; rb_header_next(&headers, &header);) {
        if (header.type != RB_HEADER_STRING)
            continue;
        if (rb_bytes_equal(header.name, RB_TEXT("Rbmq-Urgent")) &&
            !(handling->is_urgent = rb_bytes_equal(header.value, RB_TEXT("true"))) &&
            !rb_bytes_equal(header.value, RB_TEXT("false")))
            return "Rbmq-Urgent is true or false";
        if (rb_bytes_equal(header.name, RB_TEXT("Nats-TTL")) &&
            !rb_bytes_equal(header.value, RB_TEXT("never")) &&
            !(handling->expiry = -read_duration(header.value)))
            return "Nats-TTL is seconds above 0, a duration such as 1m30s, or never";
    }
    return NULL;
}
