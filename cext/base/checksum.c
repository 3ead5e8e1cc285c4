#include "base/checksum.h"

#include <string.h>

#define POLYNOMIAL 0x82f63b78u

/* table[n][b] is what the byte b adds when n more bytes follow it. */
static uint32_t table[8][256];

__attribute__((constructor)) static void fill_table(void)
{
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t sum = byte;
        for (int bit = 1; bit <= 64; bit++) {
            sum = sum >> 1 ^ (sum & 1 ? POLYNOMIAL : 0);
            if (bit % 8 == 0)
                table[bit / 8 - 1][byte] = sum;
        }
    }
}

uint32_t rb_checksum_by_table(uint32_t before, const void *data, size_t size)
{
    const uint8_t *next = data;
    uint32_t sum = ~before;
    for (uint64_t word; size >= sizeof word; next += sizeof word, size -= sizeof word) {
        memcpy(&word, next, sizeof word);
        word ^= sum;
        sum = 0;
        for (int i = 0; i < 8; i++)
            sum ^= table[7 - i][word >> 8 * i & 0xff];
    }
    while (size--)
        sum = sum >> 8 ^ table[0][(sum ^ *next++) & 0xff];
    return ~sum;
}

#ifdef __x86_64__
__attribute__((target("sse4.2"))) static uint32_t by_instruction(uint32_t before,
                                                                 const uint8_t *next, size_t size)
{
    uint64_t sum = (uint32_t)~before;
    for (uint64_t word; size >= sizeof word; next += sizeof word, size -= sizeof word) {
        memcpy(&word, next, sizeof word);
        sum = __builtin_ia32_crc32di(sum, word);
    }
    return rb_checksum_by_table(~(uint32_t)sum, next, size);
}
#endif

uint32_t rb_checksum(uint32_t before, const void *data, size_t size)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.2"))
        return by_instruction(before, data, size);
#endif
    return rb_checksum_by_table(before, data, size);
}
