#include "mq/record.h"

bool rb_header_append(uint8_t *headers, size_t *size, const struct rb_header *header)
{
    size_t length_size = rb_fixed_size(header->type) ? 0 : sizeof(uint16_t);
    size_t needed = 2 + header->name.size + length_size + header->value.size;
    if (header->name.size > RB_MAX_HEADER_NAME || needed > RB_MAX_HEADERS - *size)
        return false;
    uint16_t length = (uint16_t)header->value.size;
    uint8_t *next = headers + *size;
    *next++ = (uint8_t)header->type;
    *next++ = (uint8_t)header->name.size;
    next = mempcpy(next, header->name.data, header->name.size);
    next = mempcpy(next, &length, length_size);
    if (length)
        memcpy(next, header->value.data, length);
    *size += needed;
    return true;
}

bool rb_headers_are_valid(struct rb_bytes headers)
{
    struct rb_header header;
    while (rb_header_next(&headers, &header))
        continue;
    return !headers.size;
}
