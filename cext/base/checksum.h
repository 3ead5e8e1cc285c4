/* CRC-32C (Castagnoli), as in iSCSI and ext4. Needs no lock. */
#ifndef RB_CHECKSUM_H
#define RB_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* `before` is the checksum of what precedes these bytes, or 0. */
uint32_t rb_checksum(uint32_t before, const void *data, size_t size);
/* The same, without the processor's own instruction. */
uint32_t rb_checksum_by_table(uint32_t before, const void *data, size_t size);

#endif
