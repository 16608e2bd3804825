/*
 * How a disk of terabytes is simulated in a few pages. Its data lies in islands of equal size, with equal gaps between
 * them. Zeroes, trims and extents may cross a gap, but nothing is read or written there on a client's behalf.
 *
 *   spread offsets, as the core sees them      |island|------ gap ------|island|------ gap ------|isl|
 *   packed offsets, for all that keeps bytes   |island|island|isl|
 */
#pragma once

#include "base/base.h"

#include <stdbool.h>

/* With no gap, both kinds of offset are the same. */
struct islands {
    uint64_t island_bytes, gap_bytes;
};

/* Where the byte at this packed offset is. */
static inline uint64_t islands_spread(struct islands islands, uint64_t packed)
{
    return islands.gap_bytes ? packed + packed / islands.island_bytes * islands.gap_bytes : packed;
}

/* Where a range that ends at this packed offset ends. */
static inline uint64_t islands_spread_end(struct islands islands, uint64_t packed_end)
{
    return packed_end ? islands_spread(islands, packed_end - 1) + 1 : 0;
}

/* How many bytes of islands lie before this spread offset. */
static inline uint64_t islands_pack(struct islands islands, uint64_t spread)
{
    uint64_t stride = islands.island_bytes + islands.gap_bytes;
    if (!islands.gap_bytes)
        return spread;
    return spread / stride * islands.island_bytes + MIN(spread % stride, islands.island_bytes);
}

static inline bool islands_is_gap(struct islands islands, uint64_t spread)
{
    return islands.gap_bytes && spread % (islands.island_bytes + islands.gap_bytes) >= islands.island_bytes;
}

/* How much of the range lies in the island or the gap in which it starts. */
static inline uint64_t islands_run(struct islands islands, uint64_t spread, uint64_t length)
{
    if (!islands.gap_bytes)
        return length;
    uint64_t stride = islands.island_bytes + islands.gap_bytes;
    return MIN(length, (islands_is_gap(islands, spread) ? stride : islands.island_bytes) - spread % stride);
}
