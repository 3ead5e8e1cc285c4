#include "base/checksum.h"

#include <string.h>
#include <sys/auxv.h>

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

/* A processor that may have an instruction gives the means to ask for it, to compile it and to
 * use it, and the type of the sum that it takes: a conversion would lengthen every step. */
#if defined(__x86_64__)
#define HAS_INSTRUCTION() __builtin_cpu_supports("sse4.2")
#define TARGET "sse4.2"
#define ADD_WORD __builtin_ia32_crc32di
typedef uint64_t running_sum;
#elif defined(__aarch64__)
#define HAS_INSTRUCTION() (getauxval(AT_HWCAP) & HWCAP_CRC32)
/* Not <arm_acle.h>: clang 14's has the instruction only under a global -march. */
#ifdef __clang__
#define TARGET "crc"
#define ADD_WORD __builtin_arm_crc32cd
#else
#define TARGET "+crc"
#define ADD_WORD __builtin_aarch64_crc32cx
#endif
typedef uint32_t running_sum;
#endif

#ifdef HAS_INSTRUCTION
/* The instruction takes three cycles and can start in every one, so three lanes run side by side.
 */
static const size_t LANE = 1024;

/* past_lane[n][b] is what the byte b, in place n of a sum, becomes when a lane of zeros follows. */
static uint32_t past_lane[4][256];

__attribute__((constructor)) static void fill_past_lane(void)
{
    for (int bit = 0; bit < 32; bit++) {
        uint32_t sum = UINT32_C(1) << bit;
        for (size_t step = 0; step < 8 * LANE; step++)
            sum = sum >> 1 ^ (sum & 1 ? POLYNOMIAL : 0);
        for (int byte = 0; byte < 256; byte++)
            past_lane[bit / 8][byte] ^= byte >> bit % 8 & 1 ? sum : 0;
    }
}

static uint32_t pass_lane(running_sum sum)
{
    return past_lane[0][sum & 0xff] ^ past_lane[1][sum >> 8 & 0xff] ^
           past_lane[2][sum >> 16 & 0xff] ^ past_lane[3][sum >> 24 & 0xff];
}

static uint64_t word_at(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

__attribute__((target(TARGET))) static uint32_t by_instruction(uint32_t before, const uint8_t *next,
                                                               size_t size)
{
    running_sum sum = (uint32_t)~before;
    for (; size >= 3 * LANE; next += 3 * LANE, size -= 3 * LANE) {
        running_sum second = 0, third = 0;
        for (size_t at = 0; at < LANE; at += sizeof(uint64_t)) {
            sum = ADD_WORD(sum, word_at(next + at));
            second = ADD_WORD(second, word_at(next + LANE + at));
            third = ADD_WORD(third, word_at(next + 2 * LANE + at));
        }
        sum = pass_lane(pass_lane(sum) ^ second) ^ third;
    }
    for (uint64_t word; size >= sizeof word; next += sizeof word, size -= sizeof word) {
        memcpy(&word, next, sizeof word);
        sum = ADD_WORD(sum, word);
    }
    return rb_checksum_by_table(~(uint32_t)sum, next, size);
}
#endif

uint32_t rb_checksum(uint32_t before, const void *data, size_t size)
{
#ifdef HAS_INSTRUCTION
    if (HAS_INSTRUCTION())
        return by_instruction(before, data, size);
#endif
    return rb_checksum_by_table(before, data, size);
}
