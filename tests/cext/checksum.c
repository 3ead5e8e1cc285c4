/* CRC-32C, by the processor's instruction and by table, against known sums and its definition. */
#include "base/checksum.h"
#include "check.h"

typedef uint32_t checksum_function(uint32_t before, const void *data, size_t size);

static uint32_t bit_by_bit(uint32_t before, const void *data, size_t size)
{
    uint32_t sum = ~before;
    for (const uint8_t *next = data; size--;) {
        sum ^= *next++;
        for (int bit = 0; bit < 8; bit++)
            sum = sum >> 1 ^ (sum & 1 ? 0x82f63b78u : 0);
    }
    return ~sum;
}

/* The sums of 32 bytes are those of RFC 3720, B.4. */
static void the_sums_are_the_known_ones(checksum_function *checksum)
{
    uint8_t zeros[32] = {0}, ones[32], rising[32], falling[32];
    for (uint8_t i = 0; i < 32; i++)
        ones[i] = 0xff, rising[i] = falling[31 - i] = i;
    CHECK(checksum(0, NULL, 0) == 0);
    CHECK(checksum(0, "123456789", 9) == 0xe3069283);
    CHECK(checksum(0, zeros, 32) == 0x8a9136aa);
    CHECK(checksum(0, ones, 32) == 0x62a8ab43);
    CHECK(checksum(0, rising, 32) == 0x46dd794e);
    CHECK(checksum(0, falling, 32) == 0x113fdb5c);
}

static void any_bytes_have_one_sum_whole_or_in_parts(checksum_function *checksum, size_t size,
                                                     size_t misalignment)
{
    /* They end where the allocation does, so that the sanitizer sees a read past them. */
    uint8_t *block = malloc(8 + misalignment + size), *bytes = block + 8 + misalignment;
    scramble(bytes, size);
    uint32_t before = (uint32_t)between(0, UINT32_MAX), sum = bit_by_bit(before, bytes, size);
    size_t cut = between(0, size);
    CHECK(checksum(before, bytes, size) == sum);
    CHECK(checksum(checksum(before, bytes, cut), bytes + cut, size - cut) == sum);
    free(block);
}

int main(int argc, char **argv)
{
    seed_from_arguments(argc, argv);
    checksum_function *checksums[] = {rb_checksum, rb_checksum_by_table};
    for (size_t i = 0; i < LENGTH(checksums); i++) {
        the_sums_are_the_known_ones(checksums[i]);
        for (size_t misalignment = 0; misalignment < 16; misalignment++) {
            for (size_t size = 0; size < 100; size++)
                any_bytes_have_one_sum_whole_or_in_parts(checksums[i], size, misalignment);
            for (int round = 0; round < 5; round++)
                any_bytes_have_one_sum_whole_or_in_parts(checksums[i], between(100, 70000),
                                                         misalignment);
        }
    }
    return 0;
}
