/* For stores that take no vectors: a buffer of 64 slots, a bit for each, through which an operation's data passes. */
#pragma once

#include "store/store_inner.h"

/* The bits of the first `count` neighbours that are free, or 0. `count` is from 1 to 63. */
static inline uint64_t slots_find(uint64_t taken, uint64_t count)
{
    uint64_t slots = (UINT64_C(1) << count) - 1;
    for (; slots & taken; slots <<= 1)
        if (slots > INT64_MAX)
            return 0;
    return slots;
}

static inline unsigned slots_first(uint64_t slots)
{
    return (unsigned)__builtin_ctzll(slots);
}

/* Copies a write's segments to `data`, or fills a read's from it. */
static inline void slots_copy(const struct store_io *io, char *data)
{
    for (const struct iovec *segment = io->segments; segment < io->segments + io->segment_count; segment++) {
        if (io->op == STORE_READ)
            memcpy(segment->iov_base, data, segment->iov_len);
        else
            memcpy(data, segment->iov_base, segment->iov_len);
        data += segment->iov_len;
    }
}
